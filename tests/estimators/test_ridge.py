import numpy as np
import pytest
from sklearn.linear_model import Ridge

from gencallbacks._estimators.ridge import ridge_map


def test_the_map_is_scikit_learns_ridge_regression_of_the_change():
    source, target = np.random.default_rng(0).normal(size=(2, 200, 5)) * [1, 1, 1, 1e-2, 1e-3] + 3
    theirs = Ridge(1e-5 * 200 * source.var(axis=0).mean()).fit(source, target - source)
    matrix, offset = ridge_map(source, target)
    assert matrix == pytest.approx(np.eye(5) + theirs.coef_.T, abs=1e-8)
    assert offset == pytest.approx(theirs.intercept_, abs=1e-7)


@pytest.mark.parametrize("channels", [39, 200])
def test_with_few_rows_the_map_fits_a_part_and_leaves_a_trace_of_the_source(channels):
    source, target = np.random.default_rng(0).normal(size=(2, 40, channels))
    matrix, offset = ridge_map(source, target)
    left = np.mean((source @ matrix + offset - target) ** 2) / np.mean((source - target) ** 2)
    assert 0.3 < left < 0.9


def test_rows_that_overflow_are_left_out_and_constant_activations_are_only_shifted():
    source = np.array([[1.0, 2.0], [1.0, 2.0], [np.inf, 0.0]])
    matrix, offset = ridge_map(source, np.array([[2.0, 2.0], [4.0, 2.0], [0.0, 0.0]]))
    assert (matrix.tolist(), offset.tolist()) == ([[1, 0], [0, 1]], [2, 0])
