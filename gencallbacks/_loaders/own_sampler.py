"""Any sampler or batch sampler. A copy runs the user's own, and passes over the examples that it does not train on."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from lightning_fabric.utilities.data import sized_len
from torch.utils.data import BatchSampler, DataLoader, Dataset

from gencallbacks._compat.private import wrapped_sampler
from gencallbacks._errors import SetupError
from gencallbacks._state.attributes import reachable
from gencallbacks._state.randomness import Randomness

if TYPE_CHECKING:
    from gencallbacks._loaders.spec import LoaderSpec

# A sampler that draws with replacement needs several passes to show all that it can draw.
_MOST_PASSES, _MOST_DRAWS = 200, 2 * 10**7
_TRIED_BATCHES = 16


@dataclass(frozen=True)
class OwnSampler:
    """The sampler of a loader, or its batch sampler if that is the user's own."""

    users: DataLoader[object]

    @property
    def gives_batches(self) -> bool:
        return type(self.users.batch_sampler) is not BatchSampler

    def explore(self, epochs: int) -> tuple[np.ndarray, int, float]:
        """The indices that it draws in so many epochs, its draws in the first, and the mean size of a batch."""
        sampler, size = self._fresh(), len(self.users.dataset)  # type: ignore[arg-type]
        seen = np.zeros(size, dtype=bool)
        sizes: list[int] = []
        randomness = Randomness(sampler)
        with randomness.preserved():
            randomness.seed(0)
            for epoch in range(min(max(epochs, 1), _MOST_PASSES, 1 + _MOST_DRAWS // max(size, 1))):
                _set_epoch(sampler, epoch)
                batches = self._one_pass(sampler)
                drawn = np.array(list(chain.from_iterable(batches)))
                if drawn.ndim != 1 or drawn.dtype.kind not in "iu":
                    raise SetupError(f"its {type(sampler).__name__} gives something else than indices")
                seen[drawn], sizes = True, sizes or list(map(len, batches))
                if seen.all():
                    break
        if self.gives_batches:
            return np.flatnonzero(seen), sum(sizes), sum(sizes) / len(sizes)
        ranks = getattr(self._wrapper, "num_replicas", 1) if wrapped_sampler(self._wrapper) is not None else 1
        return np.flatnonzero(seen), sum(sizes), self.users.batch_sampler.batch_size * ranks  # type: ignore[union-attr]

    def loader(
        self, spec: "LoaderSpec", dataset: Dataset[object], positions: np.ndarray, draws: int, seed: int
    ) -> DataLoader[object]:
        """See `LoaderSpec.loader`."""
        sampler, places = self._fresh(), {int(index): place for place, index in enumerate(spec.indices[positions])}
        Randomness(sampler, include_global=False).seed(seed)
        options = {"generator": torch.Generator().manual_seed(seed + 1), **spec.options}
        if not self.gives_batches:
            drawn = _Restricted(sampler, draws, lambda: _indices(self._one_pass(sampler), places))
            return DataLoader(dataset, spec.batch_size, sampler=drawn, drop_last=spec.drop_last, **options)
        cut = _refilled if self._can_refill(spec) else _thinned
        drawn = _Restricted(sampler, spec.batches(draws), lambda: cut(self._one_pass(sampler), places))
        return DataLoader(dataset, batch_sampler=drawn, **options)

    @property
    def _wrapper(self) -> object:
        return self.users.batch_sampler if self.gives_batches else self.users.batch_sampler.sampler  # type: ignore[union-attr]

    def _fresh(self) -> object:
        """A copy of the sampler, which shares only the data with it."""
        inner = wrapped_sampler(self._wrapper)
        shared = (each for each in reachable(self.users.dataset) if not isinstance(each, tuple))
        return copy.deepcopy(self._wrapper if inner is None else inner, {id(each): each for each in shared})

    def _one_pass(self, sampler: Any) -> list[list[int]]:
        """Its batches in one epoch, or its indices as one batch. An endless one draws as many as the dataset has."""
        size = sized_len(sampler) or len(self.users.dataset)  # type: ignore[arg-type]
        drawn: list[Any] = [each.tolist() if isinstance(each, torch.Tensor) else each for each in islice(sampler, size)]
        return list(map(list, drawn)) if self.gives_batches else [drawn]

    def _can_refill(self, spec: "LoaderSpec") -> bool:
        """Whether examples of neighbouring batches can share one. Those that are grouped by their shape cannot."""
        sampler = self._fresh()
        randomness = Randomness(sampler, spec.dataset)
        with randomness.preserved(), suppress(Exception):
            randomness.seed(0)
            firsts = [batch[0] for batch in self._one_pass(sampler)[:_TRIED_BATCHES]]
            spec.batch(np.searchsorted(spec.indices, firsts))
            return True
        return False


class _Restricted:
    """Gives `length` items in each epoch, in as many passes as that takes. It has the attributes of the user's."""

    _length: int
    _one_pass: Callable[[], Sequence[object]]

    def __init__(self, inner: object, length: int, one_pass: Callable[[], Sequence[object]]) -> None:
        vars(self).update(_inner=inner, _length=length, _one_pass=one_pass)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        items: list[object] = []
        for _ in range(_MOST_PASSES):
            items += self._one_pass()
            if len(items) >= self._length:
                break
        yield from items[: self._length]

    def __getattr__(self, name: str) -> object:
        if "_inner" not in vars(self):
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._inner, name, value)


def _set_epoch(sampler: object, epoch: int) -> None:
    for each in (sampler, getattr(sampler, "sampler", sampler)):
        set_epoch = getattr(each, "set_epoch", None)
        if callable(set_epoch):
            set_epoch(epoch)


def _indices(batches: list[list[int]], places: dict[int, int]) -> list[int]:
    return [places[index] for batch in batches for index in batch if index in places]


def _thinned(batches: list[list[int]], places: dict[int, int]) -> list[list[int]]:
    """Each batch with only the copy's examples, which are repeated to keep its size."""
    kept = ((_indices([batch], places), len(batch)) for batch in batches)
    return [np.resize(own, size).tolist() for own, size in kept if own]


def _refilled(batches: list[list[int]], places: dict[int, int]) -> list[list[int]]:
    """The copy's examples in their order. Each batch is as large as the one that its last example comes from allows."""
    found: list[list[int]] = [[]]
    most = 0
    for batch in batches:
        for place in _indices([batch], places):
            most = min(most, len(batch)) if found[-1] else len(batch)
            if len(found[-1]) >= most:
                found.append([])
                most = len(batch)
            found[-1].append(place)
    # A last batch of one example would fail under BatchNorm.
    return [batch for batch in found if len(batch) > 1 or len(batch) == most]
