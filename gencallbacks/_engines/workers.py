"""The executor for worker processes on this machine."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import psutil
import torch
from joblib import cpu_count

from gencallbacks._engines.engine import Executor
from gencallbacks._engines.jobs import JobRunner
from gencallbacks._state.memory import free_bytes
from gencallbacks._train.copies import Copies
from gencallbacks._trunk.outputs import Outputs
from gencallbacks._workers.isolation import Isolation
from gencallbacks._workers.serve import use_threads

T = TypeVar("T")
_ON_ONE_GPU, _CUDA_CONTEXT_BYTES = 4, 2**30
_MOST_SENT_BYTES = 2**28


def usable_cores() -> int:
    """No more than the user lets torch have."""
    return int(min(torch.get_num_threads(), cpu_count()))


def default_worker_count(copies: Copies, all_gpus: bool) -> int:
    """How many workers to start: one for each usable core, and on other GPUs only on request."""
    device, cores = copies.learner.device, usable_cores()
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
        # With fewer jobs than cores, each gets several.
        self.threads = max(usable_cores() // wanted, 1)
        devices = [learner.device] * self.slots
        if gpus > 1:
            devices = [torch.device("cuda", ((learner.device.index or 0) + slot) % gpus) for slot in range(self.slots)]
        self._places = [local, *map(local.another, devices[1:])]
        shares_trunk = runner.copies.trunk and learner.device.type == "cpu" and self.slots > 1
        outputs = local.call(_trunk_outputs, runner) if shares_trunk else {}
        self._outputs_for = dict.fromkeys(range(1, self.slots) if outputs else (), outputs)

    def run(self, slot: int, task: Callable[..., Iterator[T]], *args: object) -> Iterator[T]:
        place = self._places[slot]
        place.deadline = self._places[0].deadline
        if slot in self._outputs_for:
            place.call(_take_trunk_outputs, self._runner, self._outputs_for.pop(slot))
        yield from place.stream(as_one_of_several, self._runner, place.device, self.threads, task, *args)

    def close(self) -> None:
        for place in self._places:
            place.close()


def as_one_of_several(
    runner: JobRunner, device: torch.device, threads: int, task: Callable[..., Iterator[T]], *args: object
) -> Iterator[T]:
    """Run a task as one of several workers, on this device and in so many threads."""
    use_threads(threads)
    runner.copies.learner.device = device
    return task(runner, *args)


def _trunk_outputs(runner: JobRunner) -> dict[str, Outputs | None]:
    """What scoring the user's model has computed with the frozen trunk, unless that is too large to send."""
    trunk = runner.copies.trunk
    return trunk.outputs if trunk.nbytes <= _MOST_SENT_BYTES else {}


def _take_trunk_outputs(runner: JobRunner, outputs: dict[str, Outputs | None]) -> None:
    runner.copies.trunk.outputs.update(outputs)


def _process_bytes() -> int:
    return int(psutil.Process().memory_info().rss)
