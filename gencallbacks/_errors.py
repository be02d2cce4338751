"""Errors and warnings, and the argument checks that several entry points share."""

import logging
import math
import warnings
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

# Failures that the package goes on from are logged here, with their traceback. A study keeps them in errors.log.
log = logging.getLogger("gencallbacks")
log.addHandler(logging.NullHandler())


class SetupError(ValueError):
    """An argument, training, dataset or stored study that cannot be measured. The message gives cause and remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(message)


class EngineNotSupported(Exception):
    """An engine cannot train this learner as a plain Lightning fit would. The message is the reason."""


class GeneralizationWarning(UserWarning):
    """A warning that something went wrong, or limits what the numbers mean. The user's script goes on."""

    def __init__(self, message: str) -> None:
        super().__init__(message)


def warn(message: str) -> None:
    """Issue a `GeneralizationWarning`."""
    warnings.warn(f"gencallbacks: {message}", GeneralizationWarning, stacklevel=2)


def describe(error: BaseException) -> str:
    """An error as text for a message. Its class is named unless it is one of ours, whose messages stand alone."""
    return str(error) if isinstance(error, SetupError | EngineNotSupported) else f"{type(error).__name__}: {error}"


def first_line(error: BaseException) -> str:
    """A short description of an error, for a note."""
    return describe(error).splitlines()[0][:160]


def is_number(value: Any) -> bool:
    """Whether a value is a finite real number. True and False are not."""
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def whole_number(name: str, value: Any, least: int, why: str = "") -> int:
    """The argument `name` as an int. Raises `SetupError`, ending in `why`, unless it is one of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise SetupError(f"`{name}` must be a whole number of at least {least}, not {value!r}. {why}".strip())
    return int(value)


def checked_eta(eta: Any, layers: Sequence[str] | None = None) -> float | tuple[float, ...] | None:
    """The `eta` argument as None, a float, or a tuple with a float per layer.

    Eta, the contraction, is the share of information that a layer hands on. Raises `SetupError` for a value outside (0,
    1], or if `layers` is given and has another length.
    """
    if eta is None:
        return None
    several = hasattr(eta, "__iter__") and not isinstance(eta, str)
    values = list(eta) if several else [eta]
    if not values or not all(is_number(value) and 0 < value <= 1 for value in values):
        raise SetupError(
            f"`eta` is the share of information that a layer hands on, so it must lie in (0, 1], not {eta!r}. "
            "Give one number or one per layer, or leave it out to use only the measured value."
        )
    if several and layers is not None and len(values) != len(layers):
        raise SetupError(
            f"`eta` has {len(values)} values but the model has {len(layers)} layers ({', '.join(layers)}). "
            "Give one value per layer, or a single number."
        )
    return tuple(map(float, values)) if several else float(eta)


def checked_loss_range(loss_range: Any) -> tuple[float, float] | None:
    """The `loss_range` argument as None or (low, high). Raises `SetupError` for anything else."""
    if loss_range is None:
        return None
    ends = list(loss_range) if hasattr(loss_range, "__iter__") else []
    if len(ends) != 2 or not all(map(is_number, ends)) or ends[0] >= ends[1]:
        raise SetupError(f"`loss_range` must be two finite numbers (low, high) with low < high, not {loss_range!r}.")
    return float(ends[0]), float(ends[1])
