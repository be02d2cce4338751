"""Digests of what a study is about. Equal scripts must agree, and different learners must not.

A change to what is hashed makes each stored study another one: it still opens, and its script starts a new study.
"""

import dis
import hashlib
import re
import sys
from collections.abc import Hashable, Iterator, Mapping
from enum import Enum
from functools import lru_cache, partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Trainer
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, Dataset

from gencallbacks._compat.namespaces import is_a
from gencallbacks._compat.private import BOOKKEEPING, COMPILED, state_of_uncompiled
from gencallbacks._isolation.users_code import is_users_file
from gencallbacks._study.contents import contents, is_table, slots
from gencallbacks._train.bytecode import codes, instructions, methods, outer_values, users_methods, words
from gencallbacks._train.settings import TrainerSettings
from gencallbacks._train.weights import as_array, tensors

_PLAIN = (bool, int, float, complex, str, bytes, type(None), Enum, PurePath, torch.dtype, np.generic, range)
_LIBRARIES = (
    "torch",
    "lightning",
    "pytorch_lightning",
    "lightning_fabric",
    "torchmetrics",
    "builtins",
    "abc",
    "typing",
)
_COLLECTING = frozenset({"append", "extend", "add", "update", "setdefault", "pop", "clear"})
_LIBRARY_FOLDERS = ("site-packages", "dist-packages")
_IGNORED = frozenset({*BOOKKEEPING, "__doc__"})
_DEPTH = 6
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def digest(*things: Any) -> str:
    """One part of a fingerprint."""
    hasher = hashlib.sha256()
    things = tuple(vars(each) if isinstance(each, TrainerSettings) else each for each in things)
    for token in _Walk().tokens(things, _DEPTH):
        hasher.update(token if isinstance(token, bytes) else f"{token}\0".encode(errors="replace"))
    return hasher.hexdigest()[:16]


def with_labels(values: str, data: list[Any]) -> str:
    """The part for a plain learner's data, given the digest of its values, which leaves out such things as names."""
    return values if _has_only_values(data) else digest(values, digest(*data))


def _has_only_values(data: Any) -> bool:
    """Whether data has nothing like a table's column names, a dict's keys or an object's attributes."""
    if isinstance(data, list | tuple):
        return all(map(_has_only_values, data))
    if isinstance(data, np.ndarray):
        return data.dtype.names is None
    return isinstance(data, (*_PLAIN, torch.Tensor))


def optimiser_settings(trainer: Trainer) -> list[Any]:
    """The optimisers' and schedules' settings. Read them before a checkpoint or a schedule has changed them."""
    groups = [
        (type(optimizer), [{**group, "params": len(group["params"])} for group in optimizer.param_groups])
        for optimizer in trainer.optimizers
    ]
    schedules = [
        (config.interval, config.frequency, config.monitor, config.scheduler) for config in trainer.lr_scheduler_configs
    ]
    return [groups, schedules]


