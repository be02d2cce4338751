"""Losses that sample, pool or have long tails get their own figures."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.svm import SVC
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gencallbacks import measure_learner
from tests.support.training import Net, around, blobs, loader, measure, seeded

pytestmark = pytest.mark.slow


class Regression(Net):
    def __init__(self, loss=F.mse_loss):
        super().__init__(net=nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1)))
        self.loss = loss

    def training_step(self, batch, batch_idx):
        return self.loss(self(batch[0])[:, 0], batch[1].float())

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))


def squared_error(module, dataset):
    x, y = dataset.tensors
    return F.mse_loss(module(x)[:, 0], y.float()).item()


def test_a_loss_that_samples_is_scored_at_its_mean():
    def sampled(mean, target):
        return (mean + torch.randn_like(mean) - target).square().mean()

    report = measure(module := seeded(Regression, sampled), val=loader(2000, seed=1)).report
    assert report.model.gap.heldout_loss == pytest.approx(squared_error(module, blobs(2000, seed=1)) + 1, rel=0.07)
    assert report.runs == 4


def test_the_plain_loss_that_validation_only_logs_is_preferred_to_a_noisy_one():
    class Noisy(Regression):
        def training_step(self, batch, batch_idx):
            return super().training_step((batch[0] + torch.randn_like(batch[0]), batch[1]), batch_idx)

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", super().training_step(batch, batch_idx))

    report = measure(module := seeded(Noisy), val=loader(seed=1), runs=0).report
    assert report.model.gap.heldout_loss == pytest.approx(squared_error(module, blobs(seed=1)), rel=1e-5)


def test_a_step_that_asks_for_the_trainers_stage_gives_its_loss():
    class Staged(Regression):
        def training_step(self, batch, batch_idx):
            return None if self.trainer.state.stage in (None, "predict") else super().training_step(batch, batch_idx)

    report = measure(module := seeded(Staged), val=loader(seed=1), runs=0).report
    assert report.model.gap.heldout_loss == pytest.approx(squared_error(module, blobs(seed=1)), rel=1e-5)


def test_dice_with_empty_masks():
    class Segmenter(Net):
        def training_step(self, batch, batch_idx):
            p, mask = self(batch[0]).sigmoid(), batch[1]
            return (1 - 2 * (p * mask).sum() / (p.sum() + mask.sum())) * (mask.sum() > 0)

        validation_step = training_step

    masks = (seeded(torch.rand, 96, 1, 4, 4) < 0.4) * (torch.arange(96) % 2).view(-1, 1, 1, 1).float()
    data = TensorDataset(masks + torch.randn_like(masks), masks)
    train, heldout = DataLoader(TensorDataset(*data[:64]), 16, shuffle=True), DataLoader(TensorDataset(*data[64:]))
    report = measure(module := Segmenter(net=nn.Conv2d(1, 1, 1)), train, heldout).report
    direct = np.mean([module.training_step(batch, 0).item() for batch in heldout])
    assert report.model.gap.heldout_loss == pytest.approx(direct, rel=1e-5)


def test_an_embedding_that_shortens_its_rows_is_measured():
    tokens = seeded(torch.randint, 20, (64, 6))
    module = around(lambda: nn.Sequential(nn.Embedding(20, 4, max_norm=1.0), nn.Flatten(), nn.Linear(24, 2)))
    assert measure(module, DataLoader(TensorDataset(tokens, (tokens[:, 0] > 9).long()), 16, True)).report.runs == 4


def test_a_long_tail_is_not_clipped():
    x = blobs(256).tensors[0]
    data, module = TensorDataset(x, (2 * seeded(torch.randn, 256)).exp()), seeded(Regression)
    module.lr = 0.0
    report = measure(module, DataLoader(data, 64, shuffle=True), runs=16, twins=0).report
    assert report.heldout_loss.value == pytest.approx(squared_error(module, data), rel=1e-3)
    assert report.bounds["contraction"].loss.startswith("clipped")


def test_a_forecaster_that_validates_on_its_training_series_has_no_gap():
    class Forecaster(Regression):
        def training_step(self, batch, batch_idx):
            windows = batch[0][:, :-1].unfold(1, 9, 1).flatten(0, 1)
            windows = windows[torch.randint(len(windows), (64,))]
            return self.loss(self(windows[:, :8])[:, 0], windows[:, 8])

        def validation_step(self, batch, batch_idx):
            return self.loss(self(batch[0][:, -9:-1])[:, 0], batch[0][:, -1])

    series = TensorDataset(seeded(torch.randn, 40, 12))
    gap = measure(Forecaster(), DataLoader(series, 20, shuffle=True), DataLoader(series, 40), runs=0).report.model.gap
    assert gap.value is None
    assert "held-out examples are training examples" in gap.note


def test_a_precomputed_kernel_gives_the_figures_of_its_features():
    x, y = (each.double().numpy() for each in blobs().tensors)
    kernel, linear = (
        measure_learner(SVC(kernel=k), X, y, runs=4) for k, X in [("precomputed", x @ x.T), ("linear", x)]
    )
    assert kernel.gap == linear.gap
