"""Modules that a plain deepcopy gets wrong."""

import threading
from pathlib import Path

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn

from gencallbacks._train.weights import state_of
from tests.support.training import Net, fit, loader, measure, runs_of, same_weights, seeded, seen_by_copies, small

ESCAPED = {}


class Closure(Net):
    def __init__(self):
        super().__init__()
        self.forward = lambda x: self.net(x)


class WeightNorm(Net):
    def __init__(self):
        super().__init__()
        nn.utils.weight_norm(self.net[0])


class Locked(Net):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class Uncopyable(Net):
    def __init__(self):
        super().__init__()
        self.stream = (step for step in range(3))


class Lazy(Net):
    def __init__(self):
        super().__init__(net=nn.Sequential(nn.LazyLinear(16), nn.LazyBatchNorm1d(), nn.LazyLinear(3)))


class BuiltInSetup(Net):
    def setup(self, stage):
        self.net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))


class BuiltInConfigureModel(Net):
    def configure_model(self):
        self.net.append(nn.Linear(3, 3))


class Attention(Net):
    """Has parameters that `reset_parameters` would miss."""

    def __init__(self):
        super().__init__()
        self.scale, self.attention = nn.Parameter(torch.rand(8)), nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x):
        tokens = (x * self.scale).view(-1, 2, 4)
        return self.net(self.attention(tokens, tokens, tokens)[0].flatten(1))


def compiled():
    return torch.compile(Net(), backend="eager")


def compiled_part():
    model = Net()
    model.net = torch.compile(model.net, backend="eager")
    return model


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("build", [Closure, WeightNorm, Locked, Lazy, BuiltInSetup, Attention, compiled, compiled_part])
def test_copies_train_as_the_original_and_leave_it_alone(build):
    plain = seeded(build)
    fit(plain, [])
    measured = seeded(build)
    report = measure(measured, replay=True).report
    assert same_weights(plain, measured)
    assert report.replay
    assert all(layer.distance.value > 0 and "_orig_mod" not in layer.name for layer in report.layers)
    assert len(report.layers) >= 2


@pytest.mark.parametrize("build", [Net, Lazy, BuiltInSetup, BuiltInConfigureModel, Attention])
def test_all_copies_start_from_the_same_weights(build):
    user, copies = seen_by_copies(
        lambda trainer, module: state_of(module), seeded(build), trainer={"gradient_clip_val": 1e-30}
    )
    weights = [name for name in user if "running" not in name and "tracked" not in name]
    start = copies[0] if build is Lazy else user
    assert all(np.allclose(copy[name], start[name], atol=1e-12) for copy in copies for name in weights)


def test_a_module_that_cannot_be_copied_asks_for_a_factory_and_works_with_one():
    with pytest.raises(ValueError, match=r"cannot be copied.*generator.*`model_factory`"):
        measure(Uncopyable())
    ours = measure(seeded(Uncopyable), val=loader(seed=1), model_factory=Uncopyable).report
    plain = measure(val=loader(seed=1)).report
    assert (ours.gap, ours.layers, ours.model_gap) == (plain.gap, plain.layers, plain.model_gap)


def test_a_factory_that_returns_the_users_own_model_is_refused():
    model = Net()
    with pytest.raises(ValueError, match="already in use"):
        measure(model, model_factory=lambda: model)


def test_a_copy_that_reaches_the_users_model_is_refused_and_the_model_restored():
    class Leaky(Net):
        def configure_optimizers(self):
            return torch.optim.SGD(ESCAPED["net"].parameters(), lr=1)

        def forward(self, x):
            return ESCAPED["net"](x)

    model = seeded(Leaky)
    ESCAPED["net"] = model.net
    with pytest.raises(ValueError, match="reached your own model"):
        measure(model)
    assert same_weights(model, seeded())
    assert all(weight.grad is None for weight in model.parameters())


def test_copies_write_nothing_into_the_users_folder():
    class Saving(Net):
        def configure_callbacks(self):
            return [L.callbacks.ModelCheckpoint("checkpoints")]

        def on_train_end(self):
            self.logger and self.logger.experiment.add_text("copies", "have a logger that takes anything")
            torch.save(self.state_dict(), "model.pt")
            self.trainer.save_checkpoint("final.ckpt")
            assert same_weights(torch.load("model.pt"), self)

    model = seeded(Saving)
    fit(model, [small(out="study")])
    assert sorted(str(file) for file in Path().rglob("*.*") if "study" not in file.parts) == [
        "checkpoints/epoch=1-step=8.ckpt",
        "final.ckpt",
        "model.pt",
    ]
    assert same_weights(torch.load("model.pt"), model)
    assert same_weights(torch.load("final.ckpt")["state_dict"], model)


def test_copies_have_a_logger_even_if_the_trainer_has_none():
    assert all(seen_by_copies(lambda trainer, module: module.logger and module.logger.experiment.log({}) is None)[1])


def test_a_slurm_allocation_does_not_reach_the_copies(monkeypatch):
    for name, value in {
        "SLURM_NTASKS": "4",
        "SLURM_JOB_NAME": "job",
        "SLURM_PROCID": "0",
        "SLURM_LOCALID": "0",
    }.items():
        monkeypatch.setenv(name, value)
    local = {"plugins": [LightningEnvironment()]}
    assert len(runs_of(measure(trainer=local).out)) == 4


def test_a_module_that_seeds_itself_still_gives_each_run_its_own_seed():
    class Seeding(Net):
        def setup(self, stage):
            L.seed_everything(3)

    draws = seen_by_copies(lambda trainer, module: float(torch.rand(())), seeded(Seeding))[1]
    assert len(set(draws[:5])) == 5
    assert draws[5] == draws[1]
