"""Other bounds from the literature, and the ladder of metrics, for comparison with the paper's."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gencallbacks._analyse.ensemble import Ensemble, membership
from gencallbacks._analyse.gap import RULE_OF_THREE, mean_loss, sides
from gencallbacks._analyse.information import counted_information
from gencallbacks._analyse.quantities import (
    FEW_NULLS,
    all_but_a_block,
    estimate_of,
    measured,
    over_pairs,
    redrawn_coins,
    unavailable,
)
from gencallbacks._analyse.verdicts import Target, judged, missing
from gencallbacks._estimators import inequalities
from gencallbacks._estimators.counting import counting_by_column
from gencallbacks._estimators.intervals import Estimate
from gencallbacks._estimators.metrics import ladder
from gencallbacks._report import Bound, Quantity

KEYS = ("f_cmi", "e_cmi", "variance", "binary_js")
_LEVELS = 5
_LADDER_PAIRS = 2000
_RUNGS = {
    "gap": "The mean of the examples' own gaps.",
    "w1": "Wasserstein distance.",
    "tv": "Total variation.",
    "hellinger": "sqrt(sum (sqrt P - sqrt Q)^2).",
    "kl": "sqrt(KL / 2).",
    "chi2": "sqrt(log(1 + chi^2) / 2).",
    "prokhorov": "Twice the Prokhorov distance.",
    "bounded_lipschitz": "On a loss in [0, 1] it equals `w1`.",
}


def other_bounds(
    ensemble: Ensemble, target: Target, dimension: int | None, rng: np.random.Generator
) -> dict[str, Bound]:
    loss, coins, n = _unit_loss(ensemble), ensemble.coins, ensemble.n
    train = estimate_of(mean_loss(sides(loss, coins)[0], (0.0, 1.0)))
    square = estimate_of(mean_loss((loss[..., 1] - loss[..., 0]) ** 2, (0.0, 1.0)))
    coarse, fine = _bins(loss, 4), _bins(loss, 16)
    both = counted_information([5 * coarse[..., 0] + coarse[..., 1]], coins, n, rng)
    # The two losses hold at least what their difference holds, which bins can hide.
    both = max(both, target.information, key=lambda quantity: estimate_of(quantity).value)
    one = counted_information([fine[..., 0], fine[..., 1]], coins, n, rng)
    binary = bool(np.isin(loss, (0, 1)).all())

    def solved(
        formula: Callable[[float, float], float], name: str, other: Estimate, known: Quantity, note: str
    ) -> Bound:
        value, low, high = (max(nats, 0) / n for nats in vars(estimate_of(known)).values())
        ends = [[target.B * formula(each, nats) for each in vars(other).values()] for nats in (value, low, high)]
        inputs = {name: other.value, "information": value * n, "n": n, "B": target.B}
        basis = "noise" if known.status == "noise" else "ok"
        return judged(Estimate(ends[0][0], min(ends[1]), max(ends[2])), target, inputs, note, basis, True)  # type: ignore[arg-type]

    restates = "For a 0-1 loss it is an identity that restates the gap." if binary else "It nearly restates the gap."
    found = {
        "f_cmi": _f_cmi(ensemble, target, rng),
        "e_cmi": solved(inequalities.e_cmi, "train_loss", train, both, "Hellstroem and Durisi (2022)."),
        "variance": solved(
            inequalities.variance,
            "second_moment",
            square,
            target.information,
            "After Wang and Mao (2024). So nearly tight that noise can put it under a small gap.",
        ),
        "binary_js": solved(inequalities.binary_js, "train_loss", train, one, f"Dong et al. (2025). {restates}"),
    }
    return found if dimension is None else {**found, "vc": _vc(dimension, n, target, binary)}


def ladder_of_metrics(ensemble: Ensemble, B: float, rng: np.random.Generator) -> dict[str, Quantity]:
    """Per example, between its loss's law in the runs with it and in those without, averaged over examples."""
    loss, coins = _unit_loss(ensemble)[:, :_LADDER_PAIRS], ensemble.coins[:, :_LADDER_PAIRS]
    levels = 2 if np.isin(loss, (0, 1)).all() else _LEVELS
    # A loss is shared between the two levels around it, which keeps its mean, so each rung still bounds the gap.
    at_level = np.maximum(1 - np.abs(loss[..., None] * (levels - 1) - np.arange(levels)), 0)

    def by_pair(some_coins: np.ndarray, runs: np.ndarray | slice = slice(None)) -> np.ndarray:
        """[rungs, pairs], NaN for a pair whose coin never varies."""
        trained = membership(some_coins[runs])
        counts = [np.einsum("rpm,rpml->pml", side, at_level[runs]) for side in (trained, ~trained)]
        with np.errstate(invalid="ignore"):
            rungs = ladder(*(count / count.sum(axis=-1, keepdims=True) for count in counts))
        return B * np.stack(list(rungs.values())).mean(axis=-1)

    observed = by_pair(coins)
    if (known := ~np.isnan(observed[0])).sum() < 2:
        return dict.fromkeys(_RUNGS, unavailable("too few examples were both trained on and held out.", "loss"))
    nulls = np.stack([by_pair(redraw) for redraw in redrawn_coins(coins.shape, rng, FEW_NULLS)])
    left_out = np.stack([by_pair(coins, runs) for runs in all_but_a_block(len(coins))])
    rounded = f" The loss is spread over {levels} levels." * (levels > 2) + f" From {known.sum()} pairs."
    found = {}
    for index, (name, note) in enumerate(_RUNGS.items()):
        if (infinite := np.isinf(observed[index, known])).any():
            note = f"Infinite for {infinite.mean():.1%} of the pairs. {note}"
            found[name] = Quantity(unit="loss", note=note)
            continue
        estimate = over_pairs(observed[index], _finite_means(left_out[:, index]))
        estimate = replace(estimate, high=estimate.high or B * min(RULE_OF_THREE / known.sum(), 1))
        found[name] = measured(estimate, "loss", note + rounded, nulls=_finite_means(nulls[:, index]))
    return found


