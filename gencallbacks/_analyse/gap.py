"""The observed gaps: of the resampled runs, and of the user's own model."""

import numpy as np

from gencallbacks._analyse.quantities import measured, unavailable
from gencallbacks._analyse.runs import LossRange, clip, membership
from gencallbacks._estimators.intervals import Estimate, mean_of_grid, mean_of_samples, rule_of_three
from gencallbacks._report import ModelGap, Quantity
from gencallbacks._store.records import ModelRecord


def sides(loss: np.ndarray, coins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The losses [runs, n, 2] of each pair's training example and of its held-out one, each [runs, n]."""
    trained = membership(coins)
    return loss[trained].reshape(coins.shape), loss[~trained].reshape(coins.shape)


def gap(loss: np.ndarray, coins: np.ndarray, loss_range: LossRange | None) -> Estimate:
    """Held-out loss minus training loss, over all runs and pairs of `loss` [runs, n, 2]."""
    train, heldout = sides(loss, coins)
    estimate = _with_some_width(mean_of_grid(heldout - train), loss_range, coins.shape[1])
    B = np.inf if loss_range is None else loss_range[1] - loss_range[0]
    return Estimate(estimate.value, max(estimate.low, -B), min(estimate.high, B))


def mean_loss(side: np.ndarray, loss_range: LossRange | None) -> Quantity:
    """The mean of the losses [runs, n] of one side, with an interval inside the loss's range."""
    estimate = _with_some_width(mean_of_grid(side), loss_range, side.shape[1])
    low, high = clip(np.array([estimate.low, estimate.high]), loss_range)
    return measured(Estimate(estimate.value, low, high), "loss")


def model_gap(record: ModelRecord | None, loss_range: LossRange | None) -> ModelGap:
    """The gap of the user's own model: its loss on their held-out data minus that on their training data."""
    if record is None:
        return ModelGap(**vars(unavailable("this study has no model that was trained on all of the data.", "loss")))
    if record.train_loss is None or record.heldout_loss is None:
        return ModelGap(**vars(unavailable(record.note, "loss")), n=record.n, against=record.against)
    train, heldout = (clip(side.astype(np.float64), loss_range) for side in (record.train_loss, record.heldout_loss))
    value = float(heldout.mean() - train.mean())
    low = high = None
    if min(len(train), len(heldout)) > 1:
        highs = [_with_some_width(mean_of_samples(side), loss_range, len(side)).high for side in (train, heldout)]
        margin = float(np.hypot(highs[0] - train.mean(), highs[1] - heldout.mean()))
        low, high = value - margin, value + margin
    return ModelGap(
        value=value,
        low=low,
        high=high,
        unit="loss",
        status="ok",
        note=f"Your own model, which no bound describes. The interval counts examples only. {record.note}".strip(),
        n=record.n,
        against=record.against,
        train_loss=float(train.mean()),
        heldout_loss=float(heldout.mean()),
    )


def _with_some_width(estimate: Estimate, loss_range: LossRange | None, examples: int) -> Estimate:
    """The estimate, widened to what the samples could have missed if they never varied."""
    if estimate.high > estimate.low or loss_range is None:
        return estimate
    margin = (loss_range[1] - loss_range[0]) * rule_of_three(examples)
    return Estimate(estimate.value, estimate.value - margin, estimate.value + margin)
