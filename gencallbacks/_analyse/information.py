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
from gencallbacks._analyse.quantities import NULLS, measured, redrawn_coins, unavailable
from gencallbacks._estimators.counting import counting_terms
from gencallbacks._estimators.intervals import LEVEL, Estimate, mean_of_grid, p_value
from gencallbacks._estimators.knn import ranks, ross_coin_terms
from gencallbacks._report import Quantity

_NEIGHBOURS = 20
# Only the order of the guesses is used, and more or larger trees do not improve it.
_TREES = {"max_iter": 20, "learning_rate": 0.3, "max_leaf_nodes": 12}
_LOWER = "A lower estimate, which rises with `runs`. The interval is that of the estimate, not of the truth."

# A frozen statistic: given coins [runs, n], the estimator's terms [runs * n].
Channel = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Reading:
    """One statistic's information in nats for the whole training set, and the same under each redraw of the coins."""

    estimate: Estimate
    nulls: np.ndarray
    pairs: int


@dataclass(frozen=True)
class Information:
    network: Quantity
    in_loss: Quantity
    layers: list[Quantity]


def information(ensemble: Ensemble, rng: np.random.Generator, nulls: int = NULLS) -> Information:
    coins, n = ensemble.coins, ensemble.n
    # All statistics meet the same redraws, so that the null of a maximum is the maximum of the nulls.
    trials = _Trials(coins, list(redrawn_coins(coins.shape, rng, nulls)), n)
    differences = [_pair_difference(probe) for probe in ensemble.probes()]
    layers = [trials.read(_probe_channels(each, rng), each.shape[1]) for each in differences]
    all_layers = [reading for readings in layers for reading in readings]
    loss = trials.read(_loss_channels(ensemble.loss, rng))
    combined = trials.read([_continuous(_combine(differences, ensemble.score, coins), rng)])
    unprobed = [unavailable("the reference run diverged, so nothing was probed.", "nats")] * len(ensemble.layers)
    # Among many weak readings the largest is the luckiest, so of all but the loss's only the surest is a candidate.
    candidates = [_surest([*combined, *all_layers, *loss]), *loss]
    return Information(
        network=_largest([*combined, *loss, *all_layers], n, f"I(S_n;W). {_LOWER}", candidates=candidates),
        in_loss=_largest(loss, n, "What the loss difference within a pair tells about its coin."),
        layers=[_layer(readings, all_layers, n) for readings in layers] or unprobed,
    )


def information_in_loss(loss: np.ndarray, coins: np.ndarray, rng: np.random.Generator) -> Quantity:
    """I_loss alone, for losses [runs, n, 2]."""
    trials = _Trials(coins, list(redrawn_coins(coins.shape, rng)), coins.shape[1])
    return _largest(trials.read(_loss_channels(loss, rng)), coins.shape[1], "")


def counted_information(cells: list[np.ndarray], coins: np.ndarray, n: int, rng: np.random.Generator) -> Quantity:
    """n * I(U; cell) for whole numbers [runs, n]. Given each member's cells, it is what one says of its own side."""
    joined = np.stack(cells).ravel()

    def channel(some_coins: np.ndarray) -> np.ndarray:
        sides = np.stack([some_coins, 1 - some_coins][: len(cells)])
        return counting_terms(sides.ravel(), joined).reshape(len(cells), -1).mean(axis=0)

    return _largest(_Trials(coins, list(redrawn_coins(coins.shape, rng)), n).read([channel]), n, "")


@dataclass(frozen=True)
class _Trials:
    """The true coins and their redraws. `n` is the size of a training set, of which these may be some pairs only."""

    coins: np.ndarray
    redraws: list[np.ndarray]
    n: int

    def read(self, channels: Sequence[Channel], pairs: int | None = None) -> list[Reading]:
        coins, readings = self.coins[:, :pairs], []
        for channel in channels:
            nulls = np.array([self.n * channel(redraw[:, :pairs]).mean() for redraw in self.redraws])
            # The terms show how samples differ, but not the noise that neighbours share. The null shows that.
            estimate = mean_of_grid(self.n * channel(coins).reshape(coins.shape), float(nulls.var()))
            readings.append(Reading(estimate, nulls, coins.shape[1]))
        return readings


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
    """It is tested against all layers' nulls: else a deep model always has a winner."""
    return _largest([_surest(readings)], n, _LOWER, rivals=all_layers)


def _surest(readings: Sequence[Reading]) -> Reading:
    return max(readings, key=lambda reading: reading.estimate.low)


def _largest(
    readings: Sequence[Reading], n: int, note: str, rivals: Sequence[Reading] = (), candidates: Sequence[Reading] = ()
) -> Quantity:
    """The best of several lower estimates, or of `candidates` among them. It must beat their and the rivals' nulls."""
    candidates = candidates or readings
    best = max((reading.estimate for reading in candidates), key=lambda estimate: estimate.value)
    ceiling = float(n * np.log(2))
    # Even if no pair told anything, a few could have, and each holds up to log 2.
    high = max(
        ceiling * min(RULE_OF_THREE / max(reading.pairs for reading in readings), 1),
        *(reading.estimate.high for reading in readings),
    )
    nulls = np.max([_standardised(reading)[1:] for reading in (*readings, *rivals)], axis=0)
    p = p_value(max(_standardised(reading)[0] for reading in readings), nulls)
    return measured(
        Estimate(best.value, best.low if p <= LEVEL else min(best.low, 0), max(best.value, min(high, ceiling))),
        "nats",
        note,
        nulls=np.max([reading.nulls for reading in candidates], axis=0),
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
    # The trees take a pair that was not probed as one with missing values.
    padded = [np.pad(d, ((0, 0), (0, coins.shape[1] - d.shape[1])), constant_values=np.nan) for d in differences]
    features = np.dstack([*padded, _pair_difference(score), score, mean])
    fold = np.arange(coins.shape[1]) % 2 == 0
    guess = np.zeros(coins.shape)
    for held in (fold, ~fold):
        seen = coins[:, ~held].ravel()
        if held.any() and len(np.unique(seen)) == 2:
            classifier = HistGradientBoostingClassifier(**_TREES, early_stopping=False, random_state=0)
            classifier.fit(features[:, ~held].reshape(len(seen), -1), seen)
            unseen = features[:, held].reshape(-1, features.shape[-1])
            guess[:, held] = classifier.decision_function(unseen).reshape(len(coins), -1)
    return guess


def _continuous(statistic: np.ndarray, rng: np.random.Generator) -> Channel:
    order = np.argsort(ranks(statistic.ravel(), rng))
    back, k = np.argsort(order), min(_NEIGHBOURS, max(1, statistic.size // 10))
    return lambda coins: ross_coin_terms(coins.ravel().take(order), k=k).take(back)


def _discrete(statistic: np.ndarray) -> Channel:
    return lambda coins: counting_terms(coins.ravel(), statistic.ravel())
