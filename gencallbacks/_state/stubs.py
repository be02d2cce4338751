"""Functions that take the place of a method of a copy."""

from collections.abc import Callable


def do_nothing(*args: object, **kwargs: object) -> None:
    """Take any arguments, and return None."""
    return None


def returning(value: object) -> Callable[..., object]:
    """A function that returns this value, whatever it is given."""
    return lambda *args, **kwargs: value
