"""The executor for single-threaded worker processes on this machine."""

import ctypes
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
from joblib import cpu_count
from joblib.externals import loky

from gencallbacks._engines.backends import Backend
from gencallbacks._engines.engine import Executor
from gencallbacks._engines.jobs import JobRunner
from gencallbacks._engines.serialization import Outcome, pack, run_guarded, unpack, use_one_thread
from gencallbacks._engines.trial import Trial
from gencallbacks._isolation.child import Child
from gencallbacks._isolation.guard import new_scratch_path
from gencallbacks._isolation.isolate import Isolation

T = TypeVar("T")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_runner: JobRunner


def default_worker_count(device: torch.device, all_gpus: bool) -> int:
    """How many workers to start: no more cores than the user lets torch have, and other GPUs only on request."""
    if device.type == "cpu":
        return int(min(torch.get_num_threads(), cpu_count()))
    return torch.cuda.device_count() if all_gpus and device.type == "cuda" else 1


class Workers(Executor):
    """Forked children where those work, and else new Python processes, which are spread over the GPUs if any."""

    name = "workers"

    def __init__(self, runner: JobRunner, local: Isolation, slots: int | None) -> None:
        self._runner, self._device = runner, runner.copies.learner.device
        self.slots = min(slots or default_worker_count(self._device, all_gpus=True), len(runner.copies.plan.jobs()) - 1)
        self._payload = None if local.fork else local.call(pack, runner)
        self._workers: list[Child | _Spawned] = []

    def trial(self, backend: Backend) -> Trial:
        """In one worker, which also shows how many of them fit into half of the free memory."""
        self._grow(1)
        trial = super().trial(backend)
        # Snapshots, probes and the reference add to what a trial holds.
        needed = trial.process_bytes + 10 * self._runner.copies.learner.weight_bytes
        self.slots = max(min(self.slots, _free_memory() // (2 * needed)), 1)
        return trial

    def start(self) -> None:
        self._grow(self.slots)

    def run(self, slot: int, task: Callable[..., Iterator[T]], *args: Any) -> Iterator[T]:
        worker = self._workers[slot]
        return worker.stream(task, self._runner, *args) if isinstance(worker, Child) else worker.stream(task, *args)

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()

    def _grow(self, count: int) -> None:
        for index in range(len(self._workers), count):
            if self._payload is None:
                self._workers.append(Child([self._runner], _tune_worker))
            else:
                self._workers.append(_Spawned(self._payload, (self._device.index or 0) + index))


class _Spawned:
    """A new Python process that has unpickled the runner."""

    def __init__(self, payload: bytes, gpu: int) -> None:
        self._scratch = new_scratch_path()
        threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
        arguments = (payload, gpu, os.getpid(), self._scratch)
        self._pool = loky.ProcessPoolExecutor(1, env=threads, initializer=_init_spawned, initargs=arguments)
        self._pool.submit(os.getpid)

    def stream(self, task: Callable[..., Iterator[T]], *args: Any) -> Iterator[T]:
        yield from self._pool.submit(_run_spawned, task, *args).result().received()

    def close(self) -> None:
        self._pool.shutdown(kill_workers=True)
        shutil.rmtree(self._scratch, ignore_errors=True)


def _free_memory() -> int:
    free = int(psutil.virtual_memory().available)
    # A container's limit does not show in the machine's figures.
    with suppress(OSError, ValueError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return free


@cache
def _tune_worker() -> AbstractContextManager[None]:
    """Use one thread, and keep freed memory: glibc hands each large tensor back, and the next batch pays again."""
    use_one_thread()
    with suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**28)
    return nullcontext()


def _init_spawned(payload: bytes, gpu: int, parent: int, scratch: Path) -> None:
    global _runner
    _tune_worker()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=(psutil.Process(parent), scratch), daemon=True).start()
    # loky's own start method cannot start a DataLoader's workers.
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)
    scratch.mkdir(mode=0o700)
    tempfile.tempdir = str(scratch)
    _runner = unpack(payload, gpu)


def _run_spawned(task: Callable[..., Iterator[T]], *args: Any) -> Outcome[T]:
    return run_guarded(_runner, task, *args)


def _exit_with_parent(parent: psutil.Process, scratch: Path) -> None:
    with suppress(psutil.Error):
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)
