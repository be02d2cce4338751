"""Gives a bound the status that says how far it can be trusted."""

from dataclasses import dataclass

from gencallbacks._analyse.quantities import unavailable
from gencallbacks._estimators.intervals import Estimate
from gencallbacks._report.quantity import DOUBTS, Bound, Status


@dataclass(frozen=True)
class BoundedLoss:
    """The loss that a bound is about: its name, the width B of its range, and its observed gap."""

    name: str
    B: float
    gap: Estimate


def with_status(
    estimate: Estimate, loss: BoundedLoss, inputs: dict[str, float], note: str, *, proven: bool, basis: Status = "ok"
) -> Bound:
    """A formula's value as a `Bound`, with the first status that applies.

    Args:
        estimate: The formula's value and interval.
        loss: The loss whose gap it bounds.
        inputs: The numbers that went into the formula.
        note: What the formula is. The meaning of the status is appended.
        proven: Whether the value is that of a published inequality whose conditions are met, or is above one. Its
            inputs are still estimates.
        basis: The status of the estimate that the formula rests on. The bound inherits "noise" and "saturated".
    """
    status: Status
    if basis in ("noise", "saturated"):
        status = basis
    elif estimate.high < loss.gap.low:
        status = "violated"
    elif estimate.value > loss.B:
        status = "vacuous"
    else:
        status = "ok" if proven else "unproven"
    note = note if status == "ok" else f"{note} {DOUBTS[status].note}".strip()
    numbers = estimate._asdict()
    return Bound(**numbers, unit="loss", status=status, note=note, loss=loss.name, gap=loss.gap.value, inputs=inputs)


def unavailable_bound(reason: str, loss: str, gap: float | None = None) -> Bound:
    """A bound that cannot be computed, on the loss of that name."""
    return Bound(unit="loss", note=unavailable(reason).note, reason=reason, loss=loss, gap=gap)
