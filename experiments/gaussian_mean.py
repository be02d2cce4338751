"""The noisy mean of Gaussian draws, whose information is known: where does each estimator follow it?"""

import contextlib
import io
from pathlib import Path

import numpy as np
from npeet_plus import mi

from experiments.ross import ross
from experiments.tables import Row, curves, markdown, where
from gencallbacks import measure_learner
from gencallbacks._show.panel import Panel

N, RUNS, SETS = 100, 32, 4
DIMENSIONS, NOISES = (1, 4, 16, 64, 256), (0.03, 0.1, 0.3)
CELLS = [{"d": d, "t": t} for t in NOISES for d in DIMENSIONS]
ESTIMATES = ("truth", "within_pool", "pooled", "direct", "npeet_mean", "npeet_membership")


def measure(d: int, t: float, folder: Path) -> list[Row]:
    """Every estimator gets 32 trainings."""
    rng = np.random.default_rng([d, round(100 * t)])

    def fit(points: np.ndarray) -> np.ndarray:
        return points.mean(axis=0) + t * np.random.normal(size=points.shape[1])

    def loss(w: np.ndarray, points: np.ndarray) -> np.ndarray:
        return ((points - w) ** 2).sum(axis=1)

    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        report = measure_learner(fit, pool := rng.normal(size=(2 * N, d)), loss=loss, runs=RUNS, out=folder)
    np.random.seed(0)
    sets, which = rng.normal(size=(RUNS, N, d)), np.arange(RUNS) % SETS
    coins = rng.integers(0, 2, (RUNS, N))
    from_pool = np.array([fit(pool[2 * np.arange(N) + row]) for row in coins])
    row = {
        "truth": d / 2 * np.log1p(1 / (N * t**2)),
        # The pooled estimate is of what W tells about the coins, given the pool, which is at most this.
        "within_pool": min(d / 2 * np.log1p(1 / (2 * N * t**2)), N * np.log(2)),
        "pooled": report.information.value,
        "direct": ross(which, np.array([fit(sets[index]) for index in which]), rank=False),
        # The training set's mean is all that W depends on, so this is the best case for raw weights.
        "npeet_mean": mi(sets.mean(axis=1), np.array(list(map(fit, sets))), base=np.e),
        "npeet_membership": mi(coins, from_pool, base=np.e),
    }
    return [
        {
            "d": d,
            "t": t,
            **{name: float(value) for name, value in row.items()},
            "pooled_status": report.information.status,
        }
    ]


def summarise(rows: list[Row]) -> None:
    markdown(
        ["t", "d", *ESTIMATES, "status"], ([row[k] for k in ("t", "d", *ESTIMATES, "pooled_status")] for row in rows)
    )


def draw(rows: list[Row]) -> list[Panel]:
    lines = {t: {name: (where(rows, t=t), name) for name in ESTIMATES} for t in NOISES}
    return [curves(f"gaussian-mean-{t}", lines[t], "d", f"nats, noise t = {t}", log=True, log_x=True) for t in NOISES]
