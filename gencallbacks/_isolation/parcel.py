"""Objects as they are now, in a temporary file that workers can open."""

import errno
import io
import marshal
import mmap
import os
import pickle
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.util import Finalize
from pkgutil import resolve_name
from types import CodeType, FunctionType, ModuleType, NoneType
from typing import Any

import cloudpickle
from joblib.externals.loky.backend import resource_tracker

from gencallbacks._errors import first_line
from gencallbacks._isolation import users_code
from gencallbacks._isolation.reductions import Missing, reduction, same

_ALIGNMENT = 64
_SMALL_BYTES = 2**20
_PLAIN = (bool, int, float, str, NoneType)
# cloudpickle's list of what goes by value is one for the whole process.
_one_at_a_time = threading.RLock()
# In a worker: the objects that parcels refer to by their place, and where a cluster's node has put each file.
held: list[Any] = []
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
    """

    def __init__(
        self, thing: Any, shared: list[Any], adds: tuple[type, ...] = (), instead: Mapping[int, Any] | None = None
    ) -> None:
        descriptor, self.path = tempfile.mkstemp(prefix="gencallbacks-")
        remove_with(self, self.path, "file")
        self._spans: list[tuple[int, int]] = []
        with open(descriptor, "wb") as file, _one_at_a_time, ExitStack() as stack:

            def write(buffer: pickle.PickleBuffer) -> None:
                check_disk(buffer.raw().nbytes)
                file.write(bytes(-file.tell() % _ALIGNMENT))
                self._spans.append((file.tell(), file.write(buffer.raw())))

            pickler = _Pickler(pickled := io.BytesIO(), write, shared, adds, instead or {})
            for name in pickler.modules.keys() - cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(pickler.modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, pickler.modules[name])
            pickler.dump((thing, _Definitions()))
            write(pickle.PickleBuffer(pickled.getbuffer()))
        self._inner, self.is_whole = pickler.parcels, pickler.is_whole

    @property
    def parts(self) -> "list[Parcel]":
        return [self, *(part for inner in self._inner for part in inner.parts)]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_inner": []}

    def open(self) -> Any:
        """New objects, in a worker. In the user's process it would overwrite their classes and globals."""
        with open(moved.get(self.path, self.path), "rb") as file:
            whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        *buffers, pickled = (whole[start : start + size] for start, size in self._spans)
        return Unpickler(pickled, held, buffers).load()[0]


def check_disk(size: int) -> None:
    """Raise `OSError` unless so many bytes leave the temporary folder at least as much room as they take."""
    if size > _SMALL_BYTES and 2 * size > shutil.disk_usage(folder := tempfile.gettempdir()).free:
        raise OSError(errno.ENOSPC, f"{folder} has no room for {size / 1e6:,.0f} MB. Set TMPDIR to a larger disk")


def remove_with(owner: Any, path: str, kind: str, first: Callable[[], None] = lambda: None) -> Finalize:
    """Have a "file" or "folder" removed when its owner is freed or the process ends, even by SIGKILL."""

    def remove() -> None:
        first()
        with suppress(OSError):
            shutil.rmtree(path, ignore_errors=True) if kind == "folder" else os.unlink(path)
        resource_tracker.unregister(path, kind)

    resource_tracker.register(path, kind)
    return Finalize(owner, remove, exitpriority=0)


class Unpickler(pickle.Unpickler):
    def __init__(self, pickled: Any, shared: Sequence[Any], buffers: Sequence[memoryview] = ()) -> None:
        super().__init__(io.BytesIO(pickled), buffers=buffers)
        self._shared = shared

    def persistent_load(self, place: int) -> Any:
        return self._shared[place]


def places_of(shared: Sequence[Any]) -> dict[int, int]:
    return {id(thing): place for place, thing in enumerate(shared) if thing is not None}


class _Definitions:
    """Ends a parcel with what the user's modules must hold. That can need more of them, so it may end in another."""


class _Globals:
    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __reduce__(self) -> tuple[Any, ...]:
        return users_code.globals_of, users_code.location(self._module)


class _Pickler(cloudpickle.Pickler):
    def __init__(
        self, file: Any, write: Any, shared: list[Any], adds: tuple[type, ...], instead: Mapping[int, Any]
    ) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL, write)
        self._shared, self._places, self._adds, self._instead = shared, places_of(shared), adds, instead
        self.modules, self.is_whole = users_code.users_modules(), True
        self.parcels: list[Parcel] = []
        self.globals_ref.update({id(vars(module)): _Globals(module) for module in self.modules.values()})
        # The names that the user's code uses, the modules that it holds, and the (module, name) of what is defined.
        self._words: set[str] = set()
        self._reached: set[str] = set()
        self._wanted: set[tuple[str, str]] = set()
        self._sent: set[tuple[str, str]] = set()

    def persistent_id(self, thing: Any) -> int | None:
        if self._adds and issubclass(type(thing), self._adds) and id(thing) not in self._places:
            self._places[id(thing)] = len(self._shared)
            self._shared.append(thing)
        return self._places.get(id(thing))

    def reducer_override(self, thing: Any) -> Any:
        kind = type(thing)
        if id(thing) in self._instead:
            return same, (self._instead[id(thing)],)
        if issubclass(kind, type | FunctionType):
            module = self.modules.get(thing.__module__)
            if module is not None and vars(module).get(thing.__name__) is thing:
                self._wanted.add((module.__name__, thing.__name__))
            return super().reducer_override(thing)
        if issubclass(kind, ModuleType):
            return self._module(thing)
        if kind is _Definitions:
            return self._definitions()
        if kind is CodeType:
            self._words.update(_words_in(thing))
            # cloudpickle would drop the file's name, which tracebacks, TorchScript and Triton need.
            return marshal.loads, (marshal.dumps(thing),)
        if kind is Parcel:
            self.parcels.append(thing)
        try:
            found = reduction.dispatch(kind)(thing)
            if found is None and kind not in self.dispatch_table:
                found = thing.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except MemoryError:
            raise
        except Exception as error:
            self.is_whole = False
            return Missing, (f"a {kind.__name__}, which cannot be pickled ({first_line(error)})",)
        return found if isinstance(found, tuple) else NotImplemented

    def _module(self, module: ModuleType) -> Any:
        if module not in self.modules.values():
            return (resolve_name, (module.__name__,)) if type(module) is not ModuleType else NotImplemented
        self._reached.add(module.__name__)
        return users_code.empty_module, users_code.location(module)

    def _definitions(self) -> tuple[Any, ...]:
        """Of a module that the code holds or imports, send what the code names, and all plain values."""
        imported = {name for name in self.modules if name.rpartition(".")[2] in self._words}
        for name in self._reached | imported:
            values = vars(self.modules[name]).items()
            named = (key for key, value in values if key in self._words or type(value) in _PLAIN)
            self._wanted.update((name, key) for key in named if not key.startswith("__"))
        new = sorted(self._wanted - self._sent)
        self._sent.update(new)
        definitions = [(_Globals(self.modules[name]), key, vars(self.modules[name])[key]) for name, key in new]
        return _define, (definitions, _Definitions() if new else None)


def _words_in(code: CodeType) -> Iterator[str]:
    """The names of the globals, attributes and imports in a function and in those inside it."""
    for name in code.co_names:
        yield from name.split(".")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words_in(constant)


def _define(definitions: list[tuple[dict[str, Any], str, Any]], more: None) -> None:
    for names, key, value in definitions:
        names[key] = value
