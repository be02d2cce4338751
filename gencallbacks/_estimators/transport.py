"""Estimators of the Wasserstein distance W1."""

import numpy as np


def w1_on_line(values: np.ndarray, side: np.ndarray) -> np.ndarray:
    """W1 between the samples with `side` true and the rest: the area between their distribution functions.

    Args:
        values: [samples, ...], ascending along the first axis.
        side: Booleans of the same shape.

    Returns:
        One distance per column; NaN where a side is empty.

    >>> float(w1_on_line(np.array([0.0, 1.0, 3.0, 4.0]), np.array([True, True, False, False])))
    3.0
    """
    with np.errstate(invalid="ignore"):
        between = np.cumsum(side, axis=0) / side.sum(axis=0) - np.cumsum(~side, axis=0) / (~side).sum(axis=0)
    return np.sum(np.abs(between[:-1]) * np.diff(values, axis=0), axis=0)


def w1_between_clouds(distance: np.ndarray) -> float:
    """Exact W1 between two clouds of equally weighted points, from their Euclidean (not squared) distances [a, b].

    >>> w1_between_clouds(np.array([[3.0, 5.0]]))
    4.0
    """
    import ot  # POT imports every array library that it finds, which takes seconds.

    rows, columns = distance.shape
    cost = np.ascontiguousarray(distance, dtype=np.float64)
    return float(ot.emd2(np.full(rows, 1 / rows), np.full(columns, 1 / columns), cost))


def coupling_costs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The distance within each coupled pair of weight vectors, [..., d]. Their mean is at least W1 in expectation.

    >>> coupling_costs(np.array([[0.0, 0.0]]), np.array([[3.0, 4.0]]))
    array([5.])
    """
    return np.linalg.norm(np.asarray(first, dtype=np.float64) - second, axis=-1)


def witness_terms(witness: np.ndarray, side: np.ndarray) -> np.ndarray:
    """Terms [samples, ...] whose mean over samples is mean(witness | side) - mean(witness | not side).

    For a 1-Lipschitz witness that difference is at most W1 (Kantorovich duality). A column that lacks a side is NaN.

    >>> float(witness_terms(np.array([5.0, 1.0, 3.0]), np.array([True, False, False])).mean().round(9))
    3.0
    """
    with np.errstate(invalid="ignore"):
        weight = side / side.mean(axis=0) - ~side / (~side).mean(axis=0)
    return weight * (witness - witness.mean(axis=0))
