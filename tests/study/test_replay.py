"""A copy that is given all of the data and the user's random state ends with the user's weights."""

import lightning.pytorch as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import callbacks
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import BatchSampler, DataLoader, Sampler, WeightedRandomSampler

from gencallbacks import GeneralizationCallback
from gencallbacks._engines import choose
from tests.support.recipes import Jittered
from tests.support.training import Net, blobs, fit, loader, measure, seeded

pytestmark = pytest.mark.slow
# After the seven steps of an engine's trial.
LATE = 3


class Averaged(torch.optim.SGD):
    """Every fourth step goes halfway back."""

    def step(self, closure=None):
        loss = super().step(closure)
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            state["steps"] = state.get("steps", 0) + 1
            if state["steps"] % 4 == 0:
                state["slow"] = weight.data.lerp_(state.get("slow", weight.data), 0.5).clone()
        return loss


class Mixed(Net):
    def __init__(self, optimiser, schedule, dropout):
        super().__init__(net=nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(dropout), nn.Linear(16, 3)))
        self.optimiser, self.schedule = optimiser, schedule

    def configure_optimizers(self):
        optimizer, (interval, make) = OPTIMISERS[self.optimiser](self.parameters()), SCHEDULES[self.schedule]
        schedule = {"scheduler": make(optimizer, self.trainer), "interval": interval, "monitor": "val_loss"}
        return {"optimizer": optimizer, "lr_scheduler": schedule}


class Freezes(Mixed):
    def on_train_epoch_start(self):
        self.net[0].requires_grad_(self.current_epoch < LATE)


class NoisyGradients(Mixed):
    def on_before_optimizer_step(self, optimizer):
        if self.current_epoch >= LATE:
            self.net[3].bias.grad += torch.randn(3)


class ActsInValidation(Mixed):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.shrink()

    def shrink(self):
        if self.current_epoch == LATE:
            self.net[0].weight.data.mul_(0.9)


class DrawsInValidation(Mixed):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0] + torch.randn_like(batch[0])), batch[1]))


class Prunes(L.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        if trainer.current_epoch >= LATE:
            module.net[0].weight.data[:, ::2] = 0


class WarmsUp(L.Callback):
    def on_train_batch_start(self, trainer, module, *_):
        trainer.optimizers[0].param_groups[0]["lr"] *= 1.1 if trainer.global_step < 10 else 1


class Shuffled(Sampler):
    def __len__(self):
        return 64

    def __iter__(self):
        return iter(np.random.permutation(64).tolist())


OPTIMISERS = {
    "momentum": lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9),
    "adamw": lambda weights: torch.optim.AdamW(weights, 0.02),
    "rmsprop": lambda weights: torch.optim.RMSprop(weights, 0.01),
    "averaged": lambda weights: Averaged(weights, 0.1),
}
SCHEDULES = {
    "constant": ("epoch", lambda optimizer, _: lr_scheduler.ConstantLR(optimizer, 1)),
    "cosine": ("epoch", lambda optimizer, _: lr_scheduler.CosineAnnealingLR(optimizer, 5)),
    "steps": ("step", lambda optimizer, _: lr_scheduler.StepLR(optimizer, 9, 0.3)),
    "linear": ("step", lambda optimizer, it: lr_scheduler.LinearLR(optimizer, 1, 0.1, it.estimated_stepping_batches)),
    "plateau": ("epoch", lambda optimizer, _: lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, threshold=0.5)),
}
LOADERS = (
    lambda data: DataLoader(data, 16, shuffle=True),
    lambda data: DataLoader(data, 12, shuffle=True, drop_last=True, generator=torch.Generator().manual_seed(5)),
    lambda data: DataLoader(data, 16, sampler=WeightedRandomSampler(torch.linspace(0.1, 1, 64), 64)),
    lambda data: DataLoader(data, 16, sampler=Shuffled()),
    lambda data: DataLoader(data, batch_sampler=type("Own", (BatchSampler,), {})(Shuffled(), 16, False)),
)
CALLBACKS = (
    Prunes,
    WarmsUp,
    lambda: callbacks.EarlyStopping("val_loss", min_delta=9, patience=LATE),
    lambda: callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=LATE, annealing_epochs=1),
    lambda: callbacks.GradientAccumulationScheduler({LATE: 2}),
    lambda: callbacks.LambdaCallback(on_train_end=lambda trainer, module: module.net[3].bias.data.zero_()),
)


@pytest.mark.parametrize("seed", range(18))
def test_any_mix_is_replayed_on_the_path_that_the_default_takes(seed, monkeypatch):
    """Every third mix has nothing that rules out the fast paths, which the default takes for a longer study."""
    monkeypatch.setattr(choose, "_SECONDS_FOR_TRIALS", 0)
    rng, is_plain = np.random.default_rng(seed), seed % 3 == 0

    def pick(options, plain):
        return list(options)[rng.integers(plain if is_plain else len(options))]

    kind = pick((Mixed, DrawsInValidation, Freezes, NoisyGradients, ActsInValidation), 2)
    module = seeded(kind, pick(OPTIMISERS, 3), pick(SCHEDULES, 4), pick((0, 0.2), 2))
    others = [make() for make in CALLBACKS if not is_plain and rng.random() < 0.25]
    train, clip = pick(LOADERS, 3)(pick((blobs(), Jittered(blobs())), 2)), pick((None, 0.5), 2)
    callback = GeneralizationCallback(runs=4, twins=0, checkpoints=0, replay=True, strict=True)
    fit(module, [*others, callback], train, loader(32, seed=1, shuffle=False), max_epochs=5, gradient_clip_val=clip)
    assert (callback.report.replay, callback.report.runs) == (True, 4)
    assert not is_plain or callback.report.engine in ("loop", "stacked")


def test_a_replay_notices_another_learner(monkeypatch):
    """Workers import their libraries anew, and so lack what a script has changed in one."""
    step = torch.optim.Adam.step
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self, closure: (step(self, closure), step(self))[0])
    with pytest.warns(UserWarning, match="replay differs"):
        assert measure(replay=True).report.replay is False
