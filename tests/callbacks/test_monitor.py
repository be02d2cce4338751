import csv
import math
from pathlib import Path

import lightning.pytorch as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset

from gencallbacks import GapMonitor
from tests.support.training import QUIET, Net, blobs, error_rate, fit, loader, seeded


def test_the_gap_is_that_of_both_sides_in_eval_mode():
    model = seeded(
        net=nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Dropout(0.5), nn.ReLU(), nn.Linear(64, 3))
    )
    monitor = GapMonitor(every_n_epochs=5)
    trainer = fit(model, [monitor], loader(), loader(90, seed=1, shuffle=False), max_epochs=10)
    direct = error_rate(model, blobs(90, seed=1)) - error_rate(model, blobs())
    assert monitor.epochs == [5, 10]
    assert monitor.gaps[-1] == pytest.approx(direct)
    assert float(trainer.callback_metrics["generalization/monitor/gap"]) == pytest.approx(direct)
    assert direct > 0.1


def test_max_examples_are_drawn_at_random_from_sorted_data():
    x, y = blobs(600).tensors
    ordered, monitor = (
        TensorDataset(x[y.argsort()], y.sort().values),
        GapMonitor(max_examples=150, loss_fn=lambda m, b: b[1]),
    )
    fit(Net(), [monitor], DataLoader(ordered, 100), loader(seed=1), max_epochs=1)
    assert monitor.train_losses[0] == pytest.approx(1, abs=0.2)
    assert (150 * monitor.train_losses[0]) == pytest.approx(round(150 * monitor.train_losses[0]))


def test_without_held_out_data_it_refuses_before_training():
    with pytest.raises(ValueError, match="test_loader"):
        fit(Net(), [GapMonitor()])


