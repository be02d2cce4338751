"""Copies are the same learning algorithm."""

import os

import lightning.pytorch as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, GradientAccumulationScheduler, StochasticWeightAveraging

from tests.support.in_copies import in_copies
from tests.support.training import QUIET, Net, loader, measure, seeded, seen_by_copies


class Manual(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(F.cross_entropy(self(batch[0]), batch[1]))
        self.clip_gradients(optimizer, 0.5, "norm")
        optimizer.step()


class Plateau(Net):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}


class ReadsValidation(Net):
    def on_train_epoch_end(self):
        self.optimizers().param_groups[0]["lr"] = 0.01 * float(self.trainer.callback_metrics["val_loss"])


class StopAtOnce(L.Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.should_stop = trainer.current_epoch == 2


class Unfreeze(L.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.make_trainable(module.net[0])


def steps(trainer, module):
    return trainer.current_epoch, trainer.global_step


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "trainer", "others"),
    [
        (Net, {"precision": "bf16-mixed"}, list),
        (Net, {"precision": "bf16-true"}, list),
        (Net, {"precision": "64-true"}, list),
        (Net, {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value", "accumulate_grad_batches": 3}, list),
        (Net, {"max_epochs": -1, "max_steps": 7, "val_check_interval": 3, "limit_train_batches": 3}, list),
        (Net, {"max_epochs": 4}, lambda: [StochasticWeightAveraging(0.01, swa_epoch_start=2)]),
        (Net, {"max_epochs": 9}, lambda: [EarlyStopping("val_loss", min_delta=9, patience=2)]),
        (Net, {}, lambda: [GradientAccumulationScheduler({1: 2})]),
        (Net, {}, lambda: [Unfreeze()]),
        (Manual, {}, list),
        (Plateau, {"max_epochs": 4}, list),
        (ReadsValidation, {}, list),
    ],
)
def test_the_replay_matches(kind, trainer, others):
    report = measure(
        seeded(kind), val=loader(seed=1, shuffle=False), trainer=trainer, others=others(), replay=True, checkpoints=0
    ).report
    assert (report.replay, report.loss, report.runs) == (True, "0-1 error", 4)
    assert [layer.name for layer in report.layers] == ["net.0", "net.2"]
    assert report.model_gap.status == "ok"
    assert None not in [layer.information.value for layer in (*report.layers, *report.model.layers)]


@pytest.mark.parametrize(
    ("match", "trainer", "expected"),
    [
        ("epochs", {"max_epochs": 3}, (3, 6)),
        ("steps", {"max_epochs": 3}, (3, 12)),
        ("epochs", {"max_epochs": -1, "max_steps": 12}, (3, 6)),
        ("epochs", {"max_epochs": -1, "max_steps": np.int64(12)}, (3, 6)),
        ("steps", {"max_epochs": -1, "max_steps": 12}, (3, 12)),
        ("epochs", {"max_epochs": -1, "max_steps": 8, "accumulate_grad_batches": 4}, (8, 8)),
        ("epochs", {"max_epochs": 3, "limit_train_batches": 2}, (3, 3)),
    ],
)
def test_copies_take_equal_epochs_or_equal_steps(match, trainer, expected):
    assert set(in_copies(steps, match=match, **trainer)) == {expected}


def test_a_study_hands_match_on_to_its_copies():
    assert set(seen_by_copies(steps, match="steps", trainer={"max_epochs": 3}, checkpoints=0)[1]) == {(3, 12)}


def test_copies_stop_where_the_users_training_was_stopped():
    user, copies = seen_by_copies(steps, others=[StopAtOnce()], trainer={"max_epochs": -1})
    assert (user, set(copies)) == ((3, 12), {(3, 6)})


def test_copies_stop_early_by_their_own_validation():
    stopper = EarlyStopping("val_loss", min_delta=9, patience=2)
    options = {"max_epochs": 50, "val_check_interval": 4}
    copies = in_copies(steps, val=loader(seed=1), others=[stopper], **options)
    assert set(copies) == {(3, 6)}


@pytest.mark.parametrize(("validate", "validates"), [(None, True), (True, True), (False, False)])
def test_copies_validate_unless_that_is_turned_off(validate, validates):
    def validated(trainer, module):
        return "val_loss" in trainer.callback_metrics

    assert in_copies(validated, val=loader(seed=1), validate=validate) == [validates] * 2


def test_a_timed_validation_comes_after_as_many_steps_as_in_the_users_fit():
    if not hasattr(L.Trainer(**QUIET), "_val_check_time_interval"):
        pytest.skip("Lightning validates by time from version 2.6 on.")
    options = {"val": loader(seed=1), "trainer": {"val_check_interval": "00:00:30:00"}}
    assert measure(**options).report.gap == measure(val=loader(seed=1)).report.gap


@pytest.mark.slow
def test_a_module_that_keeps_its_best_epoch_gets_validation_and_checkpoints():
    class KeepsFirst(Net):
        first = None

        def on_validation_epoch_end(self):
            if self.first is None and not self.trainer.sanity_checking:
                self.first = {name: tensor.clone() for name, tensor in self.state_dict().items()}

        def on_train_end(self):
            self.load_state_dict(self.first or self.state_dict())

    class LoadsFirst(Net):
        def on_train_end(self):
            self.load_state_dict(torch.load(self.trainer.checkpoint_callback.best_model_path)["state_dict"])

    first = measure(trainer={"max_epochs": 1}).report.gap
    assert measure(seeded(KeepsFirst), val=loader(seed=1), trainer={"max_epochs": 3}).report.gap == first
    checkpointer = L.callbacks.ModelCheckpoint("checkpoints", monitor="epoch")
    options = {"max_epochs": 3, "enable_checkpointing": True}
    assert measure(seeded(LoadsFirst), val=loader(seed=1), others=[checkpointer], trainer=options).report.gap == first
    assert os.listdir("checkpoints") == ["epoch=0-step=4.ckpt"]


def test_a_hook_that_fails_in_copies_is_refused_before_training_with_its_line():
    class NeedsAll(Net):
        def on_train_epoch_end(self):
            assert len(self.trainer.train_dataloader) == 4

    with pytest.raises(ValueError, match=r"(?s)failed in its first epoch.*`on_train_epoch_end`, line \d+"):
        measure(module := NeedsAll())
    assert module.trainer.global_step == 0
