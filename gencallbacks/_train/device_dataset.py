"""The pool's training examples as whole tensors on the device, from which a batch is one lookup."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils.data import default_collate

from gencallbacks._errors import EngineNotSupported, describe
from gencallbacks._train.loaders import LoaderSpec
from gencallbacks._train.randomness import Randomness

_BYTES = 2**30


class DeviceDataset:
    """The examples at some positions of a loader's data, collated once into whole tensors.

    Raises `EngineNotSupported` unless the data is the same on every fetch, its batches are plain stacks of tensors, and
    it is at most 1 GiB.
    """

    def __init__(self, spec: LoaderSpec, positions: np.ndarray) -> None:
        if spec.options["collate_fn"] is not default_collate:
            raise EngineNotSupported("the loader has its own `collate_fn`")
        indices = spec.indices[positions].tolist()
        randomness = Randomness(spec.dataset)
        try:
            with randomness.unused("the dataset is random"):
                first, again = (_tensors(default_collate([spec.dataset[i] for i in indices[:8]])) for _ in range(2))
                if not all(a.numpy().tobytes() == b.numpy().tobytes() for a, b in zip(first, again, strict=True)):
                    raise EngineNotSupported("the dataset is random")
            if sum(tensor[0].nbytes for tensor in first) * len(indices) > _BYTES:
                raise EngineNotSupported("the pool is over 1 GiB")
            # An augmentation that is rarely applied still draws a random number.
            with randomness.unused("the dataset is random"):
                self._data = default_collate([spec.dataset[index] for index in indices])
        except (RuntimeError, TypeError) as error:
            raise EngineNotSupported(f"the examples cannot be stacked ({describe(error)})") from error
        self._row = np.zeros(len(spec.indices), dtype=np.int64)
        self._row[positions] = np.arange(len(positions))

    def batches(self, device: torch.device, stacked: bool, channels_last: bool) -> Callable[[torch.Tensor], Any]:
        """Move the data to the device, and return a function that looks batches up in it.

        The function takes rows [members, size]. With `stacked` it returns one batch per member of the stack, and
        without it the batch of the only member. With `channels_last`, images come in that memory format.
        """

        def is_channels_last(tensor: torch.Tensor) -> bool:
            return channels_last and tensor.ndim == 4 and tensor.is_floating_point()

        def placed(whole: torch.Tensor) -> torch.Tensor:
            return (whole.permute(0, 2, 3, 1).contiguous() if is_channels_last(whole) else whole).to(device)

        def pick(whole: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
            picked = whole.index_select(0, rows.reshape(-1))
            if is_channels_last(whole):
                return picked.permute(0, 3, 1, 2)
            return picked.unflatten(0, rows.shape) if stacked else picked

        data = apply_to_collection(self._data, torch.Tensor, placed)
        return lambda rows: apply_to_collection(data, torch.Tensor, pick, rows)

    def rows(self, positions: np.ndarray) -> torch.Tensor:
        """The rows that hold the examples at these positions of the loader's data."""
        return torch.from_numpy(self._row[positions])


def _tensors(batch: Any) -> list[torch.Tensor]:
    """The tensors in a batch of nested lists, tuples and dicts, which must hold nothing else."""
    if isinstance(batch, torch.Tensor):
        return [batch]
    if not isinstance(batch, list | tuple | dict):
        raise EngineNotSupported(f"a batch holds a {type(batch).__name__}, which is no tensor")
    return [tensor for part in (batch.values() if isinstance(batch, dict) else batch) for tensor in _tensors(part)]
