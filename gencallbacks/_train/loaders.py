"""Reading a user's DataLoader, and building its like for another set of examples."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from gencallbacks._errors import SetupError

_OPTIONS = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


@dataclass(frozen=True, kw_only=True)
class LoaderSpec:
    """How a loader draws batches. `indices` are the examples of `dataset` that it can draw."""

    dataset: Any
    indices: np.ndarray
    batch_size: int
    drop_last: bool = False
    shuffle: bool = True
    replacement: bool = False
    weights: np.ndarray | None = None
    draws: int
    options: dict[str, Any]

    def batches(self, draws: int) -> int:
        return draws // self.batch_size if self.drop_last else math.ceil(draws / self.batch_size)

    def loader(self, dataset: Any, positions: np.ndarray, draws: int, seed: int) -> DataLoader:
        """A loader over `dataset`, which holds `indices[positions]`. Its order depends on the seed alone."""
        return DataLoader(
            dataset,
            batch_size=self.batch_size,
            drop_last=self.drop_last,
            sampler=self.sampler(positions, draws, seed),
            generator=torch.Generator().manual_seed(seed + 1),
            **self.options,
        )

    def sampler(self, positions: np.ndarray, draws: int, seed: int) -> "_Draws":
        weights = None if self.weights is None else torch.as_tensor(self.weights[positions])
        return _Draws(len(positions), draws, self.shuffle, self.replacement, weights, seed)


class _Draws(Sampler[int]):
    """`draws` positions per epoch, in as many passes over the data as that takes."""

    def __init__(
        self, size: int, draws: int, shuffle: bool, replacement: bool, weights: torch.Tensor | None, seed: int
    ) -> None:
        self.size, self.draws, self.shuffle, self.replacement, self.weights = size, draws, shuffle, replacement, weights
        self.seed, self.epoch = seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.draws

    def __iter__(self) -> Iterator[int]:
        yield from self.order(self.epoch).tolist()

    def order(self, epoch: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(int(np.random.SeedSequence([self.seed, epoch]).generate_state(1)[0]))
        return torch.cat([self._one_pass(generator) for _ in range(math.ceil(self.draws / self.size))])[: self.draws]

    def _one_pass(self, generator: torch.Generator) -> torch.Tensor:
        if self.weights is not None:
            return torch.multinomial(self.weights, self.size, self.replacement, generator=generator)
        if self.replacement:
            return torch.randint(self.size, (self.size,), generator=generator)
        return torch.randperm(self.size, generator=generator) if self.shuffle else torch.arange(self.size)


def is_indexed(dataset: Any) -> bool:
    return hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)


def read_loader(loader: Any) -> LoaderSpec:
    """The spec of a plain DataLoader. The refusal gives only the cause; callers add their own remedy."""
    if not isinstance(loader, DataLoader):
        several = isinstance(loader, list | tuple | dict) or type(loader).__name__ == "CombinedLoader"
        what = "several loaders or ready-made batches" if several else "no DataLoader"
        raise SetupError(f"it is a {type(loader).__name__}, that is, {what}")
    if not is_indexed(loader.dataset):
        raise SetupError(f"its dataset {type(loader.dataset).__name__} is an IterableDataset, or has no length")
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise SetupError(f"{type(loader).__name__} has its own way to iterate")
    batches = loader.batch_sampler
    if type(batches) is not BatchSampler:
        raise SetupError(
            "it has `batch_size=None`" if batches is None else f"it has the batch sampler {type(batches).__name__}"
        )
    size = len(loader.dataset)  # type: ignore[arg-type]
    options = {name: getattr(loader, name) for name in _OPTIONS}
    spec = LoaderSpec(
        dataset=loader.dataset,
        indices=np.arange(size),
        batch_size=batches.batch_size,
        drop_last=batches.drop_last,
        draws=size,
        options=options,
    )
    return _with_sampler(spec, batches.sampler)


def _with_sampler(spec: LoaderSpec, sampler: Any) -> LoaderSpec:
    kind = type(sampler)
    if isinstance(sampler, DistributedSampler) and kind.__module__.startswith(("torch.", "lightning", "pytorch_l")):
        # The ranks together take one large batch, from data that the sampler has padded with duplicates.
        spec = replace(spec, batch_size=spec.batch_size * sampler.num_replicas, shuffle=sampler.shuffle)
        wrapped = getattr(sampler.dataset, "_sampler", None)
        if wrapped is None:
            return spec
        inner = _with_sampler(spec, wrapped)
        return replace(inner, shuffle=inner.shuffle or sampler.shuffle)
    if kind is SequentialSampler:
        return replace(spec, indices=np.arange(len(sampler)), draws=len(sampler), shuffle=False)
    if kind is RandomSampler:
        indices = np.arange(len(sampler.data_source))
        return replace(spec, indices=indices, shuffle=True, replacement=sampler.replacement, draws=len(sampler))
    if kind is WeightedRandomSampler:
        weights = sampler.weights.numpy()
        indices = np.flatnonzero(weights > 0)
        return replace(
            spec,
            indices=indices,
            weights=weights[indices],
            shuffle=True,
            replacement=sampler.replacement,
            draws=len(sampler),
        )
    if kind is SubsetRandomSampler or isinstance(sampler, Sequence | np.ndarray):
        listed = np.asarray(getattr(sampler, "indices", sampler), dtype=np.int64)
        if len(np.unique(listed)) < len(listed):
            raise SetupError("its sampler lists some examples more than once")
        return replace(spec, indices=listed, draws=len(listed), shuffle=kind is SubsetRandomSampler)
    raise SetupError(f"it has the sampler {kind.__name__}")


def unwrap_subsets(dataset: Any, indices: np.ndarray, until: Callable[[Any], bool]) -> tuple[Any, np.ndarray]:
    """The same examples as indices into what a Subset wraps, down to the first dataset for which `until` holds."""
    while not until(dataset) and isinstance(dataset, Subset):
        indices = np.asarray(dataset.indices)[indices]
        dataset = dataset.dataset
    return dataset, indices
