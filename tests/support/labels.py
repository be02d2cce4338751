"""Classes with a known set of wrong labels, and a quick study of them."""

import csv

import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from gencallbacks import measure_learner


def clusters(size=1800, apart=4.5, classes=3, seed=0):
    """Gaussian classes in 8 dimensions. At the default distance the best classifier errs on about 0.15%."""
    rng = np.random.default_rng(seed)
    y = rng.integers(classes, size=size)
    return rng.normal(size=(size, 8)) + apart * np.eye(8)[y], y


def flipped(y, count, seed=0):
    """The labels with exactly `count` of them moved to another class."""
    rng = np.random.default_rng(seed)
    return (y + (rng.permutation(len(y)) < count) * rng.integers(1, y.max() + 1, len(y))) % (y.max() + 1)


def study(X, y, learner=None, **options):
    return measure_learner(learner or LinearDiscriminantAnalysis(), X, y, **{"runs": 8, "out": "out", **options})


def suspect_rows(out="out"):
    with open(f"{out}/suspects.csv", encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
