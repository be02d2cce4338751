"""Examples to be scored: the same tensors for every run, however random the dataset is."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from lightning_fabric.utilities import move_data_to_device
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils.data import TensorDataset, default_collate

from gencallbacks._loaders.fetching import ParallelFetcher
from gencallbacks._loaders.several import SeveralLoaders
from gencallbacks._loaders.spec import Indexed, fetch, unwrap_subsets
from gencallbacks._plan import Plan
from gencallbacks._state.memory import free_bytes
from gencallbacks._state.randomness import Randomness
from gencallbacks._state.values import bytes_in, digest, shapes
from gencallbacks._workers.network import fetching

_CACHE_BYTES = 2**31
_CHECKED = 32
_WORTH_WORKERS = 8192
_SEARCHED = 512
# The rows of each batch.
Layout = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Batch:
    """A collated batch, the number of examples in it, and their rows if those are known.

    `draw` is the seed for a loss that draws random numbers. By default that follows from the rows.
    """

    data: object
    size: int
    rows: Sequence[int] | None = None
    draw: int | None = None

    @property
    def seed(self) -> int | None:
        return self.draw if self.draw is not None or self.rows is None else hash(tuple(map(int, self.rows))) % 2**31


class _Cache:
    """Collated batches by their examples' indices: in main memory, or on an accelerator, in a fifth of its own."""

    def __init__(self) -> None:
        self.batches: dict[tuple[int, ...], object] = {}
        self._placed: set[tuple[int, ...]] = set()
        self._host_room, self._device_room = _CACHE_BYTES, math.inf

    def kept(self, key: tuple[int, ...], data: object, device: torch.device | None) -> object:
        """Keep a batch if there is room, and return it from where it is kept."""
        known = key in self.batches
        if device is not None and key not in self._placed and self._device_room > 0:
            size = bytes_in(data)
            self._device_room = min(self._device_room, free_bytes(device) / 5) - size
            self._host_room += size * known
            self._placed.add(key)
            self.batches[key] = move_data_to_device(data, device)
        elif not known and self._host_room > 0:
            self._host_room -= bytes_in(data)
            self.batches[key] = data
        return self.batches.get(key, data)


