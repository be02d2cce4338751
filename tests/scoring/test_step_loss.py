"""The mean of the examples' losses is the loss of the user's own step."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gencallbacks import SetupError
from gencallbacks._scoring.reductions import Reductions
from tests.support.scoring import WithLoss, X, Y, margins, scored
from tests.support.training import Net, around, blobs, loader, measure, seeded

BATCH = TensorDataset(X[:8], Y[:8])
CLASS_WEIGHTS = torch.tensor([1.0, 5.0, 0.2])
MEANS = [
    lambda z, t: F.mse_loss(z, t),
    lambda z, t: (z - t).abs().mean(),
    lambda z, t: F.huber_loss(z, t, reduction="sum") / len(z),
    lambda z, t: F.kl_div(z.log_softmax(1), t, reduction="batchmean"),
    lambda z, t: ((z - t).square().sum(1) * (t @ CLASS_WEIGHTS)).mean(),
    lambda z, t: torch.mean(z.sigmoid() * t, dim=1).sum() / len(z),
]
SUMS = [
    lambda z, t: F.l1_loss(z, t, reduction="sum"),
    lambda z, t: (z.tanh() * t * CLASS_WEIGHTS).sum(),
    lambda z, t: len(z) * F.binary_cross_entropy_with_logits(z, t),
]
PENALTIES = [
    lambda m: 0.0,
    lambda m: 0.1 * sum(weight.square().sum() for weight in m.parameters()),
    lambda m: 0.3 * m.net[0].weight.norm(),
    lambda m: m.net[2].weight.abs().mean(),
]
FACTORS = st.sampled_from([1.0, -1.0, 0.5, 0.01, 7.0])


def squared(m, x, y):
    return (m(x) - F.one_hot(y, 3)).square().mean(1)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    terms=st.dictionaries(st.integers(0, len(MEANS + SUMS) - 1), FACTORS, min_size=1, max_size=4),
    constant=st.sampled_from([0.0, 1.0, -0.25, 30.0]),
    penalty=st.sampled_from(PENALTIES),
    overall=FACTORS,
)
def test_any_mix_of_means_sums_constants_and_weights_gives_the_steps_loss(terms, constant, penalty, overall):
    def loss(m, x, y):
        parts = [factor * (MEANS + SUMS)[term](m(x), F.one_hot(y, 3).float()) for term, factor in terms.items()]
        return overall * (sum(parts) + constant + penalty(m))

    module = seeded(WithLoss, loss)
    scorer, found = scored(module, BATCH)
    with torch.no_grad():
        expected = float(loss(module, *BATCH.tensors) - overall * penalty(module))
    only_sums = min(terms) >= len(MEANS)
    assert isinstance(scorer, Reductions)
    assert found["loss"].mean() * (len(BATCH) if only_sums else 1) == pytest.approx(expected, rel=1e-3, abs=1e-4)
    assert ("sums its loss" in found["notes"]) == only_sums
    assert ("penalty is left out" in found["notes"]) == (penalty is not PENALTIES[0])
    assert "pooled" not in found["notes"]


@pytest.mark.parametrize(
    "loss",
    [
        lambda m, x, y: 1 - 2 * (m(x).sigmoid() * F.one_hot(y, 3)).sum() / (m(x).sigmoid().square().sum() + y.sum()),
        lambda m, x, y: squared(m, x, y).mean().sqrt(),
        lambda m, x, y: (squared(m, x, y) * CLASS_WEIGHTS[y]).sum() / CLASS_WEIGHTS[y].sum(),
        lambda m, x, y: F.cross_entropy(torch.stack([m(x), m(-x)], 2), torch.stack([y, y], 1), CLASS_WEIGHTS),
    ],
    ids=["dice", "rmse", "weighted mean", "class weights on pixels"],
)
def test_a_pooled_loss_is_each_examples_loss_in_a_batch_of_its_own_with_a_note(loss):
    module = seeded(WithLoss, loss)
    found = scored(module)[1]
    with torch.no_grad():
        assert found["loss"] == pytest.approx([float(loss(module, X[[i]], Y[[i]])) for i in range(len(X))], abs=1e-5)
    assert "pooled over the batch" in found["notes"]


def test_a_loss_that_no_batch_of_one_has_is_refused_as_pooled():
    with pytest.raises(SetupError, match="pooled over the batch") as refusal:
        scored(WithLoss(lambda m, x, y: 1 - (m(x).sigmoid()[:, 0] @ y.float() + 1) / (m(x).sigmoid().sum() + 1)))
    assert "contrastive" not in str(refusal.value)


def test_batch_statistics_in_eval_mode_are_named_as_the_cause():
    module = around(lambda: nn.Sequential(nn.Linear(8, 3), nn.BatchNorm1d(3, track_running_stats=False)))
    with pytest.raises(SetupError, match=r"net\.1 normalises"):
        scored(module)


def test_a_loss_that_exists_only_in_train_mode_is_refused_with_that_cause():
    module = WithLoss(lambda m, x, y: sum(({"box": squared(m, x, y).mean()} if m.training else [x]).values()))
    with pytest.raises(SetupError, match="only in train mode"):
        scored(module)


@pytest.mark.slow
def test_weights_that_change_during_training_are_read_from_the_trained_model():
    def loss(m, x, y):
        return squared(m, x, y).mean() * torch.exp(-m.spread) + m.current_epoch * m(x).abs().mean()

    module = seeded(WithLoss, loss)
    module.spread = nn.Parameter(torch.zeros(()))
    report = measure(module, loader(), loss_range=(0, 100), test_loader=loader(seed=1)).report
    with torch.no_grad():
        assert report.model_gap.train_loss == pytest.approx(float(loss(module, *blobs().tensors)), rel=1e-4)


class Manual(Net):
    validation_step = WithLoss.validation_step

    def __init__(self, step):
        super().__init__()
        self.automatic_optimization, self.step = False, step

    def training_step(self, batch, batch_idx):
        return self.step(self, lambda: squared(self, *batch).mean(), self.optimizers())


def sam_by_closure(m, loss, optimizer):
    def closure():
        m.manual_backward(value := loss())
        return value

    closure()
    optimizer.step(closure=closure)
    optimizer.zero_grad()


def sam_by_hand(m, loss, optimizer):
    m.manual_backward(loss())
    with torch.no_grad():
        norm = torch.stack([weight.grad.norm() for weight in m.parameters()]).norm()
        moves = [(weight, 0.05 * weight.grad / norm) for weight in m.parameters()]
        for weight, move in moves:
            weight.add_(move)
    optimizer.zero_grad()
    loss().backward()
    with torch.no_grad():
        for weight, move in moves:
            weight.sub_(move)
    optimizer.step()
    optimizer.zero_grad()


def accumulating(m, loss, optimizer):
    m.manual_backward((value := loss()) / 4)
    optimizer.step()
    optimizer.zero_grad()
    return value


@pytest.mark.slow
@pytest.mark.parametrize("step", [sam_by_closure, sam_by_hand, accumulating])
def test_manual_optimisation_has_the_loss_once(step):
    module = seeded(Manual, step)
    report = measure(module, loss_range=(0, 100), test_loader=loader(seed=1)).report
    with torch.no_grad():
        assert report.model_gap.train_loss == pytest.approx(float(squared(module, *blobs().tensors).mean()), rel=1e-4)
    assert report.transport.lower.value is not None


def forces(m, x, y):
    x = x.clone().requires_grad_()
    return (torch.autograd.grad(m(x).tanh().sum(), x, create_graph=True)[0] - x.sin()).square().mean(1)


@pytest.mark.parametrize("loss_fn", [None, lambda m, batch: forces(m, *batch)], ids=["step", "loss_fn"])
def test_a_loss_may_differentiate_by_its_input(loss_fn):
    module = seeded(WithLoss, lambda m, x, y: forces(m, x, y).mean())
    found = scored(module, loss_fn=loss_fn)[1]
    assert found["loss"] == pytest.approx(forces(module, X, Y).detach().numpy(), abs=1e-6)


def test_adversarial_training_is_scored_on_the_plain_inputs_of_its_validation_step():
    class Adversarial(Net):
        def training_step(self, batch, batch_idx):
            x = batch[0].requires_grad_()
            (slope,) = torch.autograd.grad(F.cross_entropy(self(x), batch[1]), x)
            return F.cross_entropy(self(x.detach() + slope.sign()), batch[1])

    module = seeded(Adversarial)
    assert scored(module)[1]["score"] == pytest.approx(margins(module(X), Y), abs=1e-5)


@pytest.mark.parametrize("validates", [True, False])
def test_a_margin_in_the_training_loss_is_not_part_of_the_error_or_is_noted(validates):
    class WithMargin(Net if validates else WithLoss):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch[0]) - F.one_hot(batch[1], 3), batch[1])

    module = seeded(WithMargin) if validates else seeded(WithMargin, None)
    found = scored(module)[1]
    assert ("predict other classes than `forward`" in found["notes"]) != validates
    assert found["score"] == pytest.approx(np.array(margins(module(X), Y)) - (not validates), abs=1e-5)


def test_a_step_may_take_its_batch_from_an_iterator():
    class Fetches(WithLoss):
        def training_step(self, dataloader_iter):
            (x, y), *_ = next(dataloader_iter)
            return F.cross_entropy(self(x), y)

    module = seeded(Fetches, None)
    assert scored(module)[1]["score"] == pytest.approx(margins(module(X), Y), abs=1e-5)


def test_ignored_labels_are_marked_and_the_others_scored():
    module, labelled = seeded(), np.arange(len(Y)) % 4 == 3
    scorer, found = scored(module, TensorDataset(X, Y.masked_fill(torch.tensor(~labelled), -100)))
    assert scorer.classification
    assert np.array_equal(found["labelled"], labelled)
    assert found["score"] == pytest.approx(margins(module(X), Y) * labelled, abs=1e-5)


@pytest.mark.slow
def test_a_loss_far_outside_the_studys_range_is_not_clipped_for_the_users_model():
    module, (x, y) = seeded(WithLoss, lambda m, x, y: squared(m, x, y).mean() + 1), blobs(seed=1).tensors
    report = measure(module, test_loader=DataLoader(TensorDataset(30 * x, y), 16)).report
    with torch.no_grad():
        assert report.model_gap.heldout_loss == pytest.approx(float(squared(module, 30 * x, y).mean() + 1), rel=1e-4)
