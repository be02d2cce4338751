"""The user's training data, and the loader of each copy."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from lightning_fabric.utilities.data import sized_len
from pytorch_lightning import Trainer
from torch.utils.data import DataLoader, Dataset

from gencallbacks._compat.namespaces import is_a
from gencallbacks._compat.private import combining_mode
from gencallbacks._errors import SetupError
from gencallbacks._groups import check_length
from gencallbacks._loaders.reloading import ReloadedLoaders
from gencallbacks._loaders.same_examples import ExampleFinder
from gencallbacks._loaders.several import SeveralLoaders
from gencallbacks._loaders.spec import (
    Indexed,
    LoaderSpec,
    TransparentSubset,
    collate_of,
    is_indexed,
    loader_on,
    read_any_loader,
    subset_of,
    unwrap_subsets,
)

FALLBACK_BATCH_SIZE = 32
# For a fit whose length is not known.
_MANY_EPOCHS = 50


@dataclass(frozen=True)
class TrainingSource:
    """Where the user's training data comes from. Making one reads no example, and its methods run the user's code.

    Attributes:
        loader: The training loader, or the lists and dicts that hold several.
        batches: How many batches an epoch takes. None if the module was trained elsewhere.
        epochs: The most epochs of the fit.
        ranks: The number of its processes.
        mode: How several loaders are combined.
    """

    loader: Any
    batches: float | None = None
    epochs: int = _MANY_EPOCHS
    ranks: int = 1
    mode: str = "max_size_cycle"

    @classmethod
    def of(cls, trainer: Trainer) -> "TrainingSource":
        epochs = trainer.max_epochs if (trainer.max_epochs or 0) > 0 else None
        loader, batches = trainer.train_dataloader, trainer.num_training_batches
        return cls(loader, batches, epochs or _MANY_EPOCHS, trainer.world_size, combining_mode(trainer))

    def read(self, heldout: Indexed | None = None) -> LoaderSpec:
        """The loader's description. Of several, that of the one whose examples are like the `heldout` dataset's.

        Raises `SetupError` with the cause, to which callers add a remedy.
        """
        tree = self.loader.iterables if is_a(self.loader, "utilities.CombinedLoader") else self.loader
        several = SeveralLoaders.of(tree, self.mode, heldout)
        loader = self.loader if several is None else several.studied
        spec = replace(read_any_loader(loader, self.epochs), among=several)
        if self.batches is None or self.batches >= (sized_len(loader) or math.inf):
            return spec
        # `limit_train_batches` shortens the epoch, and in a fixed order the rest is never trained on.
        seen = min(int(self.batches * spec.batch_size), spec.draws) if math.isfinite(self.batches) else spec.draws
        return replace(spec, draws=seen, indices=spec.indices if spec.shuffle else spec.indices[:seen])

    def to_resample(
        self, heldout: Indexed | None, factory: Callable[[Dataset[object]], object] | None, fallback: Indexed | None
    ) -> LoaderSpec:
        """The same for a study. Raises `SetupError` if the data cannot be resampled.

        With a `factory` any loader will do, since only its examples and their collation are needed. `fallback` gives
        the examples if the loader has no indexed dataset.
        """
        try:
            spec = self.read(heldout)
        except SetupError as cause:
            return self._by_factory(factory, fallback, cause)
        if factory is not None and (spec.among is not None or spec.own_sampler is not None):
            return self._by_factory(factory, fallback, SetupError("`loader_factory` stands for several loaders"))
        loader = self.loader if spec.among is None else spec.among.studied
        if self.ranks > 1 and spec.batch_size == getattr(loader.batch_sampler, "batch_size", spec.batch_size):
            raise SetupError(
                "Each rank draws its batches on its own, so the batch of all ranks together cannot be rebuilt. Use a "
                "DistributedSampler, or leave `use_distributed_sampler` on. With a sampler of your own, pass "
                "`loader_factory`."
            )
        return spec

    def to_score(self, heldout: Indexed | None, fallback: Indexed | None) -> LoaderSpec:
        """The same for scoring alone: however the loader draws its examples, only their collation matters."""
        try:
            return self.read(heldout)
        except SetupError as cause:
            if fallback is None and not is_indexed(getattr(self.loader, "dataset", None)):
                remedy = "Pass `unaugmented_dataset`: the same examples, indexed."
                raise SetupError(f"The training data cannot be indexed. {remedy}") from None
            collate = collate_of(self.loader)
            return self._by_factory(
                lambda data: DataLoader(data, FALLBACK_BATCH_SIZE, collate_fn=collate), fallback, cause
            )

    def _by_factory(
        self, factory: Callable[[Dataset[object]], object] | None, fallback: Indexed | None, cause: SetupError
    ) -> LoaderSpec:
        dataset = getattr(self.loader, "dataset", None)
        dataset = dataset if is_indexed(dataset) else fallback
        if factory is None or dataset is None:
            also = "" if dataset is not None else ", and `unaugmented_dataset`, the same examples as an indexed dataset"
            raise SetupError(
                f"The training loader cannot be resampled: {cause}. Pass `loader_factory`, a function that turns "
                f"a dataset into your kind of loader{also}."
            ) from None
        made = factory(subset_of(dataset, np.arange(len(dataset))))
        return LoaderSpec(
            dataset=dataset,
            indices=np.arange(len(dataset)),
            batch_size=getattr(made, "batch_size", None) or FALLBACK_BATCH_SIZE,
            draws=len(dataset),
            options={"collate_fn": collate_of(made)},
        )


@dataclass(frozen=True, kw_only=True)
class TrainingData:
    """The user's training data, and how much of it a copy draws.

    Attributes:
        users: How the user's loader draws batches.
        size: The number of a copy's examples.
        equal_steps: Whether a copy's epoch is as long as the user's, and so passes over its examples several times.
        factory: The user's `loader_factory`, if any.
        reloading: Set if the user's fit builds its loader anew.
        needs_two: Whether a batch needs two examples, as under BatchNorm.
        most_draws: A limit on the examples in an epoch, for a trial.
    """

    users: LoaderSpec
    size: int
    equal_steps: bool = False
    factory: Callable[[Dataset[object]], object] | None = None
    reloading: ReloadedLoaders | None = None
    needs_two: bool = False
    most_draws: int | None = None

    @property
    def share(self) -> float:
        """The length of a copy's epoch in examples, over the user's."""
        return 1.0 if self.equal_steps else self.size / len(self.users.indices)

    @property
    def draws(self) -> int:
        """The number of examples in one epoch of a copy. Even a very small training set gives one step."""
        draws = self.users.draws if self.equal_steps else -(-self.users.draws * self.size // len(self.users.indices))
        least = self.users.batch_size if self.users.drop_last else 1 + self.needs_two
        return max(min(draws, self.most_draws or draws), least)

    @property
    def spec(self) -> LoaderSpec:
        """How a copy's loader draws batches. It drops a last batch of one example, if that cannot train."""
        drops = self.needs_two and self.draws % self.users.batch_size == 1
        return replace(self.users, drop_last=True) if drops else self.users

    @property
    def batches(self) -> int | None:
        """The number of batches in a copy's epoch, if that is known and always the same."""
        is_plain = self.factory is None and self.reloading is None and self.users.among is None
        return self.spec.batches(self.draws) if is_plain else None

    @property
    def ratio(self) -> float:
        """The number of batches in a copy's epoch, over that in the user's."""
        whole = replace(self, most_draws=None)
        return self.share if whole.batches is None else whole.batches / max(self.users.batches(self.users.draws), 1)

    @property
    def is_plain(self) -> bool:
        """Whether a copy's batches follow from `spec.sampler` alone."""
        return self.batches is not None and self.users.own_sampler is None

    def of_size(self, size: int) -> "TrainingData":
        """The same for a copy with this many examples, where groups make that differ from run to run."""
        return replace(self, size=size)

    def loader(self, positions: np.ndarray, seed: int, users: object) -> object:
        """The training loader of a copy, over the examples at these positions. `users` is the one that it replaces."""
        spec = self.spec
        if self.factory is not None:
            listed = np.resize(positions, len(spec.indices)) if self.equal_steps else positions
            return self.factory(TransparentSubset(spec.dataset, spec.indices[listed].tolist()))
        if self.reloading is not None:
            return self.reloading.loader(users, positions, seed, self.equal_steps)
        loader = loader_on(spec, positions, self.draws, seed)
        return loader if spec.among is None else spec.among.with_loader(loader, ExampleFinder(spec), positions, seed)

    def notes(self) -> list[str]:
        """What the report must say about how copies draw their data."""
        if self.factory is None and self.users.weights is not None:
            return ["Copies draw with your sampler's weights, and the losses are plain means over examples."]
        return []


def groups_of(spec: LoaderSpec, groups: np.ndarray | None) -> np.ndarray | None:
    """The group at each of the loader's positions. The ids may be those of the dataset before a `random_split`."""
    if groups is None:
        return None
    dataset, indices = unwrap_subsets(spec.dataset, spec.indices, lambda inner: len(inner) == len(groups))
    check_length(groups, len(dataset if len(dataset) == len(groups) else spec.dataset))
    return groups[indices]
