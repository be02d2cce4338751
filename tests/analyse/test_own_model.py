"""One model's information and certificate, against known answers and a null."""

import numpy as np
import pytest

from experiments.own_model import certified, informed, report_of
from gencallbacks._analyse.shift import shift_check
from gencallbacks._store.records import ModelRecord


def mean_of(simulate, kind, count):
    rng = np.random.default_rng(1)
    rows = [simulate(kind, rng) for _ in range(count)]
    return {key: np.mean([row[key] for row in rows]) for key in rows[0]}


@pytest.mark.parametrize("kind", ["planted", "memoriser"])
def test_the_information_is_near_the_truth_and_its_interval_seldom_above(kind):
    found = mean_of(informed, kind, 20)
    assert 0.8 * found["truth"] < found["information"] < 1.1 * found["truth"]
    assert found["too_high"] <= 0.1
    assert found["noise"] == 0


def test_a_blind_model_is_noise():
    assert mean_of(informed, "blind", 20)["noise"] >= 0.95


def test_a_model_whose_scores_are_all_equal_is_noise_with_room_above():
    model = report_of([np.ones(100), np.ones(100)], [np.zeros(100), np.zeros(100)])
    assert model.information.is_noise
    assert model.bounds["no_contraction"].high > 0


def test_the_certificate_of_the_best_of_20_holds_only_with_its_correction():
    assert mean_of(certified, "best of 20", 200)["failed"] <= 0.07
    assert mean_of(certified, "best of 20, uncorrected", 200)["failed"] > 0.5


def test_scores_that_differ_by_rounding_alone_are_no_shift():
    halfway = {"unvisited": np.full(500, 0.3), "heldout": np.full(500, 0.3 + 1e-7)}
    assert shift_check(ModelRecord(n=1000, against="test", halfway=halfway)).passed
