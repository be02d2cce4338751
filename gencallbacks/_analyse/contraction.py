"""eta: the share of information about the input that a layer hands on."""

from dataclasses import dataclass

import numpy as np

from gencallbacks._analyse.ensemble import Ensemble
from gencallbacks._analyse.quantities import estimate_of, measured, theorems_information, unavailable
from gencallbacks._estimators.intervals import Estimate, mean_of_grid, mean_of_samples
from gencallbacks._report import Quantity


@dataclass(frozen=True)
class Etas:
    overall: Quantity
    layers: list[Quantity]


def measured_etas(ensemble: Ensemble) -> Etas:
    H = len(ensemble.layers)
    chains = [run.chain for run in ensemble.runs if run.chain is not None]
    if not chains:
        reason = ensemble.reference.chain_note or "none of the runs that record activations is finished"
        return Etas(unavailable(f"{reason}. The bounds use eta = 1."), [unavailable(f"{reason}.")] * H)
    J = np.stack(chains, axis=1).astype(np.float64)
    layers = [_layer_eta(J[index + 1], J[index]) for index in range(H)]
    if not (_detected(J[0]) and _detected(J[H])):
        reason = "no information about the input's cells is detectable in the input or in the output"
        return Etas(unavailable(f"{reason}. The bounds use eta = 1."), layers)
    ratio = _ratio(J[H], J[0])
    value, low, high = np.clip([ratio.value, ratio.low, ratio.high], 0, 1) ** (1 / H)
    note = f"(J_H / J_0)^(1/H), at most 1, with J_0 = {J[0].mean():.3g} and J_H = {J[H].mean():.3g} nats."
    return Etas(measured(Estimate(value, low, high), "", note), layers)


def thresholds(
    information: Quantity, in_loss: Quantity, gap: Estimate, *, H: int, n: int, B: float | None
) -> tuple[Quantity, Quantity]:
    """safe_eta, above which the formula is proven, and critical_eta, below which it falls under the gap."""
    if B is None or gap.value <= 0 or information.status == "noise":
        reason = "it needs a positive gap, a loss range, and information that is not noise."
        return unavailable(reason), unavailable(reason)
    squared = Estimate(*(n * max(end, 0) ** 2 / (2 * B**2) for end in (gap.value, gap.low, gap.high)))
    return (
        _root_of_share(
            theorems_information(in_loss, information), information, H, "At or above this eta the formula is a theorem."
        ),
        _root_of_share(squared, information, H, "Below this eta the formula falls under the observed gap."),
    )


def _root_of_share(part: Estimate, information: Quantity, H: int, note: str) -> Quantity:
    whole = estimate_of(information)
    if whole.value <= 0:
        return unavailable("the information is not positive.")
    value, low = (
        (max(top, 0) / bottom) ** (1 / H) for top, bottom in [(part.value, whole.value), (part.low, whole.high)]
    )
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
    # Twice the margin: neighbours' terms are correlated, and a chance J near 0 would give a bound near 0.
    estimate = mean_of_samples(terms.mean(axis=0))
    return estimate.value > max(2 * (estimate.high - estimate.value), 1e-9)


def _ratio(top: np.ndarray, bottom: np.ndarray) -> Estimate:
    """The ratio of two means over the same runs and examples, by the delta method."""
    ratio = top.mean() / bottom.mean()
    return mean_of_grid(ratio + (top - ratio * bottom) / bottom.mean())
