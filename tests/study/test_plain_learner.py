from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.datasets import load_iris
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC

from gencallbacks import load_report, measure_learner

RNG = np.random.default_rng(0)
X, NAMES = RNG.normal(size=(600, 5)), RNG.choice(["cat", "dog"], 600)


def mean_of(points):
    return points.mean(axis=0)


def squared(mean, points):
    return ((points - mean) ** 2).sum(axis=1)


def test_one_nearest_neighbour_on_random_labels_has_a_gap_of_one_half():
    report = measure_learner(KNeighborsClassifier(1), X, NAMES, out="study", vc_dimension=300)
    assert report == load_report("study")
    assert report.train_loss.value == 0
    assert report.gap.value == pytest.approx(0.5, abs=0.06)
    assert report.information_in_loss.value == pytest.approx(300 * np.log(2) * report.gap.value, rel=0.02)
    assert (report.layers, report.bounds["f_cmi"].status, report.bounds["vc"].status) == ([], "ok", "vacuous")
    assert all(example.label == NAMES[example.index] for example in report.examples)
    assert Path("study/report.html").exists()


def test_a_blind_estimator_is_noise_and_the_global_random_state_is_kept():
    np.random.seed(5)
    report = measure_learner(DummyClassifier(strategy="uniform"), X, NAMES)
    assert np.random.random() == np.random.RandomState(5).random()
    assert report.information.status == "noise"
    assert report.gap.low < 0 < report.gap.high


def test_the_gaussian_mean_has_its_known_gap():
    report = measure_learner(mean_of, RNG.normal(size=(100, 200)), loss=squared, runs=128, loss_range=(0, 400))
    assert report.gap.value == pytest.approx(2 * 200 / 50, rel=0.2)


def test_regressors_and_sparse_data_need_no_loss():
    assert measure_learner(
        LinearRegression(), X, X @ np.ones(5) + RNG.normal(size=600)
    ).heldout_loss.value == pytest.approx(1, abs=0.15)
    dense, thin = (
        measure_learner(LogisticRegression(), each, X[:, 0] > 0, runs=4) for each in (X, sparse.csr_matrix(X))
    )
    assert dense.heldout_loss.value == pytest.approx(thin.heldout_loss.value) == pytest.approx(0, abs=0.04)


def test_a_study_resumes_and_another_learner_is_kept_out_of_it():
    def stamps():
        return {file: file.stat().st_mtime_ns for file in Path("study/runs").iterdir()}

    measure_learner(KNeighborsClassifier(1), X, NAMES, runs=4, out="study")
    before = stamps()
    assert measure_learner(KNeighborsClassifier(1), X, NAMES, runs=6, out="study").runs == 6
    assert before.items() < stamps().items()
    for other in ((KNeighborsClassifier(3), X, NAMES), (KNeighborsClassifier(1), X + 1, NAMES)):
        with pytest.raises(ValueError, match="another study"):
            measure_learner(*other, out="study")


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((LinearRegression, X, NAMES), {}, "an instance"),
        ((mean_of, X), {}, "Pass `loss`"),
        ((LinearRegression(), X, NAMES[1:]), {}, "one target per example"),
        ((mean_of, X), {"loss": lambda mean, points: 1.0}, "one loss per example"),
    ],
)
def test_nonsense_is_refused_and_leaves_nothing(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        measure_learner(*arguments, **options)
    assert not list(Path().iterdir())


def test_labels_in_a_column_and_scores_for_pairs_of_classes_are_read_rightly():
    flowers, kinds = load_iris(return_X_y=True)
    report = measure_learner(SVC(decision_function_shape="ovo"), flowers, kinds[:, None], runs=8)
    assert report.loss == "0-1 error"
    always_right = [example for example in report.examples if example.loss_without == 0]
    assert len(always_right) > 100
    assert all(example.heldout_score > 0 for example in always_right)


@pytest.mark.parametrize(
    ("estimator", "y"),
    [(LogisticRegression(), X[:, 0] > X[:, 1] ** 2), (LinearRegression(), X[:, 0] ** 2)],
    ids=["classifier", "regressor"],
)
def test_tensors_give_the_figures_of_arrays(estimator, y):
    features = torch.tensor(X, requires_grad=True)
    found = measure_learner(estimator, features, torch.tensor(y), runs=4, out="tensors")
    assert found.heldout_loss == measure_learner(estimator, X, y, runs=4, out="arrays").heldout_loss


def test_functions_get_tensors_as_they_were_given_and_may_return_one_with_a_graph():
    def fit(points):
        return points.mean(dim=0).requires_grad_()

    found = measure_learner(fit, torch.tensor(X), loss=squared, runs=4)
    assert found.gap.value == pytest.approx(measure_learner(mean_of, X, loss=squared, runs=4).gap.value)
