"""Functions that take the place of a method of a copy."""

from collections.abc import Callable
from typing import Any


def do_nothing(*args: object, **kwargs: object) -> None:
    """Take any arguments, and return None."""
    return None


def returning(value: object) -> Callable[..., Any]:
    """A function that returns this value, whatever it is given."""
    return lambda *args, **kwargs: value
