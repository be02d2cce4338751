"""The observed gaps: of the resampled runs, and of the user's own model."""

import numpy as np

from gencallbacks._analyse.ensemble import clip, membership
from gencallbacks._analyse.quantities import measured
from gencallbacks._estimators.intervals import Estimate, mean_of_grid, mean_of_samples
from gencallbacks._report import ModelGap, Quantity
from gencallbacks._store.records import ModelRecord

# What n draws did not show once can still have a probability of 3/n, at 95% confidence.
RULE_OF_THREE = 3


def sides(loss: np.ndarray, coins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The losses [runs, n, 2] of each pair's training example and of its held-out one, each [runs, n]."""
    trained = membership(coins)
    return loss[trained].reshape(coins.shape), loss[~trained].reshape(coins.shape)


def gap(loss: np.ndarray, coins: np.ndarray, ends: tuple[float, float] | None) -> Estimate:
    train, heldout = sides(loss, coins)
    estimate = _never_certain(mean_of_grid(heldout - train), ends, coins.shape[1])
    B = np.inf if ends is None else ends[1] - ends[0]
    return Estimate(estimate.value, max(estimate.low, -B), min(estimate.high, B))


def mean_loss(side: np.ndarray, ends: tuple[float, float] | None) -> Quantity:
    estimate = _never_certain(mean_of_grid(side), ends, side.shape[1])
    low, high = clip(np.array([estimate.low, estimate.high]), ends)
    return measured(Estimate(estimate.value, low, high), "loss")


def model_gap(record: ModelRecord | None, ends: tuple[float, float] | None) -> ModelGap:
    if record is None:
        return ModelGap(unit="loss", note="Missing: this study has no model that was trained on all of the data.")
    if record.train_loss is None or record.heldout_loss is None:
        return ModelGap(unit="loss", n=record.n, against=record.against, note=f"Missing: {record.note}")
    train, heldout = (clip(side.astype(np.float64), ends) for side in (record.train_loss, record.heldout_loss))
    value = float(heldout.mean() - train.mean())
    low = high = None
    if min(len(train), len(heldout)) > 1:
        margins = [
            _never_certain(mean_of_samples(side), ends, len(side)).high - side.mean() for side in (train, heldout)
        ]
        low, high = value - float(np.hypot(*margins)), value + float(np.hypot(*margins))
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


def _never_certain(estimate: Estimate, ends: tuple[float, float] | None, examples: int) -> Estimate:
    """Samples that never varied give an interval of no width; widen it to what they could have missed."""
    if estimate.high > estimate.low or ends is None:
        return estimate
    margin = (ends[1] - ends[0]) * min(RULE_OF_THREE / examples, 1)
    return Estimate(estimate.value, estimate.value - margin, estimate.value + margin)
