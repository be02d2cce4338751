"""The weights that are measured are those with which the user evaluates."""

import copy
from contextlib import contextmanager

import lightning.pytorch as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from schedulefree import AdamWScheduleFree
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

from gencallbacks import GapMonitor, Study
from tests.support.training import Net, blobs, fit, loader, measure, runs_of, same_weights, seeded

pytestmark = pytest.mark.slow
DECAY = 0.9


class Regression(Net):
    def loss(self, net, batch):
        return F.mse_loss(net(batch[0]), F.one_hot(batch[1], 3).float())

    def training_step(self, batch, batch_idx):
        return self.loss(self.net, batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(self, batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.net.parameters(), lr=self.lr)


class Shadow(Regression):
    def __init__(self, frozen=True):
        super().__init__()
        self.ema = AveragedModel(self.net, multi_avg_fn=get_ema_multi_avg_fn(DECAY)).requires_grad_(not frozen)

    def forward(self, x):
        return self.ema(x)

    def on_train_batch_end(self, *args):
        self.ema.update_parameters(self.net)


class Average:
    """The same average as Shadow's, outside of any module."""

    weights = None

    def update(self, net):
        now = [weight.detach().clone() for weight in net.parameters()]
        self.weights = [old.lerp(new, 1 - DECAY) for old, new in zip(self.weights or now, now, strict=True)]

    def swap(self, net):
        for weight, average in zip(net.parameters(), self.weights or [], strict=False):
            weight.data, average.data = average.data, weight.data

    @contextmanager
    def swapped(self, net):
        self.swap(net)
        yield
        self.swap(net)


class SwapsInTheStep(Regression):
    def __init__(self):
        super().__init__()
        self.average = Average()

    def on_train_batch_end(self, *args):
        self.average.update(self.net)

    def validation_step(self, batch, batch_idx):
        with self.average.swapped(self.net):
            super().validation_step(batch, batch_idx)


class Swapper(L.Callback):
    def __init__(self):
        self.average = Average()

    def on_train_batch_end(self, trainer, module, *args):
        self.average.update(module.net)

    def on_validation_start(self, trainer, module):
        self.average.swap(module.net)

    on_validation_end = on_validation_start


class ScheduleFree(Regression):
    def configure_optimizers(self):
        return AdamWScheduleFree(self.parameters(), lr=self.lr)

    def on_train_epoch_start(self):
        self.optimizers().train()

    def on_validation_start(self):
        self.optimizers().eval()

    def on_validation_end(self):
        self.optimizers().train()


class EndsAsItsAverage(SwapsInTheStep):
    """The learner that all of the averaging ones are, written so that there is nothing to find."""

    validation_step = Regression.validation_step

    def on_train_end(self):
        self.average.swap(self.net)


AVERAGING = {
    "shadow": lambda: (seeded(Shadow), []),
    "shadow that is not frozen": lambda: (seeded(Shadow, frozen=False), []),
    "swap in the step": lambda: (seeded(SwapsInTheStep), []),
    "callback": lambda: (seeded(Regression), [Swapper()]),
}
ALL = {**AVERAGING, "schedule-free": lambda: (seeded(ScheduleFree), [])}


def study(module, others, **options):
    names = [type(each).__name__ for each in others]
    return measure(module, loader(), loader(seed=1, shuffle=False), others=others, copy_callbacks=names, **options)


@pytest.mark.parametrize("kind", ALL)
def test_the_users_model_has_the_loss_that_its_validation_logs_and_is_left_alone(kind):
    (module, others), (plain, plain_others), monitor = ALL[kind](), ALL[kind](), GapMonitor()
    logged = float(fit(plain, plain_others, loader(), loader(seed=1, shuffle=False)).callback_metrics["val_loss"])
    module, others = ALL[kind]()
    report = study(module, others, loss_range=(0, 100)).report
    assert report.model_gap.heldout_loss == pytest.approx(logged, rel=1e-4)
    assert any("measured" in note for note in report.notes)
    assert same_weights(module, plain)
    module, others = ALL[kind]()
    fit(module, [*others, monitor], loader(), loader(seed=1, shuffle=False))
    assert monitor.heldout_losses[-1] == pytest.approx(logged, rel=1e-4)
    assert same_weights(module, plain)


@pytest.mark.parametrize("kind", AVERAGING)
def test_runs_are_measured_as_if_they_ended_with_their_average(kind):
    found, expected = study(*AVERAGING[kind]()), study(seeded(EndsAsItsAverage), [])
    assert [layer.name for layer in found.report.layers] == ["net.0", "net.2"]
    for name in ("loss", "witnesses/net.0", "projection", "weights/net.0"):
        ours, theirs = (runs_of(each.out)[0].final[name] for each in (found, expected))
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-4), name
    assert found.report.transport.upper.value == pytest.approx(expected.report.transport.upper.value, rel=1e-3)


def test_a_shadows_checkpoint_is_what_a_shorter_training_ends_with():
    longer = study(seeded(Shadow), [], checkpoints=[2], trainer={"max_epochs": 3})
    shorter = study(seeded(Shadow), [])
    assert runs_of(longer.out)[0].by_epoch[2]["loss"] == pytest.approx(runs_of(shorter.out)[0].final["loss"], abs=1e-5)


def test_a_launchers_runs_are_measured_with_their_average_too():
    def losses(kind):
        launched = Study(kind.__name__, blobs(), runs=4, checkpoints=0, strict=True)
        for i in (1, 0):
            fit(seeded(kind), [launched.recorder(i)], DataLoader(launched.subset(i), 16))
        return runs_of(launched.out)[0].final["loss"]

    assert losses(Shadow) == pytest.approx(losses(EndsAsItsAverage), abs=1e-5)


def test_a_shadow_is_found_in_a_step_for_several_validation_loaders():
    class SeveralLoaders(Shadow):
        forward = L.LightningModule.forward

        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("val_loss", self.loss(self.ema, batch))

    module = seeded(SeveralLoaders)
    report = measure(module, loader(), [loader(seed=1), loader(seed=2)], runs=0).report
    assert report.model.gap.train_loss == pytest.approx(module.loss(module.ema, blobs().tensors).item(), rel=1e-4)


def test_a_network_that_only_computes_a_metric_is_no_shadow():
    class Judged(Regression):
        def __init__(self):
            super().__init__()
            self.auxiliary = nn.Linear(3, 3)
            self.judge = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1)).requires_grad_(False)

        def training_step(self, batch, batch_idx):
            return self.loss(nn.Sequential(self.net, self.auxiliary), batch)

        def validation_step(self, batch, batch_idx):
            self.log("verdict", self.judge(self(batch[0])).mean())

    module = seeded(Judged)
    report = study(module, [], loss_range=(0, 100)).report
    assert report.model_gap.train_loss == pytest.approx(module.training_step(blobs().tensors, 0).item(), rel=1e-4)
    assert not any("You evaluate" in note for note in report.notes)


def test_other_weights_that_match_no_trained_ones_are_named():
    class Exported(Regression):
        def __init__(self):
            super().__init__()
            self.small = nn.Linear(8, 3).requires_grad_(False)

        def forward(self, x):
            return self.small(x)

    assert any("such as small.weight" in note for note in study(seeded(Exported), []).report.notes)


def test_an_average_that_nothing_evaluates_is_no_layer():
    class Saved(Shadow):
        forward = Regression.forward

    report = study(copy.deepcopy(seeded(Saved)), []).report
    assert [layer.name for layer in report.layers] == ["net.0", "net.2"]
    assert np.isfinite(report.gap.value)
