"""Modules that a plain deepcopy gets wrong."""

import threading
from pathlib import Path

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins.environments import LightningEnvironment
from safetensors.torch import load_file, save_file
from torch import nn

from gencallbacks._plan import Job
from gencallbacks._state.weights import state_of
from tests.support.in_copies import RUNS, in_copies
from tests.support.training import (
    QUIET,
    Blobs,
    Net,
    blobs,
    fit,
    loader,
    measure,
    same_weights,
    seeded,
    small,
)

ESCAPED = {}
RNG = np.random.default_rng()


class Closure(Net):
    def __init__(self):
        super().__init__()
        self.forward = lambda x: self.net(x)


class WeightNorm(Net):
    def __init__(self):
        super().__init__()
        nn.utils.weight_norm(self.net[0])


class Parametrized(Net):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.spectral_norm(self.net[0])


class Locked(Net):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class Uncopyable(Net):
    def __init__(self):
        super().__init__()
        self.stream = (step for step in range(10**6))


class Streaming(Uncopyable):
    def training_step(self, batch, batch_idx):
        next(self.stream)
        return super().training_step(batch, batch_idx)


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


COMPILES_LOGGING = pytest.mark.skipif(torch.__version__ < "2.6", reason="torch 2.5 cannot compile `self.log`")
COMPILED = [pytest.param(compiled, marks=COMPILES_LOGGING), compiled_part]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "build", [Closure, WeightNorm, Parametrized, Locked, Uncopyable, Lazy, BuiltInSetup, Attention, *COMPILED]
)
def test_copies_train_as_the_original_and_leave_it_alone(build):
    plain = seeded(build)
    fit(plain, [])
    measured = seeded(build)
    report = measure(measured, replay=True, twins=0, checkpoints=0).report
    assert same_weights(plain, measured)
    assert report.replay
    assert all(layer.distance.value > 0 and "_orig_mod" not in layer.name for layer in report.layers)
    assert len(report.layers) >= 2


@pytest.mark.parametrize("build", [Net, Lazy, BuiltInSetup, BuiltInConfigureModel, Attention])
def test_all_copies_start_from_the_same_weights(build):
    module = seeded(build)
    copies = in_copies(lambda trainer, copy: state_of(copy), module, gradient_clip_val=1e-30)
    user = state_of(module)
    weights = [name for name in user if "running" not in name and "tracked" not in name]
    start = copies[0] if build is Lazy else user
    assert all(np.allclose(copy[name], start[name], atol=1e-12) for copy in copies for name in weights)


@pytest.mark.slow
def test_a_module_that_needs_what_cannot_be_pickled_asks_for_a_factory_and_works_with_one():
    with pytest.raises(ValueError, match=r"a generator, which cannot be pickled.*`model_factory`"):
        measure(Streaming())
    ours = measure(seeded(Streaming), val=loader(seed=1), model_factory=Streaming).report
    plain = measure(val=loader(seed=1)).report
    assert (ours.gap, ours.layers, ours.model_gap) == (plain.gap, plain.layers, plain.model_gap)


def test_a_factory_that_returns_the_users_own_model_is_refused():
    model = Net()
    with pytest.raises(ValueError, match="already in use"):
        measure(model, model_factory=lambda: model)


def test_a_module_that_reaches_itself_through_a_global_is_its_copy_in_a_copy():
    class Roundabout(Net):
        def forward(self, x):
            return ESCAPED["net"](x)

    model = seeded(Roundabout)
    ESCAPED["net"] = model.net
    assert measure(model).report.gap == measure().report.gap


@pytest.mark.slow
def test_copies_write_nothing_into_the_users_folder():
    class Saving(Net):
        def configure_callbacks(self):
            return [L.callbacks.ModelCheckpoint("checkpoints")]

        def on_train_end(self):
            self.logger and self.logger.experiment.add_text("copies", "have a logger that takes anything")
            torch.save(self.state_dict(), "model.pt")
            save_file(self.state_dict(), "model.safetensors")
            np.save("bias.npy", self.net[0].bias.detach())
            self.trainer.save_checkpoint("final.ckpt")
            assert same_weights(torch.load("model.pt"), self)

    model = seeded(Saving)
    fit(model, [small(out="study")])
    assert sorted(str(file) for file in Path().rglob("*.*") if "study" not in file.parts) == [
        "bias.npy",
        "checkpoints/epoch=1-step=8.ckpt",
        "final.ckpt",
        "model.pt",
        "model.safetensors",
    ]
    assert same_weights(load_file("model.safetensors"), model)
    assert np.array_equal(np.load("bias.npy"), model.net[0].bias.detach())
    assert same_weights(torch.load("model.pt"), model)
    assert same_weights(torch.load("final.ckpt")["state_dict"], model)


