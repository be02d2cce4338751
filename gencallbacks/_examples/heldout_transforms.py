"""The training examples as the held-out ones are prepared: the training set with the held-out set's transforms."""

import os
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, Subset

from gencallbacks._loaders.spec import Indexed, is_indexed, unwrap_subsets

# The kinds of plain attributes that may be taken too. A whole number may be a strength, or the size of the data.
FLAGS = (bool, str, float, type(None))
ALL_SETTINGS = (*FLAGS, int)
_DATA = (np.ndarray, list, tuple, dict, str)


class WithHeldoutTransforms:
    """A dataset that is built on its first use, in the process that uses it. Neither of the two is changed.

    Args:
        train: The training set.
        heldout: The held-out set.
        switches: The kinds of its plain attributes to take too, such as `train=False`.
    """

    def __init__(self, train: Indexed, heldout: Indexed, switches: tuple[type, ...]) -> None:
        self.original, self._heldout, self._switches = train, heldout, switches

    @cached_property
    def dataset(self) -> Indexed:
        """Raises `LookupError` if the two have nothing in common."""
        return _like(self.original, self._heldout, self._switches)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> object:
        return self.dataset[index]

    def __getattr__(self, name: str) -> object:
        if name in ("_heldout", "dataset") or (name.startswith("__") and name != "__getitems__"):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __reduce__(self) -> tuple[object, ...]:
        return WithHeldoutTransforms, (self.original, self._heldout, self._switches)


def _like(train: Any, heldout: Any, switches: tuple[type, ...]) -> Any:
    """A shallow copy of `train` that prepares its examples as `heldout` does."""
    heldout = unwrap_subsets(heldout, np.zeros(0, dtype=int))[0]
    if isinstance(heldout, ConcatDataset):
        return _like(train, heldout.datasets[0], switches)
    if type(train) is Subset:
        return Subset(_like(train.dataset, heldout, switches), train.indices)
    if type(train) is ConcatDataset:
        return ConcatDataset([_like(part, heldout, switches) for part in train.datasets])
    if type(train) is not type(heldout):
        # A wrapper that only augments, around a dataset of the held-out one's kind.
        inner = [each for each in vars(train).values() if _is_dataset(each) and len(each) == len(train)]
        if not inner:
            raise LookupError(f"{type(train).__name__} and {type(heldout).__name__} have nothing in common")
        return _like(inner[0], heldout, switches)
    borrowed = object.__new__(type(train))
    vars(borrowed).update(vars(train))
    for name in vars(train).keys() & vars(heldout).keys():
        ours, theirs = vars(train)[name], vars(heldout)[name]
        if _is_dataset(ours) and _is_dataset(theirs):
            vars(borrowed)[name] = _inner_like(ours, theirs, switches)
        elif (
            _is_transform(ours, train)
            or _is_transform(theirs, heldout)
            or (_is_setting(ours, switches) and _is_setting(theirs, switches))
        ):
            vars(borrowed)[name] = theirs
    return borrowed


def _inner_like(train: Indexed, heldout: Indexed, switches: tuple[type, ...]) -> Indexed:
    """The same for what both wrap, which may be a table or a list that needs no change."""
    try:
        return _like(train, heldout, switches) if isinstance(train, Dataset) else train
    except LookupError:
        return train


def _is_dataset(thing: object) -> bool:
    return is_indexed(thing) and not isinstance(thing, _DATA) and not callable(thing) and not hasattr(thing, "shape")


def _is_transform(thing: object, owner: object) -> bool:
    """Whether it is a function or a list of them. A dataset's own method is none, since it holds that dataset."""
    parts = thing if isinstance(thing, list | tuple) and len(thing) else [thing]
    return all(callable(part) and getattr(part, "__self__", None) is not owner for part in parts)


def _is_setting(thing: object, kinds: tuple[type, ...]) -> bool:
    """Whether it is of these kinds, or a pair of such, as a range of strengths is. A path is none."""
    if isinstance(thing, tuple):
        return len(thing) == 2 and all(isinstance(part, kinds) for part in thing)
    return isinstance(thing, kinds) and not (isinstance(thing, str) and os.path.exists(thing))
