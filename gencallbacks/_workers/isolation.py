"""The way in: run a function on the user's objects, in a worker."""

import math
import pickle
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

from gencallbacks._compat.namespaces import classes, is_a
from gencallbacks._errors import SetupError
from gencallbacks._workers.parcel import Parcel
from gencallbacks._workers.process_state import ProcessState
from gencallbacks._workers.reductions import NotSent
from gencallbacks._workers.serve import DeviceClosed, begin_study
from gencallbacks._workers.worker import Worker

T = TypeVar("T")
_DATA = (Dataset, DataLoader, *classes("LightningDataModule"))


class CannotIsolate(SetupError):
    """The user's code cannot run in a worker."""


class Snapshot:
    """The user's data and the state of their process, as they are when `take` is called.

    Each worker unpickles them once. Other parcels, and results, refer to the `objects` without holding them.
    """

    def __init__(self) -> None:
        self.objects: list[object] = []
        self.began = time.time()
        self._taken: tuple[ProcessState, list[Parcel]] | None = None

    def parcel(self, thing: object, instead: Mapping[int, object] | None = None) -> Parcel:
        """Something as it is now. Data that it holds is left to the snapshot, if that is still to be taken."""
        with _refusing():
            return Parcel(thing, self.objects, _DATA if self._taken is None else (), instead)

    def take(self, *things: object) -> None:
        """Pickle the data: these loaders, datasets and functions, and what earlier parcels have left out.

        A later call adds what is new. What an earlier one has taken stays as it was then.
        """
        before = 0 if self._taken is None else len(self.objects)
        found = {id(part): part for thing in (*self.objects, *things) for part in _with_parts(thing)}
        known = set(map(id, self.objects))
        self.objects += [part for key, part in found.items() if key not in known]
        with _refusing():
            state, parcels = self._taken or (ProcessState(), [])
            self._taken = state, [*parcels, Parcel(self.objects[before:], self.objects[:before])]

    @property
    def taken(self) -> tuple[ProcessState, list[Parcel]]:
        assert self._taken is not None
        return self._taken


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except pickle.PicklingError as error:
        raise CannotIsolate(
            f"Copies run in another process, and your module or data cannot be pickled ({error}). Leave that part out "
            "in `__getstate__`. `Study` and `runs=0` need no copies."
        ) from error


def _with_parts(thing: Any) -> Iterator[object]:
    """An object and the parts of it that the package keeps references to."""
    parts: Iterable[object] = ()
    if isinstance(thing, DataLoader):
        parts = thing.dataset, thing.collate_fn, thing.worker_init_fn
    elif isinstance(thing, Subset):
        parts = [thing.dataset]
    elif isinstance(thing, ConcatDataset):
        parts = thing.datasets
    elif isinstance(thing, list | tuple | dict):
        values = thing.values() if isinstance(thing, dict) else thing
        parts = [part for part in values if _holds_loaders(part)]
    elif is_a(thing, "utilities.CombinedLoader"):
        parts = [thing.iterables]
    yield thing
    for part in parts:
        yield from _with_parts(part)


def _holds_loaders(thing: object) -> bool:
    """Whether it is a loader, or a list or dict that begins with one."""
    if isinstance(thing, list | tuple | dict):
        return _holds_loaders(next(iter(thing.values() if isinstance(thing, dict) else thing), None))
    return isinstance(thing, DataLoader)


class Isolation:
    """Runs functions, one at a time, so that they change nothing of the user's. Use it in a `with` block.

    One worker serves all calls, so what a function caches there stays. After a crash the next call starts another.

    Args:
        data: The user's data.
        device: Where the work is done.
        shared: Objects of the package's own that are sent once, at the first call. Other arguments go with each call.

    Attributes:
        deadline: When a call is given up with `OutOfTime`, by `time.monotonic`. Starting a worker postpones it.
    """

    def __init__(self, data: Snapshot, device: torch.device, *shared: object) -> None:
        self.data, self.device, self.shared, self.deadline = data, device, [*data.objects, *shared], math.inf
        self._worker: Worker | None = None

    def call(self, function: Callable[..., T], *args: object) -> T:
        """The result of `function(*args)`."""
        (result,) = self.stream(as_stream, function, *args)
        return result

    def stream(
        self, function: Callable[..., Iterator[T]], *args: object, **callbacks: Callable[..., object]
    ) -> Iterator[T]:
        """Yield what `function(*args, **callbacks)` yields. The callbacks run in the caller's process.

        Raises:
            CannotIsolate: If the function uses something that the worker lacks, or the worker cannot open the device.
        """
        task = self.task(function, *args)
        try:
            if self._worker is None or not self._worker.end.still_active():
                self._begin()
            assert self._worker is not None
            yield from self._worker.run(task, self.shared, callbacks, self.deadline)
        except NotSent as error:
            raise CannotIsolate(
                f"Copies run in another process, and your code uses {error}. Open a connection or handle when it is "
                "first used, and leave it out in `__getstate__`. For an attribute of the module, `model_factory` will "
                "do too. Or skip that code in copies, as docs/reference/safety.md shows. `Study` and `runs=0` need "
                "no copies."
            ) from error
        except DeviceClosed as error:
            raise CannotIsolate(
                f"Copies run in another process, which cannot open {self.device} ({error}). If that GPU admits only "
                "one process, start NVIDIA's MPS daemon or change its compute mode. `Study` and `runs=0` work as it is."
            ) from error

    def task(self, function: Callable[..., Iterator[object]], *args: object) -> Parcel:
        return Parcel((function, args), self.shared)

    @cached_property
    def parcels(self) -> tuple[Parcel, ...]:
        """What a worker holds: the data, and the shared objects."""
        return *self.data.taken[1], Parcel(self.shared[len(self.data.objects) :], self.data.objects)

    def another(self, device: torch.device) -> "Isolation":
        """The same, with a worker of its own."""
        other = Isolation(self.data, device)
        other.shared, other.parcels = self.shared, self.parcels
        return other

    def _begin(self) -> None:
        task, waiting = first_task(self.data.taken[0], self.data.began, self.device, self.parcels), time.monotonic()
        self._worker = Worker.ready()
        self.deadline += time.monotonic() - waiting
        try:
            list(self._worker.run(task, deadline=self.deadline))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Stop whatever is running, and give the worker back."""
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.release()

    def __enter__(self) -> "Isolation":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def first_task(state: ProcessState, began: float, device: torch.device, parcels: Sequence[Parcel]) -> Parcel:
    """The task that begins a study in a worker."""
    return Parcel((as_stream, (begin_study, state, began, device, *parcels)), [])


def as_stream(function: Callable[..., T], *args: object) -> Iterator[T]:
    yield function(*args)
