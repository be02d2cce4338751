"""The executor for single-threaded worker processes on this machine."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import psutil
import torch
from joblib import cpu_count

from gencallbacks._engines.engine import Executor
from gencallbacks._engines.jobs import JobRunner
from gencallbacks._isolation.isolation import Isolation
from gencallbacks._isolation.serve import use_threads
from gencallbacks._train.copies import Copies
from gencallbacks._train.memory import free_bytes

T = TypeVar("T")
_ON_ONE_GPU, _CUDA_CONTEXT_BYTES = 4, 2**30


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
    """The worker on the user's device, and more of its kind. With `all_gpus` those are spread over them."""

    name = "workers"
    is_local = True

    def __init__(
        self, runner: JobRunner, local: Isolation, activation_bytes: int, slots: int | None, all_gpus: bool = True
    ) -> None:
        self._runner, learner = runner, runner.copies.learner
        wanted = min(slots or default_worker_count(runner.copies, all_gpus), len(runner.copies.plan.jobs()))
        gpus = torch.cuda.device_count() if all_gpus and learner.device.type == "cuda" else 1
        # Snapshots and witnesses add to what a trial holds.
        needed = 10 * learner.weight_bytes + 2 * activation_bytes
        room = [free_bytes(torch.device("cpu")) // (local.call(_process_bytes) + needed)]
        if learner.device.type == "cuda":
            room.append(gpus * free_bytes(learner.device) // (_CUDA_CONTEXT_BYTES + needed))
        self.slots, self.width = max(min(wanted, min(room) // 2), 1), wanted
        devices = [learner.device] * self.slots
        if gpus > 1:
            devices = [torch.device("cuda", ((learner.device.index or 0) + slot) % gpus) for slot in range(self.slots)]
        self._places = [local, *map(local.another, devices[1:])]

    def run(self, slot: int, task: Callable[..., Iterator[T]], *args: Any) -> Iterator[T]:
        place = self._places[slot]
        place.deadline = self._places[0].deadline
        return place.stream(in_one_thread, self._runner, place.device, task, *args)

    def close(self) -> None:
        for place in self._places:
            place.close()


def in_one_thread(runner: JobRunner, device: torch.device, task: Callable[..., Iterator[T]], *args: Any) -> Iterator[T]:
    """Run a task as one of several workers, on this device."""
    use_threads(1)
    runner.copies.learner.device = device
    return task(runner, *args)


def _process_bytes() -> int:
    return int(psutil.Process().memory_info().rss)
