"""Examples to be scored: the same tensors for every run, however random the dataset is."""

import copy
import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset, default_collate

from gencallbacks._errors import SetupError
from gencallbacks._train.loaders import LoaderSpec, is_indexed, unwrap_subsets
from gencallbacks._train.randomness import Randomness
from gencallbacks._train.weights import as_array

_CACHE_BYTES = 2**31
_SMALL_BATCH_BYTES = 2**22
_CHECKED = 32
_HASHED = 4096


@dataclass(frozen=True)
class Batch:
    """A collated batch, and the number of examples in it."""

    data: Any
    size: int


class Examples:
    """Some examples of a dataset, in a fixed order. A *row* is an index into them.

    Each example is fetched under a seed of its own, so its augmentation is the same every time. That reseeds the global
    generators, and callers must preserve the user's.
    """

    def __init__(self, dataset: Any, indices: np.ndarray, collate: Callable[[list[Any]], Any], batch_size: int) -> None:
        self.dataset, self.indices, self.collate, self.batch_size = dataset, indices, collate, batch_size
        self._cache: list[Batch] | None = None
        self._digest = ""

    def __getstate__(self) -> dict[str, Any]:
        return {"_cache": None, **{k: v for k, v in vars(self).items() if k not in ("_cache", "randomness")}}

    @cached_property
    def randomness(self) -> Randomness:
        """The generators that fetching and collating may draw from."""
        return Randomness(self.dataset, self.collate)

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, rows: np.ndarray | slice) -> "Examples":
        """The examples in these rows."""
        return Examples(self.dataset, self.indices[rows], self.collate, self.batch_size)

    def first(self, count: int) -> "Examples":
        """The first `count` examples. If that is all of them, it is this object, with its cached batches."""
        return self if count >= len(self) else self.take(slice(count))

    def item(self, row: int, draw: int = 0) -> Any:
        """One example. Another `draw` gives another augmentation of it. Rows beyond the end wrap around."""
        index = int(self.indices[row % len(self)])
        # Nothing random happens in a TensorDataset, and seeding takes far longer than its lookup.
        if type(self.dataset).__getitem__ is not TensorDataset.__getitem__:
            self.randomness.seed(index + draw * 1_000_003)
        return self.dataset[index]

    def batch(self, rows: Iterable[int]) -> Batch:
        """The examples in these rows, collated."""
        items = [self.item(row) for row in rows]
        if self.collate is not default_collate:
            self.randomness.seed(0)
        return Batch(self.collate(items), len(items))

    def batches(self) -> Iterator[Batch]:
        """All examples, in batches. They are decoded once if they fit in memory, and on every pass if not."""
        if self._cache is not None:
            yield from self._cache
            return
        kept: list[Batch] = []
        size = 0
        for start in range(0, len(self), self.batch_size):
            batch = self.batch(range(start, min(start + self.batch_size, len(self))))
            size += sum(leaf.nbytes for leaf in leaves(batch.data))
            kept = [*kept, batch] if size <= _CACHE_BYTES else []
            yield batch
        self._cache = kept or None

    def digest(self) -> str:
        """A hash of the values of all examples."""
        self._digest = self._digest or digest(batch.data for batch in self.batches())
        return self._digest

    def is_random(self, other_draw: int = 1) -> bool:
        """Whether the first examples differ between draw 0 and `other_draw`.

        With `other_draw=0`, a difference shows randomness that cannot be seeded.
        """
        rows = range(min(len(self), _CHECKED))
        return digest(self.item(row) for row in rows) != digest(self.item(row, other_draw) for row in rows)


def examples_of(spec: LoaderSpec, unaugmented: Any = None) -> tuple[Examples, list[str]]:
    """The examples that a loader can draw, ready for scoring, and notes for the report.

    They come from `unaugmented` if it is given. Raises `SetupError` if they cannot be made the same on each fetch.
    """
    # Scoring keeps no graph, so it can afford larger batches than training.
    batch_size = max(spec.batch_size, min(4 * spec.batch_size, 512))
    examples, notes = Examples(spec.dataset, spec.indices, spec.options["collate_fn"], batch_size), []
    # With small inputs, and a training batch that is large already, each call's overhead is what takes the time.
    if spec.batch_size >= 64 and 1024 * sum(leaf.nbytes for leaf in leaves(examples.item(0))) <= _SMALL_BATCH_BYTES:
        examples.batch_size = batch_size = max(batch_size, 1024) if examples.collate is default_collate else batch_size
    if unaugmented is not None:
        examples = _unaugmented(examples, unaugmented)
    if examples.is_random():
        if unaugmented is not None:
            raise SetupError("`unaugmented_dataset` gives other values on each fetch. Take its random transforms out.")
        if examples.is_random(other_draw=0):
            raise SetupError(
                "The dataset gives other values on each fetch, from randomness that cannot be seeded. "
                "Pass `unaugmented_dataset`: the same examples without random transforms."
            )
        notes.append(
            "The data is augmented, so each example is scored on one fixed draw, which can hide part of the gap. "
            "Pass `unaugmented_dataset` to score the plain examples."
        )
    if _collates_at_random(examples):
        examples = Examples(examples.dataset, examples.indices, default_collate, batch_size)
        notes.append("Your `collate_fn` is random, so examples are scored with the default one.")
    return examples, notes


