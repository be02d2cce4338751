"""One loss per example from any module, or a refusal."""

from dataclasses import dataclass

import lightning.pytorch as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, default_collate

from gencallbacks._scoring.reductions import Reductions
from gencallbacks._scoring.scorers import OneByOne
from tests.support.scoring import WithLoss, X, Y, margins, scored
from tests.support.training import Net, loader, measure, seeded

HOT = F.one_hot(Y, 3).float()
WEIGHTS = torch.tensor([1.0, 5.0, 0.2])


def penalty(module):
    return 0.1 * sum(weight.square().sum() for weight in module.parameters())


@pytest.mark.parametrize(
    "loss",
    [
        lambda m, x, y: F.cross_entropy(m(x), y),
        lambda m, x, y: {"loss": nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1)(m(x), y) + penalty(m)},
        lambda m, x, y: F.nll_loss(m(x).log_softmax(1), target=y),
        lambda m, x, y: F.cross_entropy(m(x), F.one_hot(y, 3).float(), reduction="none").mean(),
        lambda m, x, y: F.cross_entropy(m(x), y) + 0.3 * F.cross_entropy(m(x).flip(1), y),
        lambda m, x, y: 0.3 * F.cross_entropy(m(x).flip(1), y) + F.cross_entropy(m(x), y),
        lambda m, x, y: F.cross_entropy(m(x), (9 * x[:, :3]).softmax(1)) + F.cross_entropy(m(x), y),
        lambda m, x, y: F.cross_entropy(m(F.dropout(x, 0.5)), y),
        lambda m, x, y: F.cross_entropy(m(x.mul_(2) / 2), y),
    ],
    ids=[
        "plain",
        "weights and penalty",
        "nll",
        "one-hot",
        "auxiliary head",
        "auxiliary head first",
        "distillation",
        "bare dropout",
        "in place",
    ],
)
def test_a_classifier_is_scored_by_its_margin_and_its_error(loss):
    module = seeded(WithLoss, loss)
    scorer, found = scored(module)
    assert scorer.classification
    assert found["score"] == pytest.approx(margins(module(X), Y), abs=1e-5)
    assert np.array_equal(found["loss"], module(X).argmax(1) != Y)


@pytest.mark.parametrize(
    "loss",
    [
        lambda m, x, y: F.binary_cross_entropy_with_logits(m(x)[:, :1].squeeze(), (y > 0).float()),
        lambda m, x, y: F.binary_cross_entropy(m(x)[:, :1].sigmoid(), (y > 0).float()[:, None]),
    ],
)
def test_a_binary_classifier_is_scored_by_its_signed_logit(loss):
    module = seeded(WithLoss, loss)
    expected = (module(X)[:, 0] * torch.where(Y > 0, 1, -1)).detach().numpy()
    found = scored(module)[1]
    assert found["score"] == pytest.approx(expected, abs=1e-5)
    assert np.array_equal(found["loss"], expected < 0)


def squares(m, x, y):
    return (m(x) - F.one_hot(y, 3)).square()


@pytest.mark.parametrize(
    ("loss", "expected", "route"),
    [
        (lambda m, x, y: F.mse_loss(m(x), F.one_hot(y, 3).float()), lambda m: squares(m, X, Y).mean(1), Reductions),
        (
            lambda m, x, y: F.binary_cross_entropy_with_logits(m(x), F.one_hot(y, 3).float()),
            lambda m: F.binary_cross_entropy_with_logits(m(X), HOT, reduction="none").mean(1),
            Reductions,
        ),
        (lambda m, x, y: squares(m, x, y).mean() + penalty(m), lambda m: squares(m, X, Y).mean(1), Reductions),
        (lambda m, x, y: squares(m, x, y).sum() / len(x), lambda m: squares(m, X, Y).sum(1), Reductions),
        (lambda m, x, y: squares(m, x, y).sum(), lambda m: squares(m, X, Y).sum(1), Reductions),
        (
            lambda m, x, y: 2 * squares(m, x, y).mean() - torch.mean(m(x)[:, 0]),
            lambda m: 2 * squares(m, X, Y).mean(1) - m(X)[:, 0],
            Reductions,
        ),
        (lambda m, x, y: squares(m, x, y).mean().sqrt(), lambda m: squares(m, X, Y).mean(1).sqrt(), OneByOne),
        (lambda m, x, y: m(x)[:, :1].squeeze() @ torch.ones(len(x)), lambda m: m(X)[:, 0], OneByOne),
        (
            lambda m, x, y: (squares(m, x, y).sum(1) * WEIGHTS[y]).sum() / WEIGHTS[y].sum(),
            lambda m: squares(m, X, Y).sum(1),
            OneByOne,
        ),
    ],
    ids=["mse", "multi-label", "penalty", "sum over size", "sum", "two terms", "rmse", "dot product", "weighted mean"],
)
def test_other_losses_are_read_per_example(loss, expected, route):
    module = seeded(WithLoss, loss)
    scorer, found = scored(module)
    assert isinstance(scorer, route)
    assert found["loss"] == pytest.approx(expected(module).detach().numpy(), abs=1e-5)
    assert np.array_equal(found["score"], -found["loss"])


