"""Finds and restores the state of objects that copies share with the user's training, such as datasets."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from itertools import islice
from types import FunctionType, MethodType, ModuleType, NoneType
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Subset

from gencallbacks._compat.namespaces import classes
from gencallbacks._train.bytecode import FRAMEWORKS, filled_cells, users_methods

_DEPTH = 8
_WIDTH = 64
_PLAIN = (bool, int, float, str)
_OPAQUE: tuple[type, ...] = (*_PLAIN, NoneType, type, ModuleType, torch.Tensor, *classes("Trainer"))
_DATA = (Dataset, *classes("LightningDataModule"))
_LOGGERS = (logging.Logger, logging.Handler, *classes("loggers.Logger"))
_TRANSFORM_PACKAGES = {"torchvision", "albumentations", "kornia", "timm"}


def walk(things: Iterable[Any], parts: Callable[[Any], Iterable[Any]], seen: set[int], depth: float) -> Iterator[Any]:
    """The things and, depth first, their parts down to `depth` levels. Each comes once: its id is added to `seen`."""
    for thing in things if depth >= 0 else ():
        if id(thing) not in seen:
            seen.add(id(thing))
            yield thing
            yield from walk(parts(thing), parts, seen, depth - 1)


def reachable(*owners: Any) -> Iterator[Any]:
    """The owners and what they hold, in a fixed order. Long collections are data, so only their start is read."""
    return walk([owners], lambda thing: [p for p in _parts(thing) if not isinstance(p, _OPAQUE)], set(), _DEPTH)


def _parts(thing: Any) -> list[Any]:
    """What an object holds directly: a closure's values, a method's owner, a container's items, or its attributes."""
    if isinstance(thing, FunctionType):
        return list(filled_cells(thing).values())
    if isinstance(thing, MethodType):
        return [thing.__self__]
    if isinstance(thing, list | tuple | dict):
        return list(islice(thing.values() if isinstance(thing, dict) else thing, _WIDTH))
    attributes = getattr(thing, "__dict__", None)
    return list(attributes.values()) if isinstance(attributes, Mapping) else []


class DataAttributes:
    """A snapshot of the numbers, flags and strings on datasets, transforms and datamodules.

    A training may change them, as a curriculum does when it raises the strength of an augmentation. Copies share these
    objects with the user, so each must start from the values of the snapshot.
    """

    def __init__(self, *owners: Any) -> None:
        holders = [thing for thing in reachable(*owners) if isinstance(getattr(thing, "__dict__", None), dict)]
        # A dataset need not derive from `Dataset`: it is enough that it is an owner, or that something loads from it.
        data = [*owners, *(thing.dataset for thing in holders if isinstance(thing, DataLoader | Subset))]
        data += [thing for thing in holders if isinstance(thing, _DATA)]
        packages = _TRANSFORM_PACKAGES.union(*map(_packages_of, data))
        restored = [each for each in holders if _is_data(each, packages) and not _is_resource(each, data)]
        self._values = [(holder, _plain_attributes(holder)) for holder in restored]
        self._handles = [(holder, set(vars(holder)), _handles_or_none(holder)) for holder in restored]

    def changed(self) -> bool:
        """Whether any attribute has been set since the snapshot."""
        return any(vars(holder).get(name) is not v for holder, values in self._values for name, v in values.items())

    def restore(self) -> None:
        """Put the values back. An attribute that was deleted, or now holds another kind of object, is left alone."""
        for holder, values in self._values:
            vars(holder).update({name: values[name] for name in _plain_attributes(holder) if name in values})
        self.restore_handles()

    def restore_handles(self) -> None:
        """Forget the files that were opened since, as by a dataset that opens its own when it is first read.

        Loader workers that are forked later then open theirs, and do not share one.
        """
        for holder, known, before in self._handles:
            vars(holder).update({name: value for name, value in before.items() if name not in vars(holder)})
            for name, now in _handles_or_none(holder).items():
                if name in before:
                    vars(holder)[name] = before[name]
                elif name not in known and now is not None:
                    del vars(holder)[name]


def _handles_or_none(holder: Any) -> dict[str, Any]:
    """The attributes that hold None, or an open file or connection: a context manager that can be closed."""

    def is_handle(value: Any) -> bool:
        return isinstance(value, AbstractContextManager) and hasattr(type(value), "close")

    return {name: value for name, value in vars(holder).items() if value is None or is_handle(value)}


def _plain_attributes(holder: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(holder).items() if isinstance(value, _PLAIN)}


def _packages_of(thing: Any) -> set[str]:
    """The top-level packages of an object's class and its bases, less the frameworks and the standard library."""
    return {base.__module__.split(".")[0] for base in type(thing).__mro__} - FRAMEWORKS - sys.stdlib_module_names


def _is_data(thing: Any, data_packages: set[str]) -> bool:
    """Whether an object is of the user's own class, comes from a dataset's package, or is a callable transform."""
    packages = _packages_of(thing)
    return bool(packages & data_packages or (packages and callable(thing)) or users_methods(type(thing)))


def _is_resource(thing: Any, data: list[Any]) -> bool:
    """Whether an object is a file, lock, pool or logger. Its counters mirror the real thing, and are never restored.

    The first three are known by being context managers. A dataset may be one too.
    """
    is_managed = isinstance(thing, AbstractContextManager) and id(thing) not in map(id, data)
    return is_managed or isinstance(thing, _LOGGERS)
