"""The fast engines take what ordinary recipes have, and say in which sense they equal plain fits."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate
from torchmetrics.classification import MulticlassAccuracy

from gencallbacks._engines import choose
from gencallbacks._engines.bare_trainer import BareTrainer
from gencallbacks._loaders import held_data
from gencallbacks._store.store import Store
from tests.support.engines import assert_same_study, trained
from tests.support.recipes import Changed, Jittered, Logging, jittered
from tests.support.reporting import heard, is_copy, tell
from tests.support.training import Blobs, Net, around, blobs, loader, measure, seeded

pytestmark = pytest.mark.slow
FAST = ["loop", "stacked"]


def study(engine, make=Changed, train=lambda: loader(72), val=None, out=None, **trainer):
    found = trained(seeded(make), train(), val, trainer={"max_epochs": 3, **trainer}, engine=engine, out=out or engine)
    assert found.engine == engine
    return found


def weights_of(found):
    return {record.job.name: record.weights["net.0"] for record in Store(found.out).read_all()[1]}


def doubled(items):
    x, y = default_collate(items)
    return {"x": 2 * x, "y": y}


class FromDict(Changed):
    def training_step(self, batch, batch_idx):
        return super().training_step((batch["x"], batch["y"]), batch_idx)


class Normalising(Changed):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return 0.5 * batch[0] + 1, batch[1]


EXACT = {
    "metrics and validation": {"make": Logging, "val": loader(seed=1)},
    "accumulation": {"accumulate_grad_batches": 2, "gradient_clip_val": 0.3},
    "accumulation up to max_steps": {"accumulate_grad_batches": 2, "max_steps": 7, "max_epochs": -1},
    "collate_fn": {"make": FromDict, "train": lambda: loader(72, collate_fn=doubled)},
    "batch hook": {"make": Normalising},
    "double precision": {"precision": "64-true"},
    "dropout": {"make": lambda: Changed(dropout=0.3)},
}


@pytest.mark.parametrize("case", EXACT.values(), ids=EXACT)
def test_every_engine_trains_these_draw_for_draw(case):
    plain = study("lightning", **case)
    for engine in FAST:
        assert_same_study(plain, fast := study(engine, **case))
        assert "as plain fits do, draw for draw" in fast.engine_note


@pytest.mark.parametrize("engine", FAST)
def test_bf16_autocast_is_kept(engine):
    plain, fast = (weights_of(study(each, precision="bf16-mixed"))["run-001"] for each in ("lightning", engine))
    single = weights_of(study(engine, out="single"))["run-001"]
    assert np.abs(fast - plain).max() < 0.03
    assert np.abs(fast - single).max() > 1e-4


def test_each_copy_scales_its_fp16_loss_as_a_plain_fit_does(monkeypatch, in_workers):
    """Lightning would use bf16 on a CPU. The scale starts so high that the first steps overflow, and are skipped."""

    def fp16(connector):
        return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**20))

    monkeypatch.setattr(_AcceleratorConnector, "_check_and_init_precision", fp16)
    in_workers(_AcceleratorConnector, "_check_and_init_precision", fp16)
    assert_same_study(study("lightning", gradient_clip_val=0.3), study("loop", gradient_clip_val=0.3))
    with pytest.raises(ValueError, match="a loss scale of its own"):
        study("stacked")


@pytest.mark.parametrize("engine", FAST)
def test_a_pool_that_does_not_fit_is_streamed(engine, in_workers):
    in_workers(held_data, "free_bytes", lambda device: 100)
    in_workers(held_data.HeldTensors, "batch", None)
    assert_same_study(study("lightning"), study(engine))


def test_the_loop_augments_draw_for_draw():
    case = {"make": lambda: Changed(lambda m, loss, *_: loss * random.uniform(0.5, 1), 0.2), "train": jittered}
    assert_same_study(study("lightning", **case), fast := study("loop", **case))
    assert "as plain fits do, draw for draw" in fast.engine_note


def alike(**options):
    """All examples are equal, so a twin differs from its run only if its random numbers do."""
    return DataLoader(TensorDataset(torch.ones(64, 8), torch.zeros(64, dtype=torch.long)), 16, shuffle=True, **options)


def noisy_batches(items):
    x, y = default_collate(items)
    return x + torch.randn_like(x), y


def noisy_step(module, loss, batch, _):
    return loss * np.random.uniform(0.5, 1) + module(batch[0] + torch.randn_like(batch[0])).square().mean() / 10


@pytest.mark.parametrize("engine", FAST)
@pytest.mark.parametrize("workers", [0, 2])
def test_a_twin_shares_the_draws_of_a_random_collate_fn_and_other_runs_do_not(engine, workers):
    found = study(engine, train=lambda: alike(collate_fn=noisy_batches, num_workers=workers))
    weights = weights_of(found)
    assert weights["twin-001-0"] == pytest.approx(weights["run-001"], abs=1e-6)
    assert np.abs(weights["run-002"] - weights["run-001"]).max() > 1e-2


def test_no_stack_takes_a_random_step_since_its_runs_would_share_the_draws():
    with pytest.raises(ValueError, match="the step draws random numbers"):
        study("stacked", lambda: Changed(noisy_step))


def test_each_member_of_a_stack_gets_an_augmentation_of_its_own(in_workers):
    step, zeros = BareTrainer.step, TensorDataset(torch.zeros(72, 8), torch.arange(72) % 3)
    in_workers(BareTrainer, "step", lambda self, batch, index: tell(batch[0]) or step(self, batch, index))
    with heard() as steps:
        study("stacked", train=lambda: DataLoader(Jittered(zeros), 12, shuffle=True))
    drawn = torch.cat([x[:4].flatten(0, 1) for x in steps[-9:]])
    assert len(drawn.unique(dim=0)) == len(drawn) == 4 * 36 * 3
    assert float(drawn.std()) == pytest.approx(0.3, rel=0.05)


def test_the_loops_draws_do_not_depend_on_the_free_memory(in_workers):
    case = {"make": lambda: Changed(noisy_step, 0.2), "train": jittered}
    held = study("loop", **case)
    in_workers(held_data, "free_bytes", lambda device: 100)
    assert_same_study(held, study("loop", out="streamed", **case))


class Weighing(Net):
    """Its loss depends on a metric."""

    def __init__(self):
        super().__init__()
        self.accuracy = MulticlassAccuracy(3)

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(logits := self(batch[0]), batch[1])
        return loss * (1.5 - self.accuracy(logits, batch[1])) if self.training else loss


def test_a_step_that_acts_on_a_metric_gets_it_in_the_loop_and_no_stack():
    assert_same_study(study("lightning", Weighing), study("loop", Weighing))
    with pytest.raises(ValueError, match="the step acts on a metric"):
        study("stacked", Weighing)


@pytest.mark.parametrize("engine", FAST)
def test_a_datamodules_batch_hook_sees_the_epoch(engine):
    class Fading(Blobs):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] * (0.5 if self.trainer.training and self.trainer.current_epoch >= 3 else 1), batch[1]

    options = {"trainer": {"max_epochs": 5}}
    assert_same_study(*(trained(datamodule=Fading(), engine=e, out=e, **options) for e in ("lightning", engine)))


def test_an_error_of_the_users_own_is_not_blamed_on_an_engine():
    class Failing(Net):
        def on_train_epoch_end(self):
            assert self.current_epoch < 9 or not is_copy(self.trainer), "the user's own"

    with pytest.raises(AssertionError, match="the user's own"):
        measure(seeded(Failing), trainer={"max_epochs": 10}, engine="workers", workers=2)


def test_a_step_that_acts_on_what_a_hook_sets_is_refused():
    class Annealed(Changed):
        def on_train_epoch_start(self):
            self.scale = 1.0 if self.current_epoch < 10 else 0.1

    module = seeded(Annealed, lambda m, loss, *_: loss * m.scale)
    with pytest.raises(ValueError, match="its own `on_train_epoch_start`"):
        measure(module, engine="loop")


@pytest.mark.parametrize("lr", [1e-3, 1e-1])
def test_rounding_that_adam_and_batch_norm_magnify_rules_no_engine_out(lr):
    net = around(lambda: nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3)), lr=lr)
    assert trained(net, engine="stacked").engine == "stacked"


def test_a_wrong_engine_is_caught_though_it_draws_otherwise(in_workers):
    in_workers(BareTrainer, "_advance", lambda self, interval: None)
    with pytest.raises(ValueError, match="its trial differs from a plain fit in net"):
        study("stacked", lambda: Changed(dropout=0.2), jittered, precision="bf16-mixed")


@pytest.mark.parametrize("after_trial", [False, True])
def test_a_fault_of_ours_is_logged_with_its_traceback_and_warned_of(
    after_trial, monkeypatch, engine_faults, in_workers
):
    def broken(self):
        self.counters.current_epoch += 1
        return {}["our fault"] if self.counters.current_epoch > 2 * after_trial else None

    in_workers(BareTrainer, "end_epoch", broken)
    monkeypatch.setattr(choose, "_SECONDS_FOR_TRIALS", 0)
    with pytest.warns(UserWarning, match="failed unexpectedly .KeyError: 'our fault'"):
        found = measure(train=DataLoader(blobs(72), 8), trainer={"max_epochs": 4}, out="study")
    assert (found.report.engine, found.report.runs) == ("lightning" if after_trial else "tuned", 4)
    assert "in broken" in (found.out / "errors.log").read_text()
    assert "in broken" in engine_faults[0]
    engine_faults.clear()