def _f_cmi(ensemble: Ensemble, target: Target, rng: np.random.Generator) -> Bound:
    if (predicted := ensemble.stack("predicted")) is None:
        return missing("it needs a classifier's predicted classes.", target.name, target.gap.value)
    coins = ensemble.coins
    both = (predicted[..., 0] * (predicted.max() + 1) + predicted[..., 1]).astype(np.int64)
    information = counting_by_column(both)
    parts = [np.sqrt(2 * counting_by_column(both[runs])(coins[runs])).mean() for runs in all_but_a_block(len(coins))]
    estimate = over_pairs(np.sqrt(2 * information(coins)), np.array(parts))
    estimate = Estimate(estimate.value, max(estimate.low, 0), estimate.high or min(RULE_OF_THREE / ensemble.n, 1))
    nulls = np.array([np.sqrt(2 * information(redraw)).mean() for redraw in redrawn_coins(coins.shape, rng)])
    mean = measured(estimate, "loss", nulls=nulls)
    note = "Harutyunyan et al. (2021), counted per pair over the runs. Few runs inflate it: compare it with `null`."
    return replace(judged(estimate, target, {"runs": len(coins)}, note, mean.status, True), null=mean.null)


def _vc(dimension: int, n: int, target: Target, binary: bool) -> Bound:
    if dimension > n or not binary or target.B != 1:
        return missing("it needs the 0-1 error, and a `vc_dimension` of at most n.", target.name, target.gap.value)
    value, note = inequalities.vc(dimension, n), "The worst case for the VC dimension that you gave."
    return judged(Estimate(value, value, value), target, {"d": dimension, "n": n}, note, "ok", True)


def _unit_loss(ensemble: Ensemble) -> np.ndarray:
    low, high = ensemble.loss_range or (0.0, 1.0)
    return (ensemble.loss - low) / (high - low)


def _bins(loss: np.ndarray, count: int) -> np.ndarray:
    """Quantile bins, with one more for a loss of exactly 0, which is often most of them."""
    positive = loss[loss > 0]
    edges = np.quantile(positive, np.arange(1, count) / count) if positive.size else []
    return np.searchsorted([0, *edges], loss)


def _finite_means(rows: np.ndarray) -> np.ndarray:
    finite = np.isfinite(rows)
    return np.where(finite, rows, 0).sum(axis=1) / np.maximum(finite.sum(axis=1), 1)
