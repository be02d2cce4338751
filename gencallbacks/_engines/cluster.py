"""The executor for a Ray cluster. The data goes out once and the records come back, so no disk need be shared."""

import logging
import math
import signal
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from logging.handlers import BufferingHandler
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar

import torch

from gencallbacks._engines.backends import Backend
from gencallbacks._engines.engine import Executor
from gencallbacks._engines.jobs import JobRunner
from gencallbacks._engines.trial import Trial, run_trial
from gencallbacks._engines.workers import as_one_of_several
from gencallbacks._errors import EngineNotSupported, log
from gencallbacks._workers.isolation import Isolation, first_task
from gencallbacks._workers.parcel import Parcel, remove_with
from gencallbacks._workers.process_state import ProcessState
from gencallbacks._workers.worker import OutOfTime, Worker

if TYPE_CHECKING:
    from ray import ObjectRef

T = TypeVar("T")
_RETRIES = 5
_TRIAL_SECONDS = 600
_MOST_LOGGED = 10_000
_nodes: "dict[str, _Node]" = {}


class Cluster(Executor):
    """One Ray task per job, which hands it to a worker on its node. Ray repeats a task whose worker or node is lost."""

    name = "ray"

    def __init__(self, runner: JobRunner, local: Isolation, activation_bytes: int, slots: int | None) -> None:
        self._ray, gpus = _connected_ray(), int(runner.copies.learner.device.type == "cuda")
        resource = "GPU" if gpus else "CPU"
        capacity = int(self._ray.cluster_resources().get(resource, 0))
        if not capacity:
            raise EngineNotSupported(f"the cluster has no {resource}")
        self.slots = self.width = min(slots or capacity, len(runner.copies.plan.jobs()))
        # Ray shows each task one GPU.
        self._local, self._runner, self._device = local, runner, torch.device("cuda:0" if gpus else "cpu")
        state = local.data.taken[0]
        study = _Study(state.torch, state.trackers, self._device, local.parcels, _contents(*local.parcels))
        # In a list, so that Ray hands over the reference and a worker that has the data does not read it again.
        self._payload = uuid.uuid4().hex, [self._ray.put(study)]
        # Without `max_calls=0`, Ray starts a new process for each task on a GPU.
        options = {"num_gpus": gpus, "max_retries": _RETRIES, "scheduling_strategy": "SPREAD", "max_calls": 0}
        self._remote = self._ray.remote(num_cpus=1, **options)(_run_on_node).remote
        self._tasks: dict[int, object] = {}

    def run(self, slot: int, task: Callable[..., Iterator[T]], *args: object) -> Iterator[T]:
        left = self._local.deadline - time.monotonic()
        try:
            yield from self._results(slot, None if math.isinf(left) else max(left, 0), task, *args)
        except self._ray.exceptions.GetTimeoutError:
            raise OutOfTime("the cluster did not end a copy in time") from None

    def _results(
        self, slot: int, timeout: float | None, task: Callable[..., Iterator[T]], *args: object
    ) -> Iterator[T]:
        sent = self._local.task(as_one_of_several, self._runner, self._device, self.threads, task, *args)
        self._tasks[slot] = self._remote(*self._payload, sent, _contents(sent), log.getEffectiveLevel())
        items, logged = self._ray.get(self._tasks[slot], timeout=timeout)
        for record in logged:
            log.handle(record)
        yield from items

    def trial(self, backend: Backend, deterministic: bool) -> Trial:
        try:
            return next(self._results(0, _TRIAL_SECONDS, run_trial, backend, deterministic))
        except TimeoutError:
            raise EngineNotSupported(f"no trial ended in {_TRIAL_SECONDS} s; is no worker free?") from None

    def close(self) -> None:
        for task in list(self._tasks.values()):
            with suppress(Exception):
                self._ray.cancel(task, force=True)


def _connected_ray() -> ModuleType:
    try:
        import ray
    except ImportError:
        raise EngineNotSupported("Ray is not installed; install gencallbacks with its extra [ray]") from None
    if not ray.is_initialized():
        handler = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(address="auto", log_to_driver=False)
        except ConnectionError:
            raise EngineNotSupported("no cluster is running; set RAY_ADDRESS, or call `ray.init()`") from None
        finally:
            # Ray replaces the handler by which Lightning ends the user's training in good order.
            if handler is not None and signal.getsignal(signal.SIGTERM) is not handler:
                signal.signal(signal.SIGTERM, handler)
    return ray


def _contents(*parcels: Parcel) -> dict[str, bytes]:
    """The files of these parcels, by their paths on this machine."""
    return {part.path: Path(part.path).read_bytes() for parcel in parcels for part in parcel.parts}


@dataclass(frozen=True)
class _Study:
    """What a node needs to begin. It keeps its own environment and folder."""

    settings: dict[str, object]
    trackers: dict[str, dict[str, object]]
    device: torch.device
    parcels: Sequence[Parcel]
    files: Mapping[str, bytes]


class _Node:
    """A study's worker, as a Ray process holds it from one task to the next."""

    def __init__(self, study: _Study) -> None:
        self._folder, self.worker = tempfile.mkdtemp(prefix="gencallbacks-"), Worker.ready()
        remove_with(self, self._folder, "folder")
        state = replace(ProcessState(), torch=study.settings, trackers=study.trackers)
        self.run(first_task(state, 0, study.device, study.parcels), study.files)

    def run(self, task: Parcel, files: Mapping[str, bytes]) -> list[object]:
        moved = {path: Path(self._folder, uuid.uuid4().hex) for path in files}
        for path, content in files.items():
            moved[path].write_bytes(content)
        return list(self.worker.run(task, moved={path: str(here) for path, here in moved.items()}))


def _run_on_node(
    key: str, study: "list[ObjectRef[_Study]]", task: Parcel, files: Mapping[str, bytes], level: int
) -> tuple[list[object], list[logging.LogRecord]]:
    """What the task yields, and what the package has logged meanwhile."""
    import ray

    log.setLevel(level)
    handler = BufferingHandler(_MOST_LOGGED)
    log.addHandler(handler)
    try:
        if key not in _nodes or not _nodes[key].worker.end.still_active():
            while _nodes:
                _nodes.popitem()[1].worker.release()
            _nodes[key] = _Node(ray.get(study[0]))
        return _nodes[key].run(task, files), handler.buffer
    finally:
        log.removeHandler(handler)
