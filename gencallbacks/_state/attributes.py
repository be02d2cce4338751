"""Finds and restores the state of objects that one training shares with the next, such as datasets."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType, NoneType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Subset

from gencallbacks._compat.namespaces import classes
from gencallbacks._workers.users_code import is_users_file

FRAMEWORKS = {"torch", "torchmetrics", "lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning"}
_DEPTH = 8
_WIDTH = 64
_SMALL_BYTES = 2**24
_PLAIN = (bool, int, float, str)
_OPAQUE: tuple[type, ...] = (*_PLAIN, NoneType, type, ModuleType, torch.Tensor, *classes("Trainer"))
_DATA = (Dataset, *classes("LightningDataModule"))
_LOGGERS = (logging.Logger, logging.Handler, *classes("loggers.Logger"))
_TRANSFORM_PACKAGES = {"torchvision", "albumentations", "kornia", "timm"}


def walk(
    things: Iterable[object], parts: Callable[[object], Iterable[object]], seen: set[int], depth: float
) -> Iterator[object]:
    """The things and, depth first, their parts down to `depth` levels. Each comes once: its id is added to `seen`."""
    if depth >= 0:
        for thing in things:
            if id(thing) not in seen:
                seen.add(id(thing))
                yield thing
                yield from walk(parts(thing), parts, seen, depth - 1)


def reachable(*owners: object, without: tuple[type, ...] = ()) -> Iterator[object]:
    """The owners and what they hold, in a fixed order. Long collections are data, so only their start is read."""
    opaque = (*_OPAQUE, *without)
    return walk([owners], lambda thing: [p for p in _parts(thing) if not isinstance(p, opaque)], set(), _DEPTH)


def filled_cells(function: FunctionType) -> dict[int, object]:
    """What a function closes over, by the position of the cell."""
    contents = {}
    for index, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):
            contents[index] = cell.cell_contents
    return contents


def homes_of(kind: type) -> list[ModuleType]:
    """The modules that define a class and its bases, less the frameworks, this package and the standard library."""
    names = dict.fromkeys(base.__module__ for base in kind.__mro__)
    foreign = FRAMEWORKS | sys.stdlib_module_names | {"gencallbacks"}
    return [sys.modules[name] for name in names if name in sys.modules and name.partition(".")[0] not in foreign]


def _parts(thing: object) -> list[object]:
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

    A training may change them, as a curriculum does when it raises the strength of an augmentation. The copies in a
    worker share these objects, so each must start from the values of the snapshot. A `thorough` one also has
    transforms, lists and small arrays, such as labels that a hook corrects.
    """

    def __init__(self, *owners: object, thorough: bool = False) -> None:
        self._owners = owners
        holders = [thing for thing in reachable(*owners) if isinstance(getattr(thing, "__dict__", None), dict)]
        # A dataset need not derive from `Dataset`: it is enough that it is an owner, or that something loads from it.
        data = [*owners, *(thing.dataset for thing in holders if isinstance(thing, DataLoader | Subset))]
        data += [thing for thing in holders if isinstance(thing, _DATA)]
        packages = _TRANSFORM_PACKAGES.union(*map(_packages_of, data))
        restored = [each for each in holders if _is_data(each, packages) and not _is_resource(each, data)]
        self._values = [(holder, _plain_attributes(holder)) for holder in restored]
        loaders = [vars(each) for each in holders if isinstance(each, DataLoader)]
        forks = any(isinstance(each, dict) and each.get("num_workers") for each in (*owners, *loaders))
        self._whole = [(holder, dict(vars(holder))) for holder in restored if forks]
        self._bound = [(holder, _transforms_and_arrays(holder)) for holder in restored if thorough]
        parts = [part for _, values in self._bound for value in values.values() for part in _as_tuple(value)]
        self._contents: list[tuple[Any, Any]] = [(part, _copy_of(part)) for part in parts if _is_small(part)]
        small = [each for _, values in self._whole for each in values.values() if type(each) in (list, dict, set)]
        self._small = [(each, each.copy()) for each in small if len(each) <= _WIDTH]

    def __reduce__(self) -> tuple[object, ...]:
        """A worker takes its own snapshot, of its own copy of the data."""
        return partial(DataAttributes, thorough=True), self._owners

    def changed(self) -> bool:
        """Whether any attribute has been set since the snapshot."""
        return any(vars(holder).get(name) is not v for holder, values in self._values for name, v in values.items())

    def restore(self) -> None:
        """Put the values back. An attribute that was deleted, or now holds another kind of object, is left alone."""
        for holder, values in self._values:
            vars(holder).update({name: values[name] for name in _plain_attributes(holder) if name in values})
        for holder, values in self._bound:
            vars(holder).update(values)
        for part, before in self._contents:
            if isinstance(part, list) or not (part == before).all():
                part[:] = before
        self.forget_opened_files()

    def forget_opened_files(self) -> None:
        """Go back to before a dataset opened a file on its first read, if loader workers would otherwise inherit it.

        They would move each other's position in it. Whatever tells the dataset that it is open must go back too.
        """
        if any(_open_files(vars(holder)) != _open_files(values) for holder, values in self._whole):
            self._put_back_everything()

    def put_back(self) -> None:
        """For a snapshot of the user's own state: also undo what `forget_opened_files` of an earlier one has done."""
        self._put_back_everything()
        self.restore()

    def _put_back_everything(self) -> None:
        pairs: list[tuple[Any, Any]] = [*((vars(holder), values) for holder, values in self._whole), *self._small]
        for now, before in pairs:
            if isinstance(now, list):
                now[:] = before
            elif isinstance(now, set):
                now &= before
                now |= before
            else:
                now.update(before)
                for name in now.keys() - before.keys():
                    del now[name]


