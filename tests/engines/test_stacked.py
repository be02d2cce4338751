"""Each way in which vmap goes silently wrong is shown to be right, or to fall back."""

import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping
from safetensors.numpy import load_file, save_file
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, TensorDataset, WeightedRandomSampler
from torchmetrics.classification import MulticlassAccuracy

from gencallbacks._engines import choose
from gencallbacks._engines.stack import Stack
from gencallbacks._loaders import held_data
from gencallbacks._store.store import Store
from tests.support.engines import assert_same_study, trained
from tests.support.training import Net, blobs, loader, measure, runs_of, seeded


class Custom(Net):
    def __init__(self, build=None, optimiser=None, change=None):
        super().__init__(net=build() if build else None)
        self.optimiser, self.change = optimiser, change

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss)
        return self.change(self, loss, batch) if self.change and self.training else loss

    def configure_optimizers(self):
        return self.optimiser(self) if self.optimiser else torch.optim.SGD(self.parameters(), 0.2, momentum=0.9)


def tied():
    net = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))
    net[2].weight = net[0].weight
    return net


def frozen():
    return nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.ReLU(), nn.Linear(8, 3))


def around(*middle):
    return lambda: nn.Sequential(nn.Linear(8, 16), *(make() for make in middle), nn.ReLU(), nn.Linear(16, 3))


def scheduled(make, interval):
    def configure(module):
        optimizer = torch.optim.SGD(module.parameters(), 0.2)
        return [optimizer], [{"scheduler": make(optimizer, module), "interval": interval, "monitor": "loss"}]

    return configure


def groups(module):
    return torch.optim.AdamW(
        [{"params": module.net[0].parameters(), "lr": 0.03}, {"params": module.net[2].parameters()}]
    )


def weighted():
    return loader(72, sampler=WeightedRandomSampler(torch.linspace(0.1, 1, 72), 72), drop_last=True)


def study(engine, module=None, train=None, trainer=None, others=list, **options):
    trainer = {"max_epochs": 4, **(trainer or {})}
    data = (train or (lambda: loader(72)))()
    return trained(
        seeded(Custom, **(module or {})), data, others=others(), trainer=trainer, engine=engine, out=engine, **options
    )


EXACT = {
    "adam": {"module": {"optimiser": lambda m: torch.optim.Adam(m.parameters(), 0.02)}},
    "adamw groups": {"module": {"optimiser": groups}},
    "rmsprop": {"module": {"optimiser": lambda m: torch.optim.RMSprop(m.parameters(), 0.003)}},
    "clipped norm": {"trainer": {"gradient_clip_val": 0.3}},
    "clipped value": {"trainer": {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"}},
    "tied": {"module": {"build": tied}},
    "frozen": {"module": {"build": frozen}},
    "batch norm": {"module": {"build": around(lambda: nn.BatchNorm1d(16))}},
    "dropout": {"module": {"build": around(lambda: nn.Dropout(0.3), lambda: nn.Dropout(0.2, inplace=True))}},
    "epoch schedule": {"module": {"optimiser": scheduled(lambda o, m: lr_scheduler.StepLR(o, 1, 0.5), "epoch")}},
    "one cycle": {
        "module": {
            "optimiser": scheduled(
                lambda o, m: lr_scheduler.OneCycleLR(o, 0.5, m.trainer.estimated_stepping_batches), "step"
            )
        }
    },
    "max_steps": {"trainer": {"max_steps": 13, "max_epochs": -1}},
    "reads the clock": {"module": {"change": lambda m, loss, _: loss * (m.current_epoch + 1) / (m.global_step + 1)}},
    "weighted sampler": {"train": weighted},
}


@pytest.mark.slow
@pytest.mark.parametrize("case", EXACT.values(), ids=EXACT)
def test_a_stack_trains_as_plain_fits_do(case):
    stacked = study("stacked", **case)
    assert stacked.engine == "stacked"
    assert_same_study(study("lightning", **case), stacked)


def test_batch_norm_under_mixed_precision_gives_a_member_what_it_gives_a_plain_fit():
    module, x, types = Net(net=nn.BatchNorm1d(8)), torch.randn(2, 16, 8).bfloat16(), []

    def step(batch, batch_idx):
        types.append((normalised := module(batch)).dtype)
        return normalised.float().abs().mean()

    stack = Stack(module, torch.optim.SGD(module.parameters(), 0.1), step, seeds=[0, 1])
    with torch.autocast("cpu", torch.bfloat16):
        together, first = stack.loss(x, 0), step(x[0], 0)
        assert torch.allclose(stack.weights()["net.running_var"][0], module.net.running_var)
        assert together.item() == pytest.approx((first + step(x[1], 0)).item(), rel=1e-3)
    assert types == [torch.bfloat16] * 3


def test_a_twin_shares_its_runs_dropout_masks():
    """All examples are equal, so a twin differs from its run only if its masks or its order do."""
    same = DataLoader(TensorDataset(torch.ones(64, 8), torch.zeros(64, dtype=torch.long)), 16, shuffle=True)
    out = study("stacked", {"build": around(lambda: nn.Dropout(0.5))}, lambda: same).out
    weights = {(record.job.kind, record.job.run): record.weights["net.0"] for record in Store(out).read_all()[1]}
    assert weights["twin", 1] == pytest.approx(weights["run", 1], abs=1e-6)
    assert np.abs(weights["run", 2] - weights["run", 1]).max() > 1e-2


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 3)

    def forward(self, x):
        return self.lstm(x[None])[0][0]


class Measured(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 3))
        vars(self)["accuracy"] = MulticlassAccuracy(3)