class _Walk:
    """Hashes objects by value and code by bytecode, never by address, file, line or docstring."""

    def __init__(self) -> None:
        # Holding the objects keeps their ids from being reused.
        self._seen: dict[int, Any] = {}

    def tokens(self, thing: Any, depth: int) -> Iterator[str | bytes]:
        """The pieces that describe an object, following what it holds `depth` levels down."""
        if isinstance(thing, _PLAIN):
            yield repr(thing)
        elif isinstance(thing, torch.Tensor | np.ndarray):
            yield from self._array(thing)
        elif isinstance(thing, slice):
            yield from self.tokens(("slice", thing.start, thing.stop, thing.step), max(depth, 0))
        elif depth < 0 or self._is_outside(thing):
            yield type(thing).__name__
        elif (entries := as_mapping(thing)) is not None:
            # Hooks are keyed by a counter that runs through the whole process.
            for key, value in entries.items() if self._first_visit(thing) else ():
                yield from self.tokens((key, value) if isinstance(key, str) else value, depth)
        elif isinstance(thing, set | frozenset):
            yield from sorted(repr(part) for part in thing if isinstance(part, _PLAIN))
        elif isinstance(thing, tuple) or (isinstance(thing, list) and self._first_visit(thing)):
            yield "("
            for part in thing:
                yield from self.tokens(part, depth - isinstance(thing, list))
            yield ")"
        elif self._first_visit(thing):
            yield from self._object(thing, depth)

    def _first_visit(self, thing: Any) -> bool:
        first = id(thing) not in self._seen
        self._seen[id(thing)] = thing
        return first

    def _is_outside(self, thing: Any) -> bool:
        """Whether only the object's type counts: data has its own digest, and the rest does not shape learning."""
        outside = (Dataset, DataLoader, ModuleType, torch.optim.Optimizer)
        return isinstance(thing, outside) or is_a(thing, "Trainer", "LightningDataModule", "loggers.Logger")

    def _array(self, array: torch.Tensor | np.ndarray) -> Iterator[str | bytes]:
        if isinstance(array, torch.Tensor):
            if is_lazy(array) or array.is_meta or isinstance(array, nn.Parameter):
                return
            array = as_array(array.to_dense())
        yield str(array.shape)
        if array.dtype.names:
            yield str(array.dtype.names)
        yield _ADDRESS.sub("", repr(array.tolist())) if array.dtype == object else array.tobytes()

    def _object(self, thing: Any, depth: int) -> Iterator[str | bytes]:
        if isinstance(thing, type):
            yield from self._class(thing, depth)
        elif isinstance(thing, FunctionType):
            yield from self._function(thing, depth, frozenset())
        elif isinstance(thing, MethodType):
            yield from self.tokens((thing.__func__, thing.__self__), depth)
        elif isinstance(thing, partial):
            yield from self.tokens((thing.func, thing.args, thing.keywords), depth)
        elif isinstance(thing, nn.Module) and COMPILED in dict(thing.named_children()):
            yield from self.tokens(getattr(thing, COMPILED), depth)
        elif not _is_bookkeeping(thing) and (values := contents(thing)):
            yield from self.tokens((type(thing).__name__, values), depth - 1)
        else:
            yield getattr(thing, "__name__", "") if callable(thing) and not isinstance(thing, nn.Module) else ""
            yield from self.tokens(type(thing), depth)
            if isinstance(thing, nn.Module):
                yield str([parameter.requires_grad for parameter in thing.parameters(recurse=False)])
            if not _is_bookkeeping(thing):
                attributes = (isinstance(thing, nn.Module) and state_of_uncompiled(thing)) or _attributes(thing)
                settings = {name: value for name, value in sorted(attributes.items()) if name not in _IGNORED}
                yield from self.tokens(settings, _DEPTH if isinstance(thing, nn.Module) else depth - 1)

    def _class(self, kind: type, depth: int) -> Iterator[str | bytes]:
        if not _is_ours(kind) or not kind.__name__.startswith("_"):
            yield kind.__name__
        for base in kind.__mro__:
            if base.__module__.split(".")[0] in _LIBRARIES or _is_ours(base):
                continue
            functions, standard = methods(base), base.__module__.split(".")[0] in sys.stdlib_module_names
            state = frozenset(name for function in functions.values() for name in _assigned(function))
            for name, member in sorted(vars(base).items()):
                if name in functions:
                    yield name
                    yield from self._function(functions[name], _DEPTH, state)
                elif name.startswith("_") or name in state:
                    continue
                elif isinstance(member, (*_PLAIN, tuple)) or (not standard and _is_constant(member)):
                    yield from self.tokens((name, member), depth)

    def _function(self, function: FunctionType, depth: int, state: frozenset[str]) -> Iterator[str | bytes]:
        of_library = (function.__module__ or "").split(".")[0] in _LIBRARIES and not hasattr(function, "__wrapped__")
        if of_library or _is_ours(function):
            yield function.__qualname__
            return
        for code in codes(function.__code__):
            yield from self.tokens(_operations(code), 1)
        yield from self.tokens((function.__defaults__, function.__kwdefaults__), depth - 1)
        if not is_users_file(function.__code__.co_filename):
            # The globals of installed libraries are caches and registries, which fill as the process runs.
            yield from self.tokens(getattr(function, "__wrapped__", None), depth - 1)
            return
        state |= frozenset(_assigned(function))
        named = [word for word in words(function) if word not in state]
        collects = bool(instructions(function, "STORE_SUBSCR")) or not _COLLECTING.isdisjoint(named)
        for name, value in outer_values(function).items():
            if name not in state:
                yield from self._outer(value, named, collects, depth - 1)

    def _outer(self, value: Any, named: list[str], collects: bool, depth: int) -> Iterator[str | bytes]:
        """The pieces of a global or closed-over value. Of settings such as `args`, only the named ones count."""
        if depth < 0 or (collects and isinstance(value, list | dict | set)):
            return
        if isinstance(value, nn.Module):
            yield from self.tokens((value, {name: tensor.detach() for name, tensor in tensors(value).items()}), depth)
        elif isinstance(value, (*_PLAIN, tuple, list, torch.Tensor, np.ndarray, partial, FunctionType)):
            yield from self.tokens(value, depth)
        elif isinstance(value, type):
            path = getattr(sys.modules.get(value.__module__), "__file__", None) or ""
            library = any(folder in path for folder in _LIBRARY_FOLDERS)
            yield from self.tokens(value.__name__ if library else value, depth)
        elif isinstance(value, ModuleType):
            if is_users_file(getattr(value, "__file__", None)) or value.__name__ == "wandb":
                yield from self._entries(
                    vars(value), ["config"] if value.__name__ == "wandb" else named, False, depth, named
                )
        elif (entries := as_mapping(value)) is not None:
            yield from self._entries(entries, named, collects, depth)
        elif not (collects and is_table(value)) and _is_constant(value):
            yield from self.tokens(value, depth)
        elif not self._is_outside(value):
            yield from self.tokens(type(value), depth) if users_methods(type(value)) else ()
            yield from self._entries(_attributes(value), named, collects, depth)

    def _entries(
        self, entries: Mapping[Any, Any], keys: list[str], collects: bool, depth: int, named: list[str] | None = None
    ) -> Iterator[str | bytes]:
        for key in keys:
            if key in entries:
                yield key
                yield from self._outer(entries[key], named or keys, collects, depth - 1)


