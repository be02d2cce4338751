"""How things that pickle refuses, or would tie to the user's process, reach a worker."""

import copy
import io
import multiprocessing.managers
import multiprocessing.queues
import multiprocessing.sharedctypes
import multiprocessing.synchronize
import os
import queue
import random
import socket
import sqlite3
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, singledispatch
from pickle import PickleBuffer
from types import MethodType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from gencallbacks._compat.namespaces import classes, plain_attributes
from gencallbacks._compat.private import COMPILED, LRU_CACHE, resolved_interpolation, state_of_uncompiled, threads_of
from gencallbacks._workers import network, trackers

# What `__reduce__` returns, or None to leave the object to pickle.
Reduction = tuple[object, ...] | None
# A larger storage stays mapped from its file, so that workers share it and it is read only if it is used.
_MAPPED_BYTES = 2**20
_SCRATCH_MAP_BYTES = 2**26


class NotSent(BaseException):
    """Code in a worker has used something that is not there. No `except Exception` must take that for a result."""


class Missing:
    """Stands for an object that cannot be pickled. Many are never used by a copy, so only a use is an error."""

    def __init__(self, what: str) -> None:
        self._what = what

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotSent(self._what)

    __call__ = __getitem__ = __setitem__ = __iter__ = __next__ = __len__ = __contains__ = __enter__ = __exit__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()


@singledispatch
def reduction(thing: Any) -> Reduction:
    """The special way in which an object is pickled, if it has one."""
    kind = type(thing)
    if kind.__module__.startswith("h5py") and kind.__name__ in ("File", "Group", "Dataset") and thing:
        return _open_hdf5, (os.path.abspath(thing.file.filename), None if kind.__name__ == "File" else thing.name)
    state = resolved_interpolation(thing)
    if state is not None:
        return object.__new__, (kind,), state
    return trackers.reduction(kind)


def _register(kinds: type | tuple[type, ...], function: Callable[..., Reduction]) -> None:
    for kind in kinds if isinstance(kinds, tuple) else [kinds]:
        reduction.register(kind, function)


_register(classes("Trainer"), lambda _: (Missing, ("your own Trainer, where a copy's is `self.trainer`",)))
_register(classes("LightningDataModule"), lambda data: _datamodule(data))
_register(classes("loggers.Logger"), lambda _: (classes("loggers.logger.DummyLogger")[0], ()))
_register(type(threading.Lock()), lambda _: (threading.Lock, ()))
_register(type(threading.RLock()), lambda _: (threading.RLock, ()))
_register(threading.Condition, lambda _: (threading.Condition, ()))
_register(threading.Thread, lambda _: (Missing, ("one of your threads",)))
_register(queue.Queue, lambda waiting: (type(waiting), (waiting.maxsize,)))
_register(multiprocessing.queues.Queue, lambda _: (queue.Queue, ()))
_register(queue.SimpleQueue, lambda _: (queue.SimpleQueue, ()))
_register(socket.socket, lambda theirs: (_socket, (theirs.type,)))
_register(threading.local, lambda local: (type(local), ()))
_register(ThreadPoolExecutor, lambda pool: (ThreadPoolExecutor, (threads_of(pool),)))
_register(multiprocessing.synchronize.SemLock, lambda _: (threading.RLock, ()))
_register(multiprocessing.synchronize.Event, lambda _: (threading.Event, ()))
_register(multiprocessing.sharedctypes.SynchronizedBase, lambda shared: (_shared_value, (_ctype(shared.get_obj()),)))
_register(multiprocessing.managers.DictProxy, lambda proxy: (dict, (proxy.copy(),)))
_register(multiprocessing.managers.ListProxy, lambda proxy: (list, (proxy[:],)))
_register(weakref.ref, lambda reference: None if reference() is None else (weakref.ref, (reference(),)))
_register(LRU_CACHE, lambda cached: (_cached, (cached.__wrapped__, cached.cache_parameters())))
_register(sqlite3.Cursor, lambda cursor: (_call, (cursor.connection, "cursor")))
_register(nn.UninitializedBuffer, lambda lazy: (nn.UninitializedBuffer, (False, lazy.device, lazy.dtype)))
_register(torch.jit.ScriptFunction, lambda function: (_load_script, (function.save_to_buffer(),)))
_register(torch.jit.ScriptModule, lambda module: (_load_script, (module.save_to_buffer(),)))


