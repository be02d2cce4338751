"""How the batches of copies reach the bare loop. Each copy gets the order that its own loader would draw."""

from collections.abc import Generator, Iterator, Sequence
from itertools import count, islice

import numpy as np
import torch
from lightning_fabric.utilities import move_data_to_device
from lightning_utilities.core.apply_func import apply_to_collection

from gencallbacks._loaders.held_data import HeldTensors, Unstackable, tensors_in
from gencallbacks._plan import Job
from gencallbacks._train.copies import Copies


class Feed:
    """The batches of one copy, or of a stack. Those of a stack have tensors [members, ...].

    A pool that is the same on every fetch is held, on the device if it fits. Any other is read batch by batch.

    Attributes:
        batches: How many an epoch has.
    """

    def __init__(self, copies: Copies, jobs: Sequence[Job], stacked: bool) -> None:
        self._stacked, self._device = stacked, copies.learner.device
        self._members = [(copies.plan.subset(job), copies.plan.seed_of(job)) for job in jobs]
        data = copies.data.of_size(len(self._members[0][0]))
        self._spec, self._draws, self._reader = data.spec, data.draws, copies.pool_reader()
        self.batches = self._spec.batches(self._draws)
        self._held = self._reader.fixed(self._device)

    def epochs(self, epochs: int | None) -> Generator[Iterator[object], None, None]:
        """For each of at most so many epochs, its batches."""
        numbers = count() if epochs is None else range(epochs)
        if self._held is not None:
            return (self._looked_up(self._held, epoch) for epoch in numbers)
        batches = self._reader.fetcher.map(self._reader.batch, self._keys(epochs))
        return (self._streamed(batches) for _ in numbers)

    def _order(self, epoch: int) -> np.ndarray:
        """The positions that each member draws, [members, draws]."""
        spec, draws = self._spec, self._draws
        orders = [subset[spec.sampler(subset, draws, seed).order(epoch).numpy()] for subset, seed in self._members]
        return np.stack(orders)[:, : self.batches * spec.batch_size]

    def _looked_up(self, held: HeldTensors, epoch: int) -> Iterator[object]:
        there = all(tensor.device == self._device for tensor in tensors_in(held.data))
        order = torch.from_numpy(held.rows[self._order(epoch)]).to(held.device)
        for rows in order.split(self._spec.batch_size, dim=1):
            batch = held.batch(rows if self._stacked else rows[0])
            yield batch if there else move_data_to_device(batch, self._device)

    def _keys(self, epochs: int | None) -> Iterator[tuple[np.ndarray, int | None]]:
        """The positions and seed of every batch. A lone copy without workers draws from its own stream, as in a fit."""
        seeded, size = self._stacked or self._reader.fetcher.workers, self._spec.batch_size
        for epoch in islice(count(), epochs):
            order = self._order(epoch)
            seeds = [np.random.SeedSequence([seed, epoch, 1]).generate_state(self.batches) for _, seed in self._members]
            for step in range(self.batches):
                for positions, own in zip(order, seeds, strict=True):
                    yield positions[step * size : (step + 1) * size], int(own[step]) if seeded else None

    def _streamed(self, batches: Iterator[object]) -> Iterator[object]:
        for _ in range(self.batches):
            each = list(islice(batches, len(self._members)))
            yield move_data_to_device(_stacked(each) if self._stacked else each[0], self._device)


def _stacked(batches: list[object]) -> object:
    """The members' batches as one, whose tensors are [members, ...]."""
    columns = list(zip(*map(tensors_in, batches), strict=False))
    if any(len({tensor.shape for tensor in column}) > 1 for column in columns):
        raise Unstackable("the copies' batches differ in shape")
    stacks = map(torch.stack, columns)
    return apply_to_collection(batches[0], torch.Tensor, lambda _: next(stacks))
