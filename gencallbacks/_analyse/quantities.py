"""From estimates to the report's quantities."""

from collections.abc import Iterator, Sequence

import numpy as np

from gencallbacks._estimators.intervals import LEVEL, Estimate, mean_of_grid, mean_of_samples, p_value
from gencallbacks._report import Quantity, Status

NULLS = 99
# The fewest that can give p = 0.05.
FEW_NULLS = 19
_RUN_BLOCKS = 8
_SATURATED = 0.97


def unavailable(note: str, unit: str = "") -> Quantity:
    return Quantity(unit=unit, note=f"Missing: {note}")


def measured(
    estimate: Estimate,
    unit: str,
    note: str = "",
    *,
    nulls: np.ndarray | None = None,
    p: float | None = None,
    ceiling: float | None = None,
    noise_note: str = "Not distinguishable from its null.",
) -> Quantity:
    """An estimate with its status: `noise` against its nulls, `saturated` against its ceiling, or `ok`.

    `p` takes the place of the plain test against `nulls`.
    """
    status: Status = "ok"
    if nulls is not None and (p_value(estimate.value, nulls) if p is None else p) > LEVEL:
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
    if len(values) < 2 or not np.isfinite(values).all():
        return unavailable("it was not recorded, or is infinite.", unit)
    return measured(mean_of_samples(np.array(values, dtype=np.float64)), unit, note)


def all_but_a_block(runs: int) -> list[np.ndarray]:
    """The masks of a jackknife over runs."""
    blocks = min(runs, _RUN_BLOCKS)
    return [np.arange(runs) % blocks != block for block in range(blocks)]


def over_pairs(by_pair: np.ndarray, jackknife: np.ndarray) -> Estimate:
    """The mean of the pairs' values that are not NaN. `jackknife` is that mean without each block of runs."""
    return mean_of_grid(by_pair[None, ~np.isnan(by_pair)], (len(jackknife) - 1) * float(jackknife.var()))


def estimate_of(quantity: Quantity) -> Estimate:
    """The numbers of a quantity that has them. Without an interval, both ends are the value."""
    value = quantity.value
    if value is None:
        raise ValueError(f"This quantity has no value: {quantity.note}")
    low, high = (value if end is None else end for end in (quantity.low, quantity.high))
    return Estimate(value, low, high)


def theorems_information(in_loss: Quantity, information: Quantity) -> Estimate:
    """The I_loss that a formula must reach to be proven. If it is noise, that is its upper end, though at most I_0."""
    estimate = estimate_of(in_loss)
    if in_loss.status != "noise":
        return estimate
    return Estimate(
        max(estimate.value, min(estimate.high, estimate_of(information).value)), estimate.low, estimate.high
    )


def redrawn_coins(shape: tuple[int, ...], rng: np.random.Generator, count: int = NULLS) -> Iterator[np.ndarray]:
    """The null of every test: coins that the runs cannot have seen."""
    for _ in range(count):
        yield rng.integers(0, 2, shape, dtype=np.uint8)
