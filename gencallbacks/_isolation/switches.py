"""Replacements for library functions that act in guarded threads alone. Every other thread gets the real one."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from pathlib import Path
from types import MethodType, ModuleType
from typing import Any, NamedTuple

from gencallbacks._isolation.overlay import Overlay

# Python's own importer, and large libraries that keep no alias of a file function and would slow the search down.
_NOT_SEARCHED = {
    *("posix", "nt", "_io", "_signal", "gencallbacks", "lightning", "lightning_fabric", "pytorch_lightning", "numpy"),
    *("matplotlib", "pandas", "scipy", "sklearn", "sympy", "torch", "torchmetrics", "torchvision", "transformers"),
}
_TAG = "_gencallbacks_guard"
_searched: dict[str, tuple[tuple[int, int, int], list[str]]] = {}
_paused = threading.local()


@dataclass(eq=False)
class Guard:
    """What one guarded block uses in place of the user's things. `undo` runs just before the block ends."""

    files: Overlay
    temporary: Path
    undo: ExitStack
    open: bool = True
    stand_ins: dict[Any, Any] = field(default_factory=dict)


class Replacement(NamedTuple):
    """`substitute(guard, real, *args, **kwargs)` answers for the function `owner.name`."""

    owner: Any
    name: str
    substitute: Callable[..., Any]


# In a forked child, which has no thread of the user's, this guards the threads that have no guard of their own.
whole_process: Guard | None = None


def active_guard() -> Guard | None:
    """The guard of the calling thread, if it has one."""
    if getattr(_paused, "on", False):
        return None
    own = getattr(threading.current_thread(), _TAG, None)
    return own if own is not None and own.open else whole_process


def assign_guard(thread: threading.Thread, guard: Guard | None) -> None:
    setattr(thread, _TAG, guard)


@contextmanager
def _pausing(paused: bool) -> Iterator[None]:
    before, _paused.on = getattr(_paused, "on", False), paused
    try:
        yield
    finally:
        _paused.on = before


# Contexts or decorators: the first lets the calling thread reach the real things, and the second ends that.
unguarded, guarded_again = partial(_pausing, True), partial(_pausing, False)


@contextmanager
def switched(replacements: Sequence[Replacement]) -> Iterator[None]:
    """Install the replacements, also under the names that `from module import function` has given them."""
    own = [(each.owner, each.name, each) for each in replacements if hasattr(each.owner, each.name)]
    with ExitStack() as stack:
        for owner, name, replacement in [*own, *aliases(replacements)]:
            if not isinstance(getattr(owner, name), _Switch):
                stack.enter_context(replaced(owner, name, _Switch(owner, name, replacement.substitute)))
        yield


def aliases(replacements: Sequence[Replacement]) -> list[tuple[ModuleType, str, Replacement]]:
    """The globals of all modules that hold one of the functions. A module is searched again only if it has grown."""
    by_id = {
        id(getattr(each.owner, each.name, each)): each for each in replacements if isinstance(each.owner, ModuleType)
    }
    found = []
    for path, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and path.partition(".")[0] not in _NOT_SEARCHED:
            names = object.__getattribute__(module, "__dict__")
            version = id(module), len(names), len(by_id)
            if path == "__main__" or _searched.get(path, [None])[0] != version:
                _searched[path] = version, [name for name, value in list(names.items()) if id(value) in by_id]
            found += [(module, n, by_id[id(names[n])]) for n in _searched[path][1] if id(names.get(n)) in by_id]
    return found


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of an object, class or module for the length of a block."""
    own, before = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own:
            setattr(owner, name, before)
        else:
            delattr(owner, name)


class _Switch:
    """Calls the replacement in a guarded thread, and the real function in any other."""

    def __init__(self, owner: Any, name: str, substitute: Callable[..., Any]) -> None:
        update_wrapper(self, real := getattr(owner, name))
        self._real, self._substitute = real, substitute
        self._is_method = hasattr(inspect.getattr_static(owner, name), "__get__")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        guard = active_guard()
        return self._real(*args, **kwargs) if guard is None else self._substitute(guard, self._real, *args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return MethodType(self, instance) if self._is_method and instance is not None else self
