"""Reads how a user's DataLoader draws batches, and builds loaders that do the same on other examples."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol, TypeGuard, cast

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
)

from gencallbacks._compat.namespaces import classes, is_a
from gencallbacks._compat.private import wrapped_sampler
from gencallbacks._errors import SetupError
from gencallbacks._loaders.own_sampler import OwnSampler
from gencallbacks._workers.network import fetching

if TYPE_CHECKING:
    from gencallbacks._loaders.several import SeveralLoaders

_OPTIONS = (
    "num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context",
    "prefetch_factor", "persistent_workers",
)  # fmt: skip
# Lightning's only shares the dataset out among the ranks, as torch's do. Any other may hide a sampler, and is refused.
_UNREPEATED = classes("overrides.distributed.UnrepeatedDistributedSampler")


class Indexed(Protocol):
    """A dataset that has a length and gives its examples by index. It need not derive from `Dataset`."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


@dataclass(frozen=True, kw_only=True)
class LoaderSpec:
    """A description of how a DataLoader draws its batches.

    Attributes:
        dataset: The loader's dataset.
        indices: The examples of `dataset` that the loader can draw. A *position* is an index into these.
        batch_size: The examples in one step. Under DDP, those of all ranks together.
        weights: The sampling weight at each position, if the sampler has any.
        draws: The number of examples drawn in one epoch.
        options: The loader's other arguments, such as `collate_fn` and `num_workers`.
        own_order: The user's sampler or batch sampler, if it is of no kind that the attributes above describe.
        mean_batch: The mean size of the batches of its own batch sampler, if it has one.
        among: The loaders beside this one, if the training has several.
    """

    dataset: Indexed
    indices: np.ndarray
    batch_size: int
    drop_last: bool = False
    shuffle: bool = True
    replacement: bool = False
    weights: np.ndarray | None = None
    draws: int
    options: dict[str, Any]
    own_sampler: OwnSampler | None = None
    mean_batch: float | None = None
    among: "SeveralLoaders | None" = None

    def batches(self, draws: int) -> int:
        """The number of batches in an epoch of `draws` examples."""
        if self.mean_batch is not None:
            return math.ceil(round(draws / self.mean_batch, 6))
        return draws // self.batch_size if self.drop_last else math.ceil(draws / self.batch_size)

    def loader(self, dataset: Dataset[object], positions: np.ndarray, draws: int, seed: int) -> DataLoader:
        """A loader over `dataset`, which holds `indices[positions]`. Its order depends on the seed alone."""
        if self.own_sampler is not None:
            return self.own_sampler.loader(self, dataset, positions, draws, seed)
        return DataLoader(
            dataset,
            batch_size=self.batch_size,
            drop_last=self.drop_last,
            sampler=self.sampler(positions, draws, seed),
            generator=torch.Generator().manual_seed(seed + 1),
            **self.options,
        )

    def fetch(self, positions: np.ndarray) -> list[object]:
        """What the loader hands to its `collate_fn` for the examples at these positions."""
        return fetch(self.dataset, self.indices[positions].tolist())

    @fetching
    def batch(self, positions: np.ndarray) -> object:
        return self.options["collate_fn"](self.fetch(positions))

    def without_workers(self) -> "LoaderSpec":
        return replace(self, options={"collate_fn": self.options["collate_fn"]})

    def sampler(self, positions: np.ndarray, draws: int, seed: int) -> "_EpochSampler":
        """A sampler that draws from the examples at `positions` as the user's does from all of them."""
        weights = None if self.weights is None else torch.as_tensor(self.weights[positions])
        in_order = None if self.shuffle else torch.from_numpy(np.argsort(positions, kind="stable"))
        return _EpochSampler(len(positions), draws, in_order, self.replacement, weights, seed)


