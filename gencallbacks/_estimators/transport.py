"""Estimators of the Wasserstein distance W1."""

import numpy as np

from gencallbacks._estimators.calibration import side_means


def w1_on_line(steps: np.ndarray, side: np.ndarray) -> np.ndarray:
    """W1 between the samples with `side` true and the rest: the area between their distribution functions.

    Args:
        steps: [samples - 1, ...], the differences between the values in ascending order.
        side: Booleans [samples, ...] in that order.

    Returns:
        One distance per column; NaN where a side is empty.

    >>> float(w1_on_line(np.diff([0.0, 1.0, 3.0, 4.0]), np.array([True, True, False, False])))
    3.0
    """
    size = len(side)
    # Times the two sides' sizes, the distribution functions differ by whole numbers. Small ones are fast.
    between = side.astype(np.min_scalar_type(-(size**2) - 1))
    members = between.sum(axis=0, dtype=between.dtype)
    between *= size
    between -= members
    # Row by row, since `cumsum` is slow along the first axis.
    for row in range(1, size - 1):
        between[row] += between[row - 1]
    area = np.einsum("i...,i...->...", np.abs(between[:-1]), steps)
    with np.errstate(invalid="ignore"):
        return area / (members * (size - members))


def w1_between_clouds(distance: np.ndarray) -> float:
    """Exact W1 between two clouds of equally weighted points, from their Euclidean (not squared) distances [a, b].

    >>> w1_between_clouds(np.array([[3.0, 5.0]]))
    4.0
    """
    import ot  # POT imports every array library that it finds, which takes seconds.

    rows, columns = distance.shape
    cost = np.ascontiguousarray(distance, dtype=np.float64)
    return float(ot.emd2(np.full(rows, 1 / rows), np.full(columns, 1 / columns), cost))


def total_variation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The distance between probabilities [..., classes].

    >>> float(total_variation(np.array([1.0, 0.0]), np.array([0.25, 0.75])))
    0.75
    """
    return np.abs(first - second).sum(axis=-1, dtype=np.float64) / 2


def plug_in_terms(probabilities: np.ndarray, member: np.ndarray) -> np.ndarray:
    """Terms [runs, examples] whose mean over the runs is the exact W1 between an example's predictions
    [runs, examples, classes] with it and without it. They are 0 if it lacks a side.

    The metric is the total variation, and a run's term is how far its prediction is moved. W1 is convex, so the
    expectation is at least the true cost.
    """
    import ot

    terms = np.zeros(member.shape)
    for column in np.flatnonzero(member.any(axis=0) & ~member.all(axis=0)):
        side, predictions = member[:, column], probabilities[:, column]
        cost = total_variation(predictions[side, None], predictions[None, ~side])
        moved = cost * ot.emd([], [], cost, center_dual=False, check_marginals=False)
        terms[side, column], terms[~side, column] = len(cost) * moved.sum(axis=1), cost.shape[1] * moved.sum(axis=0)
    return terms


def dual_terms(probabilities: np.ndarray, member: np.ndarray) -> np.ndarray:
    """Terms [runs, examples] whose expectation is at most the same cost.

    They weigh the mass on those classes that the other runs raise when they train on the example. That mass is
    1-Lipschitz, and its choice knows nothing of the run's own coin.
    """
    with_it, without_it = side_means(probabilities, member)
    raised = ((probabilities - (with_it + without_it) / 2) * (with_it > without_it)).sum(axis=-1)
    return 2 * np.where(member, raised, -raised)


def coupling_costs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The distance within each coupled pair of weight vectors, [..., d]. Their mean is at least W1 in expectation.

    >>> coupling_costs(np.array([[0.0, 0.0]]), np.array([[3.0, 4.0]]))
    array([5.])
    """
    return np.linalg.norm(np.asarray(first, dtype=np.float64) - second, axis=-1)


def witness_means(centred: np.ndarray, side: np.ndarray) -> np.ndarray:
    """The means of `witness_terms` over the samples, for a witness [samples, columns] whose columns have mean 0.

    >>> witness_means(np.array([[2.0], [-2.0], [0.0]]), np.array([[True], [False], [False]]))
    array([3.])
    """
    size, members = len(side), side.sum(axis=0, dtype=np.int32)
    pairings = np.where((members > 0) & (members < size), members * (size - members), np.nan)
    return np.einsum("ij,ij->j", centred, side) * size / pairings


def witness_terms(witness: np.ndarray, side: np.ndarray) -> np.ndarray:
    """Terms [samples, ...] whose mean over samples is mean(witness | side) - mean(witness | not side).

    For a 1-Lipschitz witness that difference is at most W1 (Kantorovich duality). A column that lacks a side is NaN.

    >>> float(witness_terms(np.array([5.0, 1.0, 3.0]), np.array([True, False, False])).mean().round(9))
    3.0
    """
    with np.errstate(invalid="ignore"):
        weight = side / side.mean(axis=0) - ~side / (~side).mean(axis=0)
    return weight * (witness - witness.mean(axis=0))
