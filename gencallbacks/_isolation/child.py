"""A forked child process that runs functions for its parent. Whatever they do to their process ends with it."""

import ctypes
import gc
import logging
import logging.handlers
import os
import shutil
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from multiprocessing import Pipe
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import psutil

from gencallbacks._errors import GeneralizationWarning, log
from gencallbacks._isolation.channel import Channel, RemoteTraceback, portable
from gencallbacks._isolation.confine import detach_descriptors, forbid_changes_outside
from gencallbacks._isolation.guard import before_fork, guard_whole_process, new_scratch_path
from gencallbacks._isolation.overlay import writable_folders
from gencallbacks._isolation.process import STEERING_SIGNALS
from gencallbacks._isolation.switches import unguarded

_STALL_SECONDS = 10
_SECONDS_TO_CLEAN_UP = 10
# glibc's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD.
_MALLOC_OPTIONS = {-1: 2**28, -3: 2**25}


class CannotFork(Exception):
    """The user's code needs something that a forked child does not inherit, such as a thread or a connection."""


class Child:
    """Runs one function at a time. It has everything that the parent had when it was made, and no way to change it.

    Args:
        shared: Objects that functions, arguments and results may refer to without being pickled.
        around: Gives a context in which each function runs.
    """

    def __init__(self, shared: Sequence[Any], around: Callable[[], AbstractContextManager[Any]]) -> None:
        before_fork()
        return_freed_memory()
        ours, theirs = Pipe()
        # The child sees this pipe close when the parent dies, even by SIGKILL.
        lifeline, self._lifeline = Pipe(duplex=False)
        self._channel, self._scratch, self._pid = Channel(ours, shared), new_scratch_path(), 0
        serve = partial(_serve, Channel(theirs, shared), lifeline.fileno(), self._scratch, around, os.getpid())

        def fork() -> None:
            with suppress(OSError):
                self._pid = os.fork() or serve()

        # From a new thread, since OpenMP hangs in a child whose forking thread had used it.
        with theirs, lifeline:
            (thread := threading.Thread(target=fork)).start()
            thread.join()
        if not self._pid:
            raise CannotFork("the system refuses to start a process")

    def stream(
        self, function: Callable[..., Iterator[Any]], *args: Any, **callbacks: Callable[..., Any]
    ) -> Iterator[Any]:
        """Yield what `function(*args, **callbacks)` yields in the child. The callbacks run in the parent."""
        self._channel.send(function, args, list(callbacks))
        while True:
            kind, *content = self._next_message()
            if kind == "item":
                yield content[0]
            elif kind == "callback":
                callbacks[content[0]](*content[1:])
            elif kind == "warning":
                warnings.warn(content[0], GeneralizationWarning, stacklevel=2)
            elif kind == "log":
                log.handle(content[0])
            elif kind == "error":
                raise content[0] from RemoteTraceback(content[1])
            else:
                return

    def close(self) -> None:
        """Kill the child and what it has started, and remove its files."""
        if pid := self._pid:
            for kill in (os.killpg, os.kill):
                with suppress(ProcessLookupError):
                    kill(pid, signal.SIGKILL)
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)
            self._pid = 0
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._lifeline.close()

    def _next_message(self) -> Any:
        """Raises `CannotFork` if the child idles on a lock for long, and `ChildProcessError` if it has died."""
        idle, before = 0, 0.0
        while not self._channel.connection.poll(1):
            used, waits_for_lock = _activity(self._pid)
            idle, before = (idle + 1 if waits_for_lock and used - before < 0.015 else 0), used
            if idle >= _STALL_SECONDS:
                raise CannotFork("a copy waits for a thread or lock of your process")
        try:
            return self._channel.receive()
        except (EOFError, ConnectionError):
            raise ChildProcessError("the process of the copies died, perhaps for lack of memory") from None


