"""From estimates to the report's quantities."""

from collections.abc import Sequence

import numpy as np

from gencallbacks._estimators.intervals import LEVEL, Estimate, mean_of_samples, p_value
from gencallbacks._report.quantity import Quantity, Status

_SATURATED = 0.97


def unavailable(reason: str, unit: str = "") -> Quantity:
    """A quantity that could not be measured. `reason` is a sentence that starts in lower case."""
    return Quantity(unit=unit, note=f"Missing: {reason}", reason=reason)


def measured(
    estimate: Estimate,
    unit: str,
    note: str = "",
    *,
    nulls: np.ndarray | None = None,
    p: float | None = None,
    ceiling: float | None = None,
    noise_note: str = "Not distinguishable from its null, or from 0.",
) -> Quantity:
    """An estimate with its status: `noise` against its nulls, `saturated` against its ceiling, or `ok`.

    An estimate that has nulls is noise unless it beats them and its interval is clear of 0. `p` takes the place of the
    plain test against `nulls`.
    """
    status: Status = "ok"
    if nulls is not None and (estimate.low <= 0 or (p_value(estimate.value, nulls) if p is None else p) > LEVEL):
        status, note = "noise", f"{noise_note} {note}"
    elif ceiling is not None and estimate.value >= _SATURATED * ceiling:
        status, note = "saturated", f"At the estimator's ceiling: the truth may be far larger. {note}"
    return Quantity(
        value=float(estimate.value),
        low=float(estimate.low),
        high=float(estimate.high),
        unit=unit,
        status=status,
        note=note.strip(),
        null=None if nulls is None else float(nulls.mean()),
        ceiling=ceiling,
    )


def over_runs(values: Sequence[float] | np.ndarray, unit: str, note: str = "") -> Quantity:
    """The mean of one number per run, with its interval. Unavailable with fewer than two, or if one is not finite."""
    if len(values) < 2 or not np.isfinite(values).all():
        return unavailable("it was not recorded, or is infinite.", unit)
    return measured(mean_of_samples(np.array(values, dtype=np.float64)), unit, note)


def estimate_of(quantity: Quantity) -> Estimate:
    """The numbers of a quantity that has them. Without an interval, both ends are the value."""
    value, low, high = quantity.value, quantity.low, quantity.high
    assert value is not None, quantity.note
    return Estimate(value, value if low is None else low, value if high is None else high)


def non_negative(quantity: Quantity) -> Estimate:
    """The numbers of a quantity, raised to 0. An estimate of information can be negative, but has no root then."""
    return Estimate(*(max(end, 0.0) for end in estimate_of(quantity)))
