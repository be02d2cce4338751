"""Checks of the arguments that several entry points share."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeGuard

from gencallbacks._errors import SetupError

# One slash is enough, since `Path` and `normpath` make "s3:/bucket" of "s3://bucket". A single letter is a drive.
_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+:[/\\]")
LARGEST_CONSTANT = 1e50


def is_number(value: object) -> TypeGuard[float]:
    """Whether a value is a finite real number. True and False are not."""
    return isinstance(value, Real) and not isinstance(value, bool) and bool(abs(plain(value)) <= sys.float_info.max)


def whole_number(name: str, value: object, least: int, why: str = "", *, most: int | None = None) -> int:
    """The argument `name` as an int. Raises `SetupError` if it is above `most`, or with `why` if below `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise SetupError(f"`{name}` must be a whole number of at least {least}, not {value!r}. {why}".strip())
    if most is not None and int(value) > most:
        raise SetupError(f"`{name}` can be at most {most:,}, not {value!r}.")
    return int(value)


def number_between(name: str, value: object, least: float, most: float | None = None) -> float:
    """The argument `name` as a plain number. Raises `SetupError` unless it is a finite one within the limits."""
    value = plain(value)
    if not is_number(value) or value < least or (most is not None and value > most):
        limits = f"of at least {least}" if most is None else f"between {least} and {most}"
        raise SetupError(f"`{name}` must be a number {limits}, not {value!r}.")
    return value


def whole_numbers(name: str, values: object, least: int) -> Sequence[int]:
    """The argument `name` as a plain list or tuple of ints. Raises `SetupError` unless each is at least `least`."""
    values = plain(values)
    if not isinstance(values, list | tuple):
        raise SetupError(f"`{name}` must be a list of whole numbers, not {values!r}.")
    return type(values)(whole_number(f"{name}[{index}]", value, least) for index, value in enumerate(values))


def plain(value: Any) -> Any:
    """A value with Python's own lists, dicts and numbers in place of those of OmegaConf, NumPy, pandas or torch.

    >>> import numpy as np
    >>> plain({"widths": np.array([8, 4]), "range": (np.float32(0.5), 1), "epochs": range(1, 3)})
    {'widths': [8, 4], 'range': (0.5, 1), 'epochs': [1, 2]}
    """
    if isinstance(value, Mapping):
        return {plain(key): plain(part) for key, part in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return (tuple if isinstance(value, tuple) else list)(map(plain, value))
    return value.tolist() if hasattr(type(value), "tolist") else value


def local_path(name: str, value: object, remedy: str = "Give a local path, or one on a mounted drive.") -> Path:
    """The argument `name` as a path, with `~` expanded. Raises `SetupError` for a URL, or for what is no path."""
    # Before `os.fspath`, which makes a cloud library's path download itself.
    if _URL.match(str(value)):
        raise SetupError(f"`{name}` is the URL {str(value)!r}, and gencallbacks uses only local files. {remedy}")
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise SetupError(f"`{name}` must be a path, not {value!r}.")
    try:
        os.fsencode(value)
        return Path(value).expanduser()
    except UnicodeEncodeError as error:
        raise SetupError(
            f"`{name}` is {value!r}, which this locale's encoding ({error.encoding}) cannot spell. Set PYTHONUTF8=1, "
            "or choose another name."
        ) from error
    except RuntimeError as error:
        raise SetupError(f"`{name}` is {value!r}, and there is no such home folder. Give the full path.") from error


def as_utf8(name: str) -> str:
    """A file name or an argument, with the bytes that the locale could not decode read as UTF-8.

    >>> as_utf8("Zo\\udcc3\\udcab") == "Zo\\xeb"
    True
    """
    return name.encode(errors="surrogateescape").decode(errors="replace")


def checked_constant(name: str, value: object) -> float | None:
    """The argument `K` or `R` as None or a float. Raises `SetupError` unless it is positive and no bound overflows."""
    if value is None:
        return None
    value = plain(value)
    if not (is_number(value) and value > 0):
        raise SetupError(f"`{name}` must be a positive number, not {value!r}. Leave it out to have it measured.")
    if value > LARGEST_CONSTANT:
        raise SetupError(f"`{name}` can be at most {LARGEST_CONSTANT:g}, or the bounds overflow, not {value:g}.")
    return float(value)


def checked_eta(eta: Any, layers: Sequence[str] | None = None) -> float | tuple[float, ...] | None:
    """The `eta` argument as None, a float, or a tuple with a float per layer.

    Eta, the contraction, is the share of information that a layer hands on. Raises `SetupError` for a value outside (0,
    1], or if `layers` is given and has another length.
    """
    if eta is None:
        return None
    eta = plain(eta)
    several = hasattr(eta, "__iter__") and not isinstance(eta, str | dict)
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


def checked_loss_range(loss_range: object) -> tuple[float, float] | None:
    """The `loss_range` argument as None or (low, high). Raises `SetupError` for anything else."""
    if loss_range is None:
        return None
    loss_range = plain(loss_range)
    ends = list(loss_range) if hasattr(loss_range, "__iter__") else []
    if len(ends) != 2 or not all(map(is_number, ends)) or ends[0] >= ends[1]:
        raise SetupError(f"`loss_range` must be two finite numbers (low, high) with low < high, not {loss_range!r}.")
    return float(ends[0]), float(ends[1])
