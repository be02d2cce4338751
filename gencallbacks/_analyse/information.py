"""Information about the training set, from low-dimensional statistics pooled over all runs and pairs.

A pair's coin U says which of its two examples a run trained on. The coins are independent, so the information
I(S_n;W) between the training set and the weights is at least n * I(U; statistic), for any statistic of the weights.
Every quantity here is therefore a lower estimate, with a ceiling of n log 2.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gencallbacks._analyse.guesses import guessed_coins, pair_difference
from gencallbacks._analyse.quantities import measured, unavailable
from gencallbacks._analyse.runs import Runs
from gencallbacks._estimators import intervals
from gencallbacks._estimators.counting import bins_of, counting_means, counting_terms, ones_by_value
from gencallbacks._estimators.intervals import LEVEL, NULLS, Estimate, p_value, rule_of_three
from gencallbacks._estimators.knn import ascending, ross_coin_means, ross_coin_terms
from gencallbacks._estimators.redraws import Redraws
from gencallbacks._report import Quantity

_NEIGHBOURS = 20
_NOT_DETECTABLE = "Not detectable with these runs, which does not mean that nothing is memorised."
LOWER = "A lower estimate, which rises with `runs`. The interval is that of the estimate, not of the truth."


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
    pairs: int


MIEstimates = Sequence[MIEstimate]


@dataclass(frozen=True)
class Information:
    """The information in nats in the whole network, in the losses alone, and in each layer.

    `probes` are the estimates behind `layers`, if those were probed, and `test` has the redraws that they met.
    """

    network: Quantity
    in_loss: Quantity
    layers: list[Quantity]
    probes: Sequence[MIEstimates]
    test: "NullTest"


def information(runs: Runs, rng: np.random.Generator, nulls: int = NULLS) -> Information:
    """The information about the training set in the whole network, in its losses and in each layer."""
    coins, n = runs.coins, runs.n
    # All statistics meet the same redraws, so that the null of a maximum is the maximum of the nulls.
    test = NullTest(coins, Redraws.draw(coins.shape, rng, nulls), n)
    # One layer at a time: the probes of all layers in float64 would be large.
    probed = range(len(runs.layers)) if runs.has("probes") else ()
    differences = [pair_difference(runs.of_layer("probes", index)) for index in probed]
    layers = [test.estimate(_probe_statistics(each, rng), each.shape[1]) for each in differences]
    all_layers = [each for found in layers for each in found]
    loss = test.estimate(_loss_statistics(runs.loss, rng))
    combined = test.estimate([by_neighbours(guessed_coins(differences, runs.stack("score"), coins), rng)])
    why_unprobed = runs.failure("probes") or "the reference run diverged, so nothing was probed."
    unprobed = [unavailable(why_unprobed, "nats")] * len(runs.layers)
    # The largest of many weak estimates is just the luckiest. So besides the loss's, only one may be reported.
    candidates = [highest_lower_end([*combined, *all_layers, *loss]), *loss]
    return Information(
        network=largest_of([*combined, *loss, *all_layers], n, f"I(S_n;W). {LOWER}", candidates=candidates),
        in_loss=largest_of(loss, n, "What the loss difference within a pair tells about its coin."),
        layers=[_layer(found, all_layers, n) for found in layers] or unprobed,
        probes=layers,
        test=test,
    )


def information_in_loss(loss: np.ndarray, coins: np.ndarray, rng: np.random.Generator) -> Quantity:
    """The information about the training set in losses [runs, n, 2] alone, I_loss."""
    test = NullTest(coins, Redraws.draw(coins.shape, rng), coins.shape[1])
    return largest_of(test.estimate(_loss_statistics(loss, rng)), coins.shape[1], "")


def counted_information(values: list[np.ndarray], coins: np.ndarray, redraws: Redraws) -> Quantity:
    """The plug-in estimate of n I(U; X) for a discrete X, tested against the `redraws` of the coins.

    With one array [runs, n] in `values`, X describes a pair and U is its coin. With two, one for each member of the
    pairs, X describes one example and U says whether that example was trained on.
    """
    return largest_of(NullTest(coins, redraws, coins.shape[1]).estimate([_by_counting(*values)]), coins.shape[1], "")


@dataclass(frozen=True)
class NullTest:
    """Estimates a statistic's information on the true coins, and on redrawn ones to see what chance gives.

    `n` is the size of a training set, of which the coins may cover only the first pairs.
    """

    coins: np.ndarray
    redraws: Redraws
    n: int

    def of_runs(self, rows: list[int]) -> "NullTest":
        """The same test on some of the runs."""
        return NullTest(self.coins[rows], self.redraws.part(runs=rows), self.n)

    def estimate(self, statistics: Sequence[Statistic], pairs: int | None = None) -> list[MIEstimate]:
        coins, found = self.coins[:, :pairs], []
        for statistic in statistics:
            nulls = self.n * statistic.nulls(self.redraws.part(pairs=slice(pairs)))
            # The terms show how samples differ, but not the noise that neighbours share. The null shows that.
            estimate = intervals.mean_of_grid(self.n * statistic.terms(coins).reshape(coins.shape), float(nulls.var()))
            found.append(MIEstimate(estimate, nulls, coins.shape[1]))
        return found


def _loss_statistics(loss: np.ndarray, rng: np.random.Generator) -> list[Statistic]:
    """The statistics of I_loss. A continuous loss gets a coarse count too, which is steadier on a weak signal."""
    difference = loss[..., 1] - loss[..., 0]
    size, sign = np.abs(difference), np.sign(difference).astype(np.int8) + 1
    if not (positive := size[size > 0]).size or positive.min() == positive.max():
        return [_by_counting(sign)]
    quartile = bins_of(size, np.quantile(positive, [0.25, 0.5, 0.75]))
    return [by_neighbours(difference, rng), _by_counting(4 * sign + quartile)]


def _probe_statistics(difference: np.ndarray, rng: np.random.Generator) -> list[Statistic]:
    """A layer's two statistics: the probes' difference within each pair, and the quartile of that difference.

    Counting quartiles sees less than Ross's estimator, but with far less noise, which deep models need.
    """
    return [by_neighbours(difference, rng), by_quantile(difference, 4)]


def _layer(found: MIEstimates, all_layers: MIEstimates, n: int) -> Quantity:
    """One layer's information.

    Its p-value uses the maximum null over all layers, which corrects for multiple tests.
    """
    return largest_of([highest_lower_end(found)], n, LOWER, family=all_layers)


def highest_lower_end(found: MIEstimates) -> MIEstimate:
    return max(found, key=lambda each: each.estimate.low)


def largest_of(
    found: MIEstimates, n: int, note: str, family: MIEstimates = (), candidates: MIEstimates = ()
) -> Quantity:
    """The largest of several lower estimates of one information, as a quantity.

    If there are `candidates`, the value is taken from those only. It is noise unless some estimate beats the largest
    null of all that were `found` and of the `family`, the estimates that are tested beside them, and some candidate's
    interval is clear of 0.
    """
    candidates = candidates or found
    # Each is a lower estimate of the same information, so the lower end of any of them holds for the largest too.
    value, low = max(each.estimate.value for each in candidates), highest_lower_end(candidates).estimate.low
    ceiling = float(n * np.log(2))
    # Even if no pair told anything, a few could have, and each holds up to log 2.
    unseen = ceiling * rule_of_three(max(each.pairs for each in found))
    high = max(unseen, *(each.estimate.high for each in found))
    nulls = np.max([_standardised(each)[1:] for each in (*found, *family)], axis=0)
    p = p_value(max(_standardised(each)[0] for each in found), nulls)
    estimate = Estimate(value, low if p <= LEVEL else min(low, 0), max(value, min(high, ceiling)))
    largest_nulls = np.max([each.nulls for each in candidates], axis=0)
    return measured(estimate, "nats", note, nulls=largest_nulls, p=p, ceiling=ceiling, noise_note=_NOT_DETECTABLE)


def _standardised(found: MIEstimate) -> np.ndarray:
    """The estimate followed by its nulls, scaled to unit variance.

    Without a common scale, the wide null of Ross's estimator would drown the narrow one of a count.
    """
    values = np.append(found.estimate.value, found.nulls)
    return (values - values.mean()) / values.std() if np.ptp(values) > 1e-9 else np.zeros_like(values)


def by_neighbours(values: np.ndarray, rng: np.random.Generator) -> Statistic:
    """Continuous values [runs, n] with Ross's nearest-neighbour estimator, on their ranks."""
    order, k = ascending(values.ravel(), rng.permutation(values.size)), min(_NEIGHBOURS, max(1, values.size // 10))
    # The numbers that would jitter the ranks. They leave the order alone, but every later draw depends on them.
    rng.random(values.size)

    def terms(coins: np.ndarray) -> np.ndarray:
        found = np.empty(len(order))
        found[order] = ross_coin_terms(coins.ravel().take(order), k=k)
        return found

    return Statistic(terms, lambda redraws: ross_coin_means(redraws.take(order), len(order), k=k))


def by_quantile(values: np.ndarray, bins: int) -> Statistic:
    """Continuous values [runs, n] with the plug-in estimator, on bins that are equally full."""
    return _by_counting(bins_of(values, np.quantile(np.sort(values, axis=None), np.arange(1, bins) / bins)))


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
