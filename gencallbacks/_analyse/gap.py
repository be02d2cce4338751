"""The observed gaps: of the resampled runs, and of the user's own model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gencallbacks._analyse.quantities import measured, unavailable
from gencallbacks._analyse.runs import LossRange, Runs, clip
from gencallbacks._estimators.intervals import LEVEL, Estimate, mean_of_grid, mean_of_samples, rule_of_three
from gencallbacks._estimators.pairing import balanced_terms, mutual_variance
from gencallbacks._report.quantity import ModelGap, Quantity
from gencallbacks._store.records import ModelRecord

# An interval narrower than this share of the loss's range is rounding error.
_ROUNDING = 1e-12


def sides(loss: np.ndarray, coins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The losses [runs, n, 2] of each pair's training example and of its held-out one, each [runs, n]."""
    first = coins == 0
    return np.where(first, loss[..., 0], loss[..., 1]), np.where(first, loss[..., 1], loss[..., 0])


def gap(loss: np.ndarray, coins: np.ndarray, loss_range: LossRange | None) -> Estimate:
    """Each example's mean loss in runs without it minus that in runs with it, averaged over the examples.

    `loss` is [runs, n, 2]. An example is compared with itself, so its difficulty cancels.
    """
    train, heldout = sides(loss, coins)
    estimate = _mean_of_terms(balanced_terms(heldout - train, coins), loss_range)
    B = np.inf if loss_range is None else loss_range[1] - loss_range[0]
    return Estimate(estimate.value, max(estimate.low, -B), min(estimate.high, B))


def mean_loss(side: np.ndarray, coins: np.ndarray, loss_range: LossRange | None) -> Quantity:
    """The mean of the losses [runs, n] of one side, weighted as in `gap`, with an interval inside the loss's range."""
    estimate = _mean_of_terms(balanced_terms(side, coins), loss_range)
    return measured(Estimate(*clip(np.array(estimate), loss_range)), "loss")


def above_last(moments: Sequence[Runs]) -> list[Quantity]:
    """For the same runs at several epochs, how far their held-out loss is above that at the last one.

    The best epoch is picked from these, so the intervals share the 5% between them.
    """
    if not moments:
        return []
    *earlier, last = (sides(then.loss, then.coins)[1] for then in moments)
    note = "The held-out loss at this epoch minus that at the end, on the same runs and examples."
    found = [measured(mean_of_grid(then - last, level=LEVEL / len(earlier)), "loss", note) for then in earlier]
    return [*found, unavailable("this is the last epoch.", "loss")]


def model_gap(record: ModelRecord | None, loss_range: LossRange | None, design_effect: float = 1) -> ModelGap:
    """The gap of the user's own model as its training ended, whichever weights they ship."""
    if record is None:
        return ModelGap(**vars(unavailable("this study has no model that was trained on all of the data.", "loss")))
    if record.last_losses is None or record.no_gap:
        return ModelGap(**vars(unavailable(record.no_gap or record.note, "loss")), n=record.n, against=record.against)
    kept = " `model` has the checkpoint that you kept." if record.weights == "checkpoint" else ""
    note = f"Your own model's last weights.{kept} The interval counts examples only. {record.note}".strip()
    return replace(
        gap_of_losses(*record.last_losses, loss_range, design_effect, note), n=record.n, against=record.against
    )


def gap_of_losses(
    train: np.ndarray, heldout: np.ndarray, loss_range: LossRange | None, design_effect: float, note: str
) -> ModelGap:
    """One model's mean loss on held-out examples minus that on its training examples. Nothing is clipped.

    `design_effect` is the factor by which groups of rows widen the variance.
    """
    train, heldout = train.astype(np.float64), heldout.astype(np.float64)
    value = float(heldout.mean() - train.mean())
    low = high = None
    if min(len(train), len(heldout)) > 1:
        highs = [_with_some_width(mean_of_samples(side), loss_range, len(side)).high for side in (train, heldout)]
        margin = float(np.sqrt(design_effect) * np.hypot(highs[0] - train.mean(), highs[1] - heldout.mean()))
        low, high = value - margin, value + margin
    means = float(train.mean()), float(heldout.mean())
    return ModelGap(
        value=value, low=low, high=high, unit="loss", status="ok", note=note, train_loss=means[0], heldout_loss=means[1]
    )


def _mean_of_terms(terms: np.ndarray, loss_range: LossRange | None) -> Estimate:
    return _with_some_width(mean_of_grid(terms, mutual_variance(terms)), loss_range, terms.shape[1])


def _with_some_width(estimate: Estimate, loss_range: LossRange | None, examples: int) -> Estimate:
    """The estimate, widened to what the samples could have missed if they never varied."""
    if loss_range is None or estimate.high - estimate.low > _ROUNDING * (loss_range[1] - loss_range[0]):
        return estimate
    margin = (loss_range[1] - loss_range[0]) * rule_of_three(examples)
    return Estimate(estimate.value, estimate.value - margin, estimate.value + margin)