class LanguageModel(L.LightningModule):
    def __init__(self):
        # It takes seconds to import, and only two tests need it.
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        self.gpt = GPT2LMHeadModel(
            GPT2Config(vocab_size=12, n_positions=16, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
        )

    def training_step(self, batch, batch_idx):
        return self.gpt(**batch).loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


def padded(texts):
    ids = nn.utils.rnn.pad_sequence(texts, batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def texts(count):
    return [torch.randint(1, 12, (3 + index % 7,)) for index in range(count)]


@pytest.mark.slow
def test_a_language_model_is_scored_by_each_texts_mean_token_loss():
    module, corpus = seeded(LanguageModel).eval(), texts(20)
    alone = [float(module.training_step(padded([text]), 0).detach()) for text in corpus]
    scorer, found = scored(module, corpus, padded)
    assert isinstance(scorer, Reductions)
    assert found["loss"] == pytest.approx(alone, abs=1e-5)


@pytest.mark.slow
def test_a_language_model_gets_a_whole_report():
    report = measure(
        seeded(LanguageModel), DataLoader(texts(320), 80, True, collate_fn=padded), trainer={"max_epochs": 12}
    ).report
    assert [layer.name.removeprefix("gpt.transformer.") for layer in report.layers] == ["wte", "wpe", "h.0", "h.1"]
    assert report.gap.low > 0
    assert report.information.status == "ok"
    assert None not in [report.contraction.eta.value, *(layer.eta.value for layer in report.layers)]


@dataclass
class Pair:
    x: torch.Tensor
    y: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "loss"),
    [
        (lambda x, y: {"x": x, "y": y, "name": ["text"] * len(x)}, lambda m, b: F.cross_entropy(m(b["x"]), b["y"])),
        (Pair, lambda m, b: F.cross_entropy(m(b.x), b.y)),
    ],
)
@pytest.mark.slow
def test_dict_and_dataclass_batches_give_the_same_figures_as_tuples(pack, loss):
    ours = measure(seeded(WithLoss, loss), loader(collate_fn=lambda items: pack(*default_collate(items)))).report
    assert ours.layers == measure().report.layers


def simclr(m, x, y):
    views = F.normalize(m(torch.cat([x, x.roll(1, 1)])), dim=1)
    similarity = (views @ views.T / 0.5).fill_diagonal_(-1e9)
    return F.cross_entropy(similarity, torch.arange(2 * len(x)).roll(len(x)))


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (simclr, "other examples in its batch"),
        (
            lambda m, x, y: F.cross_entropy(m(x) @ m(x.roll(1, 1)).T, torch.arange(len(x))),
            "other examples in its batch",
        ),
        (lambda m, x, y: torch.cdist(m(x), m(x)).mean(), "other examples in its batch"),
        (lambda m, x, y: F.cross_entropy(m(x - x.mean(0)), y), "other examples in its batch"),
        (lambda m, x, y: squares(m, x - x.mean(0), y).mean(), "other examples in its batch"),
    ],
    ids=["simclr", "clip", "pairwise", "batch statistics", "batch statistics by hand"],
)
def test_a_loss_that_is_not_one_examples_own_is_refused_before_training(loss, reason):
    module = seeded(WithLoss, loss)
    with pytest.raises(ValueError, match=f"{reason}.*`loss_fn"):
        measure(module)
    assert module.trainer.global_step == 0


def test_a_step_that_mixes_its_batch_is_scored_by_the_validation_step():
    class Mixup(Net):
        def training_step(self, batch, batch_idx):
            (x, y), share = batch, torch.rand(())
            logits = self(share * x + (1 - share) * x.flip(0))
            return share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, y.flip(0))

    module = seeded(Mixup)
    assert scored(module)[1]["score"] == pytest.approx(margins(module(X), Y), abs=1e-5)


@pytest.mark.parametrize(
    ("loss_fn", "reason"),
    [
        (lambda m, b: F.cross_entropy(m(b[0]), b[1]), 'reduction="none"'),
        (lambda m, b: m(b[0])[:, 0].cumsum(0), "other examples"),
    ],
)
def test_a_loss_fn_is_tested_too(loss_fn, reason):
    with pytest.raises(ValueError, match=reason):
        scored(Net(), loss_fn=loss_fn)


def test_a_fault_that_only_trained_weights_show_gives_no_figures():
    module = seeded(WithLoss, lambda m, x, y: F.cross_entropy(m(x - (m.current_epoch > 1) * x.mean(0)), y))
    with pytest.raises(ValueError, match="trained model has no loss per example"):
        measure(module)


def test_evaluating_gives_each_submodule_its_own_mode_back():
    module = Net()
    module.net[0].eval()
    scored(module)
    assert [part.training for part in module.modules()] == [True, True, False, True, True]
    assert "log" not in vars(module)
