"""Copies take the course of the user's fit, or their figures are withheld. Stored runs serve only the same fit."""

import os
from pathlib import Path

import lightning.pytorch as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins.precision import Precision
from lightning.pytorch.strategies import SingleDeviceStrategy
from sklearn.neighbors import KNeighborsClassifier

from gencallbacks import load_report, measure_learner
from gencallbacks._course import Course, shared_differences
from gencallbacks._study import matching
from gencallbacks._train.course import CourseLog
from tests.support.training import Net, blobs, fit, is_copy, loader, measure, seeded, seen_by_copies, small

pytestmark = pytest.mark.slow


class Erases(L.Callback):
    """Leaves a model that always guesses the first class."""

    def on_train_end(self, trainer, module):
        module.net[2].weight.data.zero_()
        module.net[2].bias.data = torch.tensor([1.0, 0, 0])


class NeedsAllData(L.Callback):
    def __init__(self, factor):
        self.factor = factor

    def on_train_batch_start(self, trainer, module, *_):
        assert not is_copy(trainer)
        module.net[0].weight.data *= self.factor


class Scaling(SingleDeviceStrategy):
    factor = 1.0

    def pre_backward(self, closure_loss):
        self.lightning_module.net[0].bias.data *= self.factor


class NoGradients(Precision):
    def post_backward(self, tensor, module):
        module.zero_grad()
        return tensor


def test_the_users_own_callback_shapes_the_copies():
    report = measure(others=[Erases()]).report
    assert report.heldout_loss.value == pytest.approx(float((blobs().tensors[1] != 0).float().mean()), abs=0.05)
    assert report.gap.value == pytest.approx(0, abs=1e-9)


def test_the_users_own_precision_plugin_shapes_the_copies():
    assert [layer.distance.value for layer in measure(trainer={"plugins": [NoGradients()]}).report.layers] == [0, 0]


@pytest.mark.parametrize("part", ["callback NeedsAllData", "strategy Scaling"])
def test_what_copies_lack_withholds_their_figures_unless_it_changes_nothing(part):
    def study(factor):
        strategy = Scaling()
        strategy.factor = factor
        options = {"others": [NeedsAllData(factor)]} if "callback" in part else {"trainer": {"strategy": strategy}}
        return measure(val=loader(seed=1), out=str(factor), **options).report

    assert study(1.0).gap == measure(val=loader(seed=1)).report.gap
    withheld = study(0.9)
    assert (withheld.gap.value, withheld.information.value, withheld.model.gap.status) == (None, None, "ok")
    (check,) = (each for each in withheld.checks if each.passed is False)
    assert (check.name, f"without your {part}" in check.note) == ("course", True)


def test_a_callback_that_fails_at_the_end_is_left_out_only_if_a_whole_training_does_not_mend_that():
    class NeedsRanks(L.Callback):
        def on_fit_end(self, trainer, module):
            assert not is_copy(trainer)

    class ErasesLate(Erases):
        def on_train_end(self, trainer, module):
            assert trainer.current_epoch == 2
            super().on_train_end(trainer, module)

    assert measure(others=[NeedsRanks(), ErasesLate()]).report.gap == measure(others=[Erases()]).report.gap


def test_copies_with_another_learning_rate_are_withheld():
    class Sensing(Net):
        def on_train_epoch_start(self):
            self.optimizers().param_groups[0]["lr"] = 0.001 if is_copy(self.trainer) else 0.02

    report = measure(seeded(Sensing)).report
    assert report.gap.value is None
    assert "their learning rate is 0.001, and yours 0.02" in report.notes[0]


@pytest.mark.parametrize("keeps_losses", [False, True])
def test_copies_that_never_reach_the_step_at_which_a_layer_thaws_are_withheld(keeps_losses, monkeypatch):
    class Thawing(Net):
        losses = 0

        def on_train_batch_start(self, *_):
            self.net[0].requires_grad_(self.global_step > 10)

        def on_validation_epoch_end(self):
            self.losses += keeps_losses

    monkeypatch.setattr(matching, "FIRST_STEPS", 0)
    report = measure(seeded(Thawing), val=loader(seed=1), match="auto", trainer={"max_epochs": 4}).report
    assert report.gap.value is None
    assert 'pass `match="steps"`' in report.notes[0]


