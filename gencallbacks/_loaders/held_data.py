"""Training examples as whole tensors, from which a batch is one lookup."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils.data import DataLoader, default_collate

from gencallbacks._errors import EngineNotSupported
from gencallbacks._loaders.fetching import ParallelFetcher, unchanged
from gencallbacks._loaders.spec import LoaderSpec, TransparentSubset
from gencallbacks._state.memory import free_bytes
from gencallbacks._state.randomness import Randomness

_TRIED = 8
# Of the free memory.
_SHARE = 1 / 4


class Unstackable(EngineNotSupported):
    """The examples are not tensors of one shape."""


class _Random(EngineNotSupported):
    """The dataset has drawn a random number."""


@dataclass(frozen=True)
class HeldTensors:
    """Collated examples. `rows` gives the row that holds each position of the loader's data."""

    data: Any
    rows: np.ndarray

    def placed(self, device: torch.device) -> "HeldTensors":
        """The same on the device, if it fits there."""
        if sum(tensor.nbytes for tensor in tensors_in(self.data)) > _SHARE * free_bytes(device):
            return self
        return replace(self, data=apply_to_collection(self.data, torch.Tensor, lambda whole: whole.to(device)))

    @property
    def device(self) -> torch.device:
        return tensors_in(self.data)[0].device

    def batch(self, rows: torch.Tensor) -> object:
        """The examples in these rows, with the shape of `rows` in front."""

        def pick(whole: torch.Tensor) -> torch.Tensor:
            picked = whole.index_select(0, rows.reshape(-1).to(whole.device))
            return picked if rows.ndim == 1 else picked.unflatten(0, rows.shape)

        return list(map(pick, self.data)) if _is_flat(self.data) else apply_to_collection(self.data, torch.Tensor, pick)


class _HeldSubset(TransparentSubset):
    """Some of a loader's examples, which gives a whole batch of them by one lookup."""

    _held: HeldTensors
    _rows: np.ndarray

    def __init__(self, spec: LoaderSpec, positions: np.ndarray, held: HeldTensors) -> None:
        super().__init__(spec.dataset, spec.indices[positions].tolist())
        vars(self).update(_held=held, _rows=held.rows[positions])

    def __getitems__(self, indices: list[int]) -> Any:
        return self._held.batch(torch.from_numpy(self._rows[indices]))


def held_loader(spec: LoaderSpec, held: HeldTensors, positions: np.ndarray, draws: int, seed: int) -> DataLoader:
    """A loader that gives the batches of `loader_on` without reading the dataset."""
    spec = replace(spec, options={"collate_fn": unchanged})
    return spec.loader(_HeldSubset(spec, positions, held), positions, draws, seed)


class PoolReader:
    """Reads the pool's training examples, in the user's loader workers if there are any.

    Attributes:
        fetcher: What reads them.
        can_hold: Whether batches are plain stacks of tensors, and the pool fits in main memory.
        random: Whether the dataset draws random numbers. It may turn True when the whole pool is read.
    """

    def __init__(self, spec: LoaderSpec, positions: np.ndarray, hold: bool) -> None:
        self._spec, self._positions, self.fetcher = spec, positions, ParallelFetcher(spec.dataset, spec.options)
        self._randomness = Randomness(spec.dataset, spec.options)
        self._fixed: HeldTensors | None = None
        self.random = self.can_hold = False
        if hold and spec.options["collate_fn"] is default_collate:
            self._try_some(positions[:_TRIED])

    def fixed(self, device: torch.device) -> HeldTensors | None:
        """The whole pool, which is read once. None if it is random or cannot be held."""
        if self._fixed is None and self.can_hold and not self.random:
            try:
                with self._randomness.preserved():
                    parts = self.fetcher.map(self._unchanging, self._chunks(self._positions))
                    self._fixed = self._joined(self._positions, parts).placed(device)
            except _Random:
                # An augmentation that is rarely applied still draws a random number.
                self.random = True
            except Unstackable:
                self.can_hold = False
        return self._fixed

    def batch(self, key: tuple[np.ndarray, int | None]) -> object:
        """The loader's batch of the examples at some positions, under a seed of its own unless that is None."""
        positions, seed = key
        if seed is None:
            return self._spec.batch(positions)
        with self._randomness.preserved():
            self._randomness.seed(seed)
            return self._spec.batch(positions)

    def _try_some(self, positions: np.ndarray) -> None:
        try:
            with self._randomness.preserved():
                try:
                    first, again = (tensors_in(self._unchanging(positions)) for _ in range(2))
                    self.random = not all(map(partial(torch.allclose, rtol=0, atol=0, equal_nan=True), first, again))
                except _Random:
                    first, self.random = tensors_in(self._stacked(self._spec.fetch(positions))), True
        except Unstackable:
            return
        size = sum(tensor[0].nbytes for tensor in first) * len(self._positions)
        self.can_hold = size <= _SHARE * free_bytes(torch.device("cpu"))

    def _chunks(self, positions: np.ndarray) -> list[np.ndarray]:
        return np.array_split(positions, math.ceil(len(positions) / max(self._spec.batch_size, 64)))

    def _joined(self, positions: np.ndarray, parts: Iterator[object]) -> HeldTensors:
        """Take the next parts, until they hold these positions."""
        whole, done = None, 0
        while done < len(positions):
            part = next(parts)
            if whole is None:
                whole = apply_to_collection(part, torch.Tensor, lambda t: t.new_empty(len(positions), *t.shape[1:]))
            for target, source in zip(tensors_in(whole), tensors_in(part), strict=True):
                if target.shape[1:] != source.shape[1:]:
                    raise Unstackable("the examples differ in shape")
                target[done : done + len(source)] = source
            done += len(source)
        rows = np.zeros(len(self._spec.indices), dtype=np.int64)
        rows[positions] = np.arange(len(positions))
        return HeldTensors(whole, rows)

    def _unchanging(self, positions: np.ndarray) -> object:
        with self._randomness.watched() as drew:
            items = self._spec.fetch(positions)
        if drew():
            raise _Random("the dataset is random")
        return self._stacked(items)

    def _stacked(self, items: list[object]) -> object:
        try:
            return default_collate(items)
        except (RuntimeError, TypeError, KeyError) as error:
            raise Unstackable("the examples differ in shape") from error


def tensors_in(batch: object) -> list[torch.Tensor]:
    """The tensors in a batch of nested lists, tuples and dicts, which must hold nothing else."""
    if isinstance(batch, torch.Tensor) and batch.layout == torch.strided:
        return [batch]
    if not isinstance(batch, list | tuple | Mapping):
        raise Unstackable(f"a batch holds a {type(batch).__name__}, which is no dense tensor")
    return [tensor for part in (batch.values() if isinstance(batch, Mapping) else batch) for tensor in tensors_in(part)]


def _is_flat(batch: object) -> bool:
    return type(batch) is list and all(type(part) is torch.Tensor for part in batch)
