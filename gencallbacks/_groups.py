"""Groups of examples that are not independent, such as the scans of one patient. A group is paired as a whole."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from gencallbacks._errors import SetupError, plain

_WANTED = "Give one id per training example, such as a patient's number or name."


def checked_groups(groups: Any) -> np.ndarray | None:
    """The `groups` argument as None or as numbers, in the order in which the ids first appear.

    >>> checked_groups(["b", "a", "b", 7])
    array([0, 1, 0, 2])
    """
    if groups is None:
        return None
    if not isinstance(ids := plain(groups), list | tuple):
        raise SetupError(f"`groups` must be a list or array, not a {type(groups).__name__}. {_WANTED}")
    numbers: dict[Hashable, int] = {}
    for index, name in enumerate(ids):
        if not isinstance(name, Hashable):
            raise SetupError(f"`groups` must be flat, but has {name!r} at index {index}. {_WANTED}")
        # NaN, and the missing values of pandas, are not equal to themselves.
        if name is None or (name == name) is not True:
            raise SetupError(f"`groups` has no id at index {index}, but {name!r}. {_WANTED}")
        numbers.setdefault(name, len(numbers))
    return np.array([numbers[name] for name in ids], dtype=np.int64)


def check_length(groups: np.ndarray, size: int) -> None:
    if len(groups) != size:
        raise SetupError(f"`groups` has {len(groups)} ids and the training set has {size} examples. {_WANTED}")


def sums(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The sums along the last axis over consecutive groups of these sizes."""
    return np.add.reduceat(values, np.cumsum(sizes) - sizes, axis=-1, dtype=np.float64)


def by_pair(values: np.ndarray, labelled: np.ndarray, sizes: np.ndarray | None) -> np.ndarray:
    """Values [..., rows] of the flat pool as [..., pairs, 2]. A group's is the mean over its labelled rows, or 0.

    >>> by_pair(np.array([1.0, 3.0, 9.0, 5.0]), np.array([True, True, False, True]), np.array([3, 1]))
    array([[2., 5.]])
    """
    if sizes is not None:
        values = (sums(values * labelled, sizes) / np.maximum(sums(labelled, sizes), 1)).astype(values.dtype)
    return values.reshape(*values.shape[:-1], -1, 2)
