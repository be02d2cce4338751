"""The true-positive rate at few false positives, and the interval of a skewed mean."""

import numpy as np
import pytest
from scipy.stats import norm

from gencallbacks._estimators.intervals import mean_of_samples, mean_of_skewed
from gencallbacks._estimators.roc import threshold, true_positives


@pytest.mark.parametrize(("others", "rate", "shift"), [(199, 0.01, 2), (1000, 0.01, 1), (3000, 0.001, 2)])
def test_the_interval_covers_the_true_rate(others, rate, shift):
    rng, truth = np.random.default_rng(0), norm.sf(norm.isf(rate) - shift)
    found = [true_positives(rng.normal(shift, size=500), rng.normal(size=others), rate, rng).rate for _ in range(60)]
    assert np.mean([each.low <= truth <= each.high for each in found]) >= 0.9
    assert np.mean([each.value for each in found]) == pytest.approx(truth, rel=0.2)
    assert np.mean([each.low for each in found]) > truth / 5


@pytest.mark.parametrize("draw", [lambda rng, size: rng.normal(size=size), lambda rng, size: np.zeros(size)])
def test_chance_finds_one_in_a_hundred_even_where_all_values_are_equal(draw):
    rng = np.random.default_rng(0)
    found = [true_positives(draw(rng, 1000), draw(rng, 999), 0.01, rng) for _ in range(100)]
    assert np.mean([each.rate.value for each in found]) == pytest.approx(0.01, abs=0.002)
    assert np.mean([each.p <= 0.025 for each in found]) <= 0.05


def test_the_rate_counts_the_members_above_the_threshold():
    rng = np.random.default_rng(0)
    members, others = rng.normal(2, size=300), rng.normal(size=450)
    assert true_positives(members, others, 0.01, rng).rate.value == np.mean(members > threshold(others, 0.01))
    assert np.sum(others > threshold(others, 0.01)) == 3


def test_the_interval_of_a_skewed_mean_covers_where_students_is_too_low():
    # One sample in twenty is ten times the others, so a fifth of the sets of 32 have none of those.
    rng = np.random.default_rng(0)
    samples = rng.random((400, 32)) * np.where(rng.random((400, 32)) < 0.05, 1, 0.1)
    truth = (0.05 + 0.95 * 0.1) / 2
    student, skewed = [mean_of_samples(row) for row in samples], [mean_of_skewed(row, 1.0) for row in samples]
    assert np.mean([each.low <= truth <= each.high for each in student]) < 0.85
    assert np.mean([each.low <= truth <= each.high for each in skewed]) >= 0.95
    assert np.median([each.high for each in skewed]) < 3 * truth
