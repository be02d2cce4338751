"""The user's training data, and the loader of each copy."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from lightning_fabric.utilities.data import sized_len
from pytorch_lightning import Trainer
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset

from gencallbacks._compat.private import BatchNorm
from gencallbacks._errors import SetupError
from gencallbacks._groups import check_length
from gencallbacks._train.loaders import LoaderSpec, collate_of, is_indexed, read_loader, unwrap_subsets

FALLBACK_BATCH_SIZE = 32


class _TransparentSubset(Subset[Any]):
    """A Subset that also has its dataset's attributes. Those with one entry per example are cut down to match."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "dataset" not in vars(self):
            raise AttributeError(name)
        value, size = getattr(self.dataset, name), len(self.dataset)  # type: ignore[arg-type]
        if isinstance(value, list) and len(value) == size:
            return [value[index] for index in self.indices]
        return value[list(self.indices)] if getattr(value, "shape", ())[:1] == (size,) else value


@dataclass(frozen=True)
class TrainingData:
    """The user's training data, and how much of it a copy draws.

    Attributes:
        spec: How the user's loader draws batches.
        factory: The user's `loader_factory`, if any.
        draws: The number of examples in one epoch of a copy.
        ratio: The number of batches in a copy's epoch, over that in the user's.
        notes: What the report must say about how copies draw their data.
        size: The number of a copy's examples for which `draws` and `ratio` hold. None if they hold for any.
        needs_two: Whether a batch needs two examples, as under BatchNorm.
    """

    spec: LoaderSpec
    factory: Callable[[Any], Any] | None
    draws: int
    ratio: float
    notes: tuple[str, ...]
    size: int | None = None
    needs_two: bool = False

    def of_size(self, size: int) -> "TrainingData":
        """The same for a copy with this many examples, where groups make that differ from run to run."""
        if self.size in (None, size):
            return self
        assert self.size is not None
        if self.factory is not None:
            return replace(self, draws=size, ratio=self.ratio * size / self.size)
        draws, spec = math.ceil(self.draws * size / self.size), self.spec
        if self.needs_two and draws % spec.batch_size == 1:
            spec = replace(spec, drop_last=True)
        # A run with small groups must still take a step.
        draws = draws if spec.batches(draws) else spec.batch_size
        return replace(
            self, spec=spec, draws=draws, ratio=self.ratio * spec.batches(draws) / self.spec.batches(self.draws)
        )

    def loader(self, positions: np.ndarray, seed: int) -> Any:
        """The training loader of a copy, over the examples at these positions."""
        subset = _TransparentSubset(self.spec.dataset, self.spec.indices[positions].tolist())
        return self.factory(subset) if self.factory else self.spec.loader(subset, positions, self.draws, seed)


def read_training_loader(trainer: Trainer, factory: Callable[[Any], Any] | None, fallback: Any) -> LoaderSpec:
    """The description of the Trainer's training loader. Raises `SetupError` if it cannot be resampled.

    With a `factory` any loader will do, since only its examples and their collation are needed. `fallback` gives the
    examples if the loader has no indexed dataset.
    """
    loader: Any = trainer.train_dataloader
    try:
        spec = read_loader(loader)
    except SetupError as cause:
        dataset = getattr(loader, "dataset", None)
        dataset = dataset if is_indexed(dataset) else fallback
        if factory is None or dataset is None:
            also = "" if dataset is not None else ", and `unaugmented_dataset`, the same examples as an indexed dataset"
            raise SetupError(
                f"The training loader cannot be resampled: {cause}. Pass `loader_factory`, a function that turns "
                f"a dataset into your kind of loader{also}."
            ) from None
        made = factory(Subset(dataset, range(len(dataset))))
        return LoaderSpec(
            dataset=dataset,
            indices=np.arange(len(dataset)),
            batch_size=getattr(made, "batch_size", None) or FALLBACK_BATCH_SIZE,
            draws=len(dataset),
            options={"collate_fn": collate_of(made)},
        )
    if trainer.world_size > 1 and spec.batch_size == loader.batch_sampler.batch_size:
        raise SetupError(
            "Each rank draws from the whole training set, so the ranks do not share one batch. "
            "Use a DistributedSampler, or leave `use_distributed_sampler` on."
        )
    return as_far_as_trained(loader, trainer.num_training_batches, spec)


def as_far_as_trained(loader: Any, batches: float, spec: LoaderSpec) -> LoaderSpec:
    """The training loader's description, cut to what an epoch of so many batches draws."""
    if batches >= (sized_len(loader) or 0):
        return spec
    # `limit_train_batches` shortens the epoch, and in a fixed order the rest is never trained on.
    seen = int(batches * spec.batch_size)
    return replace(spec, draws=seen, indices=spec.indices if spec.shuffle else spec.indices[:seen])


