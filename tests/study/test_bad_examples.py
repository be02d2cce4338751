"""Examples without a label are left out of the means, and one without a loss is named."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from gencallbacks import SetupError
from gencallbacks._study import preflight
from tests.support.scoring import WithLoss
from tests.support.training import blobs, error_rate, loader, measure, seeded


@pytest.mark.slow
def test_losses_are_means_over_the_labelled_examples():
    (x, y), labelled = blobs(128).tensors, torch.arange(128) % 2 == 0
    train, module = DataLoader(TensorDataset(x, y.masked_fill(~labelled, -100)), 32, shuffle=True), seeded(lr=0.0)
    report = measure(module, train, test_loader=loader(seed=1), runs=14, twins=0).report
    error = error_rate(module, TensorDataset(x[labelled], y[labelled]))
    assert (report.heldout_loss.value, report.model_gap.train_loss) == pytest.approx((error, error))
    assert report.loss_range == [0, 1]
    assert all((example.loss_with is None) == (example.index % 2 == 1) for example in report.examples)
    assert any("50% of the pool has no label" in note for note in report.notes)


def with_nan(size=64, index=37):
    x, y = blobs(size).tensors
    x[index, 2] = np.nan
    return DataLoader(TensorDataset(x, y), size, shuffle=True)


@pytest.mark.parametrize(
    "loss", [lambda m, x, y: F.cross_entropy(m(x), y), lambda m, x, y: F.mse_loss(m(x)[:, 0], y.float())]
)
def test_a_nan_in_the_data_is_named_before_training(loss):
    module = seeded(WithLoss, loss)
    with pytest.raises(SetupError, match="index 37 holds NaN"):
        measure(module, with_nan())
    assert module.trainer.global_step == 0


def test_a_nan_that_the_model_fills_in_is_no_fault():
    module = seeded(WithLoss, lambda m, x, y: F.cross_entropy(m(x.nan_to_num()), y))
    assert measure(module, with_nan()).report.runs == 4


def test_an_example_whose_loss_alone_is_nan_is_named():
    data, module = blobs(), seeded(WithLoss, lambda m, x, y: F.cross_entropy(m((x + 50).log()), y))
    data.tensors[0][11, 0] = -60
    with pytest.raises(SetupError, match="index 11 has a loss of NaN"):
        measure(module, DataLoader(data, 16))


def test_a_nan_that_the_first_search_misses_is_named_after_the_reference(in_workers):
    in_workers(preflight, "check_finite", lambda *arguments: None)
    with pytest.raises(SetupError, match="index 37 holds NaN"):
        measure(train=with_nan())
