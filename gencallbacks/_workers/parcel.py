"""Objects as they are now, in a temporary file that workers can open."""

import errno
import io
import mmap
import os
import pickle
import shutil
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.util import Finalize
from typing import Any

import cloudpickle
from joblib.externals.loky.backend import resource_tracker

from gencallbacks._workers.pickler import Definitions, Pickler

_ALIGNMENT = 64
_SMALL_BYTES = 2**20
# cloudpickle's list of what goes by value is one for the whole process.
_one_at_a_time = threading.RLock()
# In a worker: the objects that parcels refer to by their place, and where a cluster's node has put each file.
held: list[object] = []
moved: dict[str, str] = {}


class Parcel:
    """One pickle. Its tensors and arrays lie beside it as raw bytes, so neither side needs memory for a second copy.

    Args:
        thing: What it holds.
        shared: Objects that the worker has already, in this order. The parcel only refers to them.
        adds: Classes whose instances are appended to `shared`, to be sent later.
        instead: Objects to send in place of others, by the id of those.

    Attributes:
        parts: This parcel and those in it.
        is_whole: Whether everything in it could be pickled.
        globals: See `Pickler`.
    """

    def __init__(
        self,
        thing: object,
        shared: list[object],
        adds: tuple[type, ...] = (),
        instead: Mapping[int, object] | None = None,
    ) -> None:
        descriptor, self.path = tempfile.mkstemp(prefix="gencallbacks-")
        remove_with(self, self.path, "file")
        self._spans: list[tuple[int, int]] = []
        with open(descriptor, "wb") as file:

            def write(buffer: pickle.PickleBuffer) -> None:
                check_disk(buffer.raw().nbytes)
                file.write(bytes(-file.tell() % _ALIGNMENT))
                self._spans.append((file.tell(), file.write(buffer.raw())))

            pickled = io.BytesIO()
            pickler = _Pickler(pickled, write, shared, adds, instead or {})
            dump(pickler, (thing, Definitions()))
            write(pickle.PickleBuffer(pickled.getbuffer()))
        self._inner, self.is_whole = pickler.parcels, pickler.is_whole
        self.globals = pickler.globals

    @property
    def parts(self) -> "list[Parcel]":
        return [self, *(part for inner in self._inner for part in inner.parts)]

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_inner": (), "globals": {}}

    def open(self) -> Any:
        """New objects, in a worker. In the user's process it would overwrite their classes and globals."""
        with open(moved.get(self.path, self.path), "rb") as file:
            whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        *buffers, pickled = (whole[start : start + size] for start, size in self._spans)
        return Unpickler(pickled, held, buffers).load()[0]


def dump(pickler: Pickler, thing: object) -> None:
    """Pickle something, with the user's own code by value."""
    with _one_at_a_time, ExitStack() as stack:
        for name in pickler.modules.keys() - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(pickler.modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, pickler.modules[name])
        pickler.dump(thing)


def check_disk(size: int) -> None:
    """Raise `OSError` unless so many bytes leave the temporary folder at least as much room as they take."""
    folder = tempfile.gettempdir()
    if size > _SMALL_BYTES and 2 * size > shutil.disk_usage(folder).free:
        raise OSError(errno.ENOSPC, f"{folder} has no room for {size / 1e6:,.0f} MB. Set TMPDIR to a larger disk")


def remove_with(owner: object, path: str, kind: str, first: Callable[[], None] = lambda: None) -> Finalize:
    """Have a "file" or "folder" removed when its owner is freed or the process ends, even by SIGKILL."""

    def remove() -> None:
        first()
        with suppress(OSError):
            shutil.rmtree(path, ignore_errors=True) if kind == "folder" else os.unlink(path)
        resource_tracker.unregister(path, kind)

    resource_tracker.register(path, kind)
    return Finalize(owner, remove, exitpriority=0)


class Unpickler(pickle.Unpickler):
    def __init__(
        self, pickled: bytes | memoryview, shared: Sequence[object], buffers: Sequence[memoryview] = ()
    ) -> None:
        super().__init__(io.BytesIO(pickled), buffers=buffers)
        self._shared = shared

    def persistent_load(self, place: int) -> object:
        return self._shared[place]


class _Pickler(Pickler):
    """Also notes the parcels that it meets."""

    parcels: tuple[Parcel, ...] = ()

    def reducer_override(self, thing: object) -> object:
        if type(thing) is Parcel:
            self.parcels += (thing,)
        return super().reducer_override(thing)
