import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.tree import DecisionTreeClassifier

from experiments import mislabelled
from gencallbacks import load_report
from gencallbacks._analyse.labels import wrong_labels
from gencallbacks._analyse.runs import Runs
from gencallbacks._report.selections import quantities
from gencallbacks._store.store import Store
from gencallbacks._study.publish import publish
from tests.support.labels import clusters, flipped, study, suspect_rows
from tests.support.stores import FORMAT_1


@pytest.mark.slow
@pytest.mark.parametrize("wrong", [1200, 2400])
def test_the_count_is_that_of_the_flipped_labels(wrong):
    X, y = clusters(12_000, apart=3)
    count = study(X, flipped(y, wrong), runs=4).wrong_labels
    assert (count.status, count.among) == ("ok", 12_000)
    assert count.value == pytest.approx(wrong, rel=0.15)
    assert 0.5 * wrong < count.low < wrong < count.high < 1.3 * wrong
    assert load_report("out").wrong_labels == count


def test_wrong_labels_that_all_come_from_one_class_are_counted():
    X, y = clusters(9000)
    wrong = (y == 0) & (np.arange(9000) % 10 < 3)
    count = study(X, np.where(wrong, 1, y), LogisticRegression(), runs=4).wrong_labels
    assert count.value == pytest.approx(wrong.sum(), rel=0.15)


def test_errors_where_classes_overlap_are_not_counted():
    report = study(*clusters(apart=2.2))
    assert report.heldout_loss.value * 1800 > 150
    assert (report.wrong_labels.status, report.wrong_labels.low) == ("noise", 0)
    assert report.wrong_labels.value < 15
    assert report.wrong_labels.high < 40


def xor():
    X = np.random.default_rng(0).normal(size=(1800, 2))
    return X, (X.prod(axis=1) > 0).astype(int)


def rare_and_unpredictable():
    return clusters(apart=0)[0], (np.arange(1800) % 10 == 0).astype(int)


def rule_with_an_exception():
    """A line misses the small cluster beyond the other class, and is very sure there."""
    rng, place = np.random.default_rng(0), np.arange(1800) % 30
    X = rng.normal(size=(1800, 1)) + np.select([place < 15, place < 29], [1.2, -1.2], 4)[:, None]
    return X, (place < 15).astype(int)


@pytest.mark.parametrize(
    ("data", "learner", "reason"),
    [
        (clusters(apart=0.5), None, "error is too high"),
        (xor(), None, "error is too high"),
        (rare_and_unpredictable(), None, "constant guess"),
        (rule_with_an_exception(), None, "cannot be told"),
        (clusters(apart=2), DecisionTreeClassifier(random_state=0), "equally sure"),
        (clusters(60, apart=9), None, "too few examples"),
    ],
    ids=["weak", "xor", "constant", "rigid", "tree", "small"],
)
def test_a_learner_that_cannot_judge_right_labels_gives_no_count(data, learner, reason):
    count = study(*data, learner, runs=4).wrong_labels
    assert (count.status, count.value, count.high) == ("unavailable", None, None)
    assert reason in count.reason


def test_labels_that_are_wrong_for_whole_groups_get_the_interval_of_that_many_draws():
    X, y = clusters(300, apart=6)
    single = study(X, y := flipped(y, 45), out="single").wrong_labels
    grouped = study(X.repeat(10, axis=0), y.repeat(10), groups=np.arange(300).repeat(10)).wrong_labels
    assert grouped.among == 3000
    assert grouped.low < 450 < grouped.high
    assert grouped.high - grouped.low == pytest.approx(10 * (single.high - single.low), rel=0.25)


def test_no_upper_limit_is_given_if_a_leak_may_hide_wrong_labels():
    X, y = clusters()
    study(X, y, out="clean"), study(X, flipped(y, 180), out="noisy")
    clean, noisy = (Runs.read(Store(out)) for out in ("clean", "noisy"))
    assert wrong_labels(clean).status == "noise"
    assert "outside check" in wrong_labels(clean, outside_failed=True).reason
    # Wrong training labels beside right test labels fail that check too.
    assert wrong_labels(noisy, outside_failed=True).status == "ok"


def test_a_regression_makes_no_claim_on_labels():
    X, y = clusters(200)
    report = study(X, y + 0.5, Ridge())
    assert (report.wrong_labels.reason, report.classes) == ("the learner is no classifier.", [])
    assert "wrong_labels" not in dict(quantities(report))
    assert not Path("out/suspects.csv").exists()


def test_a_new_analysis_of_a_released_study_has_suspects_and_classes_but_no_count():
    assert load_report(FORMAT_1).wrong_labels.status == "unavailable"
    report = publish(Store(shutil.copytree(FORMAT_1, "out", ignore=shutil.ignore_patterns("report.json"))))
    assert "an earlier version stored" in report.wrong_labels.reason
    assert len(suspect_rows()) == sum((example.heldout_score or 0) < 0 for example in report.examples) > 0
    assert len(report.classes) == 3


@pytest.mark.slow
def test_flipped_labels_on_mnist_are_counted_and_ranked(real_data, tmp_path):
    data = mislabelled.with_flips(real_data, "mnist", 0.2, seed=1)
    row = mislabelled.ours("mnist", *data, tmp_path / "out", runs=8, seed=1)
    assert row["count"] == pytest.approx(800, rel=0.3)
    assert row["precision"] > 0.9


@pytest.mark.parametrize("seed", range(3))
def test_labels_that_are_swapped_between_two_small_classes_get_no_false_limit(seed):
    rng = np.random.default_rng(seed)
    X, y = (part[:900] for part in load_digits(return_X_y=True))
    wrong = np.isin(y, [3, 8]) & (rng.random(900) < 0.25)
    count = study(X / 16, np.where(wrong, 11 - y, y), LogisticRegression()).wrong_labels
    assert count.high >= wrong.sum() > 30
    assert count.value == pytest.approx(wrong.sum(), rel=0.5)


def test_very_small_classes_get_no_upper_limit():
    y = np.arange(600) % 50
    X = np.random.default_rng(0).normal(size=(600, 50)) + 30 * np.eye(50)[y]
    assert study(X, y, runs=4).wrong_labels.reason == "the classes have too few examples."
