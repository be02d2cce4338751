"""Do the intervals of a metric cover its true value, for a study's runs and for one model, also with few positives?

A simulated learner gives each example a score: a signal, the example's own noise, and noise of that run. The signal's
strength varies between runs. The truth is the metric on a million examples, averaged over those strengths.
"""

import numpy as np
from scipy.special import expit

from experiments.tables import Row, markdown
from gencallbacks._analyse.grids import Grids
from gencallbacks._analyse.runs import Runs
from gencallbacks._estimators.performance import METRICS, Predictions
from gencallbacks._plan import Job
from gencallbacks._store.records import ModelRecord, Record, Request

STUDIES, RUNS, N = 200, 8, 500
# The share of positives, or the degrees of freedom of a regression's noise.
TASKS = {"30% positives": 0.3, "2% positives": 0.02, "regression": 100, "regression with heavy tails": 5}
CELLS = [{"task": task} for task in TASKS]
_STRENGTHS = (0.9, 1.0, 1.1)
_OF_CLASSES = ("auroc", "average_precision", "f1", "balanced_accuracy", "precision", "recall", "mcc", "accuracy")
_OF_NUMBERS = ("mae", "mse", "rmse", "r2")


def examples(task: str, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The targets, and each example's own noise."""
    if "positives" in task:
        return (rng.random(size) < TASKS[task]).astype(np.int64), rng.normal(size=size)
    return rng.normal(size=(size, 1)), rng.standard_t(TASKS[task], size=(size, 1))


def predictions(task: str, data: tuple[np.ndarray, np.ndarray], strength: float, rng: np.random.Generator) -> dict:
    """One model's arrays, by the names that they are stored under."""
    targets, noise = data[0], 0.9 * data[1] + 0.4 * rng.normal(size=data[1].shape)
    if "positives" not in task:
        return {"predictions": targets + 0.5 * noise / strength, "targets": targets}
    chance = expit(2 * (2 * strength * targets + noise - 1) + np.log(TASKS[task] / (1 - TASKS[task])))
    found = {"probabilities": np.stack([1 - chance, chance], axis=1), "predicted": (chance > 0.5).astype(np.int64)}
    return {**found, "targets": targets}


def coverage(task: str, names: tuple[str, ...], studies: int = STUDIES) -> list[Row]:
    rng = np.random.default_rng(list(TASKS).index(task))
    many = [Predictions.of(predictions(task, examples(task, 10**6, rng), each, rng)) for each in _STRENGTHS]
    truths = {name: METRICS[name].as_loss(np.array([METRICS[name].compute(each) for each in many])) for name in names}
    found: dict[tuple[str, str], list[tuple[bool, float]]] = {}
    for _ in range(studies):
        pool, records = examples(task, 2 * N, rng), []
        for run in range(RUNS):
            final = predictions(task, pool, rng.choice(_STRENGTHS), rng)
            records.append(Record(job=Job("run", run), coins=rng.integers(0, 2, N, dtype=np.uint8), final=final))
        request = Request(runs=RUNS, loss="loss", classification="positives" in task)
        runs = Runs(request=request, n=N, runs=records, pool={"labels": pool[0]} if "positives" in task else {})
        own = predictions(task, examples(task, 2 * N, rng), 1.0, rng)
        model = ModelRecord(n=N, shipped={f"heldout_{name}": array for name, array in own.items()})
        for name in names:
            grids = Grids(METRICS[name])
            of = {"runs": (grids.on_pool(runs, records), truths[name].mean())}
            of["model"] = grids.of_model(model, "heldout", 1), truths[name][1]
            for whose, (grid, truth) in of.items():
                _, low, high = grid.estimate()
                found.setdefault((name, whose), []).append((low <= truth <= high, high - low))
    rows = []
    for (name, whose), results in found.items():
        covered, width = np.mean(results, axis=0).tolist()
        rows.append({"task": task, "metric": name, "of": whose, "covered": covered, "width": width})
    return rows


def measure(task: str) -> list[Row]:
    return coverage(task, _OF_CLASSES) if "positives" in task else coverage(task, _OF_NUMBERS, 5 * STUDIES)


def summarise(rows: list[Row]) -> None:
    cells: dict[tuple[str, str], list[float]] = {}
    for row in rows:
        cells.setdefault((row["task"], row["metric"]), []).extend([row["covered"], row["width"]])
    header = ["task", "metric", "the runs: covered", "width", "one model: covered", "width"]
    markdown(header, ([*key, *numbers] for key, numbers in cells.items()))
