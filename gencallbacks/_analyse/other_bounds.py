"""Other bounds from the literature, and the ladder of metrics, for comparison with the paper's."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gencallbacks._analyse.gap import mean_loss, sides
from gencallbacks._analyse.information import counted_information
from gencallbacks._analyse.inputs import COMPARISON, LADDER, Inputs
from gencallbacks._analyse.quantities import estimate_of, measured, non_negative, unavailable
from gencallbacks._analyse.runs import Runs
from gencallbacks._analyse.status import unavailable_bound, with_status
from gencallbacks._estimators import inequalities, intervals
from gencallbacks._estimators.counting import bins_of, counting_by_column
from gencallbacks._estimators.intervals import FEW_NULLS, NULLS, Estimate, jackknife_masks
from gencallbacks._estimators.metrics import ladder
from gencallbacks._estimators.redraws import Redraws, skip_draws
from gencallbacks._report.quantity import Bound, Quantity

_Formula = Callable[[float, float], float]
_JS_BINS = 16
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


def f_cmi(inputs: Inputs) -> Bound:
    """The bound from what the two predicted classes of a pair tell about its coin."""
    runs, coins, B = inputs.runs, inputs.runs.coins, inputs.loss.B
    predicted = np.array(runs.each("predicted"), dtype=np.int64)
    both = predicted[..., 0] * (predicted.max() + 1) + predicted[..., 1]
    del predicted

    def by_pair(kept: np.ndarray | slice) -> np.ndarray:
        return B * np.sqrt(2 * np.hstack(list(counting_by_column(both[kept], Redraws.of(coins[kept]))))[0])

    parts = [by_pair(kept).mean() for kept in jackknife_masks(len(coins))]
    estimate = intervals.over_pairs(by_pair(slice(None)), np.array(parts))
    estimate = Estimate(estimate.value, max(estimate.low, 0), estimate.high or B * intervals.rule_of_three(runs.n))
    nulls = np.sum([np.sqrt(2 * block).sum(axis=1) for block in counting_by_column(both, _redraws(runs, turn=2))], 0)
    mean = measured(estimate, "loss", nulls=B * nulls / coins.shape[1])
    note = (
        "Harutyunyan et al. (2021), counted per pair over the runs. With few runs it is biased either way: up by "
        "chance, which `null` shows, and down where errors are rare."
    )
    bound = with_status(estimate, inputs.loss, {"runs": len(coins)}, note, proven=True, basis=mean.status)
    return replace(bound, null=mean.null)


def e_cmi(inputs: Inputs) -> Bound:
    """The bound from what the two losses of a pair tell about its coin."""
    runs, loss = inputs.runs, _unit_loss(inputs.runs)
    bins = _bins(loss, _quantile_edges(loss, 4))
    both = counted_information([5 * bins[..., 0] + bins[..., 1]], runs.coins, _redraws(runs, turn=0))
    # The two losses hold at least what their difference holds, which bins can hide.
    both = max(both, inputs.in_loss, key=lambda quantity: estimate_of(quantity).value)
    train, _ = sides(loss, runs.coins)
    return _bound_from_formula(inputs, inequalities.e_cmi, "train_loss", train, both, "Hellstroem and Durisi (2022).")


def variance(inputs: Inputs) -> Bound:
    """The bound from the information in the loss difference within a pair, and that difference's second moment."""
    loss = _unit_loss(inputs.runs)
    squares = (loss[..., 1] - loss[..., 0]) ** 2
    note = "After Wang and Mao (2024). So nearly tight that noise can put it under a small gap."
    return _bound_from_formula(inputs, inequalities.variance, "second_moment", squares, inputs.in_loss, note)


def binary_js(inputs: Inputs) -> Bound:
    """The bound from what one example's loss tells about whether it was trained on."""
    runs, loss = inputs.runs, _unit_loss(inputs.runs)
    # Quantiles alone would put a rare large loss in one bin with many small ones, and hide the gap that it makes.
    edges = np.union1d(_quantile_edges(loss, _JS_BINS), np.linspace(0, loss.max(), _JS_BINS + 1)[1:])
    bins, (train, _) = _bins(loss, edges), sides(loss, runs.coins)
    one = counted_information([bins[..., 0], bins[..., 1]], runs.coins, _redraws(runs, turn=1))
    identity = "For a 0-1 loss it restates the gap, up to sampling error."
    note = identity if _is_binary(loss) else "It is counted on bins of the loss, and nearly restates the gap."
    return _bound_from_formula(inputs, inequalities.binary_js, "train_loss", train, one, f"Dong et al. (2025). {note}")


def vc(inputs: Inputs) -> Bound:
    """The worst case for the VC dimension that the user gave."""
    dimension, n, loss = inputs.vc_dimension, inputs.runs.n, inputs.loss
    if dimension is None or dimension > n or loss.B != 1 or not _is_binary(_unit_loss(inputs.runs)):
        reason = "it needs the 0-1 error, and a `vc_dimension` of at most n."
        return unavailable_bound(reason, loss.name, loss.gap.value)
    value, note = inequalities.vc(dimension, n), "The worst case for the VC dimension that you gave."
    return with_status(Estimate(value, value, value), loss, {"d": dimension, "n": n}, note, proven=True)