def test_a_callback_after_ours_makes_no_difference_in_the_course(monkeypatch):
    class Thaws(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            module.net[0].requires_grad_(trainer.current_epoch > 0)

    monkeypatch.setattr(matching, "FIRST_STEPS", 0)
    fit(seeded(), [callback := small(match="auto"), Thaws()], max_epochs=4)
    assert (callback.report.match, callback.report.gap.status) == ("epochs", "ok")


class ReadsEnvironment(Net):
    """The setting acts late, and is in no attribute."""

    def training_step(self, batch, batch_idx):
        sign = float(os.environ["SIGN_OF_LOSS"]) if self.current_epoch and self.training else 1
        return sign * F.cross_entropy(self(batch[0]), batch[1])


@pytest.mark.parametrize("out", [None, "study"])
@pytest.mark.filterwarnings("ignore:.*took another course")
def test_a_setting_from_elsewhere_starts_a_new_study_and_loses_none(out, monkeypatch):
    def study(sign, out):
        monkeypatch.setenv("SIGN_OF_LOSS", sign)
        callback = measure(seeded(ReadsEnvironment), out=out, trainer={"max_epochs": 4})
        return callback.report, callback.out

    first, folder = study("1", out)
    (mine := folder / "report.pdf").write_text("mine")
    assert study("-1", out)[0].heldout_loss == study("-1", "fresh")[0].heldout_loss != first.heldout_loss
    assert load_report(folder if out is None else Path(out, "earlier-1")) == first
    assert mine.read_text() == "mine"


def test_a_plain_learner_with_a_setting_from_elsewhere_starts_a_new_study(monkeypatch):
    def fit(X, y):
        return KNeighborsClassifier(int(os.environ["NEIGHBOURS"])).fit(X, y)

    def training_error(neighbours):
        monkeypatch.setenv("NEIGHBOURS", neighbours)
        x, y = (each.numpy() for each in blobs().tensors)
        return measure_learner(fit, x, y, loss=lambda model, X, y: model.predict(X) != y, runs=4).train_loss.value

    assert training_error("1") == 0 < training_error("15")


class Scheduled(Net):
    """With a length of None the schedule adapts to the fit."""

    def __init__(self, length):
        super().__init__(lr=1e-9)
        self.length = length

    def training_step(self, batch, batch_idx):
        return 0 * super().training_step(batch, batch_idx) + 1

    def configure_optimizers(self):
        optimizer, length = super().configure_optimizers(), self.length or self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, length)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class HalvesBetweenEpochs(Scheduled):
    def configure_optimizers(self):
        optimizer = Net.configure_optimizers(self)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5), "interval": "step"}]


@pytest.mark.parametrize(
    ("build", "epochs", "steps", "why"),
    [
        (lambda: Scheduled(8), 2, 8, "a schedule in steps"),
        (lambda: HalvesBetweenEpochs(None), 3, 12, "a schedule in steps"),
        (lambda: Scheduled(None), 2, 4, None),
        (lambda: Net(lr=0.01), 10, 40, "was still learning"),
        (lambda: Net(lr=0.1), 40, 80, None),
    ],
    ids=["fixed schedule", "between epochs", "adapting schedule", "short", "converged"],
)
def test_copies_take_as_many_steps_where_half_would_mislead(build, epochs, steps, why):
    options = {"match": "auto", "out": "study", "trainer": {"max_epochs": epochs}}
    assert set(seen_by_copies(lambda trainer, _: trainer.global_step, seeded(build), **options)[1]) == {steps}
    report = load_report("study")
    assert report.match == ("epochs" if why is None else "steps")
    assert why is None or any(why in note for note in report.notes)


def test_only_what_all_copies_share_is_a_difference():
    def course(epochs, first_loss=1.0):
        return Course([[epoch + 1, 4 * epoch + 4, 0.1, 0.1, 50, 0.5] for epoch in range(epochs)], first_loss)

    assert shared_differences([course(epochs) for epochs in (5, 9, 14, 30)], course(20)) == {}
    assert list(shared_differences(4 * [course(5)], course(20))) == ["epochs"]
    copies = [course(20, loss) for loss in np.linspace(0.9, 1.1, 4)]
    assert (shared_differences(copies, course(20, 1.3)), list(shared_differences(copies, course(20, 3)))) == (
        {},
        ["loss"],
    )


def test_the_log_keeps_no_tensor_of_a_step_on_the_cpu():
    log, loss = CourseLog(), torch.tensor(0.25)
    log.step(0.1, loss)
    assert not any(map(torch.is_tensor, (*log._losses, log._sum)))
    assert log.losses() == [0.25]
