"""Replaces library functions for the rest of a worker's life."""

import glob
import inspect
import pathlib
import sys
from collections.abc import Callable, Mapping
from functools import update_wrapper
from pkgutil import resolve_name
from types import MethodType, ModuleType

# `substitute(real, *args, **kwargs)` answers for a function, which is named as "module:Class.function".
Substitutes = Mapping[str, Callable[..., object]]


def install(substitutes: Substitutes) -> None:
    """Put the substitutes in place, also under the names that `from module import function` has given them."""
    by_id = {}
    for path, substitute in substitutes.items():
        module, _, dotted = path.partition(":")
        inside, _, name = dotted.rpartition(".")
        owner = resolve_name(f"{module}:{inside}")
        # Some exist only on some systems.
        real = getattr(owner, name, None)
        if real is not None and not isinstance(real, _Replaced):
            replacement = _Replaced(real, substitute, is_method=inspect.isclass(owner))
            setattr(owner, name, replacement)
            if isinstance(owner, ModuleType):
                by_id[id(real)] = replacement
    if not by_id:
        return
    # Some versions of pathlib and glob keep file functions in classes.
    classes = [each for module in (pathlib, glob) for each in vars(module).values() if inspect.isclass(each)]
    for owner in [*(each for each in list(sys.modules.values()) if type(each) is ModuleType), *classes]:
        for name, value in list(vars(owner).items()):
            function = value.__func__ if type(value) is staticmethod else value
            if id(function) in by_id:
                setattr(owner, name, by_id[id(function)])


class _Replaced:
    """Unlike a Python function, it does not become a method when a class keeps it, and nor do the real ones."""

    def __init__(self, real: Callable[..., object], substitute: Callable[..., object], is_method: bool) -> None:
        update_wrapper(self, real, updated=())
        self._real, self._substitute, self._is_method = real, substitute, is_method

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self._substitute(self._real, *args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> object:
        return MethodType(self, instance) if self._is_method and instance is not None else self

    def __reduce__(self) -> str:
        return str(self._real.__qualname__)
