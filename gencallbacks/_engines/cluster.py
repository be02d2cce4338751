"""Runs on a Ray cluster. The data goes out once and the records come back, so no disk needs to be shared."""

import signal
import uuid
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from gencallbacks._engines.engine import Engine, Records
from gencallbacks._engines.shipping import one_thread, pack, unpack
from gencallbacks._engines.trial import Trial, run_trial
from gencallbacks._engines.workshop import Way, Workshop
from gencallbacks._errors import Unfit
from gencallbacks._plan import Job
from gencallbacks._store.records import Record

_RETRIES = 5
_TRIAL_SECONDS = 600
_unpacked: dict[str, Workshop] = {}


def connected_ray() -> Any:
    try:
        import ray
    except ImportError:
        raise Unfit("Ray is not installed; install gencallbacks with its extra [ray]") from None
    if not ray.is_initialized():
        handler = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(address="auto", log_to_driver=False)
        except ConnectionError:
            raise Unfit("no cluster is running; set RAY_ADDRESS, or call `ray.init()` before the fit") from None
        finally:
            # Ray replaces the handler by which Lightning ends the user's training in good order.
            if handler is not None and signal.getsignal(signal.SIGTERM) is not handler:
                signal.signal(signal.SIGTERM, handler)
    return ray


class Cluster(Engine):
    """One task per job. Ray repeats a task whose worker or node is lost. The reference is trained here."""

    def __init__(self, workshop: Workshop, way: Way, count: int | None) -> None:
        super().__init__(workshop, way)
        self._ray, gpus = connected_ray(), int(workshop.copies.learner.device.type == "cuda")
        resource = "GPU" if gpus else "CPU"
        if not (capacity := int(self._ray.cluster_resources().get(resource, 0))):
            raise Unfit(f"the cluster has no {resource}")
        self.slots = count or capacity
        # In a list, so that Ray hands over the reference and a worker that has the data does not read it again.
        self._parcel = uuid.uuid4().hex, [self._ray.put(pack(workshop, with_code=True))]
        self._options = {"num_cpus": 1, "num_gpus": gpus, "max_retries": _RETRIES, "scheduling_strategy": "SPREAD"}
        # By default Ray starts a new process for each task on a GPU.
        self._options["max_calls"] = 0
        self._work = self._ray.remote(**self._options)(_work)
        self._reference: Any = None
        self._tasks: dict[Future[Records], Any] = {}

    @property
    def name(self) -> str:
        return "ray" if self.way == "fit" else "ray+loop"

    def trial(self) -> Trial:
        task = self._ray.remote(**self._options)(_trial).remote(*self._parcel, self.way)
        if not self._ray.wait([task], timeout=_TRIAL_SECONDS)[0]:
            self._ray.cancel(task, force=True)
            raise Unfit(f"the cluster did not finish a trial in {_TRIAL_SECONDS} s; it may have no free worker")
        return self._ray.get(task)

    def submit(self, group: Sequence[Job], wanted: Collection[Job], reference: Record | None) -> "Future[Records]":
        if reference is None:
            return super().submit(group, wanted, reference)
        self._reference = self._reference or self._ray.put(reference)
        task = self._work.remote(*self._parcel, self.way, group, wanted, self._reference)
        future: Future[Records] = task.future()
        self._tasks = {**{each: old for each, old in self._tasks.items() if not each.done()}, future: task}
        return future

    def close(self) -> None:
        for task in self._tasks.values():
            with suppress(Exception):
                self._ray.cancel(task, force=True)
        self._tasks = {}


def _workshop(key: str, parcel: list[Any]) -> Workshop:
    import ray

    if key not in _unpacked:
        _unpacked.clear()
        one_thread()
        _unpacked[key] = unpack(ray.get(parcel[0]), 0)
    return _unpacked[key]


def _trial(key: str, parcel: list[Any], way: Way) -> Trial:
    return run_trial(_workshop(key, parcel), way)


def _work(
    key: str, parcel: list[Any], way: Way, group: Sequence[Job], wanted: Collection[Job], host: Record
) -> Records:
    return list(_workshop(key, parcel).work(way, group, wanted, host))
