"""Tells from a hook's code whether it only logs, so that the bare loop need not call it.

Such a hook reads from a short list of names, and changes nothing but metrics and *notes*: attributes of the module in
which it keeps times or collects outputs. No other code may read a note. The bare loop also makes them `Unread`,
which catches code that reaches one in another way.
"""

import builtins
import dis
import inspect
import math
import time
from collections import deque
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import nn
from torchmetrics import Metric, MetricCollection

from gencallbacks._compat.namespaces import classes
from gencallbacks._train.bytecode import FRAMEWORKS, codes, custom_methods, instructions, methods, words

_BUILTINS = "abs bool dict enumerate float int isinstance len list max min print range round sorted str sum super zip"
_GLOBALS = (*(getattr(builtins, name) for name in _BUILTINS.split()), torch, np, math, time)
_GLOBALS += (time.time, time.perf_counter, *classes("utilities.grad_norm"))
_READERS = frozenset(
    """log log_dict print logger loggers experiment log_metrics add_scalar add_scalars add_histogram add_text trainer
    current_epoch global_step is_global_zero sanity_checking callback_metrics logged_metrics max_epochs device hparams
    optimizers param_groups lr_schedulers get_last_lr parameters named_parameters weight bias grad requires_grad compute
    items keys values get format item tolist detach cpu numpy float shape size numel abs argmax exp sqrt norm mean std
    sum max min stack cat concatenate tensor array time perf_counter monotonic""".split()  # noqa: SIM905
)
_ACTING = {"training_step", "forward", "train", "on_after_batch_transfer", "configure_optimizers"}
_COLLECTING = {"append", "extend", "clear"}
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_CHANGING = ("STORE_SUBSCR", "STORE_SLICE", "STORE_GLOBAL", "DELETE_", "INPLACE_", "IMPORT_", "RAISE_")


class _Acts(Exception):
    """The code may do more than log."""


def notes_of(owner: Any, hook: str) -> set[str] | None:
    """The attributes in which a hook keeps notes, or None if it may do more than log."""
    try:
        return _Reader(owner).notes(hook)
    except _Acts:
        return None


def notes_of_validation(module: nn.Module) -> set[str] | None:
    """The same for `validation_step`, which may run the model. None if it stores anything in another place."""
    found: set[str] = set()
    for function in _called_from(module, {"validation_step"}):
        in_place = any(name.endswith("_") and not name.endswith("__") for name in instructions(function, *_ATTRIBUTE))
        if in_place or instructions(function, "STORE_SUBSCR"):
            return None
        try:
            found.update(_Reader(module).stored(function))
        except _Acts:
            return None
    return found


def read_note(module: nn.Module, notes: set[str]) -> str:
    """One of the notes that training or scoring reads, other than to add to it. Empty if there is none."""
    for function in _called_from(module, _ACTING):
        steps = [step for _, _, step in _steps(function)]
        for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
            adds = after.argval in ("append", "extend") or before.opname in ("COPY", "DUP_TOP")
            if step.opname in _ATTRIBUTE and step.argval in notes and not adds:
                return str(step.argval)
        # As in `getattr` and `hasattr`.
        if {"getattr", "hasattr"} & set(named := words(function)) and notes & set(named):
            return min(notes & set(named))
    return ""


def _called_from(module: nn.Module, roots: set[str]) -> list[FunctionType]:
    """The module's own methods of these names, and those that they name in turn."""
    kinds = [kind for kind in type(module).__mro__ if kind.__module__.split(".")[0] not in FRAMEWORKS]
    own = [(name, inspect.unwrap(each)) for kind in kinds for name, each in methods(kind).items()]
    while True:
        found = [each for name, each in own if name in roots and isinstance(each, FunctionType)]
        if (named := roots.union(*map(words, found))) == roots:
            return found
        roots = named


