"""Replacements for library functions that act in guarded threads alone. Every other thread gets the real one."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import update_wrapper
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from gencallbacks._isolation.overlay import Overlay

# Python's own importer, and large libraries that keep no alias of a file function and would slow the search down.
_NOT_SEARCHED = {
    *("posix", "nt", "_io", "_signal", "gencallbacks", "lightning", "lightning_fabric", "pytorch_lightning", "numpy"),
    *("matplotlib", "pandas", "scipy", "sklearn", "sympy", "torch", "torchmetrics", "torchvision", "transformers"),
}
_TAG = "_gencallbacks_guard"
_paused = threading.local()


@dataclass(eq=False)
class Guard:
    """What one guarded block uses in place of the user's things. `undo` runs when the block ends."""

    files: Overlay
    temporary: Path
    undo: ExitStack
    open: bool = True
    stand_ins: dict[str, Any] = field(default_factory=dict)


class Replacement(NamedTuple):
    """`guarded(guard, real, *args, **kwargs)` answers for the function `owner.name`."""

    owner: Any
    name: str
    guarded: Callable[..., Any]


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
def unguarded(pause: bool = True) -> Iterator[None]:
    """Let the calling thread reach the real things. `pause=False` ends such a pause for a while."""
    before, _paused.on = getattr(_paused, "on", False), pause
    try:
        yield
    finally:
        _paused.on = before


@contextmanager
def switched(replacements: Sequence[Replacement]) -> Iterator[None]:
    """Install the replacements, also under the names that `from module import function` has given them."""
    switches: dict[int, _Switch] = {}
    with ExitStack() as stack:
        for owner, name, guarded in replacements:
            if (real := getattr(owner, name, None)) is not None:
                switch = _Switch(real, guarded)
                stack.enter_context(replaced(owner, name, switch))
                switches.update({id(real): switch} if isinstance(owner, ModuleType) else {})
        for path, module in list(sys.modules.items()):
            searched = isinstance(module, ModuleType) and path.partition(".")[0] not in _NOT_SEARCHED
            for name, value in list(object.__getattribute__(module, "__dict__").items()) if searched else ():
                if id(value) in switches:
                    stack.enter_context(replaced(module, name, switches[id(value)]))
        yield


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

    def __init__(self, real: Callable[..., Any], guarded: Callable[..., Any]) -> None:
        update_wrapper(self, real)
        self._real, self._guarded = real, guarded

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        guard = active_guard()
        return self._real(*args, **kwargs) if guard is None else self._guarded(guard, self._real, *args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        is_method = isinstance(self._real, FunctionType) or hasattr(self._real, "__objclass__")
        return MethodType(self, instance) if is_method and instance is not None else self
