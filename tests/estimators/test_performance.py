"""The named metrics against scikit-learn's, and their intervals against known answers."""

from functools import partial

import numpy as np
import pytest
from sklearn import metrics

from experiments.metric_coverage import coverage
from gencallbacks._estimators.intervals import mean_of_samples
from gencallbacks._estimators.jackknife import BLOCKS, Grid, blocks_of, evaluations
from gencallbacks._estimators.performance import METRICS, Predictions


def classified(classes, size=400, seed=0):
    """Uneven classes, with many equal probabilities."""
    rng = np.random.default_rng(seed)
    targets = np.minimum(rng.geometric(0.6, size) - 1, classes - 1)
    weights = np.round(1 + 2 * rng.random((size, classes)) + np.eye(classes)[targets], 1)
    return Predictions.of({"probabilities": weights / weights.sum(axis=1, keepdims=True), "targets": targets})


def grid(name, sample):
    blocks = blocks_of(np.arange(len(sample)))
    return Grid.of(METRICS[name], {0: evaluations(METRICS[name].compute, sample, blocks)}, blocks)


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("seed", range(3))
def test_the_metrics_of_a_classifier_equal_scikit_learns(classes, seed):
    sample, average = classified(classes, seed=seed), "binary" if classes == 2 else "macro"
    y, guess, chances = sample.targets, sample.predicted, sample.values
    one_hot = np.eye(classes)[y]
    expected = {
        "accuracy": metrics.accuracy_score(y, guess),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, guess),
        "precision": metrics.precision_score(y, guess, average=average),
        "recall": metrics.recall_score(y, guess, average=average),
        "f1": metrics.f1_score(y, guess, average=average),
        "mcc": metrics.matthews_corrcoef(y, guess),
        "auroc": metrics.roc_auc_score(y, chances[:, 1] if classes == 2 else chances, multi_class="ovr"),
        "average_precision": metrics.average_precision_score(
            *((y, chances[:, 1]) if classes == 2 else (one_hot, chances))
        ),
    }
    assert {name: METRICS[name].compute(sample) for name in expected} == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("outputs", [1, 3])
def test_those_of_a_regression_and_of_several_labels_do_too(outputs):
    rng = np.random.default_rng(0)
    y, guess = rng.normal(size=(2, 300, outputs)) * np.arange(1, outputs + 1)
    functions = {"mae": metrics.mean_absolute_error, "mse": metrics.mean_squared_error, "r2": metrics.r2_score}
    for name, function in {**functions, "rmse": metrics.root_mean_squared_error}.items():
        assert METRICS[name].compute(Predictions(y, guess)) == pytest.approx(function(y, guess), abs=1e-12)
    labels = (rng.random((300, outputs)) < 0.2).astype(float)
    chances = np.round((rng.random(labels.shape) + 0.3 * labels) / 1.3, 1)
    f1 = partial(metrics.f1_score, average="macro" if outputs > 1 else "binary")
    expected = [
        f1(labels, chances > 0.5),
        metrics.roc_auc_score(labels, chances),
        metrics.average_precision_score(labels, chances),
    ]
    found = [METRICS[name].compute(Predictions(labels, chances)) for name in ("f1", "auroc", "average_precision")]
    assert found == pytest.approx(expected, abs=1e-12)


def test_for_a_plain_mean_the_interval_is_students():
    widths = []
    for seed in range(200):
        errors = np.random.default_rng(seed).normal(size=(500, 1))
        ours, theirs = (
            grid("mae", Predictions(0 * errors + np.arange(500)[:, None], errors + np.arange(500)[:, None])).estimate(),
            mean_of_samples(np.abs(errors)),
        )
        assert ours.value == pytest.approx(theirs.value)
        widths.append((ours.high - ours.low) / (theirs.high - theirs.low))
    assert np.mean(widths) == pytest.approx(1.035, abs=0.03)


def test_a_model_that_finds_none_of_twenty_positives_is_not_known_to_find_none():
    targets = (np.arange(1000) < 20).astype(int)
    found = grid("recall", Predictions(targets, None, 0 * targets, 2))
    # The exact limit for none in twenty is 17%, and a rule of thumb gives half of that.
    assert (1 - found.estimate().high, 1 - found.estimate().low) == (0, pytest.approx(0.1, abs=0.03))


@pytest.mark.parametrize(
    ("name", "constant"),
    [("auroc", 0.5), ("balanced_accuracy", 0.5), ("accuracy", 0.9), ("f1", 2 / 11), ("average_precision", 0.1)],
)
def test_the_best_constant_guess_has_its_known_score(name, constant):
    targets, chances = (np.arange(200) < 20).astype(int), np.random.default_rng(0).dirichlet([1, 1], 200)
    assert 1 - grid(name, Predictions.of({"probabilities": chances, "targets": targets})).constant == pytest.approx(
        constant
    )


def test_a_metric_that_is_not_defined_has_no_figure():
    assert grid("auroc", Predictions.of({"probabilities": np.full((50, 2), 0.5), "targets": np.zeros(50, int)})) is None


@pytest.mark.parametrize("step", [1, 2, BLOCKS, 1000])
def test_examples_at_any_regular_places_spread_over_the_blocks(step):
    assert np.bincount(blocks_of(step * np.arange(100 * BLOCKS)), minlength=BLOCKS).min() > 65


@pytest.mark.slow
def test_intervals_cover_with_two_percent_of_positives():
    rows = coverage("2% positives", ("f1",))
    assert min(row["covered"] for row in rows) >= 0.9
    assert max(row["width"] for row in rows) < 0.6
