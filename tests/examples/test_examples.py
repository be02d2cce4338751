"""Augmented data is scored plain, or on one fixed draw."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate

from gencallbacks._examples.from_loader import examples_of
from gencallbacks._loaders.spec import read_loader
from tests.support.training import blobs, loader, measure, runs_of, seeded


class Augmented(Dataset):
    def __init__(self, noise=lambda: torch.randn(8)):
        self.plain, self.noise = blobs(), noise

    def __len__(self):
        return len(self.plain)

    def __getitem__(self, index):
        x, y = self.plain[index]
        return x + self.noise(), y


def inputs(dataset, plain=None, **options):
    examples, notes = examples_of(read_loader(DataLoader(dataset, 16, **options)), plain)
    return torch.cat([batch.data[0] for batch in examples.batches()]), notes


def test_all_runs_are_scored_on_one_draw_and_the_report_says_so():
    callback = measure(seeded(lr=0.0), DataLoader(Augmented(), 16, shuffle=True), twins=0, checkpoints=0)
    first, *others = runs_of(callback.out)
    assert all(np.array_equal(first.final["score"], other.final["score"]) for other in others)
    assert any("`unaugmented_dataset`" in note for note in callback.report.notes)


@pytest.mark.slow
def test_the_unaugmented_dataset_is_scored_and_the_augmented_one_is_trained_on():
    def scores(dataset, lr, **options):
        return runs_of(
            measure(seeded(lr=lr), DataLoader(dataset, 16, shuffle=True), twins=0, checkpoints=0, **options).out
        )[0].final["score"]

    assert np.array_equal(scores(Augmented(), 0.0, unaugmented_dataset=blobs()), scores(blobs(), 0.0))
    assert not np.array_equal(scores(Augmented(), 0.1, unaugmented_dataset=blobs()), scores(blobs(), 0.1))


def test_the_unaugmented_dataset_may_be_the_one_before_the_split():
    found, notes = inputs(Subset(Augmented(), [5, 3, 60]), blobs())
    assert torch.equal(found, blobs().tensors[0][[5, 3, 60]])
    assert notes == []


@pytest.mark.parametrize(
    ("plain", "message"),
    [
        (blobs(63), "63 examples and the training set has 64"),
        (TensorDataset(*(tensor.flip(0) for tensor in blobs().tensors)), "another label"),
        (Augmented(), "random transforms"),
        (loader(), "not a DataLoader"),
    ],
)
def test_a_wrong_unaugmented_dataset_is_refused(plain, message):
    with pytest.raises(ValueError, match=message):
        inputs(Augmented(), plain)


def test_randomness_that_cannot_be_seeded_asks_for_the_plain_data():
    unseedable = Augmented(lambda: np.random.default_rng().random())
    with pytest.raises(ValueError, match="`unaugmented_dataset`"):
        inputs(unseedable)
    assert torch.equal(inputs(unseedable, blobs())[0], blobs().tensors[0])


def test_a_random_collate_fn_is_not_used_for_scoring():
    def noisy(items):
        x, y = default_collate(items)
        return x + torch.randn_like(x), y

    found, notes = inputs(blobs(), collate_fn=noisy)
    assert torch.equal(found, blobs().tensors[0])
    assert "collate_fn" in notes[0]


def test_a_collate_function_is_tried_on_copies_of_the_examples_and_not_of_the_whole_dataset():
    dataset, held = blobs(512), []
    before = dataset.tensors[0].clone()

    def collate(items):
        held.extend(x.zero_().untyped_storage().nbytes() for x, _ in items)
        return default_collate(items)

    examples_of(read_loader(DataLoader(dataset, 16, collate_fn=collate)))
    assert set(held) == {before[0].nbytes}
    assert torch.equal(dataset.tensors[0], before)
