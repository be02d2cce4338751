"""Means over runs and pairs that do not depend on how often the coins picked each example."""

import numpy as np

from gencallbacks._estimators.intervals import grid_variances

# Two runs leave no residual once each member of a pair has its own mean, and one pair gives no spread between pairs.
_MIN_RUNS, _MIN_PAIRS = 3, 2


def balanced_terms(values: np.ndarray, coins: np.ndarray) -> np.ndarray:
    """Terms [runs, usable pairs] whose mean gives both outcomes of each pair's coin the same weight.

    A plain mean of `values` [runs, pairs] moves with how often the coins happened to pick the hard member of a pair.
    Here a pair's value is halfway between its mean where the coin is 0 and its mean where the coin is 1. A term is that
    value plus the run's residual, so `mean_of_grid` sees the spread between runs as well as that between pairs.

    A pair whose coin never varies is left out. The coins are independent of the examples, so that adds no bias. With
    too few runs or usable pairs, the terms are `values` themselves.

    >>> coins = np.array([[0, 1], [1, 1], [1, 0]])
    >>> balanced_terms(np.where(coins, 9.0, 1.0), coins)
    array([[5., 5.],
           [5., 5.],
           [5., 5.]])
    """
    runs, usable = len(coins), coins.min(axis=0) != coins.max(axis=0)
    if runs < _MIN_RUNS or usable.sum() < _MIN_PAIRS:
        return values
    values, ones = values[:, usable], coins[:, usable] == 1
    if_zero, if_one = (values.mean(axis=0, where=side) for side in (~ones, ones))
    residual = values - np.where(ones, if_one, if_zero)
    # The two means absorb part of what sets a run apart. On average (runs - 2) / (runs - 1) of it is left.
    return (if_zero + if_one) / 2 + residual * (runs - 1) / (runs - 2)


def mutual_variance(terms: np.ndarray) -> float:
    """The variance that the mean of terms [runs, pairs] may gain because examples act on each other's losses.

    If one example changes another's loss, the second tends to change the first's alike. Their pairs then move together,
    which the spread between pairs cannot show. By Cauchy and Schwarz that adds at most the part of the spread which
    other examples cause. That part is no more than all of the lasting spread between pairs. Nor is it more than half of
    a term's variance between runs: the coins exchange those same other examples, and a pair averages two members.
    """
    _, pair_part, shared = grid_variances(terms)
    return max(min(pair_part - shared, shared * len(terms) / 2), 0.0)
