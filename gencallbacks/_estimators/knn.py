"""Ross's (2014) nearest-neighbour estimator of the mutual information between a label and a continuous value.

It is psi(N) + mean(psi(k) - psi(N_label) - psi(m)), where m counts the samples of any label up to the k-th neighbour
with the same label. Samples whose label occurs once are left out.

Estimates are returned as they are, negative ones included: clamping would bias every mean and null upwards.
The `*_terms` functions return one term per sample, whose mean is the estimate; intervals are built from them.
"""

import numpy as np
from scipy.special import digamma


def ranks(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The ranks of values [N], with ties in random order.

    Each rank is jittered, since whole ranks would tie a sample's left and right neighbours.
    """
    values = _finite(values)
    shuffle = rng.permutation(len(values))
    ranked = np.empty(len(values))
    ranked[shuffle[np.argsort(values[shuffle], kind="stable")]] = np.arange(len(values))
    return ranked + rng.uniform(-0.25, 0.25, len(values))


def ross_sorted_terms(labels: np.ndarray, values: np.ndarray, *, k: int) -> np.ndarray:
    """Ross's terms for ascending, distinct values [N], without a tree."""
    usable, members = _classes(labels, k)
    line = values[usable]
    terms = np.empty(len(line))
    for member in members:
        own, own_k = line[member], min(k, len(member) - 1)
        inside = _count_nearer(line, own, _kth_distance(own, own_k))
        terms[member] = digamma(own_k) - digamma(len(own)) - digamma(np.arange(1, inside.max() + 1))[inside - 1]
    return _fill_left_out(terms + digamma(len(line)), usable)


def ross_coin_terms(coins: np.ndarray, *, k: int) -> np.ndarray:
    """Ross's terms for binary labels [N] that are listed in the order of their values.

    Positions stand in for the values, so all arithmetic is on integers, which makes the many nulls fast.
    Of two neighbours at the same distance the left one is nearer: its distance counts as 2d, the right one's as 2d + 1.
    """
    size, sides = len(coins), [np.flatnonzero(coins == side) for side in (0, 1)]
    if min(map(len, sides)) <= k:
        return ross_sorted_terms(coins, np.arange(size) * (1 + np.arange(size) / (4 * size**2)), k=k)
    terms = np.empty(size)
    for side in sides:
        own, far = side.astype(np.int32), np.full(k, 2**29, dtype=np.int32)
        twice, padded = 2 * own, np.concatenate([-far, 2 * own, far])
        reach, left, right, before = np.full_like(own, 2**30), np.empty_like(own), np.empty_like(own), twice - 1
        for start in range(k + 1):
            np.subtract(twice, padded[start : start + len(own)], out=left)
            np.subtract(padded[start + k : start + k + len(own)], before, out=right)
            np.minimum(reach, np.maximum(left, right, out=left), out=reach)
        inside = np.minimum(reach >> 1, own) + np.minimum((reach - 1) >> 1, size - 1 - own)
        table = digamma(size) + digamma(k) - digamma(len(own)) - digamma(np.arange(inside.max() + 1).clip(1))
        terms[side] = table.take(inside)
    return terms


def ross_distance_terms(labels: np.ndarray, distance: np.ndarray, *, k: int, rng: np.random.Generator) -> np.ndarray:
    """Ross's terms from a distance matrix [N, N]. Equal distances are put in random order."""
    _check_lengths(labels, distance)
    usable, members = _classes(labels, k)
    distance = _finite(distance).copy() if usable.all() else _finite(distance)[np.ix_(usable, usable)]
    terms = np.empty(len(distance))
    if len(distance):
        distance += 1e-10 * (distance.max() or 1.0) * rng.random(distance.shape)
    np.fill_diagonal(distance, np.inf)
    for member in members:
        rows, own_k = distance[member], min(k, len(member) - 1)
        radius = np.partition(rows[:, member], own_k - 1, axis=1)[:, [own_k - 1]]
        terms[member] = digamma(own_k) - digamma(len(member)) - digamma((rows <= radius).sum(axis=1))
    return _fill_left_out(terms + digamma(len(distance)), usable)


def distances(points: np.ndarray) -> np.ndarray:
    """Euclidean distances between the rows of [N, d]."""
    # Moving the origin into the cloud keeps the expanded square from cancelling, and a constant cloud exactly 0.
    centred = np.asarray(points, dtype=np.float64) - points[0]
    gram = centred @ centred.T
    square = np.diag(gram).copy()
    gram *= -2
    gram += np.add.outer(square, square)
    return np.sqrt(np.maximum(gram, 0, out=gram), out=gram)


def _classes(labels: np.ndarray, k: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """Which samples have a neighbour with their label, and each label's positions among those."""
    if k < 1:
        raise ValueError(f"`k` must be at least 1, not {k}.")
    labels = np.asarray(labels)
    names, counts = np.unique(labels, return_counts=True)
    usable = ~np.isin(labels, names[counts < 2])
    kept = labels[usable]
    return usable, [np.flatnonzero(kept == name) for name in names[counts > 1]]


def _fill_left_out(terms: np.ndarray, usable: np.ndarray) -> np.ndarray:
    """One term per sample: those left out get the mean, which keeps the estimate as it is."""
    full = np.full(len(usable), terms.mean() if len(terms) else 0.0)
    full[usable] = terms
    return full


def _kth_distance(line: np.ndarray, k: int) -> np.ndarray:
    """The distance from each point of a sorted line to its k-th nearest neighbour.

    The neighbours form a window. It moves one place to the right once the point passes the midpoint between the
    window's first member and the next one outside it.
    """
    start = np.searchsorted(line[: -k - 1] + line[k + 1 :], 2 * line)
    return np.maximum(line - line[start], line[start + k] - line)


def _count_nearer(line: np.ndarray, centres: np.ndarray, radius: np.ndarray) -> np.ndarray:
    """How many points of the line are strictly within each radius, the centre included."""
    padded = np.concatenate([[-np.inf], line, [np.inf]])
    first = np.searchsorted(padded, centres - radius, side="left")
    last = np.searchsorted(padded, centres + radius, side="right") - 1
    # centre +- radius is rounded, so the point on the rim is judged by its own distance.
    first += centres - padded[first] >= radius
    last -= padded[last] - centres >= radius
    return np.maximum(last - first + 1, 1)


def _finite(values: np.ndarray) -> np.ndarray:
    values = np.asarray(values, dtype=np.float64)
    if not np.isfinite(values).all():
        raise ValueError("The samples hold NaN or infinity, which have no neighbours. Remove them first.")
    return values


def _check_lengths(first: np.ndarray, second: np.ndarray) -> None:
    if len(first) != len(second):
        raise ValueError(f"The two variables need one sample each per row, but have {len(first)} and {len(second)}.")