class _EpochSampler(Sampler[int]):
    """A sampler of `draws` positions per epoch, in as many passes over `size` examples as that takes.

    `in_order` is the order of the user's loader, if that does not shuffle.
    """

    def __init__(
        self,
        size: int,
        draws: int,
        in_order: torch.Tensor | None,
        replacement: bool,
        weights: torch.Tensor | None,
        seed: int,
    ) -> None:
        self.size, self.draws, self.in_order, self.replacement = size, draws, in_order, replacement
        self.weights, self.seed, self.epoch = weights, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.draws

    def __iter__(self) -> Iterator[int]:
        yield from self.order(self.epoch).tolist()

    def order(self, epoch: int) -> torch.Tensor:
        """The epoch's draws. They depend only on the seed and the epoch, never on a global generator."""
        generator = torch.Generator().manual_seed(int(np.random.SeedSequence([self.seed, epoch]).generate_state(1)[0]))
        return torch.cat([self._one_pass(generator) for _ in range(math.ceil(self.draws / self.size))])[: self.draws]

    def _one_pass(self, generator: torch.Generator) -> torch.Tensor:
        if self.weights is not None:
            return torch.multinomial(self.weights, self.size, self.replacement, generator=generator)
        if self.replacement:
            return torch.randint(self.size, (self.size,), generator=generator)
        return torch.randperm(self.size, generator=generator) if self.in_order is None else self.in_order


def is_indexed(dataset: object) -> TypeGuard[Indexed]:
    """Whether a dataset has a length and gives its examples by index."""
    return hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)


@fetching
def fetch(dataset: Indexed, indices: list[int]) -> list[object]:
    """What a DataLoader hands to its `collate_fn` for these examples."""
    together = getattr(dataset, "__getitems__", None)
    return together(indices) if together else [dataset[index] for index in indices]


def collate_of(loader: object) -> Callable[[list[object]], object]:
    """The function with which a loader turns examples into a batch. The default one, if it does no batching."""
    return loader.collate_fn if isinstance(loader, DataLoader) and loader.batch_sampler is not None else default_collate


def read_loader(loader: object) -> LoaderSpec:
    """The description of a plain DataLoader. For any other, `SetupError` gives the cause and callers add a remedy."""
    if not isinstance(loader, DataLoader):
        several = isinstance(loader, list | tuple | dict) or is_a(loader, "utilities.CombinedLoader")
        what = "several loaders or ready-made batches" if several else "no DataLoader"
        raise SetupError(f"it is a {type(loader).__name__}, that is, {what}")
    if not is_indexed(loader.dataset):
        raise SetupError(f"its dataset {type(loader.dataset).__name__} is an IterableDataset, or has no length")
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise SetupError(f"{type(loader).__name__} has its own way to iterate")
    batches = loader.batch_sampler
    if type(batches) is not BatchSampler:
        cause = "`batch_size=None`" if batches is None else f"the batch sampler {type(batches).__name__}"
        raise SetupError(f"it has {cause}")
    size = len(loader.dataset)
    spec = LoaderSpec(
        dataset=loader.dataset,
        indices=np.arange(size),
        batch_size=batches.batch_size,
        drop_last=batches.drop_last,
        draws=size,
        options={name: getattr(loader, name) for name in _OPTIONS},
    )
    return _with_sampler(spec, batches.sampler)


def read_any_loader(loader: Any, epochs: int = 1) -> LoaderSpec:
    """As `read_loader`, but any sampler will do. That runs a copy of it, for so many epochs."""
    try:
        return read_loader(loader)
    except SetupError:
        plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
        if not (plain and is_indexed(loader.dataset) and loader.batch_sampler is not None):
            raise
    order = OwnSampler(loader)
    indices, draws, batch_size = order.explore(epochs)
    options = {name: getattr(loader, name) for name in _OPTIONS}
    drop_last = not order.gives_batches and loader.batch_sampler.drop_last
    return LoaderSpec(
        dataset=loader.dataset,
        indices=indices,
        batch_size=round(batch_size),
        mean_batch=batch_size if order.gives_batches else None,
        drop_last=drop_last,
        draws=draws,
        options=options,
        own_sampler=order,
    )


