"""The executor for a Ray cluster. The data goes out once and the records come back, so no disk need be shared."""

import signal
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from gencallbacks._engines.backends import Backend
from gencallbacks._engines.engine import Executor
from gencallbacks._engines.jobs import JobRunner
from gencallbacks._engines.serialization import Outcome, pack, run_guarded, unpack
from gencallbacks._engines.trial import Trial, run_trial
from gencallbacks._errors import EngineNotSupported
from gencallbacks._isolation.isolate import Isolation

T = TypeVar("T")
_RETRIES = 5
_TRIAL_SECONDS = 600
_unpacked: dict[str, JobRunner] = {}


class Cluster(Executor):
    """One Ray task per job. Ray repeats a task whose worker or node is lost."""

    name = "ray"

    def __init__(self, runner: JobRunner, local: Isolation, activation_bytes: int, slots: int | None) -> None:
        self._ray, gpus = _connected_ray(), int(runner.copies.learner.device.type == "cuda")
        resource = "GPU" if gpus else "CPU"
        if not (capacity := int(self._ray.cluster_resources().get(resource, 0))):
            raise EngineNotSupported(f"the cluster has no {resource}")
        self.slots = min(slots or capacity, len(runner.copies.plan.jobs()))
        # In a list, so that Ray hands over the reference and a worker that has the data does not read it again.
        self._payload = uuid.uuid4().hex, [self._ray.put(local.call(pack, runner, True))]
        # Without `max_calls=0`, Ray starts a new process for each task on a GPU.
        options = {"num_gpus": gpus, "max_retries": _RETRIES, "scheduling_strategy": "SPREAD", "max_calls": 0}
        self._remote = self._ray.remote(num_cpus=1, **options)(_run_on_node).remote
        self._tasks: dict[int, Any] = {}

    def run(self, slot: int, task: Callable[..., Iterator[T]], *args: Any, timeout: float | None = None) -> Iterator[T]:
        self._tasks[slot] = self._remote(*self._payload, task, *args)
        yield from self._ray.get(self._tasks[slot], timeout=timeout).received()

    def trial(self, backend: Backend, calm: bool) -> Trial:
        try:
            return next(self.run(0, run_trial, backend, calm, timeout=_TRIAL_SECONDS))
        except TimeoutError:
            raise EngineNotSupported(f"no trial ended in {_TRIAL_SECONDS} s; is no worker free?") from None

    def close(self) -> None:
        for task in list(self._tasks.values()):
            with suppress(Exception):
                self._ray.cancel(task, force=True)


def _connected_ray() -> Any:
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


def _run_on_node(key: str, payload: list[Any], task: Callable[..., Iterator[T]], *args: Any) -> Outcome[T]:
    import ray

    if key not in _unpacked:
        _unpacked.clear()
        _unpacked[key] = unpack(ray.get(payload[0]), 0)
    return run_guarded(_unpacked[key], task, *args)
