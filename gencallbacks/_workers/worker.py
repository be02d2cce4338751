"""Worker processes, as the user's process sees them: starting one, keeping it warm, and talking to it."""

import math
import os
import pickle
import signal
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from multiprocessing import Pipe
from subprocess import Popen
from typing import Any

import psutil
from joblib.externals.loky.backend.process import LokyProcess

from gencallbacks._compat.private import launch
from gencallbacks._errors import log
from gencallbacks._terminal import unrecorded
from gencallbacks._workers import life
from gencallbacks._workers.parcel import Parcel, Unpickler, remove_with

_KEPT_WARM = 1
# What a worker takes once it has imported torch and Lightning.
_IDLE_BYTES = 2**29
_SECONDS_TO_START = 600
_idle: "list[Worker]" = []
# How many a study that is under way wants to have ready.
_wanted = 0
if os.name == "posix":
    os.register_at_fork(after_in_child=_idle.clear)


class OutOfTime(Exception):
    """A worker did not answer before its deadline."""


class WorkerDied(ChildProcessError):
    """A worker has ended while it was at work. `code` is its exit status, or minus the number of a signal."""

    def __init__(self, code: int) -> None:
        self.code = code
        super().__init__(code)

    @property
    def was_killed(self) -> bool:
        """Whether it was by SIGKILL, which is what the system sends when memory runs out."""
        return self.code == -9

    def __str__(self) -> str:
        how = f"was ended by {signal.Signals(-self.code).name}" if self.code < 0 else f"exited with status {self.code}"
        return f"the process of the copies {how}{', as happens when memory runs out' * self.was_killed}"


class RemoteTraceback(Exception):
    """The cause of an error that another process raised. Its text is the traceback there."""


class Worker:
    """A new Python process, which does not run the user's script again. It takes one task at a time.

    Attributes:
        holds_gpu: Whether it has opened a CUDA device. That takes memory there until the process ends.
    """

    def __init__(self) -> None:
        # A short name, since sockets are made in it.
        scratch = os.path.realpath(tempfile.mkdtemp(prefix="gcb-"))
        self._connection, theirs = Pipe()
        with theirs:
            self._process = launch(LokyProcess(target=life.live, args=(theirs, os.getpid(), scratch), daemon=False))
        self.end = remove_with(self, scratch, "folder", partial(_kill, self._process))
        self.holds_gpu, self._busy = False, True

    @staticmethod
    def ready() -> "Worker":
        """A warm worker or a new one, once it can take a task."""
        for last_try in (False, False, True):
            try:
                worker = _idle.pop()
            except IndexError:
                worker = Worker()
            try:
                # It may still be starting, or ending its last study. A signal to the whole job ends one that starts.
                list(worker._answers((), {}, time.monotonic() + _SECONDS_TO_START))
                break
            except WorkerDied:
                if last_try:
                    raise
        return worker

    def run(
        self,
        task: Parcel,
        shared: Sequence[object] = (),
        callbacks: Mapping[str, Callable[..., object]] | None = None,
        deadline: float = math.inf,
        moved: Mapping[str, str] | None = None,
    ) -> Iterator[Any]:
        """Yield the items of a task, which is a generator function with its arguments. See `Isolation.stream`."""
        self._submit(task, moved or {}, list(callbacks or {}))
        yield from self._answers(shared, callbacks or {}, deadline)

    def release(self) -> None:
        """Let go of the study. The process stays warm for the next, unless it is at work or holds a GPU."""
        if self._busy or self.holds_gpu or len(_idle) >= max(_KEPT_WARM, _wanted):
            self.end()
        else:
            self._submit(None, {}, [])
            _idle.append(self)

    def _submit(self, task: Parcel | None, moved: Mapping[str, str], callbacks: list[str]) -> None:
        self._busy = True
        try:
            self._connection.send_bytes(pickle.dumps((task, moved, log.getEffectiveLevel(), callbacks)))
        except ConnectionError:
            log.debug("A worker has ended. Waiting for its answer will tell how.")

    def _answers(
        self, shared: Sequence[object], callbacks: Mapping[str, Callable[..., object]], deadline: float
    ) -> Iterator[object]:
        failure = None
        try:
            while self._busy:
                kind, *content = Unpickler(self._receive(deadline), shared).load()
                if kind == "item":
                    yield content[0]
                elif kind == "callback":
                    callbacks[content[0]](*content[1:])
                elif kind == "warning":
                    with unrecorded():
                        warnings.warn(content[0], stacklevel=2)
                elif kind == "log":
                    log.handle(content[0])
                elif kind == "error":
                    failure = content
                else:
                    self.holds_gpu, self._busy = content[0], False
            if self._process.poll() is not None:
                raise WorkerDied(self._process.wait())
        finally:
            if self._busy:
                self.end()
        if failure is not None:
            raise failure[0] from RemoteTraceback(failure[1])

    def _receive(self, deadline: float) -> bytes:
        try:
            while not self._connection.poll(0.2) and self._process.poll() is None and time.monotonic() < deadline:
                pass
            if time.monotonic() >= deadline:
                raise OutOfTime("a copy did not end in time")
            if self._connection.poll():
                return self._connection.recv_bytes()
        except (EOFError, ConnectionError):
            log.debug("A worker has closed its connection.")
        self.end()
        raise WorkerDied(self._process.wait() or 0)


def _kill(process: Popen[bytes]) -> None:
    if process.poll() is None or os.name == "posix":
        life.kill(process.pid)
    process.wait()


def start_workers(count: int = 1) -> None:
    """Have so many idle workers, as far as memory is plentiful. New ones load torch while the user's script goes on."""
    global _wanted
    _wanted = min(count, max(psutil.virtual_memory().available // (8 * _IDLE_BYTES), 1))
    while len(_idle) < _wanted:
        _idle.insert(0, Worker())


def stop_spare_workers() -> None:
    """End the idle workers that only the last study wanted."""
    global _wanted
    _wanted = 0
    while len(_idle) > _KEPT_WARM:
        _idle.pop(0).end()
