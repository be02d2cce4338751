"""Mutual information between two discrete variables, by counting."""

from collections.abc import Callable

import numpy as np
from scipy.special import xlogy


def counting_terms(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """One term per sample, whose mean is the plug-in estimate of the mutual information I(X;Y).

    `x` and `y` are [N] small, non-negative whole numbers. A term is log p(x, y) / (p(x) p(y)).

    >>> round(float(counting_terms(np.array([0, 0, 1, 1]), np.array([2, 2, 0, 0])).mean()), 4)
    0.6931
    """
    x, y = np.asarray(x, dtype=np.int64), np.asarray(y, dtype=np.int64)
    cell = x * (y.max() + 1) + y
    table = np.bincount(cell, minlength=(x.max() + 1) * (y.max() + 1)).reshape(x.max() + 1, -1)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log(table * len(x) / np.outer(table.sum(axis=1), table.sum(axis=0))).ravel()[cell]


def counting_by_column(values: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """A function that gives, per column, the plug-in information between `values` and an array of bits.

    Both are [N, columns], and `values` are whole numbers. Grouping them once makes each call fast.

    >>> counting_by_column(np.array([[4, 4], [7, 4]]))(np.array([[0, 0], [1, 1]])).round(4)
    array([0.6931, 0.    ])
    """
    size, columns = values.shape
    names, cell, totals = np.unique(values * columns + np.arange(columns), return_inverse=True, return_counts=True)
    counts = np.arange(size + 1)
    x_log_x = xlogy(counts, counts)

    def entropy(ones: np.ndarray, total: np.ndarray | int) -> np.ndarray:
        """`total` times the entropy of a bit that is 1 in `ones` of `total` samples."""
        return x_log_x[total] - x_log_x[ones] - x_log_x[total - ones]

    def information(bits: np.ndarray) -> np.ndarray:
        ones = np.bincount(cell.ravel(), bits.ravel(), len(names)).astype(np.int64)
        left = np.bincount(names % columns, entropy(ones, totals), columns)
        return np.maximum(entropy(bits.sum(axis=0, dtype=np.int64), size) - left, 0) / size

    return information