def ladder_of_metrics(inputs: Inputs) -> dict[str, Quantity]:
    """Several distances, the rungs, between an example's losses in runs with it and without it. Means over examples."""
    B, rng = inputs.loss.B, inputs.stream(LADDER)
    loss, coins = _unit_loss(inputs.runs, _LADDER_PAIRS), inputs.runs.coins[:, :_LADDER_PAIRS]
    levels = 2 if _is_binary(loss) else _LEVELS
    # A loss is shared between the two levels around it, which keeps its mean, so each rung still bounds the gap.
    by_member = np.ascontiguousarray(np.moveaxis(loss, -1, 0))[:, None]
    at_level = np.maximum(1 - np.abs(by_member * (levels - 1) - np.arange(levels)[:, None, None]), 0)

    def by_pair(some_coins: np.ndarray, kept: np.ndarray | None = None) -> np.ndarray:
        """[rungs, pairs], NaN for a pair whose coin never varies."""
        weight = np.ones((len(coins), 1)) if kept is None else kept[:, None].astype(np.float64)
        if_0, if_1 = (np.einsum("rp,mlrp->mlp", (some_coins == coin) * weight, at_level) for coin in (0, 1))
        # The first member is trained on if the coin is 0, and the second if it is 1.
        counts = [np.stack(sides).transpose(2, 0, 1) for sides in ((if_0[0], if_1[1]), (if_1[0], if_0[1]))]
        with np.errstate(invalid="ignore"):
            rungs = ladder(*(count / count.sum(axis=-1, keepdims=True) for count in counts))
        return B * np.stack(list(rungs.values())).mean(axis=-1)

    observed = by_pair(coins)
    known = ~np.isnan(observed[0])
    if known.sum() < 2:
        return dict.fromkeys(_RUNGS, unavailable("too few examples were both trained on and held out.", "loss"))
    nulls = np.stack([by_pair(redraw) for redraw in Redraws.draw(coins.shape, rng, FEW_NULLS)])
    left_out = np.stack([by_pair(coins, runs) for runs in jackknife_masks(len(coins))])
    rounded = f" The loss is spread over {levels} levels." if levels > 2 else ""
    found = {}
    for index, (name, note) in enumerate(_RUNGS.items()):
        infinite = np.isinf(observed[index, known])
        if infinite.any():
            found[name] = Quantity(unit="loss", note=f"Infinite for {infinite.mean():.1%} of the pairs. {note}")
            continue
        estimate = intervals.over_pairs(observed[index], _finite_means(left_out[:, index]))
        estimate = estimate._replace(high=estimate.high or B * intervals.rule_of_three(known.sum()))
        note = f"{note}{rounded} From {known.sum()} pairs."
        found[name] = measured(estimate, "loss", note, nulls=_finite_means(nulls[:, index]))
    return found


def _bound_from_formula(
    inputs: Inputs, formula: _Formula, name: str, losses: np.ndarray, known: Quantity, note: str
) -> Bound:
    """The bound `formula(mean of losses, information per pair)`, for losses in [0, 1] and the information `known`.

    `name` is what the bound's inputs call that mean. The formula need not rise with the mean, so the interval is the
    widest over the mean's value and ends.
    """
    B, n, mean = inputs.loss.B, inputs.runs.n, estimate_of(mean_loss(losses, inputs.runs.coins, (0.0, 1.0)))
    nats = Estimate(*(end / n for end in non_negative(known)))
    low, high = min(formula(end, nats.low) for end in mean), max(formula(end, nats.high) for end in mean)
    estimate = Estimate(B * formula(mean.value, nats.value), B * low, B * high)
    used = {name: mean.value, "information": nats.value * n, "n": n, "B": B}
    return with_status(estimate, inputs.loss, used, note, proven=True, basis="noise" if known.is_noise else "ok")


def _redraws(runs: Runs, turn: int) -> Redraws:
    """The null coins of one bound: block number `turn` of the stream that they share, whichever is computed first."""
    rng = np.random.default_rng([runs.seed, COMPARISON])
    skip_draws(runs.coins.shape, rng, turn * NULLS)
    return Redraws.draw(runs.coins.shape, rng)


def _unit_loss(runs: Runs, pairs: int | None = None) -> np.ndarray:
    """The losses of all pairs or of the first ones, scaled to [0, 1]."""
    low, high = runs.loss_range or (0.0, 1.0)
    loss = runs.bounded_loss[:, :pairs]
    return loss if (low, high) == (0, 1) else (loss - low) / (high - low)


def _is_binary(loss: np.ndarray) -> bool:
    return bool(((loss == 0) | (loss == 1)).all())


def _quantile_edges(loss: np.ndarray, count: int) -> np.ndarray:
    """The edges that cut the losses above 0 into `count` bins with as many in each."""
    positive = loss[loss > 0]
    return np.quantile(positive, np.arange(1, count) / count) if positive.size else np.empty(0)


def _bins(loss: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Each loss's bin between ascending edges. Bin 0 is for a loss of exactly 0, which is often most of them."""
    return bins_of(loss, np.append(0, edges))


def _finite_means(rows: np.ndarray) -> np.ndarray:
    """The mean of each row's finite entries, or 0 if it has none."""
    finite = np.isfinite(rows)
    return np.where(finite, rows, 0).sum(axis=1) / np.maximum(finite.sum(axis=1), 1)
