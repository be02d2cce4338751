import csv
from pathlib import Path

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader

from gencallbacks import WeightTracker
from gencallbacks._callbacks import tracker as tracker_module
from tests.support.training import QUIET, Net, blobs, fit, loader, measure, runs_of, seeded

START, CURVATURE = np.array([1.0, -2.0]), np.array([1.0, 3.0])


class Quadratic(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.tensor(START, dtype=torch.float32))

    def training_step(self, batch, batch_idx):
        return (torch.tensor(CURVATURE) * self.w**2).sum() / 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def descent(steps):
    return START * (1 - 0.1 * CURVATURE) ** np.array(steps)[:, None]


@pytest.mark.parametrize(("every", "epochs"), [(1, [0, 1, 2, 3, 4]), (2, [0, 2, 4])])
def test_gradient_descent_on_a_quadratic(every, epochs):
    tracker = WeightTracker(every_n_epochs=every)
    logged = fit(Quadratic(), [tracker], loader(16), max_epochs=4).callback_metrics
    path = descent(epochs)
    assert tracker.epochs == epochs
    assert tracker.weights("w") == pytest.approx(path, rel=1e-5)
    for key, vector in {"norm": path[-1], "distance": path[-1] - path[0], "step": path[-1] - path[-2]}.items():
        assert float(logged[f"generalization/{key}/w"]) == pytest.approx(np.linalg.norm(vector), rel=1e-5)


def test_each_run_of_a_study_is_tracked_too():
    callback = measure(Quadratic(), loader(16), loss_fn=lambda module, batch: batch[0][:, 0] * module.w[0])
    distances = np.linalg.norm(descent([0, 1, 2]) - START, axis=1)
    assert runs_of(callback.out)[0].final["trajectory/w"][:, 1] == pytest.approx(distances, rel=1e-5)
    assert callback.report.layers[0].distance.value == pytest.approx(distances[-1], rel=1e-5)


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_snapshots_are_float32_copies(precision):
    model, tracker = Net(), WeightTracker(layers=["net.2"])
    fit(model, [tracker], precision=precision)
    weights = tracker.weights("net.2")
    assert (tracker.layers, weights.dtype, weights.shape) == (["net.2"], np.float32, (3, 51))
    assert not np.array_equal(weights[0], weights[-1])
    assert np.array_equal(weights[-1, :48], model.net[2].weight.detach().float().numpy().ravel())
    with pytest.raises(ValueError, match=r"The layers are net\.2"):
        tracker.weights("net.0")


def test_lazy_layers_are_tracked_from_their_start():
    tracker = WeightTracker()
    fit(Net(net=nn.LazyLinear(3)), [tracker])
    assert tracker.weights("net").shape == (3, 27)


def test_snapshots_are_thinned_before_they_fill_the_memory(monkeypatch):
    monkeypatch.setattr(tracker_module, "_MEMORY_BYTES", 4 * 8)
    tracker = WeightTracker()
    with pytest.warns(UserWarning, match="every other snapshot"):
        fit(Quadratic(), [tracker], loader(16), max_epochs=5)
    assert tracker.epochs == [0, 2, 4, 5]
    assert tracker.weights("w") == pytest.approx(descent(tracker.epochs), rel=1e-5)