def _activity(pid: int) -> tuple[float, bool]:
    """The processor time of a process and its children, and whether it may be waiting for a lock."""
    with suppress(psutil.Error, OSError):
        process, place = psutil.Process(pid), Path(f"/proc/{pid}/wchan")
        used = sum(sum(each.cpu_times()[:2]) for each in (process, *process.children(recursive=True)))
        waiting_in = place.read_text() if place.exists() else "0"
        return used, process.status() != psutil.STATUS_STOPPED and (waiting_in == "0" or "futex" in waiting_in)
    return 0.0, False


def _serve(
    channel: Channel, lifeline: int, scratch: Path, around: Callable[[], AbstractContextManager[Any]], parent: int
) -> NoReturn:
    """The child's whole life. It never returns, so none of the parent's cleanup runs in it."""
    try:
        _leave_parent(channel, lifeline, scratch, parent)
        with guard_whole_process(scratch):
            while True:
                function, args, names = channel.receive()
                callbacks = {name: partial(channel.send, "callback", name) for name in names}
                try:
                    with around():
                        for item in function(*args, **callbacks):
                            channel.send("item", item)
                except BaseException as error:
                    channel.send("error", *portable(error))
                else:
                    channel.send("done")
                return_freed_memory()
    except BaseException as error:
        channel.send("error", *portable(error))
    finally:
        # The parent kills the child. If the parent is gone, `_end_with_parent` does so, and needs a moment.
        time.sleep(_SECONDS_TO_CLEAN_UP)
        os._exit(1)


def _leave_parent(channel: Channel, lifeline: int, scratch: Path, parent: int) -> None:
    """Detach the child's signals, descriptors and output, send its warnings and logs home, and confine its writes."""
    # Finalizers of the parent's objects, such as a TemporaryDirectory's, must not run here.
    gc.freeze()
    reuse_freed_memory()
    # With a group of its own, Ctrl-C reaches only the parent, and the parent can kill the loaders' workers too.
    os.setpgid(0, 0)
    signal.set_wakeup_fd(-1)
    for number in STEERING_SIGNALS:
        signal.signal(number, partial(_pass_on, os.getpid(), parent))
    (scratch / "tmp").mkdir(mode=0o700, parents=True)
    detach_descriptors({channel.connection.fileno(), lifeline}, scratch)
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115 (it stays open)
    os.environ.update(TMPDIR=str(scratch / "tmp"), WANDB_MODE="disabled")
    # Before the kernel's rules, which bind only the threads that start after them.
    threading.Thread(target=_end_with_parent, args=(lifeline, scratch), daemon=True).start()
    warnings.showwarning = lambda message, kind, *_, **__: (
        channel.send("warning", str(message)) if kind is GeneralizationWarning else None
    )
    to_parent: Any = SimpleNamespace(put_nowait=partial(channel.send, "log"))
    log.handlers, log.propagate = [logging.handlers.QueueHandler(to_parent)], False
    if not forbid_changes_outside([scratch, Path("/dev"), Path("/proc"), *writable_folders()]):
        log.info("This system has no Landlock, so compiled code and programs that a copy runs can change files.")


def reuse_freed_memory() -> None:
    """Keep one batch's memory for the next. Fetching new pages from the system can take as long as scoring does."""
    with suppress(AttributeError, OSError, TypeError):
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)


def return_freed_memory() -> None:
    """Give the system the freed pages that glibc keeps. After a fork, the child would copy each that it used."""
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def _pass_on(child: int, parent: int, number: int, frame: Any) -> None:
    """A signal for the child is meant for the job. Processes that the child has forked get the default action."""
    if os.getpid() == child:
        os.kill(parent, number)
    else:
        os._exit(128 + number)


def _end_with_parent(lifeline: int, scratch: Path) -> None:
    os.read(lifeline, 1)
    with unguarded():
        # Renamed first, so that a copy which is still writing cannot add to it.
        with suppress(OSError):
            scratch = scratch.rename(scratch.with_suffix(".ended"))
        shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)
