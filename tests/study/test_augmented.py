"""Augmented data is scored as the held-out data is, with no argument. Where that cannot be done there is no gap."""

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Subset

from tests.support.training import blobs, error_rate, measure, seeded


def noisy(x):
    return x + 2 * torch.randn_like(x)


class Transformed(Dataset):
    def __init__(self, plain, transform=None):
        self.plain, self.transform = plain, transform

    def __len__(self):
        return len(self.plain)

    def __getitem__(self, index):
        x, y = self.plain[index]
        return self.transform(x) if self.transform else x, y


class Flagged(Transformed):
    def __init__(self, plain, train):
        self.plain, self.train = plain, train

    def __getitem__(self, index):
        x, y = self.plain[index]
        return noisy(x) if self.train else x, y


class Always(Dataset):
    def __init__(self):
        self.x, self.y = blobs().tensors

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return noisy(self.x[index]), self.y[index]


class Split(Dataset):
    """Its flag chooses the examples too, so the held-out set's flag would give other ones."""

    def __init__(self, train):
        self.train = train

    def __len__(self):
        return 64

    def __getitem__(self, index):
        x, y = blobs(seed=0 if self.train else 1)[index]
        return noisy(x) if self.train else x, y


def study(train, heldout, **options):
    module = seeded()
    return module, measure(module, DataLoader(train, 16, shuffle=True), DataLoader(heldout, 16), **options).report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("train", "heldout", "runs"),
    [
        (Transformed(blobs(), noisy), Transformed(blobs(seed=1)), 4),
        (Subset(Transformed(blobs(), noisy), range(64)), Transformed(blobs(seed=1), torch.clone), 0),
        (Transformed(blobs(), noisy), blobs(seed=1), 0),
        (Flagged(blobs(), True), Flagged(blobs(seed=1), False), 0),
    ],
    ids=["transform", "subset", "wrapper", "flag"],
)
def test_both_sides_are_scored_plain(train, heldout, runs):
    module, report = study(train, heldout, runs=runs)
    found = report.model.gap
    assert (found.train_loss, found.heldout_loss) == pytest.approx([error_rate(module, blobs(seed=s)) for s in (0, 1)])
    if runs:
        assert report.gap == study(train, heldout, unaugmented_dataset=blobs(), out="given")[1].gap


@pytest.mark.slow
@pytest.mark.parametrize(("train", "heldout"), [(Always(), blobs(seed=1)), (Split(True), Split(False))])
def test_without_a_way_to_the_plain_examples_the_model_has_no_gap(train, heldout):
    module, report = study(train, heldout, runs=0)
    assert (report.model.gap.value, report.model_gap.value) == (None, None)
    assert "`unaugmented_dataset`" in report.model.gap.note
    assert report.model.certificate.value > error_rate(module, blobs(seed=1))
