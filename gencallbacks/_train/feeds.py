"""How the batches of a group of copies reach the bare loop. Each copy gets the order that its own loader would draw."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from lightning_fabric.utilities import move_data_to_device
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils.data import default_collate

from gencallbacks._plan import Job
from gencallbacks._train.copies import Copies
from gencallbacks._train.held_data import Held, Unstackable, tensors_in

# One step's batches: that of a member, or with None those of all members, stacked.
Take = Callable[[int | None], Any]


class Feed:
    """The batches of a group, in one of three ways.

    A pool that is the same on every fetch is *held*, on the device if it fits. An augmented one is *shared*: each
    example is drawn once per epoch, for all members. Any other data is *streamed*, batch by batch.

    Args:
        together: Whether copies train in groups. Then a copy's data must not depend on which others are in its group.

    Attributes:
        way: "held", "shared" or "streamed".
        shares: Whether all copies get the same random draws. They do so also if too little memory has them streamed.
        batches: How many an epoch has.
    """

    def __init__(self, copies: Copies, jobs: Sequence[Job], together: bool) -> None:
        self._copies, self._together, self._device = copies, together, copies.learner.device
        self._members = [(copies.plan.subset(job), copies.plan.seed_of(job)) for job in jobs]
        self._data = data = copies.data.of_size(size := len(self._members[0][0]))
        self._reader, self.batches = copies.pool_reader(), data.spec.batches(data.draws)
        self._fixed = self._reader.fixed(self._device)
        # An example that comes twice in an epoch must be drawn twice.
        once = data.draws <= size and not data.spec.replacement
        self._by_example = together and once and data.spec.options["collate_fn"] is default_collate
        self.way = "held" if self._fixed else "shared" if self._by_example and self._reader.can_hold else "streamed"
        self.shares = self._by_example and self._reader.random

    def epochs(self, epochs: int | None) -> Iterator[Iterator[Take]]:
        """For each of at most so many epochs, its steps."""
        numbers = count() if epochs is None else range(epochs)
        if self._fixed is not None:
            return (self._looked_up(self._fixed, epoch) for epoch in numbers)
        if self.way == "shared":
            return (self._looked_up(held, epoch) for epoch, held in enumerate(self._draws(epochs)))
        read: Any = self._reader.drawn if self._by_example else self._reader.batch
        batches = self._reader.fetcher.map(read, self._keys(epochs))
        return (self._streamed(batches) for _ in numbers)

    def _order(self, epoch: int) -> np.ndarray:
        """The positions that each member draws, [members, draws]."""
        spec, draws = self._data.spec, self._data.draws
        orders = [subset[spec.sampler(subset, draws, seed).order(epoch).numpy()] for subset, seed in self._members]
        return np.stack(orders)[:, : self.batches * spec.batch_size]

    def _looked_up(self, held: Held, epoch: int) -> Iterator[Take]:
        def take(rows: torch.Tensor, member: int | None) -> Any:
            batch = held.batch(rows if member is None else rows[member])
            return batch if there else move_data_to_device(batch, self._device)

        there = all(tensor.device == self._device for tensor in tensors_in(held.data))
        order = torch.from_numpy(held.rows[self._order(epoch)]).to(held.device)
        return iter([partial(take, rows) for rows in order.split(self._data.spec.batch_size, dim=1)])

    def _draws(self, epochs: int | None) -> Iterator[Held]:
        """Each epoch's draw. Loader workers make the next one meanwhile."""

        def needed() -> Iterator[np.ndarray]:
            return (np.unique(self._order(epoch)) for epoch in islice(count(), epochs))

        draws = self._reader.draws(needed, self._copies.plan.shared_seed)
        if not self._reader.fetcher.workers:
            yield from (held.placed(self._device) for held in draws)
            return
        with ThreadPoolExecutor(1) as thread:
            coming = thread.submit(next, draws, None)
            while (held := coming.result()) is not None:
                coming = thread.submit(next, draws, None)
                yield held.placed(self._device)

    def _keys(self, epochs: int | None) -> Iterator[tuple[np.ndarray, Any]]:
        """The positions and seed of every batch. A lone copy without workers draws from its own stream, as in a fit."""
        seeded, size = self._together or self._reader.fetcher.workers, self._data.spec.batch_size
        for epoch in islice(count(), epochs):
            order, by_example = self._order(epoch), self._reader.seeds(self._copies.plan.shared_seed, epoch)
            seeds = [np.random.SeedSequence([seed, epoch, 1]).generate_state(self.batches) for _, seed in self._members]
            for step in range(self.batches):
                for positions, own in zip(order, seeds, strict=True):
                    batch = positions[step * size : (step + 1) * size]
                    yield batch, by_example[batch] if self._by_example else int(own[step]) if seeded else None

    def _streamed(self, batches: Iterator[Any]) -> Iterator[Take]:
        def take(each: list[Any], member: int | None) -> Any:
            return move_data_to_device(_stacked(each) if member is None else each[member], self._device)

        return (partial(take, list(islice(batches, len(self._members)))) for _ in range(self.batches))


def _stacked(batches: list[Any]) -> Any:
    """The members' batches as one, whose tensors are [members, ...]."""
    columns = list(zip(*map(tensors_in, batches), strict=False))
    if any(len({tensor.shape for tensor in column}) > 1 for column in columns):
        raise Unstackable("the copies' batches differ in shape")
    stacks = map(torch.stack, columns)
    return apply_to_collection(batches[0], torch.Tensor, lambda _: next(stacks))