def _datamodule(data: Any) -> Reduction:
    """Its `collate_fn` may read `self.trainer`. Outside of a copy's fit, that has the numbers of the user's."""
    make, arguments, state = data.__reduce_ex__(2)[:3]
    if isinstance(state, dict) and state.get("trainer") is not None:
        return make, arguments, {**state, "trainer": SimpleNamespace(**plain_attributes(state["trainer"]))}
    return None


def _global_generators() -> list[object]:
    return [random.random.__self__, np.random.rand.__self__, torch.default_generator]  # type: ignore[attr-defined]


@reduction.register(random.Random)
@reduction.register(np.random.RandomState)
@reduction.register(torch.Generator)
def _generator(generator: object) -> Reduction:
    """After `from random import random`, code holds the global generator, which must stay the one that is seeded."""
    places = [place for place, each in enumerate(_global_generators()) if each is generator]
    return (_global_generator, (places[0],)) if places else None


def _global_generator(place: int) -> object:
    return _global_generators()[place]


@reduction.register
def _method(method: MethodType) -> Reduction:
    is_trackers = trackers.reduction(type(method.__self__)) is not None
    return (getattr, (method.__self__, method.__name__)) if is_trackers else None


@reduction.register(io.FileIO)
@reduction.register(io.TextIOWrapper)
@reduction.register(io.BufferedReader)
@reduction.register(io.BufferedWriter)
@reduction.register(io.BufferedRandom)
def _file(file: Any) -> Reduction:
    """What is written goes nowhere. What is read comes from the same place, with a position of its own."""
    binary, encoding = "" if isinstance(file, io.TextIOBase) else "b", getattr(file, "encoding", None)
    if file in (sys.stdout, sys.stderr) or not file.readable():
        return open, (os.devnull, f"w{binary}", -1, encoding)
    if not os.path.samestat(os.stat(file.name), os.fstat(file.fileno())):
        raise FileNotFoundError(file.name)
    return _reopen, (os.path.abspath(file.name), f"r{'+' * file.writable()}{binary}", encoding, file.tell())


@reduction.register
def _database(connection: sqlite3.Connection) -> Reduction:
    cursor = connection.cursor()
    cursor.row_factory = None
    path = cursor.execute("pragma database_list").fetchone()[2]
    rows = "" if path else "\n".join(connection.iterdump())
    return _connect, (path or ":memory:", rows, connection.row_factory, connection.isolation_level)


@reduction.register
def _array(array: np.ndarray) -> Reduction:
    """A memory map goes by the name of its file, unless it is a small one that the script has made to write in."""
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    is_map = isinstance(root, np.memmap) and root.mode != "c" and os.path.isfile(root.filename or "")
    if not is_map or (root.mode == "w+" and root.nbytes <= _SCRATCH_MAP_BYTES):
        return None
    if root.base is array.base:
        mode, order = "r" if root.mode == "r" else "r+", "F" if np.isfortran(root) else "C"
        return np.memmap, (root.filename, root.dtype, mode, root.offset, root.shape, order)
    return np.ndarray, (array.shape, array.dtype, root, array.ctypes.data - root.ctypes.data, array.strides)


@reduction.register
def _tensor(tensor: torch.Tensor) -> Reduction:
    """Unlike torch's own way, this keeps one storage for all of its views, and takes a tensor that has a graph."""
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    if not is_plain or tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        return None
    data = tensor.detach().resolve_conj().resolve_neg()
    place = data.storage_offset(), tuple(data.shape), data.stride()
    needs_grad = tensor.requires_grad and tensor.is_leaf
    return _view, (data.untyped_storage(), data.dtype, place, needs_grad), vars(tensor) or None, None, None, set_all


@reduction.register
def _storage(storage: torch.UntypedStorage) -> Reduction:
    may_be_mapped = storage.device.type == "cpu" and not storage.resizable()
    place = _place_in_a_file(storage) if may_be_mapped else None
    if place:
        return _map_storage, (*place, storage.nbytes())
    content = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return _load_storage, (PickleBuffer(content.cpu().numpy().data), storage.device)


