"""The transport cost in function space, on predictions whose cost is known."""

import numpy as np
import pytest
from scipy.stats import wasserstein_distance
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.datasets import load_iris
from sklearn.linear_model import LinearRegression
from sklearn.svm import LinearSVC

from gencallbacks import measure_learner
from gencallbacks._estimators.intervals import mean_of_grid
from gencallbacks._estimators.transport import dual_terms, plug_in_terms
from tests.support.training import measure


def predictions(runs, size, move, rng):
    member = rng.random((runs, size)) < 0.5
    first = rng.uniform(0.3, 0.7, member.shape) + move * member * rng.choice([-1, 1], size)
    return np.stack([first, 1 - first], axis=-1), member


def test_for_two_classes_the_plug_in_is_the_distance_on_the_line():
    probabilities, member = predictions(9, 30, 0.1, np.random.default_rng(0))
    member[:, 0] = True
    sides = [(each[side], each[~side]) for each, side in zip(probabilities[..., 0].T, member.T, strict=True)]
    expected = [wasserstein_distance(*each) if all(map(len, each)) else 0 for each in sides]
    assert plug_in_terms(probabilities, member).mean(axis=0) == pytest.approx(expected)


@pytest.mark.parametrize("move", [0.0, 0.05, 0.2])
def test_the_two_estimates_bracket_the_cost_and_close_in_with_more_runs(move):
    rng, widths = np.random.default_rng(0), []
    for runs in (8, 64):
        found = predictions(runs, 300, move, rng)
        lower, upper = (mean_of_grid(terms(*found)) for terms in (dual_terms, plug_in_terms))
        assert lower.low <= move <= upper.high
        widths.append(upper.value - lower.value)
    assert widths[1] < min(widths[0] / 2, 0.06)


class OnlyClasses(ClassifierMixin, BaseEstimator):
    def fit(self, X, y):
        self.predict = LinearSVC().fit(X, y).predict
        return self


def test_a_classifier_without_probabilities_gets_the_cost_of_its_predicted_classes():
    report = measure_learner(OnlyClasses(), *load_iris(return_X_y=True), runs=8)
    bound = report.bounds["transport_predictions"]
    assert bound.gap == pytest.approx(report.gap.value)
    assert 0 < bound.gap <= bound.value < 0.1


def test_a_regression_has_no_such_cost():
    X, y = load_iris(return_X_y=True)
    report = measure_learner(LinearRegression(), X, y, runs=4)
    assert "transport_predictions" not in report.bounds
    assert "no classifier" in report.transport.predictions.plug_in.reason


@pytest.mark.slow
def test_the_twins_figure_needs_32_twins_and_bounds_the_gap():
    few, enough = (measure(twins=twins, runs=8).report for twins in (31, 32))
    assert "32 finished twins" in few.transport.predictions.twins.reason
    assert "twins" not in few.bounds["transport_predictions"].inputs
    cost = enough.transport.predictions
    assert 0 < enough.bounds["transport_predictions"].gap < cost.twins.low < cost.twins.value < cost.twins.high <= 1


def test_groups_are_weighed_as_in_the_gap():
    X, y = load_iris(return_X_y=True)
    groups = np.random.default_rng(0).integers(40, size=150)
    report = measure_learner(OnlyClasses(), X, y, runs=8, groups=groups)
    assert report.bounds["transport_predictions"].gap == pytest.approx(report.gap.value)
    assert report.bounds["transport_predictions"].value >= abs(report.gap.value) > 0