def training_data(
    spec: LoaderSpec, factory: Callable[[Any], Any] | None, module: nn.Module, n: int, equal_steps: bool
) -> TrainingData:
    """The data of copies that train on n examples. Raises `SetupError` now for what would fail in a copy later.

    With `equal_steps` a copy's epoch is as long as the user's, and so passes over its examples several times.
    """
    check_distinct(spec.dataset, spec.indices)
    share = n / len(spec.indices)
    if factory is not None:
        if equal_steps:
            raise SetupError(
                '`match="steps"` lengthens each epoch, which only your `loader_factory` can do. Use one of them.'
            )
        return TrainingData(spec, factory, n, share, (), n)
    draws = spec.draws if equal_steps else math.ceil(spec.draws * n / len(spec.indices))
    users_batches, notes = max(spec.batches(spec.draws), 1), []
    if spec.batches(draws) == 0:
        raise SetupError(
            f"With `drop_last` and batches of {spec.batch_size}, a copy that sees {draws} examples per epoch "
            'would take no step. Raise `n`, lower the batch size, or pass `match="steps"`.'
        )
    has_batch_norm = any(isinstance(part, BatchNorm) for part in module.modules())
    if has_batch_norm and not spec.drop_last and spec.batch_size > 1 and draws % spec.batch_size == 1:
        if draws == 1:
            raise SetupError("BatchNorm cannot train on a single example. Raise `n`.")
        spec = replace(spec, drop_last=True)
        notes.append("Copies drop each epoch's last batch: it has one example, on which BatchNorm cannot train.")
    if spec.weights is not None:
        notes.append("Copies draw with your sampler's weights, and the losses are plain means over examples.")
    if not spec.shuffle:
        notes.append("Your loader does not shuffle, so copies use one fixed order too: the random order of the pairs.")
    size, needs_two = None if equal_steps else n, has_batch_norm and spec.batch_size > 1
    return TrainingData(spec, None, draws, spec.batches(draws) / users_batches, tuple(notes), size, needs_two)


def groups_of(spec: LoaderSpec, groups: np.ndarray | None) -> np.ndarray | None:
    """The group at each of the loader's positions. The ids may be those of the dataset before a `random_split`."""
    if groups is None:
        return None
    dataset, indices = unwrap_subsets(spec.dataset, spec.indices, lambda inner: len(inner) == len(groups))
    check_length(groups, len(dataset if len(dataset) == len(groups) else spec.dataset))
    return groups[indices]


def indexed_training_data(trainer: Trainer, fallback: Any) -> LoaderSpec:
    """The training examples, for scoring alone: however the loader draws them, only their collation matters."""
    loader = trainer.train_dataloader
    if fallback is None and not is_indexed(getattr(loader, "dataset", None)):
        raise SetupError("The training data cannot be indexed. Pass `unaugmented_dataset`: the same examples, indexed.")
    collate = collate_of(loader)
    return read_training_loader(
        trainer, lambda dataset: DataLoader(dataset, FALLBACK_BATCH_SIZE, collate_fn=collate), fallback
    )


def check_distinct(dataset: Any, indices: np.ndarray) -> None:
    """Raise `SetupError` if Subsets or ConcatDatasets list one example more than once."""
    sources = _sources(dataset, indices)
    if len(np.unique(sources, axis=0)) < len(sources):
        raise SetupError(
            "The training set lists some examples more than once, so a run would train on its own held-out examples. "
            "List each once, and oversample with a WeightedRandomSampler."
        )


def share_examples(first: tuple[Any, np.ndarray], second: tuple[Any, np.ndarray]) -> bool:
    """Whether two datasets, each with some of its indices, list one example of what their Subsets wrap."""
    ours, theirs = _sources(*first), _sources(*second)
    shared = np.intersect1d(ours[:, 0], theirs[:, 0])
    return any(np.isin(theirs[theirs[:, 0] == each, 1], ours[ours[:, 0] == each, 1]).any() for each in shared)


def _sources(dataset: Any, indices: np.ndarray) -> np.ndarray:
    """For each example, the id of the innermost dataset and its index there, [examples, 2]."""
    dataset, indices = unwrap_subsets(dataset, indices, lambda _: False)
    if not isinstance(dataset, ConcatDataset):
        return np.stack([np.full(len(indices), id(dataset)), indices], axis=1)
    spans = zip(dataset.datasets, [0, *dataset.cumulative_sizes], dataset.cumulative_sizes, strict=False)
    parts = [_sources(part, indices[(start <= indices) & (indices < end)] - start) for part, start, end in spans]
    return np.concatenate(parts)