def ordered(size=48, seed=0):
    """Equal batches, since Lightning does not restore a loader's place in its epoch."""
    return DataLoader(ConcatDataset([blobs(16, seed)] * (size // 16)), 16)


def logged(trainer):
    with Path(trainer.logger.log_dir, "metrics.csv").open() as file:
        rows = [
            {key: float(value) for key, value in row.items() if value and key != "step"} for row in csv.DictReader(file)
        ]
    return [row for row in rows if any(key.startswith("generalization/") for key in row)]


def history(tracker):
    return tracker.epochs, {layer: tracker.weights(layer).tolist() for layer in tracker.layers}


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
        callback = WeightTracker(every)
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
    first, second = WeightTracker(), WeightTracker()
    saving = ModelCheckpoint("saved", "short")
    fit(seeded(), [first, saving], ordered(), ordered(), max_steps=4, enable_checkpointing=True)
    fit(Net(), [second], ordered(), ordered(), max_epochs=-1, max_steps=9, ckpt_path="saved/short.ckpt")
    assert (first.epochs[-1], second.epochs) == (2, [*first.epochs, 3])


def test_a_second_fit_goes_on_and_a_new_one_starts_anew():
    class Stateless(Net):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.5)

    whole, callback, model = WeightTracker(), WeightTracker(), seeded(Stateless)
    fit(seeded(Stateless), [whole], ordered(), ordered(), max_epochs=3)
    trainer = fit(model, [callback], ordered(), ordered())
    trainer.fit_loop.max_epochs = 3
    trainer.fit(model, ordered(), ordered())
    assert history(callback) == history(whole)
    new = WeightTracker()
    fit(model, [callback, new], ordered(), ordered(), max_epochs=1)
    assert history(callback) == history(new)


def test_validating_an_earlier_checkpoint_and_tuning_leave_the_history_alone(monkeypatch):
    monkeypatch.setattr(tracker_module, "_CHECKPOINT_BYTES", 0)
    callback, model = WeightTracker(), seeded()
    saving = ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    trainer = fit(model, [callback, saving], val=loader(), max_epochs=3, enable_checkpointing=True)
    before = history(callback)
    trainer.validate(model, loader(), ckpt_path="saved/epoch=0.ckpt", verbose=False)
    assert history(callback) == before
    Tuner(trainer).lr_find(model, loader(), loader(), num_training=5, update_attr=False)
    Tuner(L.Trainer(callbacks=[callback], max_epochs=1, **QUIET)).lr_find(
        model, loader(), num_training=5, update_attr=False
    )
    assert history(callback) == before


@pytest.mark.filterwarnings("error:.*(gencallbacks|provided during)")
def test_checkpoints_work_without_the_callback_and_the_callback_without_a_history():
    callback = WeightTracker()
    fit(seeded(), [callback], val=loader()).save_checkpoint("with.ckpt")
    assert torch.load("with.ckpt", weights_only=True)["gencallbacks"]
    Net.load_from_checkpoint("with.ckpt")
    fit(Net(), [], max_epochs=3, ckpt_path="with.ckpt").save_checkpoint("without.ckpt")
    fit(Net(), [callback], val=loader(), max_epochs=4, ckpt_path="without.ckpt")
    assert callback.epochs == [3, 4]


def test_each_of_several_trackers_gets_its_own_history_back():
    first, second = ([WeightTracker(), WeightTracker(), WeightTracker(layers=["net.2"])] for _ in range(2))
    fit(seeded(), first).save_checkpoint("done.ckpt")
    fit(Net(), second[::-1], ckpt_path="done.ckpt")
    assert list(map(history, second)) == list(map(history, first))


@pytest.mark.parametrize(("room", "saved"), [(0, [0, 7]), (3, [0, 4, 7]), (5, [0, 2, 4, 6, 7])])
def test_a_checkpoint_keeps_to_its_budget_but_has_the_first_and_last_snapshot(room, saved, monkeypatch):
    monkeypatch.setattr(tracker_module, "_CHECKPOINT_BYTES", room * 8)
    first, second = WeightTracker(), WeightTracker()
    with pytest.warns(UserWarning, match="out of checkpoints") as caught:
        trainer = fit(
            Quadratic(), [first, ModelCheckpoint("saved")], loader(16), max_epochs=7, enable_checkpointing=True
        )
    assert sum("out of checkpoints" in str(each.message) for each in caught) == 1
    assert first.epochs == list(range(8))
    path = trainer.checkpoint_callback.best_model_path
    figures = fit(Quadratic(), [second], loader(16), max_epochs=8, ckpt_path=path).callback_metrics
    assert second.epochs == [*saved, 8]
    assert second.weights("w") == pytest.approx(descent(second.epochs), rel=1e-5)
    for key, since in {"distance": 0, "step": 7}.items():
        moved = np.linalg.norm(descent([8]) - descent([since]))
        assert float(figures[f"generalization/{key}/w"]) == pytest.approx(moved, rel=1e-5)


def test_other_layers_start_a_new_history():
    fit(seeded(), [WeightTracker()]).save_checkpoint("half.ckpt")
    tracker = WeightTracker(layers=["net.2"])
    with pytest.warns(UserWarning, match="history starts here"):
        fit(Net(), [tracker], max_epochs=3, ckpt_path="half.ckpt")
    assert (tracker.epochs, tracker.layers) == ([2, 3], ["net.2"])


def test_another_model_starts_a_new_history():
    class Wider(Net):
        def on_load_checkpoint(self, checkpoint):
            checkpoint.update(state_dict=self.state_dict(), optimizer_states=[])

    fit(Net(net=nn.Linear(8, 3)), [WeightTracker()]).save_checkpoint("half.ckpt")
    tracker = WeightTracker()
    with pytest.warns(UserWarning, match="history starts here"):
        fit(Wider(net=nn.Linear(8, 4)), [tracker], max_epochs=3, ckpt_path="half.ckpt")
    assert (tracker.epochs, tracker.weights("net").shape) == ([2, 3], (2, 36))
