"""Ross's (2014) nearest-neighbour estimator of the mutual information between a label and a continuous value.

It is psi(N) + mean(psi(k) - psi(N_label) - psi(m)), where m counts the samples of any label up to the k-th neighbour
with the same label. Samples whose label occurs once are left out.

Estimates are returned as they are, negative ones included: clamping would bias every mean and null upwards.
The `*_terms` functions return one term per sample, whose mean is the estimate; intervals are built from them.
"""

from collections.abc import Iterable
from itertools import islice

import numpy as np
from scipy.special import digamma

# Two doubled distances below this add up within a byte.
_HALF_BYTE = 128
# So many samples at once still fit into the processor's cache.
_BATCH = 2**17
# The share of the largest distance that puts equal ones in random order.
_JITTER = 1e-10


def ranks(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The ranks of values [N], with ties in random order.

    Each rank is jittered, since whole ranks would tie a sample's left and right neighbours.
    """
    ranked = np.empty(len(values))
    ranked[ascending(values, rng.permutation(len(values)))] = np.arange(len(values))
    return ranked + rng.uniform(-0.25, 0.25, len(values))


def ascending(values: np.ndarray, shuffle: np.ndarray) -> np.ndarray:
    """The indices that sort values [N], with ties in the order in which the permutation `shuffle` lists them.

    >>> ascending(np.array([5.0, 1.0, 5.0]), np.array([2, 1, 0])).tolist()
    [1, 2, 0]
    """
    shuffled = _finite(values)[shuffle]
    order = np.argsort(shuffled)
    # A stable sort takes several times as long as this second sort of whole numbers, which puts the ties in order.
    shuffled = shuffled[order]
    start = np.zeros(len(order), dtype=np.int64)
    np.cumsum(shuffled[1:] != shuffled[:-1], out=start[1:])
    start *= len(order)
    return shuffle[np.sort(start + order) - start]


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

    Positions stand in for the values, so all arithmetic is on integers.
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
        inside = _count_within(reach, own, size)
        table = digamma(size) + digamma(k) - digamma(len(own)) - digamma(np.arange(inside.max() + 1).clip(1))
        terms[side] = table.take(inside)
    return terms


def ross_coin_means(draws: Iterable[np.ndarray], size: int, *, k: int) -> np.ndarray:
    """The mean of `ross_coin_terms` for each of many draws of booleans [size].

    Under fair coins neighbours are near, so their distances fit into bytes, which is several times faster. A draw in
    which they do not is estimated in the plain way.
    """
    draws, means = iter(draws), []
    while batch := list(islice(draws, max(_BATCH // size, 1))):
        for coins, mean in zip(batch, _means_in_bytes(batch, k), strict=True):
            means.append(ross_coin_terms(coins, k=k).mean() if np.isnan(mean) else mean)
    return np.array(means)


def ross_distance_terms(labels: np.ndarray, distance: np.ndarray, *, k: int, rng: np.random.Generator) -> np.ndarray:
    """Ross's terms from a distance matrix [N, N]. Equal distances are put in random order."""
    _check_lengths(labels, distance)
    usable, members = _classes(labels, k)
    distance = _finite(distance).copy() if usable.all() else _finite(distance)[np.ix_(usable, usable)]
    terms = np.empty(len(distance))
    if len(distance):
        distance += _JITTER * (distance.max() or 1.0) * rng.random(distance.shape)
    np.fill_diagonal(distance, np.inf)
    for member in members:
        rows, own_k = distance[member], min(k, len(member) - 1)
        radius = np.partition(rows[:, member], own_k - 1, axis=1)[:, [own_k - 1]]
        terms[member] = digamma(own_k) - digamma(len(member)) - digamma((rows <= radius).sum(axis=1))
    return _fill_left_out(terms + digamma(len(distance)), usable)


def ross_distance_nulls(
    labels: np.ndarray, distance: np.ndarray, count: int, *, k: int, rng: np.random.Generator
) -> np.ndarray:
    """The means of `ross_distance_terms` for `count` shuffles of the labels, some of which must occur twice."""
    _, labels, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    size, means = int(sizes[sizes > 1].sum()), []
    step = max(_BATCH // size**2, 1)
    for start in range(0, count, step):
        draws = [(rng.permutation(labels), rng.random((size, size))) for _ in range(min(step, count - start))]
        shuffled, jitter = map(np.array, zip(*draws, strict=True))
        usable = np.nonzero(sizes[shuffled] > 1)[1].reshape(-1, size)
        own, apart = np.take_along_axis(shuffled, usable, 1), _finite(distance)[usable[:, :, None], usable[:, None]]
        largest = apart.max(axis=(1, 2), keepdims=True)
        apart += _JITTER * np.where(largest > 0, largest, 1.0) * jitter
        apart[:, np.arange(size), np.arange(size)] = np.inf
        own_k, alike = np.minimum(k, sizes[own] - 1), np.sort(np.where(own[:, :, None] == own[:, None], apart, np.inf))
        inside = (apart <= np.take_along_axis(alike, own_k[..., None] - 1, 2)).sum(axis=2)
        means.append((digamma(own_k) - digamma(sizes[own]) - digamma(inside) + digamma(size)).mean(axis=1))
    return np.concatenate(means)


def distances(points: np.ndarray) -> np.ndarray:
    """Euclidean distances between the rows of [N, d]."""
    # Moving the origin into the cloud keeps the expanded square from cancelling, and a constant cloud exactly 0.
    centred = np.asarray(points, dtype=np.float64) - points[0]
    gram = centred @ centred.T
    square = np.diag(gram).copy()
    gram *= -2
    gram += np.add.outer(square, square)
    return np.sqrt(np.maximum(gram, 0, out=gram), out=gram)


def _means_in_bytes(draws: list[np.ndarray], k: int) -> np.ndarray:
    """Ross's estimate for each draw, or NaN if some sample's k-th neighbour is too far away for a byte."""
    size = len(draws[0])
    # Both sides of all draws lie on one line, too far apart to be each other's neighbours.
    line = np.zeros((len(draws), 2, size + _HALF_BYTE), dtype=bool)
    line[:, 0, :size] = draws
    np.logical_not(line[:, 0, :size], out=line[:, 1, :size])
    own = np.flatnonzero(line)
    starts = np.searchsorted(own, np.arange(2 * len(draws) + 1) * line.shape[-1])
    members = np.diff(starts)
    if members.min() <= k:
        return np.full(len(draws), np.nan)
    reach = _reach_in_bytes(own, k)
    inside = reach - np.uint8(1)
    at_ends = np.clip(starts[:, None] + np.arange(-_HALF_BYTE // 2, _HALF_BYTE // 2), 0, len(own) - 1)
    near = at_ends[reach[at_ends] < _HALF_BYTE]
    inside[near] = _count_within(reach[near], own[near] % line.shape[-1], size)
    table = np.full(256, np.nan)
    table[1 : _HALF_BYTE - 1] = digamma(np.arange(1, _HALF_BYTE - 1))
    sums = np.add.reduceat(table.take(inside), starts[:-1]) + members * digamma(members)
    return digamma(size) + digamma(k) - sums.reshape(-1, 2).sum(axis=1) / size


def _reach_in_bytes(own: np.ndarray, k: int) -> np.ndarray:
    """The doubled distance from each position to its k-th neighbour. One that is not below 128 may be any such number.

    A window of k + 1 positions reaches to the farther of its ends. Bytes wrap around, so the way to the left end is
    right in any window that is short enough, and in the others it is that or the rest of 255 which is too long.
    """
    reach = np.full(len(own), 255, dtype=np.uint8)
    for first in range(0, len(own) - k, _BATCH):
        part, so_far = own[first : first + _BATCH + k], reach[first : first + _BATCH + k]
        twice, windows = part.astype(np.uint8) * np.uint8(2), len(part) - k
        span = part[k:] - part[:windows]
        width = span.astype(np.uint8) * np.uint8(2) + np.uint8(1)
        width[span >= _HALF_BYTE] = 255
        left, right = np.empty_like(width), np.empty_like(width)
        for place in range(k + 1):
            members = slice(place, place + windows)
            np.subtract(twice[members], twice[:windows], out=left)
            np.maximum(left, np.subtract(width, left, out=right), out=left)
            np.minimum(so_far[members], left, out=so_far[members])
    return reach


def _count_within(reach: np.ndarray, own: np.ndarray, size: int) -> np.ndarray:
    """How many of the positions 0 to size - 1 lie within each doubled distance, the centre left out."""
    return np.minimum(reach >> 1, own) + np.minimum((reach - 1) >> 1, size - 1 - own)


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
