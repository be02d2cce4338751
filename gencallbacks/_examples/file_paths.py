"""Finds the file that each example is read from, if its dataset keeps a list of them."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard

import numpy as np
from torch.utils.data import ConcatDataset

from gencallbacks._loaders.spec import Indexed, unwrap_subsets
from gencallbacks._state.memory import failure_ignored

# The attributes under which a dataset that only adds a transform usually keeps the one that it wraps.
_WRAPPED = ("dataset", "subset", "base", "data", "ds")


def file_paths(dataset: object, indices: np.ndarray, labels: np.ndarray) -> list[str]:
    """The absolute path of each of these examples, which have these labels. It is empty where none is known."""
    with failure_ignored():
        return [
            os.path.abspath(os.fsdecode(_path(each))) if each else "" for each in _entries(dataset, indices, labels)
        ]
    return [""] * len(indices)


def _entries(dataset: Any, indices: np.ndarray, labels: np.ndarray) -> list[object]:
    """For each example a path, a pair (path, class) as `ImageFolder` has them, or None."""
    dataset, indices = unwrap_subsets(dataset, indices)
    found: list[object] = [None] * len(indices)
    if isinstance(dataset, ConcatDataset):
        ends = dataset.cumulative_sizes
        for part, start, end in zip(dataset.datasets, [0, *ends], ends, strict=False):
            rows = np.flatnonzero((start <= indices) & (indices < end))
            for row, entry in zip(rows, _entries(part, indices[rows] - start, labels[rows]), strict=True):
                found[row] = entry
        return found
    listed = next(_lists_of_files(dataset), None)
    if listed is not None:
        entries = [listed[index] for index in indices]
        # Classes that contradict the labels show that the dataset does not read its list in order.
        numbered = all(map(_is_numbered, entries)) and _attributes(dataset).get("target_transform") is None
        return found if numbered and not _have_classes(entries, labels) else entries
    for inner in filter(lambda each: _is_as_long(each, dataset), map(_attributes(dataset).get, _WRAPPED)):
        entries = _entries(inner, indices, labels)
        # An unknown wrapper may reorder its examples, and a wrong path could cost the user a good file.
        if _have_classes(entries, labels):
            return entries
    return found


def _lists_of_files(dataset: Indexed) -> Iterator[Sequence[object] | np.ndarray]:
    """The dataset's attributes that have one entry per example, of which the first names an existing file."""
    for value in _attributes(dataset).values():
        if isinstance(value, list | tuple | np.ndarray) and _is_as_long(value, dataset) and len(value):
            first = _path(value[0])
            if isinstance(first, str | os.PathLike) and os.path.isfile(first):
                yield value


def _attributes(dataset: object) -> dict[str, object]:
    """Without properties, which would run the user's code."""
    return getattr(dataset, "__dict__", {})


def _is_as_long(value: object, dataset: Indexed) -> bool:
    return hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0 and len(value) == len(dataset)


def _path(entry: object) -> Any:
    return entry[0] if isinstance(entry, list | tuple) and entry else entry


def _is_numbered(entry: object) -> TypeGuard[Sequence[object]]:
    return isinstance(entry, list | tuple) and len(entry) == 2 and isinstance(entry[1], int | np.integer)


def _have_classes(entries: list[object], labels: np.ndarray) -> bool:
    return all(_is_numbered(entry) and entry[1] == label for entry, label in zip(entries, labels, strict=True))
