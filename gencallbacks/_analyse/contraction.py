"""eta: how much of the input's neighbourhoods a layer hands on, as Euclidean distances show them.

The inputs are clustered into cells, and J_l is the information between an input's cell and its activations after
l layers. Each run that records it has the array "chain": the estimator's terms of J_0 to J_H, one per example.

This is not the eta of Zhang, Liu and Tao. J_l is estimated from nearest neighbours, so a layer that only stretches some
directions and squeezes others lowers it, although such a layer loses no information.
"""

from dataclasses import dataclass

import numpy as np

from gencallbacks._analyse.quantities import estimate_of, information_to_reach, measured, unavailable
from gencallbacks._analyse.runs import Runs
from gencallbacks._analyse.status import BoundedLoss
from gencallbacks._estimators.intervals import Estimate, mean_of_grid, mean_of_samples
from gencallbacks._report import Quantity

_MEANING = "It measures how far layers scramble Euclidean neighbourhoods, and is not the paper's eta."


@dataclass(frozen=True)
class Etas:
    """The network's eta, which is the geometric mean over its layers, and each layer's own."""

    overall: Quantity
    layers: list[Quantity]


def measured_etas(runs: Runs) -> Etas:
    """Each layer's J_l / J_(l-1), where J is what its activations tell about the input, and their geometric mean."""
    reason = runs.why_no_activations or runs.failure("chain").removesuffix(".")
    return etas_of(
        runs.each("chain"), len(runs.layers), reason or "none of the runs that record activations is finished"
    )


def etas_of(chains: list[np.ndarray], H: int, reason: str) -> Etas:
    """The etas of H layers from some models' arrays "chain". `reason` is why there are none, if there are none."""
    if not chains:
        return Etas(unavailable(f"{reason}. The bounds use eta = 1."), [unavailable(f"{reason}.")] * H)
    J = np.stack(chains, axis=1).astype(np.float64)
    layers = [_layer_eta(J[index + 1], J[index]) for index in range(H)]
    if not (_detected(J[0]) and _detected(J[H])):
        reason = "no information about the input's cells is detectable in the input or in the output"
        return Etas(unavailable(f"{reason}. The bounds use eta = 1."), layers)
    eta = Estimate(*np.clip(_ratio(J[H], J[0]), 0, 1) ** (1 / H))
    note = f"(J_H / J_0)^(1/H), at most 1, with J_0 = {J[0].mean():.3g} and J_H = {J[H].mean():.3g} nats."
    return Etas(measured(eta, "", f"{note} {_MEANING}"), layers)


def safe_eta(information: Quantity, in_loss: Quantity, *, H: int) -> Quantity:
    """The least eta at which the contraction bound reaches the loss-difference bound."""
    note = "From this eta up, the formula is at or above the loss-difference bound, as estimated from these runs."
    return _eta_that_leaves(information_to_reach(in_loss, information), information, H, note)


def critical_eta(information: Quantity, loss: BoundedLoss, *, H: int, n: int) -> Quantity:
    """The eta at which the contraction bound equals the observed gap."""
    nats = Estimate(*(n * max(end, 0) ** 2 / (2 * loss.B**2) for end in loss.gap))
    return _eta_that_leaves(nats, information, H, "Below this eta the formula falls under the observed gap.")


def _eta_that_leaves(part: Estimate, information: Quantity, H: int, note: str) -> Quantity:
    """The eta at which H layers shrink `information` to `part`."""
    whole = estimate_of(information)
    if whole.value <= 0:
        return unavailable("the information is not positive.")
    value, low = (max(part.value, 0) / whole.value) ** (1 / H), (max(part.low, 0) / whole.high) ** (1 / H)
    if whole.low <= 0:
        return Quantity(value=value, low=low, status="ok", note=f"{note} The upper end is infinite.")
    return measured(Estimate(value, low, (part.high / whole.low) ** (1 / H)), "", note)


def _layer_eta(after: np.ndarray, before: np.ndarray) -> Quantity:
    if np.isnan(after).any() or np.isnan(before).any():
        return unavailable("a path bypasses its input or output, or one has no row per example. `layers` can group it.")
    if not _detected(before):
        return unavailable("no information about the input's cells is detectable in what enters this layer.")
    return measured(_ratio(after, before), "", f"J falls from {before.mean():.3g} to {after.mean():.3g} nats.")


def _detected(terms: np.ndarray) -> bool:
    """Whether the information with these terms [runs, examples] is clearly above 0."""
    # Twice the margin: neighbours' terms are correlated, and a chance J near 0 would give a bound near 0.
    estimate = mean_of_samples(terms.mean(axis=0))
    return estimate.value > max(2 * (estimate.high - estimate.value), 1e-9)


def _ratio(top: np.ndarray, bottom: np.ndarray) -> Estimate:
    """The ratio of two means over the same runs and examples, by the delta method."""
    ratio = top.mean() / bottom.mean()
    return mean_of_grid(ratio + (top - ratio * bottom) / bottom.mean())