def _place_in_a_file(storage: torch.UntypedStorage) -> tuple[str, int] | None:
    """The file and offset of a large tensor that was made from a memory map. Only Linux tells."""
    if sys.platform != "linux" or storage.nbytes() < _MAPPED_BYTES:
        return None
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        for line in maps:
            span, rights, offset, *_, path = line.rstrip("\n").split(maxsplit=5)
            start, end = (int(address, 16) for address in span.split("-"))
            is_inside = start <= storage.data_ptr() <= end - storage.nbytes()
            if is_inside and rights.endswith("s") and os.path.isfile(path):
                return path, int(offset, 16) + storage.data_ptr() - start
    return None


@reduction.register
def _module(module: nn.Module) -> Reduction:
    """Copies are not compiled."""
    original = dict(module.named_children()).get(COMPILED)
    if isinstance(original, nn.Module):
        return same, (original,)
    if _base_in_transformers(module) is not None:
        return object.__new__, (type(module),), module.__getstate__(), None, None, _set_up_pretrained
    state = dict(vars(module)) if is_parametrized(module) else state_of_uncompiled(module)
    return None if state is None else (object.__new__, (type(module),), state)


def _base_in_transformers(module: nn.Module) -> Any:
    return next((base for base in type(module).__mro__ if base.__name__ == "PreTrainedModel"), None)


def _set_up_pretrained(module: nn.Module, state: dict[str, object]) -> None:
    """Transformers learns which hidden states a class can give when one is built, which unpickling does not do."""
    module.__setstate__(state)
    with suppress(Exception):
        _base_in_transformers(module).__init__(object.__new__(type(module)), copy.deepcopy(module.config))


@reduction.register
def _optimizer(optimizer: torch.optim.Optimizer) -> Reduction:
    """torch would keep only its own attributes. A schedule has wrapped `step` to count the calls."""
    state = {name: value for name, value in vars(optimizer).items() if name != "step"}
    return object.__new__, (type(optimizer),), state, None, None, set_all


def set_all(thing: object, attributes: dict[str, object]) -> None:
    vars(thing).update(attributes)


def same(thing: object) -> object:
    return thing


def _call(owner: object, name: str) -> object:
    return getattr(owner, name)()


def _cached(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return lru_cache(**parameters)(function)


def _ctype(content: Any) -> tuple[object, object]:
    return (content._type_, content[:]) if hasattr(content, "__len__") else (type(content), content.value)


def _shared_value(content: tuple[Any, Any]) -> object:
    return (multiprocessing.Array if isinstance(content[1], list | bytes) else multiprocessing.Value)(*content)


def _socket(kind: int) -> object:
    """What a hook sends through it is dropped. A dataset needs answers, and a connection cannot be taken over."""
    if network.is_fetching():
        return Missing("an open connection of your data")
    return network.to_nowhere(kind)


def _load_script(saved: bytes) -> object:
    return torch.jit.load(io.BytesIO(saved))


def _reopen(path: str, mode: str, encoding: str | None, position: int) -> object:
    file = open(path, mode, encoding=encoding)  # noqa: SIM115 (it stays open, as the user's does)
    file.seek(position)
    return file


def _connect(
    path: str, rows: str, row_factory: Callable[..., object] | None, isolation_level: Any
) -> sqlite3.Connection:
    connection = sqlite3.connect(path, isolation_level=isolation_level, check_same_thread=False)
    connection.executescript(rows)
    connection.row_factory = row_factory
    return connection


def _open_hdf5(path: str, name: str | None) -> object:
    """Without a lock, since the user's process has the file open."""
    import h5py

    file = h5py.File(path, "r", locking=False)
    return file if name is None else file[name]


def _view(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    place: tuple[int, tuple[int, ...], tuple[int, ...]],
    needs_grad: bool,
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *place).requires_grad_(needs_grad)


def _map_storage(path: str, offset: int, size: int) -> torch.UntypedStorage:
    return torch.from_numpy(np.memmap(path, np.uint8, "c", offset, (size,))).untyped_storage()


def _load_storage(buffer: memoryview, device: torch.device) -> torch.UntypedStorage:
    content = torch.from_numpy(np.frombuffer(buffer, np.uint8))
    return content.to(device, copy=len(buffer) < _MAPPED_BYTES).untyped_storage()
