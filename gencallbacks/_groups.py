"""Groups of examples that are not independent, such as the scans of one patient. A group is paired as a whole."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from gencallbacks._errors import SetupError
from gencallbacks._validation import plain

_WANTED = "Give one id per training example, such as a patient's number or name."
_SAMPLED, _REPEATED_SHARE = 4096, 0.01
# Data with fewer different rows is discrete by its nature, and could not be split by them.
_FEWEST_DISTINCT = 16


def checked_groups(groups: object) -> np.ndarray | None:
    """The `groups` argument as None or as numbers, in the order in which the ids first appear.

    >>> checked_groups(["b", "a", "b", 7])
    array([0, 1, 0, 2])
    """
    if groups is None:
        return None
    ids = plain(groups)
    if not isinstance(ids, list | tuple | range):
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


def repeated_rows(size: int, keys_of: Callable[[np.ndarray], Sequence[str]]) -> np.ndarray | None:
    """A group for each distinct row, if at least 1% of the rows repeat another. `keys_of` gives some rows' digests.

    All rows are read only if a sample of them shows repeats.

    >>> repeated_rows(40, lambda rows: [str(row % 20) for row in rows])[18:22], repeated_rows(40, lambda rows: rows)
    (array([18, 19,  0,  1]), None)
    """
    rows = np.sort(np.random.default_rng(0).permutation(size)[:_SAMPLED])
    keys = keys_of(rows)
    # Both rows of a pair must be in the sample.
    if (1 - len(set(keys)) / max(len(rows), 1)) * size < _REPEATED_SHARE * len(rows):
        return None
    groups = checked_groups(list(keys if len(rows) == size else keys_of(np.arange(size))))
    assert groups is not None
    distinct = groups.max() + 1
    return groups if _FEWEST_DISTINCT <= distinct <= (1 - _REPEATED_SHARE) * size else None


def joined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The smallest groups that keep those of both groupings whole.

    >>> joined(np.array([0, 0, 1, 2]), np.array([5, 6, 6, 7]))
    array([0, 0, 0, 1])
    """
    first, second = (np.unique(ids, return_inverse=True)[1] for ids in (first, second))
    size = len(first)
    links = coo_matrix((np.ones(size), (first, size + second)), shape=(2 * size, 2 * size))
    return np.unique(connected_components(links, directed=False)[1][first], return_inverse=True)[1]


def repeats_note(groups: np.ndarray) -> str:
    return (
        f"Your {len(groups)} training examples are repeats of {groups.max() + 1} different ones. Equal ones stay on "
        "one side, and n counts the different ones. If new data repeats them too, pass `groups=range(len(data))`."
    )
