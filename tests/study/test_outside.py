"""A study is checked against held-out data from outside of its pool."""

import re

import lightning.pytorch as L
import numpy as np
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsClassifier
from torch.utils.data import DataLoader

from experiments import leaks
from gencallbacks import SetupError, Study, load_report, measure_learner
from gencallbacks._cli.main import main
from gencallbacks._show.page import page
from tests.support.training import Net, blobs, fit, loader, measure, seeded


def repeated(rng, groups, times):
    x, y = rng.normal(size=(groups, 5)), rng.integers(0, 2, groups)
    return np.repeat(x, times, axis=0) + 1e-3 * rng.normal(size=(groups * times, 5)), np.repeat(y, times)


def nearest(seed=0, times=4, **options):
    rng = np.random.default_rng(seed)
    (X, y), (X_test, y_test) = repeated(rng, 200 // times, times), repeated(rng, 400, 1)
    return measure_learner(KNeighborsClassifier(1), X, y, runs=4, X_test=X_test, y_test=y_test, **options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*leaks.LEAKY, *leaks.CLEAN])
def test_the_check_fails_for_each_kind_of_leak_and_for_no_clean_study(kind, tmp_path):
    (check, *_) = leaks.study(kind, 100, tmp_path / "out", runs=4).checks
    assert (check.name, check.passed) == ("outside", kind in leaks.CLEAN)


@pytest.mark.slow
def test_a_leak_that_the_errors_alone_leave_in_doubt_shows_in_the_margins(tmp_path):
    assert "sizes of their margins" in leaks.study("windows", 39, tmp_path / "out").checks[0].note


def test_a_failed_check_leads_every_display_and_leaves_no_bound_ok(capsys):
    report = nearest(out="leaky")
    note = report.checks[0].note
    assert report.checks[0].passed is False
    assert report.notes[0] == note
    assert "pass `groups`" in note
    assert not [key for key, bound in report.bounds.items() if bound.status == "ok"]
    shown = " ".join(capsys.readouterr().out.split())
    assert shown.count(note) == 1
    assert shown.index(note) < shown.index("Trained on")
    assert re.search('<section class="verdict failed">(<[^>]+>)+The study failed its outside check', page(report))
    assert load_report("leaky").checks == report.checks
    assert any(bound.status == "ok" for bound in nearest(times=1, out="clean").bounds.values())
    capsys.readouterr()
    main(["compare", "clean", "leaky"])
    assert capsys.readouterr().out.startswith("leaky: The study failed its outside check")


def test_held_out_data_that_was_trained_on_fails_with_that_cause():
    X, y = repeated(np.random.default_rng(0), 400, 1)
    check = measure_learner(KNeighborsClassifier(1), X, y, runs=4, X_test=X, y_test=y).checks[0]
    assert check.passed is False
    assert "overlaps the training data" in check.note


def test_heavy_tails_raise_no_false_alarms():
    def passed(seed):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(160, 10))
        y = X[:, 0] + rng.standard_t(2.5, 160)
        return (
            measure_learner(LinearRegression(), X[:100], y[:100], runs=4, X_test=X[100:], y_test=y[100:])
            .checks[0]
            .passed
        )

    assert all(passed(seed) for seed in range(5))


def test_without_held_out_data_the_check_is_said_not_to_be_made(capsys):
    (check, *_) = measure().report.checks
    assert check.passed is None
    assert "was not made: there is no validation loader" in " ".join(capsys.readouterr().out.split())


@pytest.mark.slow
def test_runs_that_were_scored_on_other_held_out_data_do_not_count():
    assert measure(test_loader=loader(seed=1), out="out").report.checks[0].passed
    check = measure(test_loader=loader(seed=2), out="out").report.checks[0]
    assert check.passed is None
    assert "there are 0" in check.note


@pytest.mark.slow
def test_a_launchers_runs_are_checked_against_their_validation_data():
    study, (x, y) = Study("out", blobs(256), runs=4, checkpoints=0, strict=True), blobs(256, seed=1).tensors
    for i in range(len(study)):
        relabelled = DataLoader(list(zip(x, (y + 1) % 3, strict=True)), 64)
        fit(seeded(), [study.recorder(i)], DataLoader(study.subset(i), 16), relabelled, namespace=L)
    report = study.finish(Net())
    assert (report.checks[0].passed, report.gap.status, report.heldout_loss.status) == (False, "unproven", "unproven")


def test_a_plain_learner_keeps_repeated_rows_together():
    X, y = np.tile(np.arange(20.0), 2)[:, None], np.tile(np.arange(20) % 2, 2)
    found, given, apart = (
        measure_learner(KNeighborsClassifier(1), X, y, runs=4, groups=groups) for groups in (None, X[:, 0], range(40))
    )
    assert found.heldout_loss == given.heldout_loss
    assert found.heldout_loss.value > apart.heldout_loss.value + 0.2


def test_test_data_must_have_targets_if_the_data_has():
    with pytest.raises(SetupError, match="`y_test`"):
        measure_learner(LinearRegression(), np.eye(8), np.ones(8), X_test=np.eye(8))
