"""Simulated studies with known answers: how often do the intervals cover the truth, and is a blind learner noise?"""

import numpy as np
from scipy.special import xlogy

from experiments.learners import PLANTED, channel_capacity
from experiments.tables import Row, curves, markdown, where
from gencallbacks._analyse.inputs import Assumptions, Inputs
from gencallbacks._analyse.runs import Runs, membership
from gencallbacks._estimators.knn import distances
from gencallbacks._plan import Job
from gencallbacks._show.panel import Panel
from gencallbacks._store.records import Record, Request

N, RUNS, STUDIES = 200, 8, 100
LEARNERS = ("memoriser", "planted", "blind", "neighbour")
CELLS = [{"learner": learner, "seed": seed} for learner in LEARNERS for seed in range(STUDIES)]
# A memoriser errs on an unseen example with that example's hardness times the run's luck, and less often on a seen one.
_HARDNESS, _LUCK, _IF_SEEN = (0.5, 2.0), np.array([0.8, 0.9, 1.0]), 0.2


def measure(learner: str, seed: int) -> list[Row]:
    rng = np.random.default_rng([LEARNERS.index(learner), seed])
    coins = rng.integers(0, 2, (RUNS, N), dtype=np.uint8)
    trained = membership(coins)
    tables = rng.normal(size=(RUNS, 3, N, 2))
    if learner == "memoriser":
        chance = rng.beta(*_HARDNESS, (N, 2)) * rng.choice(_LUCK, (RUNS, 1, 1)) * np.where(trained, _IF_SEEN, 1)
        loss, ends = (rng.random(chance.shape) < chance).astype(float), (0.0, 1.0)
        true_gap, true_nats = _memorisers_truth()
    elif learner == "neighbour":
        # One nearest neighbour on random labels. An example's loss depends on other pairs, as in any real learner.
        x, y = rng.normal(size=(2 * N, 5)), rng.integers(0, 2, 2 * N)
        distance = np.where(trained.reshape(RUNS, 1, -1), distances(x), np.inf)
        loss, ends = (y[distance.argmin(axis=-1)] != y).reshape(trained.shape).astype(float), (0.0, 1.0)
        true_gap, true_nats = 0.5, 0.5 * np.log(2)
    else:
        a = PLANTED * (learner == "planted")
        tables[:, 1] += a * trained
        loss, ends = 8 - tables.sum(axis=1), (-8.0, 24.0)
        true_gap, true_nats = a, channel_capacity(a / np.sqrt(6))
    # The tables stand in for the three witnesses of one layer. Only the planted learner's tell of membership.
    arrays = [{"loss": each, "score": -each, "witnesses/0": table} for each, table in zip(loss, tables, strict=True)]
    runs = [Record(job=Job("run", run), coins=coins[run], final=arrays[run]) for run in range(RUNS)]
    request = Request(runs=RUNS, loss="loss", classification=False)
    study = Runs(request=request, n=N, runs=runs, clip_range=ends, layers=["0"], witnessed_pairs=N, seed=seed)
    inputs = Inputs(study, Assumptions())
    found, in_loss, in_weights = inputs.gap, inputs.in_loss, inputs.chain.information
    planted = N * channel_capacity(PLANTED / 2)
    return [
        {
            "learner": learner,
            "seed": seed,
            "gap_covered": int(found.low <= true_gap <= found.high),
            "information_covered": int(in_loss.low - 1e-9 <= N * true_nats <= in_loss.high),
            "noise": int(in_weights.is_noise),
            "weights_covered": int(in_weights.low <= planted <= in_weights.high) if learner == "planted" else None,
        }
    ]


def _memorisers_truth() -> tuple[float, float]:
    unseen = _HARDNESS[0] / sum(_HARDNESS) * _LUCK
    seen = _IF_SEEN * unseen
    up, down = np.mean(unseen * (1 - seen)), np.mean(seen * (1 - unseen))
    return float(up - down), float(sum(xlogy(side, 2 * side / (up + down)) for side in (up, down)))


def summarise(rows: list[Row]) -> None:
    shares = ("gap_covered", "information_covered", "noise")
    markdown(
        ["learner", *shares],
        ([name, *(float(np.mean([r[s] for r in where(rows, learner=name)])) for s in shares)] for name in LEARNERS),
    )
    covered = np.mean([row["weights_covered"] for row in where(rows, learner="planted")])
    print(f"The interval of the planted learner's I(S_n;W) covers the truth in {covered:.0%}.\n")


def draw(rows: list[Row]) -> list[Panel]:
    lines = {}
    for learner, column in [
        *((name, c) for name in LEARNERS if name != "blind" for c in ("gap_covered", "information_covered")),
        ("blind", "noise"),
    ]:
        hits = np.cumsum([row[column] for row in where(rows, learner=learner)])
        shares = [{"studies": count, "share": hits[count - 1] / count} for count in range(20, len(hits) + 1, 20)]
        lines[f"{learner}: {column.replace('_', ' ')}"] = shares, "share"
    return [curves("coverage", lines, "studies", "share of the studies so far")]
