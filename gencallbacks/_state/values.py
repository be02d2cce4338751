"""The values in an example or a batch of any structure."""

import dataclasses
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch

from gencallbacks._state.weights import as_array


def shapes(thing: object) -> tuple[tuple[tuple[int, ...], int], ...]:
    """The shapes of the values in an example or batch. A text's length counts as its shape."""
    return tuple((leaf.shape, leaf.itemsize) for leaf in leaves(thing))


def leaves(thing: object) -> Iterator[np.ndarray]:
    """The values in an example or batch of any structure, as arrays."""
    if isinstance(thing, torch.Tensor):
        yield as_array(thing.to_dense())
    elif isinstance(thing, Mapping):
        yield from leaves(list(thing.values()))
    elif isinstance(thing, Sequence) and not isinstance(thing, str | bytes):
        for part in thing:
            yield from leaves(part)
    elif np.isscalar(thing) or hasattr(thing, "__array_interface__"):
        array = np.asarray(thing)
        yield array.astype(str) if array.dtype == object else array
    elif dataclasses.is_dataclass(thing):
        yield from leaves([getattr(thing, each.name) for each in dataclasses.fields(thing)])
    elif hasattr(thing, "to_dict"):
        yield from leaves(thing.to_dict())
    elif hasattr(thing, "__dict__"):
        yield from leaves([value for value in vars(thing).values() if isinstance(value, torch.Tensor | np.ndarray)])


def bytes_in(batch: object) -> int:
    """The size of the values in a batch."""
    if type(batch) is list and all(type(part) is torch.Tensor and not part.is_sparse for part in batch):
        return sum(part.nbytes for part in batch)
    return sum(leaf.nbytes for leaf in leaves(batch))


def digest(things: Iterable[object]) -> str:
    """A short hash of the values in some examples or batches."""
    hasher = hashlib.sha256()
    for thing in things:
        for leaf in leaves(thing):
            hasher.update(np.ascontiguousarray(leaf).tobytes())
    return hasher.hexdigest()[:16]


def labels_in(item: object) -> list[object]:
    """The single values of an example: its class or target, as opposed to its input."""
    return [leaf.item() for leaf in leaves(item) if leaf.size == 1]
