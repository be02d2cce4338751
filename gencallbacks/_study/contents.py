"""What an object holds outside of its `__dict__`: in slots, in compiled code, or in the labels of a table."""

import copyreg
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from inspect import ismemberdescriptor
from operator import methodcaller
from typing import Any
from uuid import UUID

import numpy as np
import torch

# These say where or when a learner runs, or how far it has got, and would make each start another study.
_NO_SETTINGS = (UUID, Iterator, torch.device, torch.Generator)
_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator)
_CONTAINERS = (list, tuple, dict, set, frozenset)


def slots(thing: Any) -> dict[str, Any]:
    """The values in an object's `__slots__`, by name.

    >>> from fractions import Fraction
    >>> slots(Fraction(1, 3))["_denominator"]
    3
    """
    found = {}
    for base in type(thing).__mro__ if not _is_incidental(thing) else ():
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if ismemberdescriptor(member):
                # A slot need not have been filled.
                with suppress(AttributeError):
                    found[name] = member.__get__(thing)
    return found


def contents(thing: Any) -> tuple[Any, ...]:
    """The values of a pandas object with its labels, or those of an object that has no attributes. Else empty.

    The second kind, such as a date or a regular expression, shows its values in the form in which it is pickled.

    >>> from datetime import timedelta
    >>> contents(timedelta(days=7)), contents(object())
    ((7, 0, 0), ())
    """
    if _is_incidental(thing):
        return ()
    if is_table(thing):
        return _table_contents(thing)
    kind = type(thing)
    is_code = hasattr(kind, "__get__") or (callable(thing) and hasattr(thing, "__name__"))
    if is_code or isinstance(thing, _CONTAINERS) or hasattr(thing, "__dict__") or slots(thing):
        return ()
    try:
        reduced = copyreg.dispatch_table.get(kind, methodcaller("__reduce_ex__", 4))(thing)
    except Exception:
        # A lock, a connection or the like. It cannot be pickled, and holds no setting.
        return ()
    # Text is the name of a constant, such as Ellipsis.
    _, arguments, *state = (None, ()) if isinstance(reduced, str) else reduced
    parts = (*arguments, *(tuple(part) if isinstance(part, Iterator) else part for part in state))
    return parts if any(p is not None and p is not kind for p in parts) else ()


def is_table(thing: Any) -> bool:
    """Whether it is a DataFrame, Series, index or array of pandas, which this package does not import."""
    return hasattr(type(thing), "to_numpy") and any(b.__module__.split(".")[0] == "pandas" for b in type(thing).__mro__)


def _table_contents(table: Any) -> tuple[Any, ...]:
    is_frame = hasattr(type(table), "columns")
    dtypes: list[Any] = list(table.dtypes) if is_frame else [getattr(table, "dtype", None)]
    categories = [(dtype.categories.to_numpy(), dtype.ordered) for dtype in dtypes if hasattr(dtype, "categories")]
    axes = [(tuple(axis.names), axis.to_numpy()) for axis in getattr(table, "axes", ())]
    name = None if is_frame else getattr(table, "name", None)
    return table.to_numpy(), name, tuple(map(str, dtypes)), tuple(categories), tuple(axes)


def _is_incidental(thing: Any) -> bool:
    """Whether an object is no setting. A time with microseconds was read from the clock."""
    return isinstance(thing, _NO_SETTINGS + _GENERATORS) or (isinstance(thing, datetime) and thing.microsecond > 0)