class Rare(Dataset):
    """An augmentation that a few fetches do not show."""

    def __init__(self):
        self.plain = blobs(72)

    def __len__(self):
        return 72

    def __getitem__(self, index):
        return self.plain[index][0] * (-1 if index == 5 and random.random() < 0.5 else 1), self.plain[index][1]


@pytest.mark.slow
def test_an_augmentation_that_a_few_fetches_do_not_show_is_not_held(in_workers):
    in_workers(held_data.HeldTensors, "batch", None)
    assert study("stacked", train=lambda: DataLoader(Rare(), 16, shuffle=True)).engine == "stacked"


class Listed(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 3))
        self.decayed = [self[0].weight]


def decayed(weights):
    """Too small a term for the trial to see."""
    return lambda module, loss, _: loss + 1e-5 * sum(weight.square().sum() for weight in weights(module))


PLATEAU = scheduled(lambda o, m: lr_scheduler.ReduceLROnPlateau(o, patience=0), "epoch")
UNFIT = {
    "Adafactor": {"module": {"optimiser": lambda m: torch.optim.Adafactor(m.parameters(), 0.05)}},
    "reacts to a metric": {"module": {"optimiser": PLATEAU}},
    "callback EarlyStopping": {"others": lambda: [EarlyStopping("loss", check_on_train_epoch_end=True)]},
    "differs from copy to copy": {"module": {"change": lambda m, loss, _: loss / loss.item()}},
    "dynamic shape": {"module": {"change": lambda m, loss, batch: loss * batch[0][batch[1] > 0].mean()}},
    "step fails there": {"module": {"build": Recurrent}},
    "the step fails there": {
        "module": {"build": Measured, "change": lambda m, loss, b: loss + m.net.accuracy(b[1], b[1])}
    },
    "requires_grad": {"module": {"change": decayed(lambda m: [w for w in m.parameters() if w.requires_grad])}},
    "other than through its layer": {"module": {"build": Listed, "change": decayed(lambda m: m.net.decayed)}},
    "lazy": {"module": {"build": lambda: nn.Sequential(nn.LazyLinear(3))}},
    "trainer.strategy": {"module": {"change": lambda m, loss, _: loss * m.optimizers().param_groups[0]["lr"]}},
}
ONLY_THE_STACK = {*list(UNFIT)[3:9], "Adafactor"}


