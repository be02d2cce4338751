"""A report claims no more than its estimates show."""

from dataclasses import replace

import numpy as np
import pytest
from torch import nn

from gencallbacks import load_report
from gencallbacks._analyse.analysis import Assumptions, analyse
from gencallbacks._analyse.candidate import read_candidate
from gencallbacks._analyse.information import information_in_loss
from gencallbacks._analyse.quantities import measured
from gencallbacks._analyse.ranking import rank
from gencallbacks._analyse.runs import membership
from gencallbacks._estimators.intervals import NULLS, Estimate
from gencallbacks._show.compare import comparison_page
from gencallbacks._show.page import page
from gencallbacks._show.terminal import show
from gencallbacks._show.theory import on_information
from gencallbacks._store.store import Store
from tests.support.stores import errors, simulated, witnessed
from tests.support.training import around, measure


@pytest.mark.parametrize(("low", "status"), [(-0.1, "noise"), (0.0, "noise"), (0.1, "ok")])
def test_an_estimate_that_beats_its_nulls_is_still_noise_if_its_interval_includes_0(low, status):
    assert measured(Estimate(1.0, low, 2.0), "nats", nulls=np.zeros(99)).status == status


def test_faint_information_is_ok_only_where_its_interval_is_clear_of_0():
    rng, found = np.random.default_rng(0), []
    for _ in range(30):
        coins = rng.integers(2, size=(8, 100), dtype=np.uint8)
        loss = rng.random((8, 100, 2)) < 0.3 - 0.1 * membership(coins)
        found.append(information_in_loss(1.0 * loss, coins, 100, rng, NULLS))
    assert {(each.status, each.low > 0) for each in found} == {("ok", True), ("noise", False)}


def test_the_sentence_on_a_report_announces_nothing_whose_interval_includes_0(tmp_path):
    report = analyse(simulated(tmp_path, errors(0.2), runs=4, extra=witnessed(3)))
    assert "nats or more about the training set, and the outputs show" in on_information(report)
    faint = replace(report.information, low=-0.1)
    assert "none is detectable in the outputs" in on_information(replace(report, information_in_outputs=faint))
    assert on_information(replace(report, information=faint, information_in_loss=faint)).startswith("No information")


def test_no_eta_is_called_critical_for_a_gap_that_may_be_0(tmp_path):
    def loss(trained, rng):
        return rng.random(trained.shape) < 0.3 - 0.01 * trained

    report = analyse(simulated(tmp_path, loss, extra=witnessed(3)))
    assert report.gap.low < 0 < report.gap.value
    assert report.information.status == "ok"
    assert report.contraction.critical_eta.status == "unavailable"


def test_the_pages_say_what_the_runs_cannot_exclude_and_no_display_cites_a_theorem(tmp_path, capsys):
    report = analyse(simulated(tmp_path, errors(0.2), runs=10))
    bound = report.bounds["contraction"]
    assert bound.status == "ok"
    show(report, tmp_path.parent)
    compared = comparison_page(rank({"a": [read_candidate(report, None)]}), {"a": report}, {})
    assert "theorem" not in capsys.readouterr().out
    for text in (page(report), compared, bound.note):
        assert "With 10 runs, an outcome that fewer than 26% of trainings have may not have come up" in text
        assert "theorem" not in text


@pytest.mark.parametrize(
    ("norm", "layers", "status", "named"),
    [
        (nn.LayerNorm, None, "ok", ""),
        (nn.BatchNorm1d, None, "unproven", "net.1.num_batches_tracked and 2 more"),
        (nn.LayerNorm, ["net.0", "net.1"], "unproven", "net.2.bias and 1 more"),
    ],
)
def test_with_a_given_K_the_transport_bound_is_ok_only_if_the_distances_miss_nothing(norm, layers, status, named):
    module = around(lambda: nn.Sequential(nn.Linear(8, 4), norm(4), nn.Linear(4, 3)), lr=0.002)
    out = measure(module, twins=30, layers=layers, checkpoints=0).out
    bound = analyse(Store(out), Assumptions(K=load_report(out).transport.K.value)).bounds["transport_weights"]
    assert bound.status == status
    assert bound.note.partition("may depend on: ")[2].startswith(named)
    assert ("leaves out" in bound.note) == bool(named)
