"""Studies on the CPU and, where there is one, on a CUDA device. `make gpu` runs these with the GPU benchmarks."""

import gc
import os
import subprocess
import sys

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gencallbacks import GapMonitor, WeightTracker
from tests.support.training import ROOT, Net, blobs, fit, loader, runs_of, same_weights, small

pytestmark = pytest.mark.slow


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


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


NETWORKS = {"batch norm": convolutions, "dropout": dropout, "gru": Recurrent, "transformer": transformer}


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


@pytest.mark.parametrize("engine", ["lightning", "lockstep"])
@pytest.mark.parametrize("build", NETWORKS.values(), ids=NETWORKS)
def test_a_study_leaves_the_users_weights_and_random_state_alone(device, build, engine):
    def outcome(callbacks):
        model = train(device, callbacks, build, deterministic=True)
        return model.state_dict(), torch.rand(3, device=device).tolist(), torch.rand(3).tolist()

    callback = small(engine=engine, checkpoints=2)
    plain, measured = outcome([]), outcome([callback, WeightTracker(), GapMonitor()])
    assert same_weights(plain[0], measured[0])
    assert plain[1:] == measured[1:]
    assert_sound(callback)


@pytest.mark.parametrize(
    ("precision", "engine"),
    [*((each, "lockstep") for each in ("bf16-mixed", "16-mixed", "bf16-true")), ("bf16-mixed", "stacked")],
)
def test_half_precision(device, precision, engine):
    train(device, [callback := small(engine=engine)], convolutions, precision=precision)
    assert_sound(callback)


def test_tf32(device):
    torch.set_float32_matmul_precision("high")
    try:
        train(device, [callback := small(engine="stacked")], convolutions)
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_sound(callback)


@pytest.mark.parametrize("engine", ["lightning", "loop"])
def test_a_compiled_network(device, engine):
    backend = "inductor" if device == "cuda" else "aot_eager"
    train(device, [callback := small(engine=engine)], lambda: torch.compile(dropout(), backend=backend))
    assert_sound(callback)


@pytest.mark.parametrize("engine", ["lightning", "loop", "stacked"])
def test_data_that_is_on_the_device_already(device, engine):
    there = TensorDataset(*(tensor.to(device) for tensor in blobs(128).tensors))
    train(device, [callback := small(engine=engine)], convolutions, DataLoader(there, 16, shuffle=True))
    assert_sound(callback)


@pytest.mark.parametrize("engine", ["lightning", "lockstep"])
def test_pinned_and_persistent_loader_workers(device, engine):
    data = loader(128, num_workers=2, persistent_workers=True, pin_memory=device == "cuda")
    train(device, [callback := small(engine=engine)], data=data)
    assert_sound(callback)
    assert sum(len(batch[1]) for batch in data) == 128


def test_ddp_with_one_rank(device):
    script = f"""
import torch.distributed
from tests.gpu.test_training_on_a_device import assert_sound, small, train
train({device!r}, [callback := small()], strategy="ddp", default_root_dir={os.getcwd()!r})
assert_sound(callback)
print("backend", torch.distributed.get_backend())
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert f"backend {'nccl' if device == 'cuda' else 'gloo'}" in done.stdout, done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["lightning", "lockstep", "stacked"])
def test_memory_is_given_back(engine):
    def wide():
        return nn.Sequential(nn.Linear(8, 4096), nn.ReLU(), nn.Linear(4096, 2048), nn.ReLU(), nn.Linear(2048, 3))

    def held(callbacks):
        model = train("cuda", callbacks, wide)
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), model

    before = held([])[:2]
    gc.collect()
    after = held([callback := small(engine=engine)])[:2]
    assert callback.report.runs == 4
    assert after[0] <= before[0] + 2**20
    assert after[1] <= before[1] + 2**26
