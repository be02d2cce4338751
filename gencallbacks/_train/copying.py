"""Deep copies of a LightningModule that share nothing trainable with it."""

import copy
import threading
from collections.abc import Iterator, Sequence
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from gencallbacks._compat.namespaces import classes
from gencallbacks._train.bytecode import filled_cells

_SHARED = (
    Dataset,
    DataLoader,
    type(threading.Lock()),
    type(threading.RLock()),
    *classes("Trainer"),
    *classes("LightningDataModule"),
)
_COMPILED_METHODS = ("forward", "training_step", "validation_step", "test_step", "predict_step", "_compiler_ctx")


def copy_module(module: Any, callbacks: Sequence[Any] = (), instead: Any = None) -> tuple[Any, list[Any]]:
    """Copy a module together with callbacks that may refer to it. `instead` stands in for the module's copy."""
    memo: dict[int, Any] = {} if instead is None else {id(module): instead}
    compiled = [name for name in _COMPILED_METHODS if name in vars(module)] if module._compiler_ctx else []
    memo.update({id(vars(module)[name]): None for name in compiled})
    closures = []
    for part in _parts([*([module] if instead is None else []), *callbacks], memo):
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
    twin, twin_callbacks = copy.deepcopy((module, list(callbacks)), memo)
    # deepcopy shares functions, so a lambda that closes over `self` would go on training the user's model.
    for function in closures:
        rebound = memo[id(function)]
        for index, content in filled_cells(function).items():
            rebound.__closure__[index].cell_contents = _own(content, memo)
        if function.__defaults__:
            rebound.__defaults__ = tuple(_own(value, memo) for value in function.__defaults__)
    for name, method in list(vars(twin).items()) if instead is None else ():
        if isinstance(method, MethodType):
            setattr(twin, name, MethodType(_own(method.__func__, memo), method.__self__))
    for name in compiled if instead is None else ():
        delattr(twin, name)
    twin._compiler_ctx = None
    _uncompile_children(twin)
    return twin, twin_callbacks


def remove_wandb_hooks(module: Any) -> Any:
    """Take the hooks of `wandb.watch` off a copy. They count their calls in a list that the original's share."""
    for part in module.modules():
        for key, hook in list(part._forward_hooks.items()):
            if (getattr(hook, "__module__", None) or "").startswith("wandb."):
                del part._forward_hooks[key]
    return module


def _parts(roots: list[Any], skip: dict[int, Any]) -> Iterator[Any]:
    """The roots' attributes, through submodules and plain containers."""
    seen, stack = set(skip), [value for root in roots for value in vars(root).values()]
    seen.update(map(id, roots))
    while stack:
        part = stack.pop()
        if id(part) in seen:
            continue
        seen.add(id(part))
        yield part
        if isinstance(part, nn.Module):
            stack.extend(vars(part).values())
        elif isinstance(part, MethodType):
            stack.append(part.__func__)
        elif isinstance(part, dict):
            stack.extend(part.values())
        elif isinstance(part, list | tuple):
            stack.extend(part)


def _own(held: Any, memo: dict[int, Any]) -> Any:
    """The copy's version of something that a function holds. LightningCLI keeps its optimiser in a partial."""
    if isinstance(held, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
        return copy.deepcopy(held, memo)
    if isinstance(held, partial) and id(held) not in memo:
        keywords = {name: _own(value, memo) for name, value in held.keywords.items()}
        fresh = partial(held.func, *(_own(value, memo) for value in held.args), **keywords)
        vars(fresh).update(vars(held))
        return fresh
    return memo.get(id(held), held)


def _with_new_cells(function: FunctionType) -> FunctionType:
    cells = tuple(CellType() for _ in function.__closure__ or ())
    fresh = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, cells)
    fresh.__kwdefaults__ = function.__kwdefaults__
    fresh.__dict__.update(function.__dict__)
    return fresh


def _uncompile_children(module: nn.Module) -> None:
    for name, child in list(module.named_children()):
        if isinstance(original := getattr(child, "_orig_mod", None), nn.Module):
            setattr(module, name, original)
            child = original
        _uncompile_children(child)
