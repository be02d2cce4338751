"""The information about the training set in a pair's losses or predictions, pooled over all runs and pairs.

A pair's coin U says which of its two examples a run trained on. The bounds for comparison rest on n * I(U; statistic)
for such statistics. The information in the weights is in `chain.py`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gencallbacks._analyse.quantities import measured
from gencallbacks._estimators import intervals
from gencallbacks._estimators.counting import bins_of, counting_means, counting_terms, ones_by_value
from gencallbacks._estimators.intervals import LEVEL, Estimate, p_value, rule_of_three
from gencallbacks._estimators.knn import ascending, ross_coin_means, ross_coin_terms
from gencallbacks._estimators.membership import NEIGHBOURS
from gencallbacks._estimators.redraws import Redraws
from gencallbacks._report.quantity import Quantity

NOT_DETECTABLE = "Not detectable with these runs, which does not mean that nothing is memorised."


@dataclass(frozen=True)
class Statistic:
    """One number per run and pair, with its estimator.

    Attributes:
        terms: Given coins [runs, n], the terms [runs * n] whose mean is what the number tells about its coin.
        nulls: That mean for each redraw of the coins.
    """

    terms: Callable[[np.ndarray], np.ndarray]
    nulls: Callable[[Redraws], np.ndarray]


@dataclass(frozen=True)
class MIEstimate:
    """One statistic's information in nats for the whole training set, and the same under each redraw of the coins."""

    estimate: Estimate
    nulls: np.ndarray


def information_in_loss(loss: np.ndarray, coins: np.ndarray, n: int, rng: np.random.Generator, nulls: int) -> Quantity:
    """I_loss, from the losses [runs, pairs, 2] of the first pairs of n. `nulls` is how often the coins are redrawn."""
    redraws = Redraws.draw(coins.shape, rng, nulls)
    found = [_estimate(statistic, coins, redraws, n) for statistic in _loss_statistics(loss, rng)]
    return _largest_of(found, n, coins.shape[1], "What the loss difference within a pair tells about its coin.")


def counted_information(values: list[np.ndarray], coins: np.ndarray, redraws: Redraws) -> Quantity:
    """The plug-in estimate of n I(U; X) for a discrete X, tested against the `redraws` of the coins.

    With one array [runs, n] in `values`, X describes a pair and U is its coin. With two, one for each member of the
    pairs, X describes one example and U says whether that example was trained on.
    """
    n = coins.shape[1]
    return _largest_of([_estimate(_by_counting(*values), coins, redraws, n)], n, n, "")


def _estimate(statistic: Statistic, coins: np.ndarray, redraws: Redraws, n: int) -> MIEstimate:
    """A statistic's information on the true coins, and on redrawn ones to see what chance gives."""
    nulls = n * statistic.nulls(redraws)
    # The terms show how samples differ, but not the noise that neighbours share. The null shows that.
    estimate = intervals.mean_of_grid(n * statistic.terms(coins).reshape(coins.shape), float(nulls.var()))
    return MIEstimate(estimate, nulls)


def _loss_statistics(loss: np.ndarray, rng: np.random.Generator) -> list[Statistic]:
    """The statistics of I_loss. A continuous loss gets a coarse count too, which is steadier on a weak signal."""
    difference = loss[..., 1] - loss[..., 0]
    size, sign = np.abs(difference), np.sign(difference).astype(np.int8) + 1
    positive = size[size > 0]
    if not positive.size or positive.min() == positive.max():
        return [_by_counting(sign)]
    quartile = bins_of(size, np.quantile(positive, [0.25, 0.5, 0.75]))
    return [_by_neighbours(difference, rng), _by_counting(4 * sign + quartile)]


def _largest_of(found: Sequence[MIEstimate], n: int, pairs: int, note: str) -> Quantity:
    """The largest of several lower estimates of one information, which were made on so many pairs.

    It is noise unless one of them beats the largest null of all, and the interval of one is clear of 0.
    """
    # Each is a lower estimate of the same information, so the lower end of any of them holds for the largest too.
    value, low, high = map(max, zip(*(each.estimate for each in found), strict=True))
    ceiling = float(n * np.log(2))
    # Even if no pair told anything, a few could have, and each holds up to log 2.
    high = max(high, ceiling * rule_of_three(pairs))
    nulls = np.max([_standardised(each)[1:] for each in found], axis=0)
    p = p_value(max(_standardised(each)[0] for each in found), nulls)
    estimate = Estimate(value, low if p <= LEVEL else min(low, 0), max(value, min(high, ceiling)))
    largest_nulls = np.max([each.nulls for each in found], axis=0)
    return measured(estimate, "nats", note, nulls=largest_nulls, p=p, ceiling=ceiling, noise_note=NOT_DETECTABLE)


def _standardised(found: MIEstimate) -> np.ndarray:
    """The estimate followed by its nulls, scaled to unit variance.

    Without a common scale, the wide null of Ross's estimator would drown the narrow one of a count.
    """
    values = np.append(found.estimate.value, found.nulls)
    return (values - values.mean()) / values.std() if np.ptp(values) > 1e-9 else np.zeros_like(values)


def _by_neighbours(values: np.ndarray, rng: np.random.Generator) -> Statistic:
    """Continuous values [runs, n] with Ross's nearest-neighbour estimator, on their ranks."""
    order, k = ascending(values.ravel(), rng.permutation(values.size)), min(NEIGHBOURS, max(1, values.size // 10))

    def terms(coins: np.ndarray) -> np.ndarray:
        found = np.empty(len(order))
        found[order] = ross_coin_terms(coins.ravel().take(order), k=k)
        return found

    return Statistic(terms, lambda redraws: ross_coin_means(redraws.take(order), len(order), k=k))


def _by_counting(*values: np.ndarray) -> Statistic:
    """Whole numbers [runs, n] with the plug-in estimator. A second array counts against the opposite of the coins."""
    size = 1 + max(int(each.max()) for each in values)

    def terms(coins: np.ndarray) -> np.ndarray:
        sides = np.stack([coins, 1 - coins][: len(values)])
        return counting_terms(sides.ravel(), np.ravel(values)).reshape(len(values), -1).mean(axis=0)

    def nulls(redraws: Redraws) -> np.ndarray:
        totals = [np.bincount(each.ravel(), minlength=size) for each in values]
        ones = ones_by_value(values[0], redraws, size)
        if len(values) > 1:
            ones += totals[1] - ones_by_value(values[1], redraws, size)
        return counting_means(ones, np.sum(totals, axis=0))

    return Statistic(terms, nulls)
