"""The information in the first layers, from simulated stitched scores."""

from dataclasses import replace

import numpy as np
import pytest

from experiments.learners import channel_capacity
from gencallbacks import load_report
from gencallbacks._analyse.analysis import analyse
from gencallbacks._analyse.cumulative import Stitching
from gencallbacks._analyse.inputs import STITCHING, Assumptions, Inputs
from gencallbacks._analyse.runs import Runs, membership
from gencallbacks._analyse.sweep import correlations, points, row_of
from gencallbacks._plan import Job
from gencallbacks._store.obstacles import Obstacle
from gencallbacks._store.records import Record, Request
from gencallbacks._store.store import Store
from tests.support.stores import FORMAT_1


def runs_with(marks, *, own=None, obstacles=None, runs=12, n=500, seed=0):
    """Each layer's stitched score is noise of its own, plus its mark on the training examples.

    The runs' own score is the last layer's, or else one with the mark `own`.
    """
    rng, records = np.random.default_rng(seed), []
    for number in range(1, runs + 1):
        coins = rng.integers(2, size=n, dtype=np.uint8)
        stitched = rng.normal(size=(len(marks), n, 2)) + np.multiply.outer(marks, membership(coins))
        score = stitched[-1] if own is None else rng.normal(size=(n, 2)) + own * membership(coins)
        codes = np.array(obstacles or [0] * len(marks), dtype=np.uint8)
        stitched[codes > 0] = np.nan
        final = {"score": score, "loss": -score, "stitched": stitched, "stitch_obstacles": codes}
        records.append(Record(job=Job("run", number), coins=coins, final=final))
    request = Request(runs=runs, loss="loss", classification=False)
    return Runs(request=request, n=n, runs=records, layers=[str(index) for index in range(len(marks))], seed=seed)


def curve_of(runs):
    inputs = Inputs(runs, Assumptions())
    curve = Stitching(inputs.runs).cumulative_information(inputs.information, inputs.stream(STITCHING))
    return curve, inputs.information.network


def truth(mark, n=500):
    return n * channel_capacity(mark / np.sqrt(2))


def test_the_curve_keeps_what_an_earlier_layer_showed_and_ends_at_the_networks_information():
    (first, second, third, last), network = curve_of(runs_with([0, 1.5, 0, 2]))
    assert first.status == "noise"
    assert abs(first.null) < 1
    assert [second.value, third.value] == pytest.approx([truth(1.5)] * 2, rel=0.12)
    assert third.low >= second.low
    assert last == network


def test_the_runs_own_score_gives_nothing_to_the_layers_before_the_last():
    curve, _ = curve_of(runs_with([0, 0, 3]))
    assert [point.is_noise for point in curve] == [True, True, False]


def test_the_curve_does_not_fall_to_a_network_whose_score_hides_what_the_layers_showed():
    (first, last), network = curve_of(runs_with([2, 0]))
    assert network.is_noise
    assert (last.value, last.status) == (first.value, "ok")


def test_information_in_weights_that_are_in_no_layer_is_not_given_to_the_last_layer():
    curve, network = curve_of(runs_with([0, 0], own=2))
    assert network.status == "ok"
    assert [point.status for point in curve] == ["noise"] * 2


@pytest.mark.slow
def test_chance_does_not_add_up_over_many_layers():
    curves = [curve_of(runs_with([0] * 9, runs=4, n=100, seed=seed))[0][:-1] for seed in range(8)]
    assert sum(any(not point.is_noise for point in curve) for curve in curves) <= 1


def test_a_place_with_an_obstacle_says_why_and_the_curve_goes_on():
    (_, bypassed, after, _), _ = curve_of(runs_with([1.5, 0, 0, 2], obstacles=[0, Obstacle.BYPASSED, 0, 0], runs=4))
    assert (bypassed.status, after.status) == ("unavailable", "ok")
    assert "bypasses" in bypassed.reason


@pytest.mark.parametrize(("kept", "says"), [(4, "Only 4 of the runs"), (3, "all but 3"), (0, "did not measure it")])
def test_runs_that_were_stored_without_stitched_scores_are_left_out(kept, says):
    runs = runs_with([2, 2], runs=8)
    old = [replace(run, final={name: run.final[name] for name in ("score", "loss")}) for run in runs.runs]
    (first, _), _ = curve_of(replace(runs, runs=[*old[: 8 - kept], *runs.runs[8 - kept :]]))
    assert says in first.note
    assert first.status == ("ok" if kept == 4 else "unavailable")


def test_a_released_report_and_its_new_analysis_both_say_that_nothing_was_stitched():
    old, new = (report.layers[0].cumulative_information for report in (load_report(FORMAT_1), analyse(Store(FORMAT_1))))
    assert old == new
    assert old.status == "unavailable"


def test_a_sweep_has_a_column_per_layer_and_correlates_none():
    report = load_report(FORMAT_1)
    layers = [replace(layer, cumulative_information=report.information) for layer in report.layers]
    row = row_of({"key": "1"}, 0, "study", replace(report, layers=layers))
    assert row["cumulative_information_layer_2"] == row["information"]
    figures = [each["figure"] for each in correlations(points([row], ["key"]))]
    assert "information" in figures
    assert not any("_layer_" in figure for figure in figures)
