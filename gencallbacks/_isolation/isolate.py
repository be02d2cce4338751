"""Runs the user's code on a copy: in a forked child if that can work, and else under the guard in this process."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch

from gencallbacks._errors import log, warn
from gencallbacks._isolation.child import CannotFork, Child
from gencallbacks._isolation.guard import guarded
from gencallbacks._isolation.switches import unguarded

T = TypeVar("T")


def can_fork() -> bool:
    """Whether torch works in a forked child. With a GPU in sight it does not, even for a training on the CPU."""
    return sys.platform == "linux" and not torch.cuda.is_available() and not torch.xpu.is_available()


class Isolation:
    """Runs functions, one at a time, so that they change nothing of the user's. Use it in a `with` block.

    The child is forked at the first call and serves all later ones, so what a function caches there stays.

    Args:
        shared: The objects that functions and their arguments and results refer to. Anything else is pickled.
        around: Gives a context for each call, which puts back what the guard does not know of.
        fork: False for code that is known not to work in a child. It turns False when that is found out.
    """

    def __init__(
        self, *shared: Any, around: Callable[[], AbstractContextManager[Any]] = nullcontext, fork: bool = True
    ) -> None:
        self._shared, self._around, self.fork = shared, around, fork and can_fork()
        self._child: Child | None = None

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """The result of `function(*args)`."""
        (result,) = self.stream(_as_stream, function, *args)
        return result

    def stream(self, function: Callable[..., Iterator[T]], *args: Any, **callbacks: Callable[..., Any]) -> Iterator[T]:
        """Yield what `function(*args, **callbacks)` yields. The callbacks run unguarded, in the caller's process.

        If the child turns out not to work, the function starts again in this process, so an item may come twice.
        """
        if self.fork:
            try:
                yield from self._in_child(function, args, callbacks)
                return
            except CannotFork as reason:
                log.warning("A forked child does not work.", exc_info=True)
                self._stop_forking(str(reason))
        with self._around(), guarded():
            for item in function(*args, **{name: unguarded()(each) for name, each in callbacks.items()}):
                with unguarded():
                    yield item

    def check_dataset(self, dataset: Any, index: int = 0) -> None:
        """Stop forking if this shared dataset fails in the child, as one that needs an open connection does."""
        if self.fork and not self.call(_can_fetch, dataset, index):
            self._stop_forking("the dataset fails in a forked one")

    def close(self) -> None:
        """Stop whatever is running. The next call forks again."""
        child, self._child = self._child, None
        if child is not None:
            child.close()

    def __enter__(self) -> "Isolation":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _stop_forking(self, reason: str) -> None:
        self.close()
        self.fork = False
        warn(f"Copies run in your own process, because {reason}. They can reach your globals and open files there.")

    def _in_child(self, function: Callable[..., Iterator[T]], args: Any, callbacks: Any) -> Iterator[T]:
        child = self._child = self._child or Child(self._shared, self._around)
        try:
            yield from child.stream(function, *args, **callbacks)
        except BaseException:
            # It may be in the midst of its work, or have been left in any state by the failure.
            self.close()
            raise


def _can_fetch(dataset: Any, index: int) -> bool:
    try:
        dataset.__getitems__([index]) if hasattr(dataset, "__getitems__") else dataset[index]
    except Exception:
        log.warning("A forked child does not work: it cannot read the dataset.", exc_info=True)
        return False
    return True


def _as_stream(function: Callable[..., T], *args: Any) -> Iterator[T]:
    yield function(*args)
