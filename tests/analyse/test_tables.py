"""The tables of analyses and bounds: what an entry declares is all that it takes."""

from dataclasses import replace
from pathlib import Path

import pytest

from gencallbacks import load_report
from gencallbacks._analyse.analyses import ANALYSES, Analysis
from gencallbacks._analyse.analysis import analyse
from gencallbacks._analyse.bounds import BOUNDS, BoundEntry
from gencallbacks._analyse.inputs import TWINS, arrays
from gencallbacks._analyse.quantities import over_runs
from gencallbacks._analyse.status import with_status
from gencallbacks._analyse.sweep import correlations, points, row_of
from gencallbacks._estimators.intervals import Estimate
from gencallbacks._report.selections import quantities
from gencallbacks._show.page import page
from gencallbacks._show.panels import panels
from gencallbacks._show.terminal import show, show_details
from gencallbacks._store.store import Store
from gencallbacks._study.publish import save_report
from tests.support.stores import FORMAT_1, errors, simulated


def never_called(inputs):
    raise AssertionError("An entry was computed without its inputs.")


def half(inputs):
    return with_status(Estimate(0.5, 0.4, 0.6), inputs.loss, {}, "One half.", proven=True)


def mean_score(inputs):
    return over_runs(inputs.runs.stack("score").mean(axis=(1, 2)), "")


@pytest.mark.parametrize(("need", "reason"), [(arrays("sharpness"), "did not record sharpness"), (TWINS, "no twin")])
def test_an_entry_that_lacks_its_inputs_is_unavailable(monkeypatch, tmp_path, need, reason):
    monkeypatch.setitem(ANALYSES, "predictors/new", Analysis(never_called, restates_gap="no", needs=(need,)))
    monkeypatch.setitem(BOUNDS, "new", BoundEntry(never_called, role="listed", restates_gap="no", needs=(need,)))
    report = analyse(simulated(tmp_path, errors(0.2), n=40))
    for quantity in (report.predictors["new"], report.bounds["new"]):
        assert (quantity.status, quantity.value) == ("unavailable", None)
        assert reason in quantity.reason
    assert report.gap.status == "ok"


def test_with_too_few_runs_everything_is_unavailable(tmp_path):
    report = analyse(simulated(tmp_path, errors(0.2), runs=3))
    assert {quantity.status for _, quantity in quantities(report)} == {"unavailable"}
    assert "the study has 3" in report.bounds["contraction"].reason


def test_an_entry_must_say_whether_it_restates_the_gap():
    for make in (lambda: Analysis(mean_score), lambda: BoundEntry(half, role="listed")):
        with pytest.raises(TypeError, match="restates_gap"):
            make()


def test_a_new_entry_reaches_the_curve_the_terminal_the_page_and_a_sweep(monkeypatch, capsys):
    monkeypatch.setitem(ANALYSES, "predictors/mean_score", Analysis(mean_score, restates_gap="partly"))
    monkeypatch.setitem(BOUNDS, "half", BoundEntry(half, role="headline", restates_gap="yes"))
    report = analyse(Store(FORMAT_1))
    show(report, Path())
    show_details(report)
    printed, html = capsys.readouterr().out, page(report)
    assert all(text in printed for text in ("half", "mean_score"))
    assert all(text in html for text in ("half = 50.0%", "mean score"))
    (curve,) = [panel for panel in panels(report) if panel.key == "bounds_by_epoch"]
    assert [point.quantity.value for point in curve.series["half"]] == [0.5] * len(report.curve)
    found = {row["figure"]: row["restates_gap"] for row in correlations(points([row_of({}, 0, "", report)], []))}
    assert (found["half"], found["mean_score"]) == ("yes", "partly")
    assert set(found.values()) == {"yes", "partly", "no"}


def test_the_first_runs_give_the_report_of_a_smaller_study(tmp_path):
    large, small = (simulated(tmp_path / str(runs), errors(0.2), n=40, runs=runs) for runs in (8, 5))
    assert analyse(large, first_runs=5) == analyse(small) != analyse(large)


def test_a_report_says_whether_every_training_is_stored_and_survives_the_disk(tmp_path):
    store = simulated(tmp_path, errors(0.2), n=40, runs=4)
    assert analyse(store).finished
    store.write_request(replace(store.read_request(), runs=5))
    save_report(store, report := analyse(store))
    assert not report.finished
    assert load_report(tmp_path) == report
