"""I(M; t): what a statistic t tells about whether an example was trained on, M, at each level of the cascade."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import xlogy

from gencallbacks._estimators.intervals import LEVEL, Estimate, mean_of_grid
from gencallbacks._estimators.knn import ascending, ross_coin_means, ross_coin_terms

NEIGHBOURS = 20
_NULL_DRAWS = 64
# A gap shows information too. Its test is the stricter one, so that the two together stay within the 5%.
_MARGINS_OF_A_CLEAR_GAP = 1.25


@dataclass(frozen=True)
class Level:
    """The information at one level, in nats per example.

    Attributes:
        estimate: Ross's kNN estimate. It is never below that of a level nearer to the outputs, or that in the loss.
        out_of_fold: What the log odds gain over guessing. Whatever they are, it is at most the information.
        detected: Whether that gain is clearly above 0 here or nearer to the outputs, or else the gap is.
        terms: The gain's terms, [runs, pairs].
        noise: The variance that neighbours add to `estimate`, which the terms do not show.
    """

    estimate: Estimate
    out_of_fold: Estimate
    detected: bool
    terms: np.ndarray
    noise: float


def levels(odds: Sequence[np.ndarray], member: np.ndarray, floor: Estimate, rng: np.random.Generator) -> list[Level]:
    """The information in each of the log odds [runs, 2 * pairs], which go from the outputs back.

    `floor` is what `in_bounded_loss` gives. Each run is estimated on its own: other runs' features hold its coins, so
    among the rows of all runs, neighbours could share a coin that no statistic knows.
    """
    runs, size = member.shape
    k, ties = min(NEIGHBOURS, max(size // 8, 1)), rng.permutation(size)
    halves = (rng.permutation(size) % 2 == 0 for _ in range(_NULL_DRAWS))
    noise = float(ross_coin_means(halves, size, k=k).var(ddof=1)) / runs
    found: list[Level] = []
    best, detected = floor, floor.low > 0
    for each in odds:
        terms = gain_terms(each, member).reshape(runs, -1, 2).mean(axis=2)
        gain, wider = mean_of_grid(terms), mean_of_grid(terms, noise)
        value = float(np.mean([_ross(t, m, k, ties) for t, m in zip(each, member, strict=True)]))
        margin = wider.high - wider.value
        # Levels are many, and a stage that has learnt next to nothing has next to no spread.
        clear = mean_of_grid(terms, level=LEVEL / 2).low > 1 / terms.size
        knn = Estimate(value, max(value - margin, gain.low), value + margin)
        best, detected = _higher(best, knn), detected or clear
        found.append(Level(best, gain, detected, terms, noise))
    return [each if each.detected else replace(each, estimate=each.estimate._replace(low=0.0)) for each in found]


def gain_terms(odds: np.ndarray, member: np.ndarray) -> np.ndarray:
    """log 2 less the log loss of each of the log odds.

    >>> gain_terms(np.array([0.0, 50.0]), np.array([True, True])).round(3).tolist()
    [0.0, 0.693]
    """
    return np.log(2) - np.logaddexp(0, np.where(member, -1.0, 1.0) * odds)


def in_bounded_loss(train: float, gap: Estimate) -> Estimate:
    """The least information in a loss in [0, 1] with this mean on training examples, and this gap.

    For the 0-1 error it is exact. It is at least gap^2 / 2, so a bound on it cannot fall below the gap.

    >>> round(in_bounded_loss(0.0, Estimate(1.0, 1.0, 1.0)).value, 4)
    0.6931
    """

    def entropy(share: float) -> float:
        return -float(xlogy(share, share) + xlogy(1 - share, 1 - share))

    def nats(difference: float) -> float:
        low = min(max(train, 0.0), 1 - min(max(difference, 0.0), 1.0))
        high = min(low + max(difference, 0.0), 1.0)
        return max(entropy((low + high) / 2) - (entropy(low) + entropy(high)) / 2, 0.0)

    is_clear = gap.value > _MARGINS_OF_A_CLEAR_GAP * (gap.value - gap.low)
    return Estimate(nats(gap.value), nats(gap.low) if is_clear else 0.0, nats(gap.high))


def share_kept(after: Level, before: Level) -> Estimate:
    """The ratio of two levels' informations, which is at most 1. Where neither has any, nothing is lost."""
    if before.estimate.value <= 0:
        return Estimate(1.0, 0.0, 1.0)
    ratio = after.estimate.value / before.estimate.value
    spread = mean_of_grid(after.terms - ratio * before.terms, after.noise + ratio**2 * before.noise)
    margin = (spread.high - spread.value) / before.estimate.value
    return Estimate(ratio, max(ratio - margin, 0.0), min(ratio + margin, 1.0))


def _ross(statistic: np.ndarray, member: np.ndarray, k: int, ties: np.ndarray) -> float:
    """Ross's estimate on the statistic's ranks. A constant tells nothing, so it gets no noise either."""
    return float(ross_coin_terms(member[ascending(statistic, ties)], k=k).mean()) if np.ptp(statistic) else 0.0


def _higher(first: Estimate, second: Estimate) -> Estimate:
    """The larger of two lower estimates of one information. The lower end of either holds for it."""
    low = max(first.low, second.low)
    value = max(first.value, second.value, low)
    return Estimate(value, low, min(max(first.high, second.high, value), max(value, np.log(2))))
