"""Named arrays that are fetched only when they are asked for."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

Arrays = Mapping[str, np.ndarray]


class LazyArrays(Arrays):
    """Gives `load(prefix + name)` for each of the names, and keeps nothing."""

    def __init__(self, load: Callable[[str], np.ndarray], names: Iterable[str], prefix: str = "") -> None:
        self._load, self._keys = load, {name: prefix + name for name in names}

    def __getitem__(self, name: str) -> np.ndarray:
        return self._load(self._keys[name])

    def __contains__(self, name: object) -> bool:
        return name in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def checksum(arrays: Arrays, header: str = "") -> str:
    """The SHA-256 of the arrays' names, shapes and values, and of a text."""
    digest = hashlib.sha256(header.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def under(arrays: Arrays, prefix: str) -> Arrays:
    """The arrays whose names begin with the prefix, by the rest of their names.

    >>> dict(under({"weights/head": np.zeros(1), "loss": np.ones(1)}, "weights/"))
    {'head': array([0.])}
    """
    return LazyArrays(
        arrays.__getitem__, [key.removeprefix(prefix) for key in arrays if key.startswith(prefix)], prefix
    )
