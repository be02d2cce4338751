"""Deep copies of a LightningModule that share nothing trainable with it, for scoring in the user's process."""

import copy
import math
import threading
from collections.abc import Iterable, Sequence
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar

import torch
from pytorch_lightning import LightningModule
from torch import nn
from torch.utils.data import DataLoader, Dataset

from gencallbacks._compat.namespaces import classes
from gencallbacks._compat.private import COMPILED, compiled_attributes, forward_hooks, mark_uncompiled
from gencallbacks._state.attributes import filled_cells, walk

T = TypeVar("T")

_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_SHARED = (Dataset, DataLoader, *_LOCKS, *classes("Trainer"), *classes("LightningDataModule"))


def copy_module(module: LightningModule, callbacks: Sequence[T] = ()) -> tuple[LightningModule, list[T]]:
    """Deep copies of a module and of callbacks that may refer to it.

    Unlike with `copy.deepcopy`, closures refer to the copy, loggers become dummies, `torch.compile` is undone, and
    datasets, locks and the Trainer stay shared.
    """
    compiled = compiled_attributes(module)
    memo: dict[int, Any] = {id(vars(module)[name]): None for name in compiled}
    roots = [module, *callbacks]
    attributes = [value for root in roots for value in vars(root).values()]
    closures = []
    for part in walk(attributes, _parts, {*memo, *map(id, roots)}, math.inf):
        if isinstance(part, _SHARED):
            memo[id(part)] = part
        elif isinstance(part, classes("loggers.Logger")):
            memo[id(part)] = classes("loggers.logger.DummyLogger")[0]()
        elif isinstance(part, nn.UninitializedBuffer):
            memo[id(part)] = nn.UninitializedBuffer().to(part.device, part.dtype)
        elif isinstance(part, torch.Tensor) and not part.is_leaf:
            # Such as the weight under legacy weight_norm, which deepcopy refuses.
            memo[id(part)] = part.detach().clone()
        elif isinstance(part, FunctionType) and (part.__closure__ or part.__defaults__):
            memo[id(part)] = _with_new_cells(part)
            closures.append(part)
    copied, copied_callbacks = copy.deepcopy((module, list(callbacks)), memo)
    # deepcopy shares functions, so a lambda that closes over `self` would go on training the user's model.
    for function in closures:
        rebound = memo[id(function)]
        for index, content in filled_cells(function).items():
            rebound.__closure__[index].cell_contents = _copy_of(content, memo)
        if function.__defaults__:
            rebound.__defaults__ = tuple(_copy_of(value, memo) for value in function.__defaults__)
    for name, method in list(vars(copied).items()):
        if name in compiled:
            delattr(copied, name)
        elif isinstance(method, MethodType):
            setattr(copied, name, MethodType(_copy_of(method.__func__, memo), method.__self__))
    mark_uncompiled(copied)
    _uncompile_children(copied)
    return copied, copied_callbacks


def without_finalizer(module: LightningModule) -> LightningModule:
    """Disable the `__del__` of a copy. It could remove files that the original uses."""
    kind = type(module)
    if hasattr(kind, "__del__"):
        module.__class__ = type(kind.__name__, (kind,), {"__del__": lambda self: None, "__module__": kind.__module__})
    return module


def remove_wandb_hooks(module: LightningModule) -> LightningModule:
    """Take the hooks of `wandb.watch` off a copy, and return it. They share a call counter with the original's."""
    for part in module.modules():
        for key, hook in list(forward_hooks(part).items()):
            if (getattr(hook, "__module__", None) or "").startswith("wandb."):
                del forward_hooks(part)[key]
    return module


def _parts(thing: object) -> Iterable[object]:
    """What a submodule, a bound method or a plain container holds."""
    if isinstance(thing, nn.Module | dict):
        return (thing if isinstance(thing, dict) else vars(thing)).values()
    if isinstance(thing, MethodType):
        return [thing.__func__]
    return thing if isinstance(thing, list | tuple) else ()


def _copy_of(held: object, memo: dict[int, object]) -> Any:
    """The copy's version of something that a function holds. LightningCLI keeps its optimiser in a partial."""
    if isinstance(held, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
        return copy.deepcopy(held, memo)
    if isinstance(held, partial) and id(held) not in memo:
        keywords = {name: _copy_of(value, memo) for name, value in held.keywords.items()}
        fresh = partial(held.func, *(_copy_of(value, memo) for value in held.args), **keywords)
        vars(fresh).update(vars(held))
        return fresh
    return memo.get(id(held), held)


def _with_new_cells(function: FunctionType) -> FunctionType:
    """A copy of a function whose closure is empty, and can be filled without changing the original."""
    cells = tuple(CellType() for _ in function.__closure__ or ())
    fresh = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, cells)
    fresh.__kwdefaults__ = function.__kwdefaults__
    fresh.__dict__.update(function.__dict__)
    return fresh


def _uncompile_children(module: nn.Module) -> None:
    """Replace each submodule that `torch.compile` has wrapped by the module inside."""
    for name, child in list(module.named_children()):
        original = getattr(child, COMPILED, None)
        if isinstance(original, nn.Module):
            setattr(module, name, original)
        _uncompile_children(getattr(module, name))
