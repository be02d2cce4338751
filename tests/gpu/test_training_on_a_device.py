"""Studies on a GPU. `make gpu` runs them on a real one, and `make test` on a simulated one."""

import os
import subprocess
import sys

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset, WeightedRandomSampler

from gencallbacks import GapMonitor, WeightTracker, measure_model
from gencallbacks._store.store import Store
from tests.support.reporting import heard, tell
from tests.support.training import ROOT, Net, blobs, fit, loader, runs_of, same_weights, seeded, small

pytestmark = pytest.mark.slow


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(2, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.gru(x.unflatten(1, (4, 2)))[0][:, -1])


def transformer():
    block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (4, 2)), nn.Linear(2, 8), block, nn.Flatten(), nn.Linear(32, 3))


def convolutions():
    block = (nn.Conv2d(2, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU())
    return nn.Sequential(nn.Unflatten(1, (2, 2, 2)), *block, nn.Flatten(), nn.Linear(32, 3))


def dropout():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 3))


def train(device, callbacks, build=dropout, data=None, **options):
    L.seed_everything(5, verbose=False)
    model = Net(net=build())
    fit(model, callbacks, data or loader(128), loader(seed=1), accelerator=device, devices=1, max_epochs=3, **options)
    return model


def assert_sound(callback):
    """No measurement is missing, no fault was logged, and the runs have learned."""
    assert callback.report.runs == 4
    assert "after its trial" not in callback.report.engine_note
    assert not (callback.out / "errors.log").exists(), (callback.out / "errors.log").read_text()
    assert not any(run.failures for run in runs_of(callback.out))
    assert callback.report.train_loss.value < 0.55
    assert np.isfinite(callback.report.information.value)


@pytest.mark.parametrize(
    ("build", "engine"),
    [
        pytest.param(convolutions, "loop", marks=pytest.mark.main_path),
        (Recurrent, "lightning"),
        (transformer, "loop"),
    ],
)
def test_a_study_leaves_the_users_weights_and_random_state_alone(gpu, build, engine):
    def outcome(callbacks):
        model = train(gpu, callbacks, build, deterministic=True)
        return model.state_dict(), torch.rand(3, device=gpu).tolist(), torch.rand(3).tolist()

    callback = small(engine=engine, checkpoints=2)
    monitors = [WeightTracker(), GapMonitor()] if build is Recurrent else []
    plain, measured = outcome([]), outcome([callback, *monitors])
    assert same_weights(plain[0], measured[0])
    assert plain[1:] == measured[1:]
    assert_sound(callback)


@pytest.mark.parametrize(("precision", "engine"), [("bf16-true", "loop"), ("bf16-mixed", "stacked")])
def test_half_precision(gpu, precision, engine):
    train(gpu, [callback := small(engine=engine)], convolutions, precision=precision)
    assert_sound(callback)


def test_a_resumed_fits_loss_scale_is_no_setting_and_warnings_promise_no_determinism(gpu):
    options = {"accelerator": gpu, "devices": 1, "precision": "16-mixed", "deterministic": "warn"}
    fit(seeded(), [], max_epochs=1, **options).save_checkpoint("last.ckpt")
    try:
        fit(seeded(), [callback := small()], ckpt_path="last.ckpt", **options)
    finally:
        torch.use_deterministic_algorithms(False)
    assert not any("precision plugin" in note for note in callback.report.notes)
    assert "rerun" in {record.job.kind for record in Store(callback.out).read_all()[1]}


def test_scores_are_not_rounded_to_tf32(gpu, simulator_in_workers):
    def heldout_loss(module, out):
        loss = {"loss_fn": lambda module, batch: module(batch[0])[:, 0], "out": out}
        return measure_model(module, loader(), loader(seed=1), **loss).model.gap.heldout_loss

    simulator_in_workers["tf32"] = True
    model = Net(net=convolutions())
    assert heldout_loss(model, "cpu") == pytest.approx(heldout_loss(model.to(gpu), "gpu"), rel=1e-6)


@pytest.mark.main_path
def test_a_trained_module_is_scored_where_it_is_now(gpu):
    class Telling(Net):
        def forward(self, x):
            tell(x.device.type)
            return self.net(x)

    fit(model := Telling(), [])
    with heard() as devices:
        measure_model(model.to(gpu), loader(), loader(seed=1))
    assert set(devices) == {gpu}


def test_data_indices_and_weights_that_are_on_the_device_already(gpu):
    x, y = (tensor.to(gpu) for tensor in blobs(160).tensors)
    some = Subset(TensorDataset(x, y), torch.randperm(160, device=gpu)[:128])
    data = DataLoader(some, 16, sampler=WeightedRandomSampler(torch.ones(128, device=gpu), 128))
    train(gpu, [callback := small(engine="stacked")], convolutions, data)
    assert_sound(callback)


def test_a_layer_that_stays_on_the_cpu(gpu):
    class Split(Net):
        def on_fit_start(self):
            self.net[0].cpu()

        def forward(self, x):
            return self.net[1:](self.net[0](x.cpu()).to(self.device))

    reports = []
    for kind, accelerator in ((Net, "cpu"), (Split, gpu)):
        fit(seeded(kind), [callback := small()], loader(128), loader(128, seed=1), accelerator=accelerator, devices=1)
        assert not (callback.out / "errors.log").exists(), (callback.out / "errors.log").read_text()
        reports.append([callback.report.gap.value, callback.report.model.gap.value, callback.report.information.value])
    assert reports[1] == pytest.approx(reports[0], abs=0.05)


def test_a_study_that_began_on_the_gpu_goes_on_without_one(gpu):
    train(gpu, [first := small()])
    stored = (first.out / "runs/run-001.safetensors").read_bytes()
    train("cpu", [second := small(runs=5)])
    assert second.report.runs == 5
    assert (second.out / "runs/run-001.safetensors").read_bytes() == stored


def test_pinned_and_persistent_loader_workers(gpu):
    data = loader(128, num_workers=2, persistent_workers=True, pin_memory=True)
    train(gpu, [callback := small()], data=data)
    assert_sound(callback)
    assert sum(len(batch[1]) for batch in data) == 128


def test_two_workers_share_the_gpu(gpu):
    train(gpu, [callback := small(engine="workers", workers=2)])
    assert_sound(callback)


@pytest.mark.real_gpu
@pytest.mark.parametrize("engine", ["lightning", "loop"])
def test_a_compiled_network(gpu, engine):
    train(gpu, [callback := small(engine=engine)], lambda: torch.compile(dropout()))
    assert_sound(callback)


@pytest.mark.real_gpu
def test_ddp_with_one_rank(gpu):
    script = f"""
import torch.distributed
from tests.gpu.test_training_on_a_device import assert_sound, small, train
train({gpu!r}, [callback := small()], strategy="ddp", default_root_dir={os.getcwd()!r})
assert_sound(callback)
print("backend", torch.distributed.get_backend())
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert "backend nccl" in done.stdout, done.stderr
