"""Digests of what a study is about: a hash of the pickle that a worker would get.

Only what says where, when or in which process a learner runs is left out. Any other difference starts a new study.
"""

import hashlib
import random
from datetime import datetime
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType, NoneType, SimpleNamespace
from typing import Any
from uuid import UUID

import numpy as np
import torch
from pytorch_lightning import Trainer
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric

from gencallbacks._compat.namespaces import classes
from gencallbacks._compat.private import BOOKKEEPING, COMPILED, state_of_uncompiled
from gencallbacks._state.attributes import filled_cells
from gencallbacks._state.weights import as_array
from gencallbacks._workers.parcel import dump
from gencallbacks._workers.pickler import Definitions, Globals, Pickler

# Only their class counts. Data has a digest of its own, copies seed their generators, and the rest counts or logs.
_BY_CLASS = (
    *(Dataset, DataLoader, *classes("LightningDataModule"), *classes("Trainer"), *classes("loggers.Logger")),
    *(torch.Generator, np.random.Generator, np.random.RandomState, random.Random),
    *(torch.device, torch.optim.Optimizer, torch.amp.GradScaler, Metric, UUID),
)
_OF_THE_FILE = ("__doc__", "__module__", "__firstlineno__", "__annotations__", "__slotnames__", "_abc_impl")
_CONSTANTS = (bool, int, float, str, NoneType, tuple, type, FunctionType, ModuleType)


def digest(*things: object, changeable_globals: bool = True) -> str:
    """One part of a fingerprint. A LightningModule's own parameters and buffers are left out.

    Without `changeable_globals`, code counts with the constants and definitions that it uses, but with no other object.
    """
    hasher = _Hasher(changeable_globals)
    dump(hasher, (things, Definitions() if changeable_globals else None))
    return hasher.hash.hexdigest()[:16]


def of_measure(measure: object, changeable_globals: bool = True) -> dict[str, str]:
    """The part of a fingerprint for the user's `measure`, if there is one. Stored runs cannot be measured again."""
    return {} if measure is None else {"measure": digest(measure, changeable_globals=changeable_globals)}


def optimiser_settings(trainer: Trainer) -> list[object]:
    """The optimisers' and schedules' settings. Read them before a checkpoint or a schedule has changed them."""
    groups = [
        (type(optimizer), [{**group, "params": len(group["params"])} for group in optimizer.param_groups])
        for optimizer in trainer.optimizers
    ]
    schedules = [
        (config.interval, config.frequency, config.monitor, config.scheduler) for config in trainer.lr_scheduler_configs
    ]
    return [groups, schedules]


class _Hasher(Pickler):
    """Writes into a hash. Nothing reads its pickle, so any description of an object will do in place of that."""

    def __init__(self, changeable_globals: bool) -> None:
        self.hash = hashlib.sha256()
        super().__init__(
            SimpleNamespace(write=self.hash.update), lambda buffer: self.hash.update(buffer.raw()), [], (), {}
        )
        self._changeable_globals = changeable_globals
        self._weights: dict[int, torch.Tensor] = {}

    def persistent_id(self, thing: Any) -> object:
        """Describes what pickle would tie to this process: which texts are one object, and the order of a set."""
        kind = type(thing)
        if kind is str:
            return thing.encode(errors="surrogatepass")
        if kind in (set, frozenset):
            return sorted(repr(each) if _is_plain(each) else digest(each) for each in thing)
        return None

    def reducer_override(self, thing: Any) -> object:
        kind = type(thing)
        # A time with microseconds is when the script started, and no setting.
        if issubclass(kind, _BY_CLASS) or (kind is datetime and thing.microsecond):
            return _described(kind.__name__)
        if issubclass(kind, torch.Tensor):
            return _described(*self._tensor(thing))
        if issubclass(kind, nn.Module):
            return _described(*self._network(thing))
        if issubclass(kind, classes("callbacks.ModelCheckpoint")):
            return _described(kind, thing.monitor, thing.mode, thing.save_top_k, thing.every_n_epochs)
        if issubclass(kind, Globals):
            return _described(thing.module.__name__)
        return super().reducer_override(thing)

    def _tensor(self, tensor: torch.Tensor) -> tuple[object, ...]:
        if is_lazy(tensor) or tensor.is_meta or id(tensor) in self._weights:
            return (tensor.requires_grad,)
        values = tensor.dequantize() if tensor.is_quantized else tensor.to_dense().resolve_conj()
        return tensor.requires_grad, str(tensor.dtype), as_array(values)

    def _network(self, module: nn.Module) -> tuple[object, ...]:
        module = dict(module.named_children()).get(COMPILED, module)
        if isinstance(module, classes("LightningModule")):
            self._weights.update({id(each): each for each in (*module.parameters(), *module.buffers())})
        if isinstance(module, torch.jit.ScriptModule):
            return module.original_name, [*module.children(), *module.parameters(recurse=False)]
        state: dict[str, Any] = {
            name: value
            for name, value in (state_of_uncompiled(module) or vars(module)).items()
            if name not in BOOKKEEPING
        }
        # Hooks are kept under a count that runs through the whole process.
        for name in [name for name, value in state.items() if "_hooks" in name and isinstance(value, dict)]:
            state[name] = [hook for hook in state[name].values() if not _is_wandbs(hook)]
        own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        return type(module), sorted(state.items()), own

    def _code(self, code: CodeType) -> object:
        super()._code(code)
        return _described(code.co_code, code.co_consts, code.co_names, code.co_argcount)

    def _definitions(self) -> tuple[object, ...]:
        return _described(super()._definitions()[1])

    def _module(self, module: ModuleType) -> object:
        super()._module(module)
        return _described(module.__name__)

    def _definition(self, thing: Any) -> object:
        found = super()._definition(thing)
        if found is NotImplemented or len(found) < 3:
            return found
        attributes, slots = found[2]
        if isinstance(thing, type):
            members = [(name, member) for name, member in attributes.items() if name not in _OF_THE_FILE]
            return _described(thing.__name__, thing.__bases__, sorted(members))
        code, outer = thing.__code__, {**slots["__globals__"], **{str(i): v for i, v in filled_cells(thing).items()}}
        constants = tuple("" if thing.__doc__ and each is thing.__doc__ else each for each in code.co_consts)
        used = [
            (name, value) for name, value in outer.items() if self._changeable_globals or isinstance(value, _CONSTANTS)
        ]
        return _described(code.replace(co_consts=constants), thing.__defaults__, thing.__kwdefaults__, sorted(used))


def _described(*parts: object) -> tuple[object, ...]:
    """As the state of an empty object, so that the parts may refer to what they describe."""
    return object, (), parts


def _is_plain(thing: object) -> bool:
    return (
        all(map(_is_plain, thing))
        if type(thing) is tuple
        else isinstance(thing, bool | int | float | str | bytes | np.generic | PurePath | None)
    )


def _is_wandbs(hook: object) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith("wandb.")
