"""The executor for single-threaded worker processes on this machine."""

import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import copy_context
from dataclasses import astuple, replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import psutil
import torch
from joblib import cpu_count
from joblib.externals import loky

from gencallbacks._engines.backends import Backend
from gencallbacks._engines.engine import Executor
from gencallbacks._engines.jobs import JobRunner
from gencallbacks._engines.serialization import Outcome, pack, run_guarded, unpack, use_one_thread
from gencallbacks._engines.trial import Trial, run_trial
from gencallbacks._engines.workload import Pace
from gencallbacks._isolation.child import Child, reuse_freed_memory
from gencallbacks._isolation.guard import new_scratch_path
from gencallbacks._isolation.isolate import Isolation
from gencallbacks._train.copies import Copies
from gencallbacks._train.memory import free_bytes

T = TypeVar("T")
_ON_ONE_GPU, _CUDA_CONTEXT_BYTES = 4, 2**30
_runner: JobRunner


def default_worker_count(copies: Copies, all_gpus: bool) -> int:
    """How many workers to start: no more cores than the user lets torch have, and other GPUs only on request."""
    device, cores = copies.learner.device, int(min(torch.get_num_threads(), cpu_count()))
    if device.type != "cuda":
        return cores if device.type == "cpu" else 1
    if all_gpus and torch.cuda.device_count() > 1:
        return torch.cuda.device_count()
    # While one process runs Python, the GPU can work for another.
    return max(min(cores // (1 + copies.data.spec.options.get("num_workers", 0)), _ON_ONE_GPU), 1)


class Workers(Executor):
    """Forked children where those work, and else new Python processes. With `all_gpus` those are spread over them."""

    name = "workers"

    def __init__(
        self, runner: JobRunner, local: Isolation, activation_bytes: int, slots: int | None, all_gpus: bool = True
    ) -> None:
        self._runner, learner, self.forks = runner, runner.copies.learner, local.fork
        wanted = min(slots or default_worker_count(runner.copies, all_gpus), len(runner.copies.plan.jobs()))
        gpus = torch.cuda.device_count() if all_gpus and learner.device.type == "cuda" else 1
        # Snapshots and witnesses add to what a trial holds.
        needed = 10 * learner.weight_bytes + 2 * activation_bytes
        room = [free_bytes(torch.device("cpu")) // (local.call(_process_bytes, local.fork) + needed)]
        if learner.device.type == "cuda":
            room.append(gpus * free_bytes(learner.device) // (_CUDA_CONTEXT_BYTES + needed))
        self.slots = max(min(wanted, min(room) // 2), 1)
        payload, first = None if local.fork else local.call(pack, runner), learner.device.index or 0
        self._workers: list[Child | _Spawned] = []
        try:
            for index in range(self.slots):
                worker = Child([runner], _tune_worker) if payload is None else _Spawned(payload, first + index % gpus)
                self._workers.append(worker)
        except BaseException:
            self.close()
            raise

    def trial(self, backend: Backend, calm: bool) -> Trial:
        """In all workers at once, since they slow each other down."""
        threads = ThreadPoolExecutor(self.slots)

        def in_slot(slot: int) -> Trial:
            (trial,) = self.run(slot, run_trial, backend, calm)
            return trial

        try:
            futures = [threads.submit(copy_context().run, in_slot, slot) for slot in range(1 if calm else self.slots)]
            trials = [future.result() for future in futures]
        finally:
            threads.shutdown(wait=False)
        return replace(trials[0], pace=Pace(*map(fmean, zip(*(astuple(each.pace) for each in trials), strict=True))))

    def run(self, slot: int, task: Callable[..., Iterator[T]], *args: Any) -> Iterator[T]:
        worker = self._workers[slot]
        return worker.stream(task, self._runner, *args) if isinstance(worker, Child) else worker.stream(task, *args)

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()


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


def _process_bytes(forked: bool) -> int:
    """What a worker like this process takes. A fork shares most of its memory with its parent."""
    return int(psutil.Process().memory_full_info().uss if forked else psutil.Process().memory_info().rss)


@cache
def _tune_worker() -> AbstractContextManager[None]:
    """Use one thread, and keep freed memory."""
    use_one_thread()
    reuse_freed_memory()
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
