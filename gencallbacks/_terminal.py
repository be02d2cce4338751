"""What all printed text has in common: it cannot steer the terminal, and W&B does not record it."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

_PRINTING = threading.RLock()
_VERBOSE = ContextVar("verbose", default=True)


def is_verbose() -> bool:
    return _VERBOSE.get()


@contextmanager
def verbosity(verbose: bool) -> Iterator[None]:
    """Say whether the block prints its progress and its report. Warnings are issued either way."""
    before = _VERBOSE.set(verbose)
    try:
        yield
    finally:
        _VERBOSE.reset(before)


def printable(text: str) -> str:
    """A user's text with control characters spelled out, so that it cannot steer the terminal.

    >>> printable("a\\x1b[2Jb")
    'a\\\\x1b[2Jb'
    """
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


@contextmanager
def unrecorded() -> Iterator[None]:
    """Keep what is printed out of the console log that W&B uploads, since it names paths, classes and errors.

    W&B records a stream by giving the object a `write` of its own, which hides that of its class.
    """
    with _PRINTING, ExitStack() as afterwards:
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            own = getattr(stream, "__dict__", {})
            writer = getattr(own.get("write"), "__module__", None) or ""
            if writer.startswith("wandb.") and hasattr(type(stream), "write"):
                afterwards.callback(own.update, write=own.pop("write"))
        yield
