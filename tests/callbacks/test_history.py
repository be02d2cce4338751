"""The history that `GapMonitor` and `WeightTracker` keep through checkpoints, resumed fits and second fits."""

import csv
from functools import partial
from pathlib import Path

import lightning.pytorch as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from lightning_utilities.core.imports import RequirementCache
from torch.utils.data import ConcatDataset, DataLoader

from gencallbacks import GapMonitor, WeightTracker
from gencallbacks._callbacks import tracker
from tests.support.training import QUIET, Net, blobs, fit, loader, seeded

RESUMES_IN_MID_EPOCH = pytest.mark.skipif(
    not RequirementCache("lightning>=2.5"), reason="Lightning 2.4 takes other steps after a checkpoint in mid-epoch"
)


@pytest.fixture(params=["GapMonitor", "WeightTracker"])
def make(request):
    monitor = partial(GapMonitor, loss_fn=lambda module, batch: module(batch[0])[:, 0])
    return monitor if request.param == "GapMonitor" else WeightTracker


def history(callback):
    if isinstance(callback, WeightTracker):
        return list(callback.epochs), {layer: callback.weights(layer).tolist() for layer in callback.layers}
    return [list(each) for each in (callback.epochs, callback.gaps, callback.train_losses, callback.heldout_losses)]


def loaders():
    """Three equal training batches, since Lightning does not restore a loader's place in its epoch."""
    return DataLoader(ConcatDataset([blobs(16)] * 3), 16), DataLoader(blobs(16, seed=1), 16)


def logged(trainer):
    with Path(trainer.logger.log_dir, "metrics.csv").open() as file:
        rows = [
            {key: float(value) for key, value in row.items() if value and key != "step"} for row in csv.DictReader(file)
        ]
    return [row for row in rows if any(key.startswith("generalization/") for key in row)]


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("length", [{"max_epochs": 4}, {"max_epochs": -1, "max_steps": 12}], ids=["epochs", "steps"])
@pytest.mark.parametrize(
    "moment",
    [
        pytest.param({}, id="end of epoch"),
        pytest.param({"save_on_train_epoch_end": False}, id="end of validation"),
        pytest.param({"every_n_train_steps": 1}, id="any batch", marks=[pytest.mark.slow, RESUMES_IN_MID_EPOCH]),
    ],
)
def test_a_resumed_fit_has_the_history_and_the_logs_of_an_unbroken_one(make, moment, length, every):
    def run(*others, **options):
        callback = make(every)
        trainer = fit(seeded(), [callback, *others], *loaders(), logger=CSVLogger("."), **length, **options)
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


def test_an_epoch_that_max_steps_cut_short_is_in_the_history_once(make):
    first, second = make(), make()
    fit(seeded(), [first, ModelCheckpoint("saved", "short")], *loaders(), max_steps=4, enable_checkpointing=True)
    fit(Net(), [second], *loaders(), max_epochs=-1, max_steps=9, ckpt_path="saved/short.ckpt")
    assert (first.epochs[-1], second.epochs) == (2, [*first.epochs, 3])


def test_a_second_fit_goes_on_and_a_new_one_starts_anew(make):
    class Stateless(Net):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.5)

    whole, callback, model = make(), make(), seeded(Stateless)
    fit(seeded(Stateless), [whole], *loaders(), max_epochs=3)
    trainer = fit(model, [callback], *loaders())
    trainer.fit_loop.max_epochs = 3
    trainer.fit(model, *loaders())
    assert history(callback) == history(whole)
    new = make()
    fit(model, [callback, new], *loaders(), max_epochs=1)
    assert history(callback) == history(new)


def test_validating_an_earlier_checkpoint_and_tuning_leave_the_history_alone(make, monkeypatch):
    monkeypatch.setattr(tracker, "_CHECKPOINT_BYTES", 0)
    callback, model = make(), seeded()
    saving = ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    trainer = fit(model, [callback, saving], val=loader(seed=1), max_epochs=3, enable_checkpointing=True)
    before = history(callback)
    trainer.validate(model, loader(), ckpt_path="saved/epoch=0.ckpt", verbose=False)
    assert history(callback) == before
    for each in (trainer, L.Trainer(callbacks=[callback], max_epochs=1, **QUIET)):
        Tuner(each).lr_find(model, loader(), loader(seed=1), num_training=5, update_attr=False)
    assert history(callback) == before


@pytest.mark.filterwarnings("error:.*(gencallbacks|provided during)")
@pytest.mark.parametrize(("kind", "epochs"), [(GapMonitor, [4]), (WeightTracker, [3, 4])])
def test_checkpoints_work_without_the_callback_and_the_callback_without_a_history(kind, epochs):
    callback = kind()
    fit(seeded(), [callback], val=loader(seed=1)).save_checkpoint("with.ckpt")
    assert torch.load("with.ckpt", weights_only=True)["gencallbacks"]
    Net.load_from_checkpoint("with.ckpt")
    fit(Net(), [], max_epochs=3, ckpt_path="with.ckpt").save_checkpoint("without.ckpt")
    fit(Net(), [callback], val=loader(seed=1), max_epochs=4, ckpt_path="without.ckpt")
    assert callback.epochs == epochs


def test_each_of_several_callbacks_gets_its_own_history_back():
    def callbacks():
        monitors = [GapMonitor(every, test_loader=loader(seed=seed)) for every, seed in ((1, 1), (1, 2), (2, 3))]
        return [*monitors, WeightTracker(), WeightTracker(), WeightTracker(layers=["net.2"])]

    first, second = callbacks(), callbacks()
    fit(seeded(), first).save_checkpoint("done.ckpt")
    fit(Net(), [second[index] for index in (5, 2, 4, 0, 3, 1)], ckpt_path="done.ckpt")
    assert list(map(history, second)) == list(map(history, first))
    assert first[0].gaps != first[1].gaps