def _with_sampler(spec: LoaderSpec, sampler: Any) -> LoaderSpec:
    """The spec with the order and the examples that a sampler gives it. Raises `SetupError` for an unknown one."""
    kind, wrapped = type(sampler), wrapped_sampler(sampler)
    of_torch = isinstance(sampler, DistributedSampler) and kind.__module__.startswith("torch.")
    if of_torch or kind in _UNREPEATED or wrapped is not None:
        # The ranks together take one large batch, from data that the sampler has padded with duplicates.
        spec = replace(spec, batch_size=spec.batch_size * sampler.num_replicas, shuffle=sampler.shuffle)
        if wrapped is None:
            return spec
        inner = _with_sampler(spec, wrapped)
        return replace(inner, shuffle=inner.shuffle or sampler.shuffle)
    if kind is SequentialSampler:
        return replace(spec, indices=np.arange(len(sampler)), draws=len(sampler), shuffle=False)
    if kind in (RandomSampler, WeightedRandomSampler):
        spec = replace(spec, shuffle=True, replacement=sampler.replacement, draws=len(sampler))
        if kind is RandomSampler:
            return replace(spec, indices=np.arange(len(sampler.data_source)))
        weights = sampler.weights.cpu().numpy()
        return replace(spec, indices=np.flatnonzero(weights > 0), weights=weights[weights > 0])
    if kind is SubsetRandomSampler or isinstance(sampler, Sequence | np.ndarray):
        listed = _as_indices(getattr(sampler, "indices", sampler))
        if len(np.unique(listed)) < len(listed):
            raise SetupError("its sampler lists some examples more than once")
        return replace(spec, indices=listed, draws=len(listed), shuffle=kind is SubsetRandomSampler)
    raise SetupError(f"it has the sampler {kind.__name__}")


def _as_indices(listed: object) -> np.ndarray:
    """A list, range, array or tensor of indices as an array. With the data on a GPU, they may be there too."""
    return torch.as_tensor(listed, dtype=torch.int64, device="cpu").numpy()


def subset_of(dataset: Indexed, indices: np.ndarray) -> Subset[object]:
    return Subset(cast("Dataset[object]", dataset), indices.tolist())


def unwrap_subsets(
    dataset: Indexed, indices: np.ndarray, until: Callable[[Indexed], bool] = lambda _: False
) -> tuple[Indexed, np.ndarray]:
    """The same examples as indices into what Subsets wrap, down to the first dataset for which `until` holds."""
    while not until(dataset) and isinstance(dataset, Subset):
        indices = _as_indices(dataset.indices)[indices]
        dataset = cast(Indexed, dataset.dataset)
    return dataset, indices


def sources(dataset: Indexed, indices: np.ndarray) -> np.ndarray:
    """A number for each example, which stands for the innermost dataset and its index there."""
    dataset, indices = unwrap_subsets(dataset, indices)
    if not isinstance(dataset, ConcatDataset):
        return (np.asarray(indices, dtype=np.uint64) << np.uint64(32)) + np.uint64(id(dataset) // 16 % 2**32)
    found = np.zeros(len(indices), dtype=np.uint64)
    for part, start, end in zip(
        dataset.datasets, [0, *dataset.cumulative_sizes], dataset.cumulative_sizes, strict=False
    ):
        inside = (start <= indices) & (indices < end)
        found[inside] = sources(cast(Indexed, part), indices[inside] - start)
    return found


class TransparentSubset(Subset[object]):
    """A Subset that also has its dataset's attributes. Those with one entry per example are cut down to match."""

    def __init__(self, dataset: Indexed, indices: Sequence[int]) -> None:
        super().__init__(cast("Dataset[object]", dataset), indices)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or "dataset" not in vars(self):
            raise AttributeError(name)
        value, size = getattr(self.dataset, name), len(self.dataset)  # type: ignore[arg-type]
        if isinstance(value, list) and len(value) == size:
            return [value[index] for index in self.indices]
        return value[list(self.indices)] if getattr(value, "shape", ())[:1] == (size,) else value

    def __setattr__(self, name: str, value: object) -> None:
        """A hook that sets a loader's `dataset.transform` means the dataset itself."""
        if name in ("dataset", "indices"):
            vars(self)[name] = value
        else:
            setattr(self.dataset, name, value)


def loader_on(spec: LoaderSpec, positions: np.ndarray, draws: int, seed: int) -> DataLoader:
    """A loader like the user's, over the examples at these positions."""
    return spec.loader(TransparentSubset(spec.dataset, spec.indices[positions].tolist()), positions, draws, seed)