@pytest.mark.slow
@pytest.mark.parametrize(("reason", "case"), UNFIT.items(), ids=UNFIT)
def test_what_a_stack_would_get_wrong_is_refused_or_trained_another_way(reason, case, monkeypatch):
    case = {**case, "checkpoints": 0}
    with pytest.raises(ValueError, match=f"engine=.stacked.. cannot be used.*{reason}"):
        study("stacked", **case)
    monkeypatch.setattr(choose, "_SECONDS_FOR_TRIALS", 0)
    automatic = study("auto", **case)
    assert reason in automatic.engine_note
    assert automatic.engine == ("loop" if reason in ONLY_THE_STACK else "tuned")
    assert_same_study(study("lightning", **case), automatic)


def test_a_hook_that_acts_only_after_the_trial_rules_out_the_loop():
    class Late(Net):
        def on_train_epoch_start(self):
            self.net[0].requires_grad_(self.current_epoch < 10)

    with pytest.raises(ValueError, match="its own `on_train_epoch_start`"):
        measure(seeded(Late), engine="stacked")


@pytest.mark.slow
def test_a_step_that_turns_random_after_the_trial_falls_back():
    case = {"module": {"change": lambda m, loss, _: loss * (random.random() if m.current_epoch == 3 else 1)}}
    stacked = study("stacked", **case)
    assert stacked.engine == "lightning"
    assert "failed after its trial (the step draws random numbers" in stacked.engine_note
    assert_same_study(study("lightning", **case), stacked)


class Scaled(TensorDataset):
    def __getitem__(self, index):
        return self.scale * self.tensors[0][index], self.tensors[1][index]


CURRICULUM = Scaled(*blobs(72).tensors)


@pytest.mark.slow
def test_a_step_that_changes_the_dataset_after_the_trial_falls_back():
    def change(module, loss, _):
        CURRICULUM.scale = 0.1 if module.current_epoch >= 2 else CURRICULUM.scale
        return loss

    def train():
        CURRICULUM.scale = 1.0
        return DataLoader(CURRICULUM, 8, shuffle=True)

    case = {"module": {"change": change}, "train": train}
    stacked = study("stacked", **case)
    assert "the step changes the dataset" in stacked.engine_note
    assert_same_study(study("lightning", **case), stacked)


def test_the_trial_catches_a_stack_that_is_wrong(in_workers):
    in_workers(Stack, "clip_norm", lambda stack, limit: nn.utils.clip_grad_norm_(stack._leaves, limit))
    with pytest.raises(ValueError, match="its trial differs from a plain fit in net"):
        study("stacked", trainer={"gradient_clip_val": 0.3})


@pytest.mark.slow
def test_a_member_that_diverges_leaves_the_others_alone():
    x, y = blobs(72).tensors
    case = {
        "train": lambda: DataLoader(TensorDataset(x, y), 16, shuffle=True),
        "module": {
            "change": lambda m, loss, b: loss / ((b[0] != x[5]).any(1).all() | torch.tensor(m.current_epoch < 3))
        },
        "runs": 12,
    }
    stacked = study("stacked", **case)
    assert 0 < sum(run.diverged for run in runs_of(stacked.out)) < 12
    assert stacked.engine == "stacked"
    assert_same_study(study("lightning", **case), stacked)


@pytest.mark.slow
def test_a_study_that_was_cut_short_keeps_its_engine_and_its_figures():
    whole = measure(seeded(Custom), loader(72), trainer={"max_epochs": 4}, engine="stacked", out="stacked").report
    for name in ("run-002", "twin-001-0"):
        (Store("stacked").path / f"runs/{name}.safetensors").unlink()
    assert measure(seeded(Custom), loader(72), trainer={"max_epochs": 4}, out="stacked").report == whole


@pytest.mark.parametrize("name", ["score", "loss", "projection", "witnesses/net.0", "earlier/1/witnesses/net.2"])
def test_the_comparison_of_engines_notices_one_wrong_measurement(name, plain_study):
    assert_same_study(plain_study, other := SimpleNamespace(out=Path(shutil.copytree(plain_study.out, "other"))))
    arrays = load_file(file := other.out / "runs/run-001.safetensors")
    save_file({**arrays, name: 1.01 * arrays[name] + 0.1}, file)
    with pytest.raises(AssertionError, match=name):
        assert_same_study(plain_study, other)


@pytest.fixture(scope="module")
def plain_study(tmp_path_factory):
    return trained(out=tmp_path_factory.mktemp("plain"))
