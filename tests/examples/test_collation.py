"""Each score belongs to its example, however the loader fetches and collates."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, Subset, default_collate

from gencallbacks import SetupError
from tests.support.scoring import WithLoss, X, Y, margins, scored
from tests.support.training import blobs, measure, runs_of, seeded


def sequences(lengths):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(length, 8, generator=generator), index % 3) for index, length in enumerate(lengths)]


def padded(items):
    return [pad_sequence([x for x, _ in items], batch_first=True), torch.tensor([y for _, y in items])]


def summed(m, x, y):
    return F.cross_entropy(m(x.sum(1)), y)


ORDERS = {
    "kept": list,
    "longest first": lambda items: sorted(items, key=lambda item: -len(item[0])),
    "ties reversed": lambda items: sorted(items, key=lambda item: len(item[0]))[::-1],
    "by label": lambda items: sorted(items, key=lambda item: item[1]),
    "by value": lambda items: sorted(items, key=lambda item: float(item[0].sum())),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("lengths", [[3 + i % 5 for i in range(26)], [6] * 17 + [2] + [6] * 8], ids=["mixed", "cut"])
def test_a_collate_fn_may_put_its_examples_in_any_order(order, lengths):
    module, data = seeded(WithLoss, summed), sequences(lengths)
    found = scored(module, data, lambda items: padded(ORDERS[order](items)))[1]
    x, y = padded(data)
    assert found["score"] == pytest.approx(margins(module(x.sum(1)), y), abs=1e-5)
    assert found["notes"] == ""


@pytest.mark.slow
def test_a_study_is_the_same_with_a_sorting_collate_fn_even_from_a_head_of_zeros():
    def first_run(order):
        module = seeded(WithLoss, summed)
        nn.init.zeros_(module.net[2].weight)
        train = DataLoader(sequences([3 + i % 5 for i in range(64)]), 16, True, collate_fn=lambda b: padded(order(b)))
        return runs_of(measure(module, train).out)[0].final

    plain, ordered = first_run(list), first_run(ORDERS["longest first"])
    for name in ("score", "probabilities", "projection", "witnesses/net.0", "witnesses/net.2"):
        assert ordered[name] == pytest.approx(plain[name], rel=1e-3, abs=1e-3), name


def test_a_loss_that_reads_the_padding_is_scored_in_batches_of_the_trainings_size_with_a_note():
    module, data = seeded(WithLoss, lambda m, x, y: F.cross_entropy(m(x.mean(1)), y)), sequences(range(1, 17))
    found = scored(module, data, padded)[1]
    expected = [margins(module(x.mean(1)), y) for x, y in (padded(data[:8]), padded(data[8:]))]
    assert found["score"] == pytest.approx(np.concatenate(expected), abs=1e-5)
    assert "padding" in found["notes"]


def test_padding_does_not_excuse_a_loss_that_compares_examples():
    module = seeded(WithLoss, lambda m, x, y: F.cross_entropy(m(x.sum(1) - x.sum(1).mean(0)), y))
    with pytest.raises(SetupError, match="other examples in its batch"):
        scored(module, sequences(range(1, 17)), padded)


class WholeBatches(Dataset):
    def __len__(self):
        return 64

    def __getitems__(self, rows):
        return list(blobs()[rows])


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: Subset(data, range(64))], ids=["bare", "subset"])
def test_a_dataset_that_gives_whole_batches_has_the_figures_of_a_plain_one(wrap):
    whole = measure(train=DataLoader(wrap(WholeBatches()), 16, True, collate_fn=lambda batch: batch)).report
    plain = measure(train=DataLoader(blobs(), 16, True)).report
    assert (whole.gap, whole.layers) == (plain.gap, plain.layers)


@pytest.mark.slow
def test_masked_language_modelling_scores_every_run_on_the_same_masks():
    # They take seconds to import.
    from tokenizers import Tokenizer, models
    from transformers import DataCollatorForLanguageModeling, PreTrainedTokenizerFast

    words = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[MASK]", *"abcdefghi"])}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel(words, "[UNK]")), pad_token="[PAD]", mask_token="[MASK]"
    )
    torch.manual_seed(0)
    module = WithLoss(lambda m, b: F.cross_entropy(m(b["input_ids"]).transpose(1, 2), b["labels"]))
    module.net, module.lr = nn.Embedding.from_pretrained(torch.zeros(12, 12), freeze=False), 0.0
    texts = [{"input_ids": torch.randint(3, 12, (4 + index % 5,)).tolist()} for index in range(128)]
    train = DataLoader(texts[64:], 16, True, collate_fn=DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.2))
    callback = measure(module, train, test_loader=DataLoader(texts[:64], 16, collate_fn=train.collate_fn), twins=0)
    first, *others = (run.final["loss"] for run in runs_of(callback.out))
    # A uniform guess costs log 12 at each masked token. Some of these short texts have none.
    assert np.unique(first.round(4)) == pytest.approx([0, np.log(12)], abs=1e-4)
    assert all(np.array_equal(first, other) for other in others)
    assert callback.report.model_gap.train_loss == pytest.approx(np.log(12))
    assert any("one fixed draw" in note for note in callback.report.notes)


def test_a_collate_fn_that_keeps_order_gives_the_default_scores():
    module = seeded()
    assert np.array_equal(scored(module, collate=lambda b: default_collate(b))[1]["score"], scored(module)[1]["score"])
    assert scored(module)[1]["score"] == pytest.approx(margins(module(X), Y), abs=1e-5)
