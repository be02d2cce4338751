"""Single-threaded worker processes on this machine."""

import ctypes
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from joblib import cpu_count
from joblib.externals import loky

from gencallbacks._engines.engine import Engine, Records
from gencallbacks._engines.shipping import one_thread, pack, unpack
from gencallbacks._engines.trial import Trial, run_trial
from gencallbacks._engines.workshop import Way, Workshop
from gencallbacks._plan import Job
from gencallbacks._store.records import Record

_TRIAL_SECONDS = 1800
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_workshop: Workshop


def free_workers(device: torch.device, all_gpus: bool) -> int:
    """No more cores than the user lets torch have, and other GPUs only on request."""
    if device.type == "cpu":
        return int(min(torch.get_num_threads(), cpu_count()))
    return torch.cuda.device_count() if all_gpus and device.type == "cuda" else 1


def can_fork(way: Way) -> bool:
    """A fork starts at once, but shares open files, so it is safe only for a loop over data that is in memory."""
    return way == "loop" and sys.platform == "linux" and not torch.cuda.is_available()


class Workers(Engine):
    """One executor per worker, so that each keeps to its own GPU. The reference is trained here."""

    def __init__(self, workshop: Workshop, way: Way, count: int) -> None:
        super().__init__(workshop, way)
        self.slots = min(count, len(workshop.copies.plan.jobs()) - 1)
        self._cargo = workshop if can_fork(way) else pack(workshop)
        self._executors: dict[Any, Future[Any]] = {}
        self._starts: list[Future[int]] = []
        self._scratch = tempfile.TemporaryDirectory(prefix="gencallbacks-", ignore_cleanup_errors=True)

    @property
    def name(self) -> str:
        return "workers" if self.way == "fit" else "workers+loop"

    def trial(self) -> Trial:
        """In one worker, which also shows how many of them fit into half of the free memory."""
        self._grow(1)
        trial: Trial = next(iter(self._executors)).submit(_trial, self.way).result(_TRIAL_SECONDS)
        # Snapshots, probes and the reference add to what a trial holds.
        weights = sum(array.nbytes for array in self.workshop.copies.learner.start.values())
        self.slots = max(min(self.slots, _free_memory() // (2 * (trial.process_bytes + 10 * weights))), 1)
        return trial

    def start(self) -> None:
        self._grow(self.slots)

    def submit(self, group: Sequence[Job], wanted: Collection[Job], reference: Record | None) -> "Future[Records]":
        if reference is None:
            return super().submit(group, wanted, reference)
        executor = next((each for each, last in self._executors.items() if last.done()), None)
        executor = executor or next(each for each, last in self._executors.items() if last in self._starts)
        self._executors[executor] = future = executor.submit(_work, self.way, group, wanted, reference)
        return future

    def close(self) -> None:
        for executor in self._executors:
            # loky replaces a worker whose memory has grown, so only the executor knows the present one.
            for pid in list(executor._processes or ()):
                with suppress(psutil.Error):
                    for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
                        process.kill()
            executor.shutdown(wait=True)
        self._executors, self._starts = {}, []
        self._scratch.cleanup()

    def _grow(self, count: int) -> None:
        for index in range(len(self._executors), count):
            gpu = (self.workshop.copies.learner.device.index or 0) + index
            setup = {"initializer": _settle, "initargs": (self._cargo, gpu, os.getpid(), self._scratch.name)}
            executor: Any
            if isinstance(self._cargo, bytes):
                threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
                executor = loky.ProcessPoolExecutor(1, env=threads, **setup)
            else:
                executor = ProcessPoolExecutor(1, multiprocessing.get_context("fork"), **setup)  # type: ignore[call-overload]
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", message=".*fork", category=DeprecationWarning)
                self._executors[executor] = executor.submit(os.getpid)
            self._starts.append(self._executors[executor])


def _free_memory() -> int:
    free = int(psutil.virtual_memory().available)
    # A container's limit does not show in the machine's figures.
    with suppress(OSError, ValueError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return free


def _settle(cargo: Workshop | bytes, gpu: int, driver: int, scratch: str) -> None:
    global _workshop
    one_thread()
    _keep_freed_memory()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(psutil.Process(driver),), daemon=True).start()
    # loky's own start method cannot start a DataLoader's workers.
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)
    tempfile.tempdir = scratch
    _workshop = unpack(cargo, gpu) if isinstance(cargo, bytes) else cargo


def _keep_freed_memory() -> None:
    """glibc hands each large tensor back to the system, and the next batch pays for its pages again."""
    with suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**28)


def _end_with(driver: psutil.Process) -> None:
    with suppress(psutil.Error):
        while driver.is_running() and driver.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(1)


def _trial(way: Way) -> Trial:
    return run_trial(_workshop, way)


def _work(way: Way, group: Sequence[Job], wanted: Collection[Job], reference: Record) -> Records:
    return list(_workshop.work(way, group, wanted, reference))