class _Reader:
    """Reads the methods of one object. Raises `_Acts` at the first thing that is not known to be harmless."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._seen: set[str] = set()
        parts = owner.modules() if isinstance(owner, nn.Module) else ()
        self._parts = {name for part in parts for name, _ in part.named_children()}
        later = [each for each in custom_methods(type(owner)) if each.__name__.startswith(("on_", "training_step"))]
        self._set_later = {name for each in later for name in instructions(each, "STORE_ATTR")}

    def notes(self, method: str) -> set[str]:
        if method in vars(self._owner):
            raise _Acts
        self._seen.add(method)
        kinds = [kind for kind in type(self._owner).__mro__ if kind.__module__.split(".")[0] not in FRAMEWORKS]
        found: set[str] = set()
        for function in (vars(kind)[method] for kind in kinds if method in vars(kind)):
            # A closure may hold anything, and `on_train_batch_start` ends the epoch by returning -1.
            if not isinstance(function, FunctionType) or set(function.__code__.co_freevars) - {"__class__"}:
                raise _Acts
            if method == "on_train_batch_start" and -1 in instructions(function, "LOAD_CONST", "RETURN_CONST"):
                raise _Acts
            found |= (stored := set(self.stored(function))) | set(self._helpers_notes(function, stored))
        return found

    def stored(self, function: FunctionType) -> Iterator[str]:
        """The notes that a function sets or collects in."""
        for on_self, before, step in _steps(function):
            if step.opname == "STORE_ATTR":
                yield self._note(step.argval, on_self[-1])
            elif step.opname in _ATTRIBUTE and step.argval in _COLLECTING and not before.opname.startswith("LOAD_FAST"):
                if before.opname not in _ATTRIBUTE or not isinstance(
                    vars(self._owner).get(before.argval, []), list | dict | deque
                ):
                    raise _Acts
                yield self._note(before.argval, on_self[0])

    def _note(self, name: str, on_self: bool) -> str:
        plain = isinstance(self._owner, nn.Module) and name not in vars(nn.Module()) and not name.startswith("_")
        if not (on_self and plain) or (hasattr(self._owner, name) and name not in vars(self._owner)):
            raise _Acts
        return name

    def _helpers_notes(self, function: FunctionType, stored: set[str]) -> Iterator[str]:
        """Check every name that a function uses, and yield the notes of the methods that it calls."""
        for on_self, before, step in _steps(function):
            name, owner = step.argval, before.argval if before.opname in _ATTRIBUTE else None
            in_place = step.opname == "BINARY_OP" and step.argrepr.endswith("=")
            # A layer may be looked into, but not called.
            called = owner in self._parts and step.opname not in _ATTRIBUTE and not self._is_metric(owner)
            called |= on_self[-1] and step.opname not in (*_ATTRIBUTE, "STORE_ATTR") and not _may_pass_self(function)
            if step.opname.startswith(_CHANGING) or in_place or called:
                raise _Acts
            if step.opname == "LOAD_GLOBAL":
                value = function.__globals__.get(name, getattr(builtins, name, None))
                if not any(value is each for each in _GLOBALS):
                    raise _Acts
            elif step.opname not in _ATTRIBUTE or name in self._seen | stored or self._is_metric(owner):
                continue
            elif on_self[-1] and isinstance(getattr(type(self._owner), name, None), FunctionType):
                yield from () if name in _READERS else self._custom(name)
            elif not (name in _READERS or name in self._parts or self._is_data(name, owner, stored)):
                raise _Acts

    def _custom(self, method: str) -> set[str]:
        if getattr(type(self._owner), method).__module__.split(".")[0] in FRAMEWORKS:
            raise _Acts
        return self.notes(method)

    def _is_metric(self, name: str | None) -> bool:
        return name in self._parts and isinstance(getattr(self._owner, name, None), Metric | MetricCollection)

    def _is_data(self, name: str, owner: str | None, stored: set[str]) -> bool:
        """Whether it is a plain value of the object's own, or the collecting of a note."""
        if owner in stored or owner == "hparams":
            return name in _COLLECTING if owner in stored else not hasattr(dict, name)
        if not hasattr(self._owner, name):
            return owner is None and name in self._set_later
        return isinstance(vars(self._owner).get(name), int | float | str | list | dict | deque)


def _may_pass_self(function: FunctionType) -> bool:
    """Whether a bare `self` is an argument of `grad_norm` or `super`, as far as can be told, and is not called."""
    return bool({"grad_norm", "super"} & set(instructions(function, "LOAD_GLOBAL")))


def _steps(function: FunctionType) -> Iterator[tuple[list[bool], dis.Instruction, dis.Instruction]]:
    """Each instruction, after whether the two before it load `self`, and the one before it."""
    own = function.__code__.co_varnames[:1]

    def loads_self(step: dis.Instruction) -> bool:
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        return step.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "STORE_FAST_LOAD")) and names[-1:] == own

    for code in codes(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for place, step in enumerate(steps):
            yield [loads_self(steps[place - 2]), loads_self(steps[place - 1])], steps[place - 1], step