def sample_digests(pool: Examples) -> tuple[list[str], list[str]]:
    """The digests of the first examples of a pool, for its fingerprint, and a note if many are equal."""
    digests = [digest([pool.item(row)]) for row in range(min(len(pool), _HASHED))]
    share = 1 - len(set(digests)) / len(digests)
    note = f"At least {share:.0%} of the pool repeats another example. If by duplication, every figure is too low."
    return digests, [note] if share >= 0.01 else []


def leaves(thing: Any) -> Iterator[np.ndarray]:
    """The values in an example or batch of any structure, as arrays."""
    if isinstance(thing, torch.Tensor):
        yield as_array(thing.to_dense())
    elif isinstance(thing, Mapping):
        yield from leaves(list(thing.values()))
    elif isinstance(thing, Sequence) and not isinstance(thing, str | bytes):
        for part in thing:
            yield from leaves(part)
    elif np.isscalar(thing) or hasattr(thing, "__array_interface__"):
        array = np.asarray(thing)
        yield array.astype(str) if array.dtype == object else array
    elif dataclasses.is_dataclass(thing):
        yield from leaves([getattr(thing, field.name) for field in dataclasses.fields(thing)])
    elif hasattr(thing, "to_dict"):
        yield from leaves(thing.to_dict())
    elif hasattr(thing, "__dict__"):
        yield from leaves([value for value in vars(thing).values() if isinstance(value, torch.Tensor | np.ndarray)])


def digest(things: Iterable[Any]) -> str:
    """A short hash of the values in some examples or batches."""
    hasher = hashlib.sha256()
    for thing in things:
        for leaf in leaves(thing):
            hasher.update(np.ascontiguousarray(leaf).tobytes())
    return hasher.hexdigest()[:16]


def _collates_at_random(examples: Examples) -> bool:
    """Whether the collate function gives other batches under other seeds, as mixup does."""
    items = [examples.item(row) for row in range(8)]
    digests = set()
    for seed in range(8):
        examples.randomness.seed(seed)
        digests.add(digest([examples.collate(copy.deepcopy(items))]))
    return len(digests) > 1


def _unaugmented(augmented: Examples, plain: Any) -> Examples:
    """The same examples from the dataset `plain`, checked by its length and labels to be in the same order."""
    if not is_indexed(plain):
        kind = type(plain).__name__
        raise SetupError(f"`unaugmented_dataset` must be a dataset with a length and indices, not a {kind}.")
    # After `random_split` the user can only know the order of the data before the split.
    dataset, indices = unwrap_subsets(augmented.dataset, augmented.indices, lambda inner: len(inner) == len(plain))
    if len(dataset) != len(plain):
        raise SetupError(
            f"`unaugmented_dataset` has {len(plain)} examples and the training set has {len(augmented.dataset)}. "
            "Pass the same examples in the same order."
        )
    examples = Examples(plain, indices, augmented.collate, augmented.batch_size)
    rows = np.unique(np.linspace(0, len(examples) - 1, 4 * _CHECKED).astype(int))
    first, second = ([_labels(augmented.item(row, draw)) for row in rows] for draw in (0, 1))
    theirs = [_labels(examples.item(row)) for row in rows]
    if first == second and (wrong := [row for row, a, b in zip(rows, first, theirs, strict=True) if a != b]):
        raise SetupError(
            f"`unaugmented_dataset` has another label than the training set at index {indices[wrong[0]]}. "
            "Pass the same examples in the same order."
        )
    return examples


def _labels(item: Any) -> list[Any]:
    """The single values of an example: its class or target, as opposed to its input."""
    return [leaf.item() for leaf in leaves(item) if leaf.size == 1]
