import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist
from scipy.stats import wasserstein_distance
from sklearn.metrics import mutual_info_score

from gencallbacks._estimators.counting import counting_terms
from gencallbacks._estimators.intervals import mean_of_grid, p_value
from gencallbacks._estimators.sketch import sketch
from gencallbacks._estimators.transport import w1_between_clouds, w1_on_line, witness_terms


def test_counting_equals_scikit_learn():
    rng = np.random.default_rng(0)
    x = rng.integers(2, size=500)
    y = x + rng.integers(3, size=500)
    assert counting_terms(x, y).mean() == pytest.approx(mutual_info_score(x, y))
    assert counting_terms(x, np.zeros(500)).mean() == 0


def test_w1_on_a_line_equals_scipy_and_marks_an_empty_side():
    rng = np.random.default_rng(0)
    values, side = np.sort(rng.normal(size=(12, 5)).round(1), axis=0), rng.random((12, 5)) < 0.5
    side[:, 4] = True
    costs = w1_on_line(np.diff(values, axis=0), side)
    assert costs[:4] == pytest.approx(
        [wasserstein_distance(v[s], v[~s]) for v, s in zip(values.T[:4], side.T[:4], strict=True)]
    )
    assert np.isnan(costs[4])


def test_w1_between_a_cloud_and_its_shift_is_the_length_of_the_shift():
    cloud = np.random.default_rng(0).normal(size=(20, 2))
    assert w1_between_clouds(cdist(cloud, cloud + np.array([3, 4]))) == pytest.approx(5)
    assert w1_between_clouds(cdist(cloud, cloud)) == 0


def test_a_witness_never_exceeds_w1():
    rng = np.random.default_rng(0)
    side = np.arange(30) < 12
    cloud = rng.normal(size=(30, 3)) + side[:, None] * np.array([2, 0, 0])
    assert 1 < witness_terms(cloud[:, 0], side).mean() <= w1_between_clouds(cdist(cloud[side], cloud[~side]))


def test_a_sketch_keeps_distances():
    points = np.random.default_rng(0).normal(size=(6, 200_000)).astype(np.float32) * np.arange(6)[:, None] + 1
    assert pdist(sketch(points, 4096)) == pytest.approx(pdist(points), rel=0.04)


@pytest.mark.parametrize(("by_run", "by_pair"), [(0, 0), (0.5, 0), (0, 2), (0.3, 1)])
def test_intervals_count_the_variation_of_both_runs_and_pairs(by_run, by_pair):
    rng = np.random.default_rng(0)
    grids = (
        by_run * rng.normal(size=(8, 1)) + by_pair * rng.normal(size=60) + rng.normal(size=(8, 60)) for _ in range(600)
    )
    covered = np.mean([estimate.low <= 0 <= estimate.high for estimate in map(mean_of_grid, grids)])
    assert 0.92 <= covered <= 0.995


def test_a_null_that_equals_the_observation_counts_against_it():
    assert p_value(0.0, np.zeros(99)) == 1
    assert p_value(1.0, np.zeros(99)) == 0.01
