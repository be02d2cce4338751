"""What a frozen network has computed from each example, looked up by the values of the example."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

import torch

from gencallbacks._state.memory import free_bytes
from gencallbacks._trunk.chain import Tensors

_MOST_BYTES, _SHARE_OF_FREE_MEMORY = 2**31, 1 / 4
# Kernels round differently for other sizes of a batch. With one size, no output depends on who asked for it first.
_CHUNK, _CHUNK_ON_A_GPU = 16, 64


@dataclass
class Outputs:
    """The outputs of one function, which treats each row of its inputs alone.

    Attributes:
        sample: Two rows of inputs, and their outputs. They show whether the function is still the same.
    """

    sample: tuple[Tensors, Tensors]
    _chunks: list[Tensors] = field(default_factory=list)
    # By an input's hash: the chunk that holds its outputs, and its row there.
    _places: dict[int, tuple[int, int]] = field(default_factory=dict)
    nbytes: int = 0

    def of(self, inputs: Tensors, compute: Callable[[Tensors], Tensors], others_bytes: int) -> list[torch.Tensor]:
        """The outputs for a batch. Those of new rows are computed, and kept if there is room."""
        keys, device = _hashes(inputs), inputs[0].device
        new = list({key: row for row, key in enumerate(keys) if key not in self._places}.items())
        found = {key: (self._chunks[self._places[key][0]], self._places[key][1]) for key in keys if key in self._places}
        size = _CHUNK if device.type == "cpu" else _CHUNK_ON_A_GPU
        for start in range(0, len(new), size):
            some = new[start : start + size]
            rows = [some[place % len(some)][1] for place in range(size)]
            # The copy drops the padding, and whatever larger tensor an output is a view of.
            chunk = [output[: len(some)].clone() for output in compute([each[rows] for each in inputs])]
            found.update({key: (chunk, place) for place, (key, _) in enumerate(some)})
            if others_bytes + self.nbytes < min(_MOST_BYTES, _SHARE_OF_FREE_MEMORY * free_bytes(device)):
                self._places.update({key: (len(self._chunks), place) for place, (key, _) in enumerate(some)})
                self._chunks.append(chunk)
                self.nbytes += sum(each.nbytes for each in chunk)
        by_row = [found[key] for key in keys]
        return [torch.stack([chunk[output][row] for chunk, row in by_row]) for output in range(len(by_row[0][0]))]


def distinct_rows(inputs: Tensors) -> list[int]:
    """One row for each different example in a batch."""
    return list({key: row for row, key in enumerate(_hashes(inputs))}.values())


def _hashes(inputs: Tensors) -> list[int]:
    """A multilinear hash of each row's bytes, in 64 bits. It is computed on the device, so no batch leaves that."""
    words = torch.cat([_as_words(each) for each in inputs], dim=1)
    sums = (words * _multipliers(words.shape[1], words.device)).sum(dim=1).tolist()
    shapes = tuple(size for each in inputs for size in (*each.shape[1:], -1))
    return [total ^ hash(shapes) for total in sums]


def _as_words(tensor: torch.Tensor) -> torch.Tensor:
    data = tensor.flatten().contiguous().view(torch.uint8).view(len(tensor), -1)
    return (data.view(torch.int32) if data.shape[1] % 4 == 0 else data).long()


@lru_cache(maxsize=8)
def _multipliers(count: int, device: torch.device) -> torch.Tensor:
    drawn = torch.randint(-(2**63), 2**63 - 1, (count,), generator=torch.Generator().manual_seed(0), device="cpu")
    return (drawn | 1).to(device)
