"""The threshold learner: estimates against closed forms, the law of W, and what the point-mass shortcut gets wrong."""

import numpy as np

from experiments.tables import Row, curves, markdown, where
from gencallbacks._analyse.threshold import exact_transport, shortcut_transport, simulate
from gencallbacks._show.panel import Panel

SIZES, THRESHOLDS = (1, 3, 10, 30, 100), (0.2, 0.6)
VALLEYS = ((10, 0.2), (10, 0.6), (100, 0.6))
CELLS = [{"n": n, "a": a} for a in THRESHOLDS for n in SIZES]


def measure(n: int, a: float) -> list[Row]:
    transport, gap, _ = simulate(n, a)
    exact = exact_transport(n, a)
    costs = {"transport": transport.value, "transport_exact": exact, "shortcut": shortcut_transport(n, a)}
    return [
        {"n": n, "a": a, **costs, "gap": gap.value, "gap_exact": exact / 2},
        *(valley(n, a) if (n, a) in VALLEYS else []),
    ]


def valley(n: int, a: float, places: int = 61) -> list[Row]:
    """For an example at x < a: W1 from the law of W to a point mass at x, and to the true law given that example."""
    w = (np.arange(20_000) + 0.5) * a / 20_000
    law = (1 - a + w) ** n
    x = np.random.default_rng(0).random((20_000, n))
    drawn = np.where(x < a, x, 0).max(axis=1)
    return [
        {
            "n": n,
            "a": a,
            "x": float(x),
            "law": float((1 - a + x) ** n),
            "law_drawn": float(np.mean(drawn <= x)),
            "point_mass": float(a * np.abs(law - (w >= x)).mean()),
            "conditional": float(a * np.abs(law - (w >= x) * (1 - a + w) ** (n - 1)).mean()),
        }
        for x in np.linspace(0, a, places)
    ]


def summarise(rows: list[Row]) -> None:
    columns = ["a", "n", "transport", "transport_exact", "gap", "gap_exact", "shortcut"]
    markdown(columns, ([row[name] for name in columns] for row in where(rows, x=None)))


def draw(rows: list[Row]) -> list[Panel]:
    by_a = {a: where(rows, a=a, x=None) for a in THRESHOLDS}
    along = {f"n={n}, a={a}": [row for row in where(rows, n=n, a=a) if row["x"] is not None] for n, a in VALLEYS}
    costs = {f"{name}, a={a}": (by_a[a], name) for name in ("shortcut", "transport", "gap") for a in THRESHOLDS}
    laws = {
        f"{kind}, {at}": (along[at], name) for at in along for kind, name in (("exact", "law"), ("drawn", "law_drawn"))
    }
    valleys = {
        f"{kind}, {at}": (along[at], n)
        for at in along
        for kind, n in (("shortcut", "point_mass"), ("true", "conditional"))
    }
    return [
        curves("threshold-costs", costs, "n", "estimate, or the shortcut's cost", log=True, log_x=True),
        curves("threshold-law", laws, "x", "P(W <= x)"),
        curves("threshold-valleys", valleys, "x", "W1 from the law of W"),
    ]
