"""Copies get the user's data pipeline, on their own examples only."""

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    random_split,
)

from gencallbacks._store.store import Store
from tests.support.training import Net, blobs, loader, measure, seeded, seen_by_copies
from tests.train.unit import in_copies


def numbered(size=64):
    return TensorDataset(*blobs(size).tensors, torch.arange(size))


class Remembering(Net):
    def on_train_start(self):
        self.seen = []

    def on_train_batch_start(self, batch, batch_idx):
        self.seen += batch[2].tolist()


def examples_seen(train=None, **options):
    """By the user, and by the four runs and the twin; and the stored pool and records."""
    user, copies = seen_by_copies(
        lambda trainer, module: module.seen, seeded(Remembering), train, out="study", checkpoints=0, **options
    )
    return user, copies, Store("study").read_all()


def drawn(train, **options):
    """The examples that the first two runs draw, without a study."""
    return in_copies(lambda trainer, module: module.seen, seeded(Remembering), train, **options)


class Stream(IterableDataset):
    def __init__(self, examples):
        self.examples = examples

    def __iter__(self):
        return (self.examples[index] for index in range(len(self.examples)))


class Backwards(BatchSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


class UnknownWrapper(DistributedSampler):
    """As if a later Lightning wrapped the user's sampler in another way."""

    __module__ = "lightning.pytorch.overrides.distributed"


def backwards(dataset):
    return DataLoader(dataset, batch_sampler=Backwards(range(len(dataset)), 16, False))


def test_each_copy_trains_on_its_own_half_and_a_twin_in_its_runs_order():
    _, copies, (pool, records) = examples_seen(DataLoader(numbered(), 16, shuffle=True))
    stored = sorted(records, key=lambda record: record.job.kind)
    for seen, record in zip(copies, stored, strict=True):
        assert sorted(seen) == sorted(2 * pool.columns["pool"][np.arange(32), record.coins].tolist())
    assert copies[0][:32] != copies[0][32:]
    assert np.sum(np.array(copies[0]) != copies[4]) == 2


def test_the_pool_is_what_the_sampler_can_draw():
    copies = drawn(DataLoader(numbered(), 8, sampler=SubsetRandomSampler(range(0, 64, 2))))
    assert all(len(set(seen)) == 16 and not np.any(np.array(seen) % 2) for seen in copies)


def test_batches_that_a_limit_cuts_off_are_not_in_the_pool():
    copies = drawn(DataLoader(numbered(), 16), limit_train_batches=2)
    assert set() < set().union(*copies) <= set(range(32))


def test_sampler_weights_follow_their_examples():
    sampler = WeightedRandomSampler([1.0, 1000.0] * 32, 64)
    _, copies, _ = examples_seen(DataLoader(numbered(), 16, sampler=sampler))
    assert np.mean(np.concatenate(copies) % 2) > 0.97
    assert any("sampler's weights" in note for note in Store("study").read_request().notes)


def test_a_datamodule_keeps_its_split_and_its_batch_hooks():
    class Data(L.LightningDataModule):
        def setup(self, stage):
            self.train, self.val = random_split(numbered(80), [64, 16])

        def train_dataloader(self):
            return DataLoader(self.train, 16, shuffle=True)

        def val_dataloader(self):
            return DataLoader(self.val, 16)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [batch[0][:, :8], batch[1], batch[2] + 1000]

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return [batch[0].repeat(1, 2), *batch[1:]]

    user, copies, _ = examples_seen(datamodule=Data())
    assert set().union(*copies) <= set(user)
    assert min(user) >= 1000


def test_the_datamodules_hooks_also_shape_what_is_scored():
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return loader()

        def val_dataloader(self):
            return loader(seed=1)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [batch[0], torch.zeros_like(batch[1])]

    assert measure(seeded(lr=0.3), datamodule=Data()).report.heldout_loss.value == 0


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: DataLoader(Stream(blobs()), 16), "IterableDataset.*`loader_factory`.*`unaugmented_dataset`"),
        (lambda: backwards(blobs()), "batch sampler Backwards.*`loader_factory`"),
        (lambda: {0: loader(), 1: loader()}, "several loaders.*`loader_factory`"),
        (lambda: DataLoader(blobs(), 16, sampler=type("Mine", (RandomSampler,), {})(blobs())), "sampler Mine"),
        (lambda: DataLoader(blobs(), 16, sampler=UnknownWrapper([3, 1], 1, 0)), "sampler UnknownWrapper"),
        (lambda: loader(batch_size=48, drop_last=True), "would take no step"),
    ],
)
def test_loaders_that_cannot_be_resampled_are_refused_before_training(build, cause):
    model = seeded()
    with pytest.raises(ValueError, match=cause):
        measure(model, build())
    assert model.trainer.global_step == 0


@pytest.mark.parametrize(
    ("factory", "indexed"), [(backwards, None), (lambda dataset: DataLoader(Stream(dataset), 16), numbered())]
)
def test_a_loader_factory_is_the_way_out(factory, indexed):
    _, copies, (pool, records) = examples_seen(factory(numbered()), loader_factory=factory, unaugmented_dataset=indexed)
    assert set(copies[0]) == set(pool.columns["pool"][np.arange(32), records[0].coins])


@pytest.mark.slow
def test_several_loaders_work_with_a_factory_and_a_loss_fn():
    class Both(Net):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch["labelled"], 0) + self(batch["extra"][0]).square().mean()

    def factory(dataset):
        return {"labelled": DataLoader(dataset, 16, shuffle=True), "extra": loader(16, seed=5)}

    def loss_fn(module, batch):
        return nn.functional.cross_entropy(module(batch[0]), batch[1], reduction="none")

    options = {"loader_factory": factory, "unaugmented_dataset": blobs(), "loss_fn": loss_fn, "checkpoints": 0}
    assert measure(seeded(Both), factory(blobs()), trainer={"max_epochs": 20}, **options).report.gap.value > 0


def test_a_last_batch_of_one_does_not_crash_batch_norm():
    model = seeded(net=nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)))
    report = measure(model, loader(66), twins=0, checkpoints=0).report
    assert report.runs == 4
    assert any("last batch" in note for note in report.notes)


@pytest.mark.parametrize("repeat", [lambda data: Subset(data, [*range(64), 3]), lambda data: data + Subset(data, [3])])
def test_oversampling_by_repeating_examples_is_refused(repeat):
    with pytest.raises(ValueError, match="more than once"):
        measure(train=DataLoader(repeat(blobs()), 16, shuffle=True))


def test_equal_examples_get_a_note():
    notes = measure(train=DataLoader(blobs() + blobs(), 16, shuffle=True), twins=0, checkpoints=0).report.notes
    assert any("50% of the pool repeats" in note for note in notes)
