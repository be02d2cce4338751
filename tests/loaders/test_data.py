"""Copies get the user's data pipeline, on their own examples only."""

from collections import Counter

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    Sampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    random_split,
)

from gencallbacks import load_report
from gencallbacks._store.store import Store
from tests.support.in_copies import in_copies
from tests.support.training import Net, blobs, error_rate, loader, measure, seeded, seen_by_copies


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


class EvenFirst(Sampler):
    def __len__(self):
        return 64

    def __iter__(self):
        return iter(sorted(torch.randperm(64).tolist(), key=lambda index: index % 2))


def backwards(dataset):
    return DataLoader(dataset, batch_sampler=Backwards(range(len(dataset)), 16, False))


def test_each_copy_trains_on_its_own_half_and_a_twin_in_its_runs_order():
    _, copies, (pool, records) = examples_seen(DataLoader(numbered(), 16, shuffle=True))
    stored = sorted(records, key=lambda record: record.job.kind)
    for seen, record in zip(copies, stored, strict=True):
        assert sorted(seen) == sorted(2 * pool.columns["pool"][np.arange(32), record.coins].tolist())
    assert copies[0][:32] != copies[0][32:]
    assert np.sum(np.array(copies[0]) != copies[4]) == 2


def test_copies_keep_the_order_of_a_loader_that_does_not_shuffle():
    first, second = drawn(DataLoader(numbered(), 16), max_epochs=1)
    assert sorted(first) == first != second == sorted(second)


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


def test_a_copy_runs_the_users_own_sampler_on_its_half():
    for seen in drawn(DataLoader(numbered(), 8, sampler=EvenFirst()), max_epochs=1):
        assert len(set(seen)) == len(seen) == 32
        assert sorted(seen, key=lambda index: index % 2) == seen != sorted(seen, key=lambda index: (index % 2, index))


def test_a_copy_runs_the_users_own_batch_sampler_on_its_half():
    for seen in drawn(backwards(numbered()), max_epochs=1):
        blocks = [index // 16 for index in seen]
        assert len(set(seen)) == len(seen) == 32
        assert blocks == sorted(blocks, reverse=True)


def test_a_copy_with_as_many_steps_has_as_many_batches_of_an_own_batch_sampler():
    train = DataLoader(blobs(302), batch_sampler=Backwards(range(302), 32, False))
    assert in_copies(lambda trainer, _: trainer.global_step, train=train, match="steps") == [20, 20]


def test_a_second_loader_over_the_same_rows_loses_those_that_a_copy_holds_out():
    class Both(Net):
        def on_train_start(self):
            self.seen = {"weak": set(), "strong": set()}

        def training_step(self, batch, batch_idx):
            for name, part in batch.items():
                self.seen[name].update(part[2].tolist())
            return super().training_step(batch["weak"], 0)

    both = {name: DataLoader(numbered(), 16, shuffle=True) for name in ("weak", "strong")}
    for seen in in_copies(lambda trainer, module: module.seen, seeded(Both), both):
        assert (seen["strong"], len(seen["weak"])) == (seen["weak"], 32)


@pytest.mark.slow
def test_what_a_hook_sets_on_the_datamodule_reaches_the_reloaded_loader():
    class Data(L.LightningDataModule):
        def __init__(self):
            super().__init__()
            self.all, self.size = blobs(), 16

        def train_dataloader(self):
            return DataLoader(self.all, self.size, shuffle=True)

    shrink = L.callbacks.LambdaCallback(on_train_epoch_end=lambda trainer, _: setattr(trainer.datamodule, "size", 4))
    options = {"datamodule": Data(), "others": [shrink], "trainer": {"reload_dataloaders_every_n_epochs": 1}}
    user, copies = seen_by_copies(lambda trainer, _: trainer.global_step, **options)
    assert (user, set(copies)) == (4 + 16, {2 + 8})


def test_half_of_the_data_that_is_less_than_a_batch_still_gives_a_step():
    assert in_copies(lambda trainer, _: trainer.global_step, train=loader(batch_size=48, drop_last=True)) == [2, 2]


@pytest.mark.slow
def test_copies_follow_a_curriculum_of_reloaded_loaders():
    class Curriculum(L.LightningDataModule):
        def __init__(self):
            super().__init__()
            self.all = numbered()

        def train_dataloader(self):
            return DataLoader(Subset(self.all, range(64 if self.trainer.current_epoch else 16)), 8, shuffle=True)

    user, copies, _ = examples_seen(datamodule=Curriculum(), trainer={"reload_dataloaders_every_n_epochs": 1})
    assert (len(user), load_report("study").model.n) == (16 + 64, 64)
    for seen in copies:
        first, last = set(seen[:-32]), set(seen[-32:])
        assert len(last) == 32
        assert first == {index for index in last if index < 16}


@pytest.mark.slow
def test_of_several_loaders_the_one_like_the_held_out_data_is_studied():
    class Both(Net):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch["labelled"], 0) + 0 * self(batch["extra"][0]).mean()

    def both():
        extra = DataLoader(TensorDataset(torch.ones(16, 8)), 16)
        return L.utilities.CombinedLoader({"extra": extra, "labelled": loader()}, "max_size_cycle")

    report = measure(module := seeded(Both), both(), loader(seed=1)).report
    assert report.gap == measure(val=loader(seed=1)).report.gap
    assert report.model.gap.train_loss == pytest.approx(error_rate(module, blobs()))
    assert measure(seeded(Both), both(), loader(seed=1), runs=0).report.model.gap.status == "ok"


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
        (lambda: list(loader()), "cannot be resampled.*`loader_factory`"),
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


@pytest.mark.parametrize(
    "repeat",
    [
        lambda data: Subset(data, [*range(64), *range(32)]),
        lambda data: data + Subset(data, range(32)),
        lambda data: TensorDataset(*(torch.cat([each, each[:32]]) for each in data.tensors)),
    ],
    ids=["listed twice", "concatenated", "equal rows"],
)
def test_repeated_examples_stay_on_one_side(repeat):
    _, copies, _ = examples_seen(DataLoader(repeat(numbered()), 16, shuffle=True))
    for seen in copies:
        times = Counter(seen)
        assert len(times) == 32
        assert all(count == (4 if index < 32 else 2) for index, count in times.items())
    assert (load_report("study").n, load_report("study").unit) == (32, "groups")
