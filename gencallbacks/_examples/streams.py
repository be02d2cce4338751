"""Some examples of any loader, for scoring alone. Unlike a study, that needs no way to resample them."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils.data import DataLoader, default_collate

from gencallbacks._errors import SetupError
from gencallbacks._examples.examples import Examples
from gencallbacks._loaders.stand_ins import local_loaders
from gencallbacks._loaders.training_data import FALLBACK_BATCH_SIZE
from gencallbacks._state.values import leaves

_STREAM_BYTES = 2**30


def first_of_stream(loader: object, limit: int) -> Examples:
    """The first examples of a new pass over a loader. Raises `SetupError` if its batches cannot be taken apart."""
    items, size, step_size = [], 0, 0
    for batch in _batches(local_loaders(loader)):
        rows = _rows(batch)
        items += rows
        step_size, size = step_size or len(rows), size + sum(leaf.nbytes for leaf in leaves(batch))
        if len(items) >= limit or size > _STREAM_BYTES:
            break
    if not items:
        raise SetupError("a new pass over your training loader gives no examples")
    # They keep the padding of their batches, and are stacked with others of their shape.
    return Examples(
        items, np.arange(min(len(items), limit)), default_collate, step_size or FALLBACK_BATCH_SIZE, 0, True
    )


def rows_in(batch: object) -> int:
    """The length of a batch's first tensor, or 0. It opens only plain containers, since reading may use others up."""
    if isinstance(batch, torch.Tensor):
        return len(batch) if batch.ndim else 0
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    return next(filter(None, map(rows_in, parts)), 0)


def _batches(loader: Iterable[object]) -> Iterator[object]:
    """A loader's batches. Those of several loaders come together, as Lightning hands them to a training step."""
    if isinstance(loader, dict):
        return (dict(zip(loader, parts, strict=True)) for parts in zip(*map(_batches, loader.values()), strict=False))
    if isinstance(loader, list | tuple) and all(isinstance(part, DataLoader) for part in loader):
        return map(list, zip(*loader, strict=False))
    return iter(loader)


def _rows(batch: object) -> list[object]:
    size = rows_in(batch)
    if not size or any(leaf.ndim and len(leaf) != size for leaf in leaves(batch)):
        raise SetupError("your training data has no index, and its batches do not have one row per example")
    return [apply_to_collection(batch, torch.Tensor, _row, row, allow_frozen=True) for row in range(size)]


def _row(tensor: torch.Tensor, row: int) -> torch.Tensor:
    return tensor[row] if tensor.ndim else tensor
