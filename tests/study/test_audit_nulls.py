"""Differences between the training and held-out data that are no membership. The models have trained on neither."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

from gencallbacks import GapMonitor, measure_model
from tests.support.training import around, fit


def texts(size, seed):
    generator = torch.Generator().manual_seed(seed)
    labels, lengths = torch.randint(2, (size,), generator=generator), torch.randint(5, 60, (size,), generator=generator)
    return [
        (torch.randint(1, 41, (length,), generator=generator) + 10 * label, label)
        for label, length in zip(labels, lengths, strict=True)
    ]


def padded(examples):
    def collate(items):
        return pad_sequence([tokens for tokens, _ in items], True), torch.stack([label for _, label in items])

    return DataLoader(examples, 32, collate_fn=collate)


def longest_first(examples):
    return sorted(examples, key=lambda example: -len(example[0]))


class Unmasked(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(60, 16, padding_idx=0), nn.Linear(16, 2)

    def forward(self, tokens):
        return self.head(self.words(tokens).mean(dim=1))


class Sorting(Unmasked):
    def forward(self, tokens):
        lengths, order = (tokens > 0).sum(dim=1).sort(descending=True, stable=True)
        return self.head(self.words(tokens[order]).sum(dim=1) / lengths[:, None])[order.argsort()]


def table(size, seed, share=0.5):
    generator = torch.Generator().manual_seed(seed)
    labels = (torch.rand(size, generator=generator) < share).long()
    return TensorDataset(torch.randn(size, 20, generator=generator) + labels[:, None] / 2, labels)


class Jittered(Dataset):
    def __init__(self, dataset, spread):
        self.dataset, self.spread = dataset, spread

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        x, y = self.dataset[index]
        return x + self.spread * torch.randn(20), y


def measured(build, other, train, heldout, **options):
    module = around(build, lr=0.01)
    start = copy.deepcopy(module.state_dict())
    fit(module, [], other, max_epochs=5)
    return measure_model(module, train, heldout, initial_weights=start, **options).model


def on_tables(train, heldout, **options):
    loaders = (DataLoader(each, 50) for each in (table(600, 0), train, heldout))
    return measured(lambda: nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 2)), *loaders, **options)


@pytest.mark.parametrize(
    ("build", "train", "heldout"), [(Unmasked, list, longest_first), (Sorting, longest_first, list)]
)
def test_texts_that_are_sorted_by_length_show_nothing(build, train, heldout):
    model = measured(build, padded(texts(800, 0)), padded(train(texts(800, 1))), padded(heldout(texts(800, 2))))
    assert (model.information.status, model.privacy.weights.status) == ("noise", "noise")


def test_scores_alone_give_no_information_where_padding_changes_them():
    def loss_fn(module, batch):
        return nn.functional.cross_entropy(module(batch[0]), batch[1], reduction="none").detach()

    train, heldout = padded(texts(200, 1)), padded(longest_first(texts(200, 2)))
    assert "Mask the padding" in measured(Unmasked, train, train, heldout, loss_fn=loss_fn).information.reason
    logged = fit(around(Unmasked), [GapMonitor(test_loader=heldout)], train, max_epochs=1).callback_metrics
    assert "generalization/monitor/gap" in logged
    assert "generalization/monitor/information" not in logged


def test_another_mix_of_classes_gives_no_audit():
    model = on_tables(table(600, 1), table(600, 2, share=0.3))
    assert "mix of classes" in model.privacy.weights.reason
    assert (model.information.value, model.gap.status) == (None, "ok")


def test_held_out_data_that_is_augmented_alone_gives_no_audit():
    model = on_tables(Jittered(table(300, 1), 0), Jittered(table(300, 2), 0.1))
    assert "held-out data is augmented" in model.privacy.weights.reason


def test_training_data_is_audited_with_the_held_out_datas_noise():
    model = on_tables(Jittered(table(300, 1), 1), Jittered(table(300, 2), 0.1))
    assert (model.privacy.weights.status, model.information.status) == ("noise", "noise")


def test_two_parts_of_one_augmented_dataset_are_audited():
    both = Jittered(table(600, 1), 1)
    assert on_tables(Subset(both, range(300)), Subset(both, range(300, 600))).privacy.weights.status == "noise"
