"""Information about the training set, from low-dimensional statistics pooled over all runs and pairs.

The coins are independent, so I(S_n;W) >= n * I(U; statistic) for any statistic of the weights. Every figure here
is therefore a lower estimate, with a ceiling of n log 2.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier

from gencallbacks._analyse.ensemble import Ensemble
from gencallbacks._analyse.gap import RULE_OF_THREE
from gencallbacks._analyse.quantities import measured, redrawn_coins, unavailable
from gencallbacks._estimators.counting import counting_terms
from gencallbacks._estimators.intervals import LEVEL, Estimate, mean_of_grid, p_value
from gencallbacks._estimators.knn import ranks, ross_sorted_terms
from gencallbacks._report import Quantity

_NEIGHBOURS = 20
_LOWER = "A lower estimate, which rises with `runs`. The interval is that of the estimate, not of the truth."

# A frozen statistic: given coins [runs, n], the estimator's terms [runs * n].
Channel = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Reading:
    """One statistic's information in nats for the whole training set, and the same under each redraw of the coins."""

    estimate: Estimate
    nulls: np.ndarray


@dataclass(frozen=True)
class Information:
    network: Quantity
    in_loss: Quantity
    layers: list[Quantity]


def information(ensemble: Ensemble, rng: np.random.Generator) -> Information:
    coins, probes = ensemble.coins, ensemble.stack("probes")
    # All statistics meet the same redraws, so that the null of a maximum is the maximum of the nulls.
    redraws = list(redrawn_coins(coins.shape, rng))
    differences = [] if probes is None else [_pair_difference(probe) for probe in np.moveaxis(probes, 1, 0)]
    layers = [[_read(channel, coins, redraws) for channel in _probe_channels(each, rng)] for each in differences]
    all_layers = [reading for readings in layers for reading in readings]
    loss = [_read(channel, coins, redraws) for channel in _loss_channels(ensemble.loss, rng)]
    combined = _read(_continuous(_combine(differences, ensemble.score, coins), rng), coins, redraws)
    unprobed = [unavailable("the reference run diverged, so nothing was probed.", "nats")] * len(ensemble.layers)
    return Information(
        network=_largest([combined, *loss, *all_layers], ensemble.n, f"I(S_n;W). {_LOWER}"),
        in_loss=_largest(loss, ensemble.n, "What the loss difference within a pair tells about its coin."),
        layers=[_layer(readings, all_layers, ensemble.n) for readings in layers] or unprobed,
    )


def information_in_loss(loss: np.ndarray, coins: np.ndarray, rng: np.random.Generator) -> Quantity:
    """I_loss alone, for losses [runs, n, 2]."""
    redraws = list(redrawn_coins(coins.shape, rng))
    return _largest([_read(channel, coins, redraws) for channel in _loss_channels(loss, rng)], coins.shape[1], "")


def _loss_channels(loss: np.ndarray, rng: np.random.Generator) -> list[Channel]:
    """The statistics of I_loss. A continuous loss gets a coarse count too, which is steadier on a weak signal."""
    difference = loss[..., 1] - loss[..., 0]
    size = np.abs(difference)
    sign = np.sign(difference).astype(np.int64) + 1
    if len(np.unique(size[size > 0])) <= 1:
        return [_discrete(sign)]
    quartile = np.searchsorted(np.quantile(size[size > 0], [0.25, 0.5, 0.75]), size)
    return [_continuous(difference, rng), _discrete(4 * sign + quartile)]


def _probe_channels(difference: np.ndarray, rng: np.random.Generator) -> list[Channel]:
    """Ross's estimate, and a count on quartiles. The count sees less, but with far less noise, as deep models need."""
    quartile = np.searchsorted(np.quantile(difference, [0.25, 0.5, 0.75]), difference)
    return [_continuous(difference, rng), _discrete(quartile)]


