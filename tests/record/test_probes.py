"""Probes share what comes before their layer, and keep to a budget."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from gencallbacks._record import budget, measurements
from gencallbacks._record.swap import Prober
from gencallbacks._store.records import Manifest
from gencallbacks._store.store import Store
from tests.support.engines import assert_same_study, trained
from tests.support.training import around, blobs, measure, runs_of


class Skipping(nn.Module):
    """A residual connection in the step's own code, and one that passes a whole layer by."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)) for _ in range(3))
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = self.first(x).relu_()
        return self.head(x + self.third(x + self.second(x).relu_()))


def chain():
    blocks = (nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True)) for _ in range(3))
    return nn.Sequential(*blocks, nn.Linear(8, 3))


@pytest.mark.slow
@pytest.mark.parametrize("kept_bytes", [2**28, 1000])
@pytest.mark.parametrize("build", [chain, Skipping])
def test_probes_that_skip_layers_equal_those_that_start_from_the_input(build, kept_bytes, monkeypatch):
    def study(out):
        return trained(around(build), DataLoader(blobs(200), 16, shuffle=True), engine="lightning", out=out)

    monkeypatch.setattr(measurements, "_KEPT_BYTES", kept_bytes)
    calls, linear = [], torch.nn.functional.linear
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *args: calls.append(1) or linear(*args))
    shared, fewer = study("shared"), len(calls)
    monkeypatch.setattr(measurements, "Prober", lambda *args: Prober(*args[:4], (), *args[5:]))
    assert_same_study(study("whole"), shared, tolerance=0)
    assert fewer < len(calls) - fewer


def test_the_budget_is_half_of_a_runs_training():
    manifest = Manifest(fingerprint={}, size=8000, n=4000, twins=0, repeats=0, seed=0, checkpoints=[1, 2, 4])
    # Seven layers make 8 * (2 * pairs + 3 * 400) passes, and a run on 20,000 examples affords 30,000.
    assert budget.pairs_in_budget(manifest, 7, 20_000, 1e9) == 1250
    assert budget.pairs_in_budget(manifest, 7, 100, 1e9) == budget.FEWEST_PAIRS
    assert budget.pairs_in_budget(manifest, 7, 50_000, 1e9) is None
    assert budget.pairs_in_budget(manifest, 7, 100, 1e5) is None


@pytest.mark.slow
def test_a_short_training_is_probed_on_fewer_pairs_unless_the_user_has_chosen(monkeypatch):
    monkeypatch.setattr(budget, "_FREE_OPERATIONS", 0)
    options = {"train": DataLoader(blobs(1000), 100, shuffle=True), "checkpoints": [1]}
    cut, chosen = measure(around(chain), **options), measure(around(chain), probe_pairs=500, **options)
    assert [runs_of(each.out)[0].final["probes"].shape[1] for each in (cut, chosen)] == [250, 500]
    assert [sum("probed on 250 of the 500 pairs" in n for n in each.report.notes) for each in (cut, chosen)] == [1, 0]
    assert cut.report.gap == chosen.report.gap
    assert [point.pairs for point in cut.report.curve] == [400, 400]
    assert np.isfinite([each.value for point in cut.report.curve for each in point.layer_information]).all()
    monkeypatch.setattr(budget, "_FREE_OPERATIONS", 1e30)
    assert measure(around(chain), runs=5, **options).out == cut.out
    assert (Store(cut.out).manifest.budget_pairs, runs_of(cut.out)[4].final["probes"].shape[1]) == (250, 250)