def _open_files(attributes: dict[str, object]) -> list[int]:
    """The ids of the files and connections among them: context managers that can be closed."""
    return [
        id(each)
        for each in attributes.values()
        if isinstance(each, AbstractContextManager) and hasattr(type(each), "close")
    ]


def _transforms_and_arrays(holder: object) -> dict[str, object]:
    kinds = (list, tuple, np.ndarray, torch.Tensor)
    named = vars(holder).items()
    return {name: v for name, v in named if isinstance(v, kinds) or callable(v) or (v is None and "transform" in name)}


def _as_tuple(value: object) -> tuple[object, ...]:
    return value[:_WIDTH] if isinstance(value, tuple) else (value,)


def _is_small(value: object) -> bool:
    if type(value) is np.ndarray:
        return value.ndim > 0 and value.flags.writeable and value.dtype.kind in "biuf" and value.nbytes <= _SMALL_BYTES
    if type(value) is torch.Tensor:
        return (
            value.ndim > 0
            and value.layout == torch.strided
            and value.is_contiguous()
            and not value.requires_grad
            and value.nbytes <= _SMALL_BYTES
        )
    return type(value) is list and 8 * len(value) <= _SMALL_BYTES


def _copy_of(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value.copy()


def _plain_attributes(holder: object) -> dict[str, object]:
    return {name: value for name, value in vars(holder).items() if isinstance(value, _PLAIN)}


def _packages_of(thing: object) -> set[str]:
    """The top-level packages of an object's class and its bases, less the frameworks and the standard library."""
    return {base.__module__.split(".")[0] for base in type(thing).__mro__} - FRAMEWORKS - sys.stdlib_module_names


def _is_data(thing: object, data_packages: set[str]) -> bool:
    """Whether an object is of the user's own class, comes from a dataset's package, or is a callable transform."""
    packages = _packages_of(thing)
    own = any(
        home.__name__ == "__main__" or is_users_file(vars(home).get("__file__")) for home in homes_of(type(thing))
    )
    return bool(packages & data_packages or (packages and callable(thing)) or own)


def _is_resource(thing: object, data: list[object]) -> bool:
    """Whether an object is a file, lock, pool or logger. Its counters mirror the real thing, and are never restored.

    The first three are known by being context managers. A dataset may be one too.
    """
    is_managed = isinstance(thing, AbstractContextManager) and id(thing) not in map(id, data)
    return is_managed or isinstance(thing, _LOGGERS)