def test_a_failure_in_mid_training_does_not_end_the_training():
    def fragile(module, batch):
        return batch[1] / (1 // (module.current_epoch != 1))

    monitor = GapMonitor(loss_fn=fragile)
    with pytest.warns(UserWarning, match="no gap for this epoch.*ZeroDivisionError"):
        trainer = fit(Net(), [monitor], val=loader(seed=1), max_epochs=3)
    assert trainer.current_epoch == 3
    assert [math.isnan(gap) for gap in monitor.gaps] == [False, True, False]


def test_a_module_may_collect_many_losses_with_their_graphs():
    class Collecting(Net):
        def on_before_backward(self, loss):
            self.losses = [*getattr(self, "losses", []), loss]

    monitor = GapMonitor()
    fit(Collecting(), [monitor], loader(300, batch_size=1), loader(seed=1), max_epochs=1)
    assert monitor.epochs == [1]


def ordered(size=48, seed=0):
    """Equal batches, since Lightning does not restore a loader's place in its epoch."""
    return DataLoader(ConcatDataset([blobs(16, seed)] * (size // 16)), 16)


def logged(trainer):
    with Path(trainer.logger.log_dir, "metrics.csv").open() as file:
        rows = [
            {key: float(value) for key, value in row.items() if value and key != "step"} for row in csv.DictReader(file)
        ]
    return [row for row in rows if any(key.startswith("generalization/") for key in row)]


def history(monitor):
    return [list(each) for each in (monitor.epochs, monitor.gaps, monitor.train_losses, monitor.heldout_losses)]


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("length", [{"max_epochs": 4}, {"max_epochs": -1, "max_steps": 12}], ids=["epochs", "steps"])
@pytest.mark.parametrize(
    "moment",
    [
        pytest.param({}, id="end of epoch"),
        pytest.param({"save_on_train_epoch_end": False}, id="end of validation"),
        pytest.param({"every_n_train_steps": 1}, id="any batch", marks=pytest.mark.slow),
    ],
)
def test_a_resumed_fit_has_the_history_and_the_logs_of_an_unbroken_one(moment, length, every):
    def run(*others, **options):
        callback = GapMonitor(every, loss_fn=lambda module, batch: module(batch[0])[:, 0])
        trainer = fit(
            seeded(), [callback, *others], ordered(), ordered(16, 1), logger=CSVLogger("."), **length, **options
        )
        return history(callback), logged(trainer)

    whole, logs = run(ModelCheckpoint("saved", "{step}", save_top_k=-1, **moment), enable_checkpointing=True)
    assert len(logs) == 4 // every
    for step in (2, 6, 7) if "every_n_train_steps" in moment else (3 * every,):
        path = f"saved/step={step}.ckpt"
        resumed, later = run(ckpt_path=path)
        assert resumed == whole, path
        # An epoch has three steps, and only a checkpoint at its very end comes after its measurement.
        earlier = (step - bool(moment)) // (3 * every)
        assert later == [pytest.approx(row, rel=1e-5) for row in logs[earlier:]], path


def test_an_epoch_that_max_steps_cut_short_is_in_the_history_once():
    first, second = GapMonitor(), GapMonitor()
    saving = ModelCheckpoint("saved", "short")
    fit(seeded(), [first, saving], ordered(), loader(seed=1, shuffle=False), max_steps=4, enable_checkpointing=True)
    fit(
        Net(),
        [second],
        ordered(),
        loader(seed=1, shuffle=False),
        max_epochs=-1,
        max_steps=9,
        ckpt_path="saved/short.ckpt",
    )
    assert (first.epochs[-1], second.epochs) == (2, [*first.epochs, 3])


def test_a_second_fit_goes_on_and_a_new_one_starts_anew():
    class Stateless(Net):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.5)

    whole, callback, model = GapMonitor(), GapMonitor(), seeded(Stateless)
    fit(seeded(Stateless), [whole], ordered(), loader(seed=1, shuffle=False), max_epochs=3)
    trainer = fit(model, [callback], ordered(), loader(seed=1, shuffle=False))
    trainer.fit_loop.max_epochs = 3
    trainer.fit(model, ordered(), loader(seed=1, shuffle=False))
    assert history(callback) == history(whole)
    new = GapMonitor()
    fit(model, [callback, new], ordered(), loader(seed=1, shuffle=False), max_epochs=1)
    assert history(callback) == history(new)


def test_validating_an_earlier_checkpoint_and_tuning_leave_the_history_alone():
    callback, model = GapMonitor(), seeded()
    saving = ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    trainer = fit(model, [callback, saving], val=loader(seed=1), max_epochs=3, enable_checkpointing=True)
    before = history(callback)
    trainer.validate(model, loader(), ckpt_path="saved/epoch=0.ckpt", verbose=False)
    assert history(callback) == before
    Tuner(trainer).lr_find(model, loader(), loader(seed=1), num_training=5, update_attr=False)
    Tuner(L.Trainer(callbacks=[callback], max_epochs=1, **QUIET)).lr_find(
        model, loader(), num_training=5, update_attr=False
    )
    assert history(callback) == before


@pytest.mark.filterwarnings("error:.*(gencallbacks|provided during)")
def test_checkpoints_work_without_the_callback_and_the_callback_without_a_history():
    callback = GapMonitor()
    fit(seeded(), [callback], val=loader(seed=1)).save_checkpoint("with.ckpt")
    assert torch.load("with.ckpt", weights_only=True)["gencallbacks"]
    Net.load_from_checkpoint("with.ckpt")
    fit(Net(), [], max_epochs=3, ckpt_path="with.ckpt").save_checkpoint("without.ckpt")
    fit(Net(), [callback], val=loader(seed=1), max_epochs=4, ckpt_path="without.ckpt")
    assert callback.epochs == [4]


def test_each_of_several_monitors_gets_its_own_history_back():
    def monitors():
        return [GapMonitor(every, test_loader=loader(seed=seed)) for every, seed in ((1, 1), (1, 2), (2, 3))]

    first, second = monitors(), monitors()
    fit(seeded(), first).save_checkpoint("done.ckpt")
    fit(Net(), [second[2], *second[:2]], ckpt_path="done.ckpt")
    assert list(map(history, second)) == list(map(history, first))
    assert first[0].gaps != first[1].gaps