def _attributes(thing: Any) -> Mapping[str, Any]:
    return {**slots(thing), **getattr(thing, "__dict__", {})}


def _is_constant(thing: Any) -> bool:
    """Whether a global or a class's attribute is a value with `contents`, as opposed to a buffer that fills."""
    return (isinstance(thing, slice | Hashable) or is_table(thing)) and bool(contents(thing))


def _is_bookkeeping(thing: Any) -> bool:
    """Whether an object counts or logs, so that what it holds is no setting."""
    return type(thing).__module__.startswith(("torchmetrics", "logging", "threading", "wandb"))


def _is_ours(code: type | FunctionType) -> bool:
    """Whether a class or function is this package's. Those change with each version, so only their names count."""
    return (code.__module__ or "").split(".")[0] == "gencallbacks"


@lru_cache(maxsize=4096)
def _operations(code: CodeType) -> tuple[Any, ...]:
    """A function's instructions with their constants and names. No instruction loads its docstring."""
    found: list[tuple[str, Any]] = []
    for step in dis.get_instructions(code):
        if step.opname == "STORE_NAME" and step.argval == "__doc__":
            found.pop()
        elif step.opcode in dis.hasconst:
            constant = code.co_consts[step.arg or 0]
            found.append((step.opname, None if isinstance(constant, CodeType) else constant))
        elif step.opname not in ("NOP", "EXTENDED_ARG"):
            found.append((step.opname, step.argval if step.opcode in dis.hasname else step.arg))
    return tuple(found)


def as_mapping(thing: Any) -> Mapping[Any, Any] | None:
    """A mapping or a `wandb.config` as a mapping, and None for anything else."""
    if type(thing).__module__.startswith("wandb") and type(thing).__name__ == "Config":
        return dict(thing)
    return thing if isinstance(thing, Mapping) else None


def _assigned(function: FunctionType) -> list[str]:
    """The names that a function assigns to. They are state, such as a counter, and not settings."""
    return (
        [] if function.__name__ == "__init__" else instructions(function, "STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF")
    )
