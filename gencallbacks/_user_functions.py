"""The functions that a user passes to add a metric, a measurement, a bound or a description: their names and calls."""

import inspect
import re
from collections.abc import Callable
from typing import TypeVar

from gencallbacks._errors import SetupError

T = TypeVar("T")
_NAME = re.compile(r"\w[\w .-]{0,119}")


def name_of(function: object, default: str) -> str:
    """The name of a function, of the one in a `partial`, or of a callable object's class. A lambda gets the default.

    >>> name_of(sum, "metric"), name_of(lambda: 0, "metric")
    ('sum', 'metric')
    """
    inner = getattr(function, "func", function)
    name = getattr(inner, "__name__", type(inner).__name__)[:40]
    return name if _NAME.fullmatch(name) else default


def checked_name(argument: str, name: object) -> str:
    """A name for a figure of the user's own. It becomes a column and a logger's key, so it must be a plain one."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise SetupError(f"A name in `{argument}` may have 120 letters, digits, spaces, dots and dashes, not {name!r}.")
    return name


def parameters_of(function: Callable[..., object]) -> list[str]:
    """The names of the positional parameters that have no default. Empty if a compiled function does not tell."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return []
    return [each.name for each in parameters if each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD]


def call_with(function: Callable[..., T], first: object, second: object) -> T:
    """Call a function with the first argument, and with the second too if it asks for two."""
    return function(first, second) if len(parameters_of(function)) > 1 else function(first)
