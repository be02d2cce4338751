"""Mutual information between two discrete variables, by counting."""

import numpy as np


def counting_terms(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """log p(x, y) / (p(x) p(y)) for each sample of two arrays [N] of small, non-negative whole numbers.

    The mean is the plug-in estimate of I(X;Y).

    >>> round(float(counting_terms(np.array([0, 0, 1, 1]), np.array([2, 2, 0, 0])).mean()), 4)
    0.6931
    """
    x, y = np.asarray(x, dtype=np.int64), np.asarray(y, dtype=np.int64)
    cell = x * (y.max() + 1) + y
    return np.log(np.bincount(cell)[cell] * len(x) / (np.bincount(x)[x] * np.bincount(y)[y]))
