"""How many members a statistic finds while it accuses only a small share of the others."""

import math
from typing import NamedTuple

import numpy as np
from scipy.stats import betabinom

from gencallbacks._estimators.intervals import LEVEL, Estimate

_DRAWS = 2000


class Hits(NamedTuple):
    """A true-positive rate with its interval, and the probability that chance alone finds as many."""

    rate: Estimate
    p: float


def threshold(others: np.ndarray, false_positives: float) -> float:
    """The value that a new example like the `others` passes with a probability of at most `false_positives`.

    >>> threshold(np.arange(199.0), 0.01)
    197.0
    """
    return float(np.sort(others)[-_accused(len(others), false_positives)])


def true_positives(members: np.ndarray, others: np.ndarray, false_positives: float, rng: np.random.Generator) -> Hits:
    """The share of the members that pass the `threshold`. Equal values are put in random order.

    The interval allows for both samples. It draws the false-positive rate that each of the highest `others` truly has,
    and the true-positive rate at each, and reads the curve through these points at `false_positives`.
    """
    values = np.concatenate([members, others])
    is_member = np.lexsort((rng.random(len(values)), -values)) < len(members)
    # For the highest of the others, the second highest and so on, the number of members above it.
    above = np.cumsum(is_member)[~is_member]
    accused = _accused(len(others), false_positives)
    counted = min(len(others), 2 * accused + 20)
    steps = np.diff(above[:counted], prepend=0, append=len(members))
    # Half a count at each end keeps the interval open where no member, or every one, was found.
    gained = rng.gamma(steps + 0.5 * np.isin(np.arange(counted + 1), (0, counted)), size=(_DRAWS, counted + 1))
    spent = rng.gamma([*[1] * counted, len(others) - counted + 1], size=(_DRAWS, counted + 1))
    true, false = (
        np.pad(each.cumsum(axis=1) / each.sum(axis=1)[:, None], ((0, 0), (1, 0))) for each in (gained, spent)
    )
    rates = [np.interp(false_positives, x, y) for x, y in zip(false, true, strict=True)]
    low, high = np.quantile(rates, [LEVEL / 2, 1 - LEVEL / 2])
    found = int(above[accused - 1])
    value, p = found / len(members), betabinom.sf(found - 1, len(members), accused, len(others) + 1 - accused)
    return Hits(Estimate(value, min(float(low), value), max(float(high), value)), float(p))


def _accused(others: int, false_positives: float) -> int:
    return max(math.floor(false_positives * (others + 1) + 1e-9), 1)