def _layer(readings: Sequence[Reading], all_layers: Sequence[Reading], n: int) -> Quantity:
    """The reading that proves the most, tested against all layers' nulls: else a deep model always has a winner."""
    return _largest([max(readings, key=lambda reading: reading.estimate.low)], n, _LOWER, rivals=all_layers)


def _read(channel: Channel, coins: np.ndarray, redraws: Sequence[np.ndarray]) -> Reading:
    n = coins.shape[1]
    nulls = np.array([n * channel(redraw).mean() for redraw in redraws])
    # The terms show how samples differ, but not the noise that neighbours share. The null shows that.
    return Reading(mean_of_grid(n * channel(coins).reshape(coins.shape), float(nulls.var())), nulls)


def _largest(readings: Sequence[Reading], n: int, note: str, rivals: Sequence[Reading] = ()) -> Quantity:
    """The best of several lower estimates. It must beat the best null among them and their rivals."""
    best = max((reading.estimate for reading in readings), key=lambda estimate: estimate.value)
    ceiling = float(n * np.log(2))
    # Even if no pair told anything, a few could have, and each holds up to log 2.
    high = max(min(RULE_OF_THREE * np.log(2), ceiling), *(reading.estimate.high for reading in readings))
    nulls = np.max([_standardised(reading)[1:] for reading in (*readings, *rivals)], axis=0)
    p = p_value(max(_standardised(reading)[0] for reading in readings), nulls)
    return measured(
        Estimate(best.value, best.low if p <= LEVEL else min(best.low, 0), max(best.value, min(high, ceiling))),
        "nats",
        note,
        nulls=np.max([reading.nulls for reading in readings], axis=0),
        p=p,
        ceiling=ceiling,
        noise_note="Not detectable with these runs, which does not mean that nothing is memorised.",
    )


def _standardised(reading: Reading) -> np.ndarray:
    """The estimate, then its nulls, on one scale: else Ross's wide null would drown a count's narrow one."""
    values = np.append(reading.estimate.value, reading.nulls)
    return (values - values.mean()) / values.std() if np.ptp(values) > 1e-9 else np.zeros_like(values)


def _pair_difference(score: np.ndarray) -> np.ndarray:
    """Centre and scale each example's score [runs, n, 2] across runs, and subtract within each pair."""
    # A swapped layer can overflow the reference; such an example tells nothing.
    score = np.where(np.isfinite(score).all(axis=0), score, 0.0)
    varies = np.ptp(score, axis=0) > 0
    standard = np.divide(score - score.mean(axis=0), score.std(axis=0), out=np.zeros_like(score), where=varies)
    return standard[..., 1] - standard[..., 0]


def _combine(differences: list[np.ndarray], score: np.ndarray, coins: np.ndarray) -> np.ndarray:
    """One number per run and pair: a classifier's guess at the coin, from a classifier that never saw that pair."""
    mean = np.broadcast_to(score.mean(axis=0), score.shape)
    features = np.dstack([*differences, _pair_difference(score), score, mean])
    fold = np.arange(coins.shape[1]) % 2 == 0
    guess = np.zeros(coins.shape)
    for held in (fold, ~fold):
        seen = coins[:, ~held].ravel()
        if held.any() and len(np.unique(seen)) == 2:
            classifier = HistGradientBoostingClassifier(max_iter=60, random_state=0)
            classifier.fit(features[:, ~held].reshape(len(seen), -1), seen)
            unseen = features[:, held].reshape(-1, features.shape[-1])
            guess[:, held] = classifier.decision_function(unseen).reshape(len(coins), -1)
    return guess


def _continuous(statistic: np.ndarray, rng: np.random.Generator) -> Channel:
    ranked = ranks(statistic.ravel(), rng)
    order = np.argsort(ranked)
    line, back = ranked[order], np.argsort(order)
    k = min(_NEIGHBOURS, max(1, statistic.size // 10))
    return lambda coins: ross_sorted_terms(coins.ravel()[order], line, k=k)[back]


def _discrete(statistic: np.ndarray) -> Channel:
    return lambda coins: counting_terms(coins.ravel(), statistic.ravel())
