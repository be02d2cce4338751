"""A training with several loaders. The study is about the examples of one, and copies get the others whole."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils.data import DataLoader, Dataset

from gencallbacks._errors import SetupError
from gencallbacks._loaders.same_examples import ExampleFinder
from gencallbacks._loaders.spec import Indexed, LoaderSpec, loader_on, read_any_loader
from gencallbacks._state.randomness import Randomness
from gencallbacks._state.values import leaves


@dataclass(frozen=True)
class SeveralLoaders:
    """The user's loaders.

    Attributes:
        tree: The lists and dicts that hold them.
        mode: That of their `CombinedLoader`.
        studied: The one whose examples the study is about.
    """

    tree: object
    mode: str
    studied: DataLoader[object]
    _fixed: dict[int, object] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, tree: object, mode: str, heldout: Indexed | None) -> "SeveralLoaders | None":
        """None for a single loader. The first whose examples have the form of the `heldout` dataset's is studied."""
        loaders = _loaders_in(tree)
        if isinstance(tree, DataLoader) or not loaders:
            return None
        alike = [each for each in loaders if heldout is not None and _form(each.dataset) == _form(heldout)]
        return cls(tree, mode, (alike or loaders)[0])

    @property
    def name(self) -> str:
        """How the report names the studied loader."""
        if isinstance(self.tree, dict):
            for key, loader in self.tree.items():
                if loader is self.studied:
                    return repr(key)
        return f"number {1 + _loaders_in(self.tree).index(self.studied)}"

    def with_batch(self, batch: object, feed: Callable[[object], object]) -> object:
        """What a training step gets: this batch in the studied loader's place, and in the others' always the same."""
        return feed(self._mapped(lambda loader: batch if loader is self.studied else self._fixed_batch(loader)))

    def with_loader(self, loader: object, finder: ExampleFinder, positions: np.ndarray, seed: int) -> object:
        """The loaders of a copy, which has the examples at these positions. The others lose those that it has not."""

        def of_copy(users: DataLoader[object]) -> object:
            if users is self.studied:
                return loader
            try:
                spec = read_any_loader(users)
            except SetupError:
                return users
            kept, keys = np.arange(len(spec.indices)), finder.keys(spec, needs_labels=True)
            kept = kept if keys is None else kept[~np.isin(keys[0], np.delete(keys[1], positions))]
            return loader_on(spec, kept, max(spec.draws * len(kept) // len(spec.indices), 1), seed + 2)

        return self._mapped(of_copy)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_fixed": {}}

    def _mapped(self, function: Callable[[DataLoader[object]], object]) -> object:
        return apply_to_collection(self.tree, DataLoader, function)

    def _fixed_batch(self, loader: DataLoader[object]) -> object:
        if id(loader) not in self._fixed:
            randomness = Randomness(loader.dataset)
            with randomness.preserved():
                randomness.seed(0)
                spec: LoaderSpec = read_any_loader(loader)
                self._fixed[id(loader)] = spec.batch(np.arange(2) % len(spec.indices))
        return self._fixed[id(loader)]


def _loaders_in(tree: object) -> list[DataLoader[object]]:
    """The loaders in nested lists and dicts. It is empty if those hold anything else, such as ready-made batches."""
    if isinstance(tree, DataLoader):
        return [tree]
    parts = list(tree.values()) if isinstance(tree, dict) else tree if isinstance(tree, list | tuple) else []
    found = [_loaders_in(part) for part in parts]
    return [loader for each in found for loader in each] if all(found) else []


def _form(dataset: Dataset[object] | Indexed) -> list[int] | None:
    """The number of dimensions of each part of a dataset's first example."""
    try:
        return [leaf.ndim for leaf in leaves(dataset[0])]
    except (TypeError, NotImplementedError):
        return None