def test_copies_have_a_logger_even_if_the_trainer_has_none():
    assert in_copies(lambda trainer, module: module.logger.experiment.log({}) is not None) == [True] * 2


def test_a_slurm_allocation_does_not_reach_the_copies(monkeypatch):
    for name, value in {
        "SLURM_NTASKS": "4",
        "SLURM_JOB_NAME": "job",
        "SLURM_PROCID": "0",
        "SLURM_LOCALID": "0",
    }.items():
        monkeypatch.setenv(name, value)
    local = {"plugins": [LightningEnvironment()]}
    assert in_copies(lambda trainer, module: (trainer.world_size, trainer.global_step), **local) == [(1, 4)] * 2


def test_a_module_that_seeds_itself_still_gives_each_run_its_own_seed():
    class Seeding(Net):
        def setup(self, stage):
            L.seed_everything(3)

        def on_train_end(self):
            self.draw = float(torch.rand(()))

    first, second, twin = in_copies(lambda trainer, module: module.draw, seeded(Seeding), jobs=[*RUNS, Job("twin", 1)])
    assert first == twin != second


class NoOptimizer(Net):
    configure_optimizers = L.LightningModule.configure_optimizers

    def __init__(self):
        super().__init__()


@pytest.mark.slow
def test_copies_get_their_own_version_of_lightning_clis_optimiser():
    def train(*callbacks):
        defaults = {**QUIET, "max_epochs": 3, "callbacks": list(callbacks)}
        args = [
            "fit",
            "--optimizer=Adam",
            "--optimizer.lr=0.02",
            "--lr_scheduler=ExponentialLR",
            "--lr_scheduler.gamma=0.9",
        ]
        return LightningCLI(
            NoOptimizer,
            Blobs,
            args=args,
            trainer_defaults=defaults,
            seed_everything_default=0,
            save_config_callback=None,
        )

    callback = small(replay=True, twins=0, checkpoints=0)
    plain, measured = train(), train(callback)
    assert same_weights(plain.model, measured.model)
    assert measured.trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.02 * 0.9**3)
    assert callback.report.replay
    assert callback.report.layers[0].distance.value > 0.1


def test_each_copy_gets_its_own_version_of_an_optimiser_in_a_global():
    class OutsideExamples(Net):
        def configure_optimizers(self):
            return ESCAPED["optimizer"]

    model = seeded(OutsideExamples)
    ESCAPED["optimizer"] = torch.optim.Adam(model.parameters(), model.lr)
    assert measure(model).report.gap == measure().report.gap


def test_a_factory_whose_modules_would_not_train_is_refused():
    class OutsideExamples(Net):
        def configure_optimizers(self):
            return ESCAPED["optimizer"]

    model = OutsideExamples()
    ESCAPED["optimizer"] = torch.optim.Adam(model.parameters())
    with pytest.raises(ValueError, match="optimiser holds none of the copy's parameters"):
        measure(model, model_factory=OutsideExamples)
    assert not ESCAPED["optimizer"].state


def test_a_global_generator_and_a_curriculum_are_left_as_they_were():
    class Fading(torch.utils.data.Dataset):
        def __init__(self):
            self.plain, self.scale = blobs(), 1.0

        def __len__(self):
            return 64

        def __getitem__(self, index):
            return self.scale * self.plain[index][0], self.plain[index][1]

    class Curriculum(Net):
        def on_before_backward(self, loss):
            self.net[0].bias.data += 0.1 * RNG.random()

        def on_train_epoch_end(self):
            self.trainer.train_dataloader.dataset.fade()

    Fading.fade = lambda self: setattr(self, "scale", self.scale / 2)

    def train(*callbacks):
        RNG.bit_generator.state = np.random.PCG64(0).state
        model, data = seeded(Curriculum), Fading()
        fit(model, callbacks, torch.utils.data.DataLoader(data, 16, shuffle=True))
        return model, data.scale, RNG.random()

    callback = small(replay=True, twins=0, checkpoints=0)
    plain, measured = train(), train(callback)
    assert same_weights(plain[0], measured[0])
    assert plain[1:] == measured[1:]
    assert callback.report.replay
