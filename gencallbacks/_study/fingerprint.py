"""Digests of what a study is about. Equal scripts must agree, and different learners must not."""

import dis
import hashlib
import re
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, Dataset

from gencallbacks._train.namespaces import is_a
from gencallbacks._train.randomness import filled_cells
from gencallbacks._train.weights import as_array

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
# What Lightning and torch keep on a module for themselves, and where it runs.
_MACHINERY = {
    *("_trainer", "_fabric", "_fabric_optimizers", "_device", "_dtype", "_current_fx_name", "_compiler_ctx"),
    *("_metric_attributes", "_param_requires_grad_state", "_hparams_initial", "_parameters", "_buffers"),
    *("_non_persistent_buffers_set", "_is_full_backward_hook", "log", "log_dict"),
}
_DEPTH = 6
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def digest(*things: Any) -> str:
    hasher = hashlib.sha256()
    for token in _Walk().tokens(things, _DEPTH):
        hasher.update(token if isinstance(token, bytes) else f"{token}\0".encode(errors="replace"))
    return hasher.hexdigest()[:16]


def optimiser_settings(trainer: Any) -> list[Any]:
    """Read in `on_fit_start`, before a checkpoint or a schedule has changed them."""
    groups = [
        (type(optimizer), [{**group, "params": len(group["params"])} for group in optimizer.param_groups])
        for optimizer in trainer.optimizers
    ]
    schedules = [
        (config.interval, config.frequency, config.monitor, config.scheduler) for config in trainer.lr_scheduler_configs
    ]
    return [groups, schedules]


class _Walk:
    """Describes objects by value and code by bytecode, never by address, file or line."""

    def __init__(self) -> None:
        # Holding the objects keeps their ids from being reused.
        self._seen: dict[int, Any] = {}

    def tokens(self, thing: Any, depth: int) -> Iterator[str | bytes]:
        if isinstance(thing, _PLAIN):
            yield repr(thing)
        elif isinstance(thing, torch.Tensor | np.ndarray):
            yield from self._array(thing)
        elif depth < 0 or self._is_outside(thing):
            yield type(thing).__name__
        elif isinstance(thing, Mapping):
            # Hooks are keyed by a counter that runs through the whole process.
            for key, value in thing.items():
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
        """Data has its own digest, and the rest does not shape what is learnt."""
        outside = (Dataset, DataLoader, ModuleType, torch.optim.Optimizer)
        return isinstance(thing, outside) or is_a(thing, "Trainer", "LightningDataModule", "loggers.Logger")

    def _array(self, array: torch.Tensor | np.ndarray) -> Iterator[str | bytes]:
        if isinstance(array, torch.Tensor):
            if is_lazy(array) or array.is_meta or isinstance(array, nn.Parameter):
                return
            array = as_array(array.to_dense())
        yield str(array.shape)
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
        else:
            yield getattr(thing, "__name__", "") if callable(thing) and not isinstance(thing, nn.Module) else ""
            yield from self.tokens(type(thing), depth)
            attributes = getattr(thing, "__dict__", {})
            if isinstance(thing, nn.Module):
                yield str([parameter.requires_grad for parameter in thing.parameters(recurse=False)])
            if not type(thing).__module__.startswith(("torchmetrics", "logging", "threading", "wandb")):
                settings = {name: value for name, value in sorted(attributes.items()) if name not in _MACHINERY}
                yield from self.tokens(settings, _DEPTH if isinstance(thing, nn.Module) else depth - 1)

    def _class(self, kind: type, depth: int) -> Iterator[str | bytes]:
        yield kind.__name__
        for base in kind.__mro__:
            if base.__module__.split(".")[0] in _LIBRARIES:
                continue
            members = {
                name: getattr(member, "__func__", getattr(member, "fget", member))
                for name, member in vars(base).items()
            }
            functions = {name: member for name, member in members.items() if isinstance(member, FunctionType)}
            # What the code assigns to is state, such as a counter, and not a setting.
            state = frozenset(name for function in functions.values() for name in _assigned(function.__code__))
            for name, member in sorted(members.items()):
                if name in functions:
                    yield name
                    yield from self._function(member, _DEPTH, state)
                elif not name.startswith("_") and name not in state and isinstance(member, (*_PLAIN, tuple)):
                    yield from self.tokens((name, member), depth)

    def _function(self, function: FunctionType, depth: int, state: frozenset[str]) -> Iterator[str | bytes]:
        if (function.__module__ or "").split(".")[0] in _LIBRARIES and not hasattr(function, "__wrapped__"):
            yield function.__qualname__
            return
        codes = list(_codes(function.__code__))
        for code in codes:
            yield code.co_code
            yield from self.tokens((code.co_names, tuple(c for c in code.co_consts if not isinstance(c, CodeType))), 1)
        state |= frozenset(_assigned(function.__code__))
        used = {name: function.__globals__.get(name) for code in codes for name in code.co_names if name not in state}
        used.update({function.__code__.co_freevars[i]: value for i, value in filled_cells(function).items()})
        for name, value in used.items():
            own = isinstance(value, FunctionType | type) and value.__module__ == function.__module__
            settings = isinstance(value, (*_PLAIN, tuple)) or type(value).__name__.endswith(("Namespace", "Config"))
            if isinstance(value, dict):
                # Of a global dict only the entries that the code names are settings; the rest may be results.
                keys = (
                    [] if _writes_items(codes) else [c for code in codes for c in code.co_consts if isinstance(c, str)]
                )
                value, settings = (
                    {key: value[key] for key in keys if isinstance(value.get(key), _PLAIN) and key in value},
                    True,
                )
            if own or (settings and name not in state and (value is not None) and _is_users(function)):
                yield from self.tokens(value, depth - 1)
        yield from self.tokens((function.__defaults__, function.__kwdefaults__), depth - 1)


def _is_users(function: FunctionType) -> bool:
    """The globals of installed libraries are caches and registries, which fill as the process runs."""
    return "site-packages" not in function.__code__.co_filename


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _assigned(code: CodeType) -> Iterator[str]:
    if code.co_name != "__init__":
        steps = (step for inner in _codes(code) for step in dis.get_instructions(inner))
        yield from (step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF"))


def _writes_items(codes: list[CodeType]) -> bool:
    return any(step.opname == "STORE_SUBSCR" for code in codes for step in dis.get_instructions(code))
