"""Keeps a copy from leaving things behind in its process: unguarded threads, exit handlers and signal handlers."""

import atexit
import inspect
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from gencallbacks._isolation.switches import Guard, Replacement, assign_guard

# The signals by which users and schedulers steer a job.
STEERING_SIGNALS = [each for each in signal.Signals if each.name[3:] in ("HUP", "INT", "TERM", "USR1", "USR2")]
# A copy's thread that saves in the background gets this long to finish. One that serves for ever must not hold us up.
_JOIN_SECONDS = 5


def process_replacements() -> list[Replacement]:
    return [
        Replacement(signal, "signal", partial(_set_handler, os.getpid())),
        Replacement(atexit, "register", _register_at_exit),
        Replacement(threading.Thread, "start", _start_guarded),
        Replacement(ThreadPoolExecutor, "submit", _submit),
        Replacement(ThreadPoolExecutor, "shutdown", _shut_down),
        # A copy runs on one rank alone. Lightning and torchmetrics would start collectives that nobody answers.
        Replacement(torch.distributed, "is_initialized", lambda *_: False),
    ]


def _set_handler(process: int, guard: Guard, real: Callable[..., Any], number: int, handler: Any) -> Any:
    """Leave the steering signals to the user. Processes that the copy forks, such as a loader's, are its own."""
    return signal.getsignal(number) if number in STEERING_SIGNALS and os.getpid() == process else real(number, handler)


def _register_at_exit(guard: Guard, real: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Drop a hook's exit handler. Libraries that set themselves up during a copy need theirs."""
    caller = inspect.stack(0)[2]
    package = caller.frame.f_globals.get("__name__", "").partition(".")[0]
    library = caller.function == "<module>" or package in {"torch", *sys.stdlib_module_names}
    return real(function, *args, **kwargs) if library else function


def _start_guarded(guard: Guard, real: Callable[..., Any], thread: threading.Thread) -> None:
    assign_guard(thread, guard)
    real(thread)
    if not thread.daemon:
        guard.undo.callback(thread.join, _JOIN_SECONDS)


def _submit(guard: Guard, real: Callable[..., Any], pool: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Give the work to a pool of the copy's own. The user's threads are unguarded, and a child does not have them."""
    if pool not in guard.stand_ins:
        setup = getattr(pool, "_initializer", None), getattr(pool, "_initargs", ())
        guard.stand_ins[pool] = ThreadPoolExecutor(pool._max_workers, "", *setup)
    return real(guard.stand_ins[pool], *args, **kwargs)


def _shut_down(guard: Guard, real: Callable[..., Any], pool: Any, /, *args: Any, **kwargs: Any) -> None:
    if pool in guard.stand_ins:
        real(guard.stand_ins.pop(pool), *args, **kwargs)


def finish_pools(guard: Guard) -> None:
    """Wait for the work that a copy has submitted. Call it while the guard is open, from outside of it."""
    for pool in [each for each in guard.stand_ins.values() if isinstance(each, ThreadPoolExecutor)]:
        pool.shutdown()
