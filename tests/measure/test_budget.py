"""Witnesses may cost only a share of the training."""

import numpy as np
import pytest
import torch

from gencallbacks._measure import budget
from gencallbacks._store.records import Manifest
from gencallbacks._store.store import Store
from tests.support.training import loader, measure, runs_of


def witnessed_pairs(callback, run=0):
    return runs_of(callback.out)[run].witnesses["net.0"].shape[1]


def test_the_budget_is_a_tenth_of_a_runs_training_and_the_checkpoints_give_way_first():
    manifest = Manifest(fingerprint={}, size=8000, n=4000, twins=0, repeats=0, seed=0, checkpoints=[1, 2, 4])

    def afforded(trained, operations=1e9, device="cpu"):
        return budget.budget_of(manifest, trained, operations, torch.device(device))

    # Witnesses on the 8000 examples, and on 800 at each of the curve's four points, cost as much as 18,667 in steps.
    assert afforded(187_000) == afforded(100, 1e5) == afforded(100, 1e7, "cuda") == (None, False)
    assert afforded(186_000) == (None, True)
    assert afforded(50_001) == (1500, True)
    assert afforded(100) == (budget.FEWEST_PAIRS, True)


@pytest.mark.slow
def test_a_short_training_gets_witnesses_on_fewer_pairs_unless_the_user_has_chosen(monkeypatch):
    monkeypatch.setattr(budget, "_FREE_OPERATIONS", 0)
    options = {"train": loader(1000, batch_size=100), "checkpoints": [1]}
    cut, chosen = measure(**options), measure(probe_pairs=500, **options)
    assert [witnessed_pairs(each) for each in (cut, chosen)] == [250, 500]
    assert [sum("on 250 of the 500 pairs" in n for n in each.report.notes) for each in (cut, chosen)] == [1, 0]
    assert cut.report.gap == chosen.report.gap
    assert [point.pairs for point in cut.report.curve] == [400, 400]
    assert np.isfinite([each.value for point in chosen.report.curve for each in point.layer_information]).all()
    for point in cut.report.curve:
        assert point.information.value == point.information_in_outputs.value
        assert all("too short" in each.reason for each in (*point.layer_information, point.eta, point.transport.lower))
    assert not any(name.startswith("witnesses/") for name in runs_of(cut.out)[0].by_epoch[1])
    monkeypatch.setattr(budget, "_FREE_OPERATIONS", 1e30)
    assert measure(runs=5, **options).out == cut.out
    assert (Store(cut.out).manifest.budget_pairs, witnessed_pairs(cut, run=4)) == (250, 250)
