"""A CUDA graph trains as a plain fit does, or else is not used."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from gencallbacks._store.store import Store
from tests.support.engines import assert_same_study, trained
from tests.support.recipes import Changed, Jittered, Logging
from tests.support.training import loader, seeded

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def study(engine, make, train=None, val=None, **trainer):
    trainer = {"max_epochs": 3, "accelerator": "cuda", "devices": 1, **trainer}
    return trained(seeded(make), train or loader(200), val, trainer=trainer, engine=engine, out=engine, checkpoints=0)


RECORDED = {
    "dropout": (lambda: Changed(dropout=0.3), {}),
    "metrics and hooks": (Logging, {"val": loader(seed=1)}),
    "accumulated and clipped": (Changed, {"accumulate_grad_batches": 3, "gradient_clip_val": 0.3}),
    "reads the epoch": (lambda: Changed(lambda m, loss, *_: loss / (1 + m.current_epoch)), {}),
}


@pytest.mark.parametrize("engine", ["lockstep", "stacked"])
@pytest.mark.parametrize("case", RECORDED)
def test_a_graph_trains_as_plain_fits_do(case, engine):
    if (case, engine) == ("dropout", "stacked"):
        engine = "loop"
    make, options = RECORDED[case]
    fast = study(engine, make, **options)
    assert (fast.engine, fast.engine_note) == (engine, "It trains as plain fits do, draw for draw.")
    assert_same_study(study("lightning", make, **options), fast, 1e-3)


def counting(module, loss, *_):
    module.count = getattr(module, "count", 0) + 1
    return loss / (1 + (module.count > 20))


NOT_RECORDED = {
    "batch_idx": lambda m, loss, _, index: loss / (1 + (index > 9)),
    "global_step": lambda m, loss, *_: loss / (1 + (m.global_step > 20)),
    "changes during the training": counting,
    "random numbers on the CPU": lambda m, loss, *_: loss * random.uniform(0.9, 1),
    "reads from the GPU": lambda m, loss, *_: loss / max(loss.item(), 1),
    "waits for the GPU": lambda m, loss, batch, _: loss + 0 * batch[0][batch[1] > 0].sum(),
}


@pytest.mark.parametrize("reason", NOT_RECORDED)
def test_a_step_that_a_graph_would_freeze_runs_without_one(reason):
    def make():
        module = Changed(NOT_RECORDED[reason])
        module.count = 0
        return module

    fast = study("lockstep", make)
    assert fast.engine == "lockstep"
    assert reason in fast.engine_note.partition("no CUDA graph")[2]
    assert_same_study(study("lightning", make), fast, 1e-3)
    assert torch.rand(2, device="cuda").isfinite().all()


@pytest.mark.parametrize("engine", ["lockstep", "stacked"])
def test_a_twin_shares_its_runs_masks_and_another_run_does_not(engine):
    same = DataLoader(TensorDataset(torch.ones(200, 8), torch.zeros(200, dtype=torch.long)), 16, shuffle=True)
    found = study(engine, lambda: Changed(dropout=0.5), same)
    assert "no CUDA graph" not in found.engine_note
    weights = {(record.job.kind, record.job.run): record.weights["net.0"] for record in Store(found.out).read_all()[1]}
    assert weights["twin", 1] == pytest.approx(weights["run", 1], abs=1e-5)
    assert weights["rerun", 1] == pytest.approx(weights["run", 1], abs=1e-5)
    assert np.abs(weights["run", 2] - weights["run", 1]).max() > 1e-2


def test_a_rerun_gets_the_draws_of_its_run_from_loader_workers():
    found = study("lockstep", Changed, DataLoader(Jittered(loader(200).dataset), 16, shuffle=True, num_workers=2))
    assert "all runs share the augmentation" in found.engine_note
    weights = {record.job.name: record.weights["net.0"] for record in Store(found.out).read_all()[1]}
    assert weights["rerun-001-0"] == pytest.approx(weights["run-001"], abs=1e-5)
