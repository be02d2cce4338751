"""Witnesses may cost only a share of the training."""

import numpy as np
import pytest

from gencallbacks._record import budget
from gencallbacks._store.records import Manifest
from gencallbacks._store.store import Store
from tests.support.training import loader, measure, runs_of


def witnessed_pairs(callback, run=0):
    return runs_of(callback.out)[run].witnesses["net.0"].shape[1]


def test_the_budget_is_half_of_a_runs_training():
    manifest = Manifest(fingerprint={}, size=8000, n=4000, twins=0, repeats=0, seed=0, checkpoints=[1, 2, 4])
    # A run on 24,000 examples affords witnesses on 6000, of which the curve's four points take 800 each.
    assert budget.pairs_in_budget(manifest, 24_000, 1e9) == 1400
    assert budget.pairs_in_budget(manifest, 100, 1e9) == budget.FEWEST_PAIRS
    assert budget.pairs_in_budget(manifest, 50_000, 1e9) is None
    assert budget.pairs_in_budget(manifest, 100, 1e5) is None


@pytest.mark.slow
def test_a_short_training_gets_witnesses_on_fewer_pairs_unless_the_user_has_chosen(monkeypatch):
    monkeypatch.setattr(budget, "_FREE_OPERATIONS", 0)
    options = {"train": loader(1000, batch_size=100), "checkpoints": [1]}
    cut, chosen = measure(**options), measure(probe_pairs=500, **options)
    assert [witnessed_pairs(each) for each in (cut, chosen)] == [250, 500]
    assert [sum("on 250 of the 500 pairs" in n for n in each.report.notes) for each in (cut, chosen)] == [1, 0]
    assert cut.report.gap == chosen.report.gap
    assert [point.pairs for point in cut.report.curve] == [400, 400]
    assert np.isfinite([each.value for point in cut.report.curve for each in point.layer_information]).all()
    monkeypatch.setattr(budget, "_FREE_OPERATIONS", 1e30)
    assert measure(runs=5, **options).out == cut.out
    assert (Store(cut.out).manifest.budget_pairs, witnessed_pairs(cut, run=4)) == (250, 250)
