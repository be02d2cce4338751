import lightning.pytorch as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from gencallbacks import WeightTracker
from gencallbacks._callbacks import tracker as tracker_module
from tests.support.training import Net, fit, loader, measure, runs_of, seeded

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
