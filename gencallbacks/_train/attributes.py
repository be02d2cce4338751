"""The objects that copies share with the user's training, such as datasets and their transforms."""

from collections.abc import Iterator, Mapping
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from gencallbacks._compat.namespaces import is_a
from gencallbacks._train.bytecode import filled_cells, users_methods

_DEPTH = 8
_WIDTH = 64
_PLAIN = (bool, int, float, str)


def reachable(*owners: Any) -> Iterator[Any]:
    """The owners and what they hold, in a fixed order. Long collections are data, so only their start is read."""
    seen: set[int] = set()

    def walk(thing: Any, depth: int) -> Iterator[Any]:
        skipped = (*_PLAIN, type, ModuleType, torch.Tensor)
        if thing is None or depth < 0 or id(thing) in seen or isinstance(thing, skipped) or is_a(thing, "Trainer"):
            return
        seen.add(id(thing))
        yield thing
        for part in _parts(thing):
            yield from walk(part, depth - 1)

    return walk(owners, _DEPTH)


def _parts(thing: Any) -> list[Any]:
    if isinstance(thing, FunctionType):
        return list(filled_cells(thing).values())
    if isinstance(thing, MethodType):
        return [thing.__self__]
    if isinstance(thing, list | tuple | dict):
        return list(islice(thing.values() if isinstance(thing, dict) else thing, _WIDTH))
    attributes = getattr(thing, "__dict__", None)
    return list(attributes.values()) if isinstance(attributes, Mapping) else []


class DataAttributes:
    """The plain attributes of datasets, transforms and datamodules, which a curriculum may turn during training."""

    def __init__(self, *owners: Any) -> None:
        holders = [thing for thing in reachable(*owners) if isinstance(getattr(thing, "__dict__", None), dict)]
        self._values = [
            (h, {name: v for name, v in vars(h).items() if isinstance(v, _PLAIN)}) for h in holders if _is_data(h)
        ]

    def changed(self) -> bool:
        return any(vars(holder).get(name) is not v for holder, values in self._values for name, v in values.items())

    def restore(self) -> None:
        for holder, values in self._values:
            attributes = vars(holder)
            attributes.update(
                {name: value for name, value in values.items() if isinstance(attributes.get(name), _PLAIN)}
            )


def _is_data(thing: Any) -> bool:
    """Counters inside files, locks, pools and loggers describe the world outside, and must not be turned back."""
    package = type(thing).__module__.split(".")[0]
    return bool(users_methods(type(thing))) or package in ("torchvision", "albumentations", "kornia", "timm")