@dataclass(eq=False)
class Examples:
    """Some examples of a dataset, in a fixed order. A *row* is an index into them.

    Each example is fetched under a seed of its own, so its augmentation is the same every time. That reseeds the global
    generators, and callers must preserve the user's.

    Attributes:
        batch_size: The most examples to score at once.
        step_size: The examples in one batch of the user's loader. By default `batch_size`.
        collated_alone: Whether each example goes through `collate` on its own, as it must if that draws a mask, and is
            then stacked with others of its shape.
        sizes: If the rows come in groups that count as one example each, the number of rows in each.
        shuffled: Whether batches are drawn at random. A dataset that is sorted then gets the same padding as any other.
        fetcher: Reads many examples in worker processes, if the user's loader has any.
        among: The loaders beside theirs, if the training has several.
        layout: Batches in which each example is known to get its own score, once `alignment` has found them.
    """

    dataset: Indexed
    indices: np.ndarray
    collate: Callable[[list[object]], object]
    batch_size: int
    step_size: int = 0
    collated_alone: bool = False
    sizes: np.ndarray | None = None
    shuffled: bool = False
    fetcher: ParallelFetcher | None = None
    among: SeveralLoaders | None = None
    layout: Layout | None = field(default=None, init=False, repr=False)
    _cache: _Cache = field(default_factory=_Cache, init=False, repr=False)
    _digest: str = field(default="", init=False)

    def __post_init__(self) -> None:
        self.step_size = self.step_size or self.batch_size

    def __getstate__(self) -> dict[str, object]:
        return {**{k: v for k, v in vars(self).items() if k != "randomness"}, "_cache": _Cache()}

    @cached_property
    def randomness(self) -> Randomness:
        """The generators that fetching and collating may draw from."""
        return Randomness(self.dataset, self.collate)

    @property
    def is_stacked(self) -> bool:
        """Whether a batch is a plain stack of its examples, in their order and with no padding."""
        return self.collated_alone or self.collate is default_collate

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, rows: np.ndarray | slice) -> "Examples":
        """The examples in these rows."""
        return replace(self, indices=self.indices[rows], sizes=None)

    def first(self, count: int) -> "Examples":
        """The first `count` examples, or groups, which share this object's cached batches."""
        if count >= len(self.indices if self.sizes is None else self.sizes):
            return self
        sizes = None if self.sizes is None else self.sizes[:count]
        first = replace(self, indices=self.indices[: count if sizes is None else sizes.sum()], sizes=sizes)
        first._cache = self._cache
        return first

    def source_indices(self) -> np.ndarray:
        """Each example's index in the dataset beneath any Subsets."""
        dataset, source = unwrap_subsets(self.dataset, self.indices)
        # The datamodules in `gencallbacks.data` say which of their source's examples they have drawn.
        return getattr(dataset, "_drawn", np.arange(source.max() + 1))[source]

    def one_per_group(self) -> "Examples":
        """The first row of each group. Without groups it is this object."""
        return self if self.sizes is None else self.take(np.cumsum(self.sizes) - self.sizes)

    def pool_of(self, plan: Plan) -> "Examples":
        """The flat pool that a plan draws from these examples."""
        return replace(self.take(plan.pool_positions()), sizes=plan.pool_sizes())

    @property
    def sample(self) -> "Examples":
        """Some of the examples, any of which can share a batch."""
        return self._commonest_shape if self.collated_alone else self

    @cached_property
    def _commonest_shape(self) -> "Examples":
        return self.take(np.array(max(self.by_shape(range(min(len(self), _SEARCHED))), key=len)))

    @fetching
    def item(self, row: int, draw: int = 0) -> object:
        """One example. Another `draw` gives another augmentation of it. Rows beyond the end wrap around."""
        index = int(self.indices[row % len(self)])
        # Nothing random happens in a TensorDataset, and seeding takes far longer than its lookup.
        if self.collated_alone or type(self.dataset).__getitem__ is not TensorDataset.__getitem__:
            self.randomness.seed(index + draw * 1_000_003)
        if not self.collated_alone:
            return self.dataset[index]
        batch = self.collate(fetch(self.dataset, [index]))
        return apply_to_collection(batch, torch.Tensor, lambda part: part.squeeze(0), allow_frozen=True)

    @fetching
    def passed_to(self, function: Callable[[object, int], object], row: int) -> object:
        """What a function gives for one example, as the dataset has it, and its index."""
        index = int(self.indices[row])
        self.randomness.seed(index)
        return function(self.dataset[index], index)

    @fetching
    def batch(self, rows: Iterable[int]) -> Batch:
        """The examples in these rows, collated."""
        rows = list(rows)
        items = [self.item(row) for row in rows]
        if self.is_stacked:
            return Batch(default_collate(items), len(rows), rows)
        self.randomness.seed(0)
        return Batch(self.collate(items), len(rows), rows)

    def batches(self, layout: Layout | None = None, device: torch.device | None = None) -> Iterator[Batch]:
        """All examples, in batches. They are decoded once as far as they fit in memory, and else on every pass.

        With a `device` they are kept there, as far as they fit.
        """
        layout, cache = self._plain_layout if layout is None else layout, self._cache
        keys = [tuple(self.indices[np.asarray(rows) % len(self)].tolist()) for rows in layout]
        missing = {place: rows for place, rows in enumerate(layout) if keys[place] not in cache.batches}
        decoded = self._decoded(list(missing.values()))
        for place, (rows, key) in enumerate(zip(layout, keys, strict=True)):
            data = next(decoded).data if place in missing else cache.batches[key]
            yield Batch(cache.kept(key, data, device), len(rows), rows)

    def _decoded(self, layout: Layout) -> Iterator[Batch]:
        slow = type(self.dataset).__getitem__ is not TensorDataset.__getitem__
        if self.fetcher is not None and self.fetcher.workers and slow and sum(map(len, layout)) >= _WORTH_WORKERS:
            return map(copy.deepcopy, self.fetcher.map(self.batch, layout))
        return map(self.batch, layout)

    def forget_batches(self) -> None:
        """Free the memory that the cached batches take."""
        vars(self._cache).update(vars(_Cache()))

    def batching_order(self) -> Sequence[int]:
        """All rows, in the order in which batches are filled."""
        return np.random.default_rng(0).permutation(len(self)).tolist() if self.shuffled else range(len(self))

    @cached_property
    def _plain_layout(self) -> Layout:
        rows = self.batching_order()
        return self.by_shape(rows) if self.collated_alone else chunks(rows, self.batch_size)

    def by_shape(self, rows: Iterable[int]) -> list[Sequence[int]]:
        """These rows in batches whose examples have one shape."""
        alike: dict[tuple[object, ...], list[int]] = {}
        for row in rows:
            alike.setdefault(shapes(self.item(row)), []).append(row)
        return [batch for each in alike.values() for batch in chunks(each, self.batch_size)]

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


def chunks(rows: Sequence[int], size: int) -> list[Sequence[int]]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def in_order(parts: Sequence[np.ndarray], rows: Sequence[Sequence[int] | None]) -> np.ndarray:
    """The values of several batches as one array, by row. Batches without rows are taken as they come.

    >>> in_order([np.array([30, 10]), np.array([20, 20])], [[2, 0], [1, 1]])
    array([10, 20, 30])
    """
    values = np.concatenate(parts)
    known = [np.arange(each.start, each.stop) if isinstance(each, range) else each for each in rows if each is not None]
    if not known:
        return values
    order = np.concatenate(known)
    if np.array_equal(order, np.arange(len(values))):
        return values
    return values[np.unique(order, return_index=True)[1]]
