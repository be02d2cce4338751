"""Learners with known answers, through the callback."""

import numpy as np
import pytest
import pytorch_lightning as pl

from experiments.learners import PLANTED, Blind, Planted, channel_capacity, indices, planted_loss
from experiments.planted import KNOWN, MOVE, Seesaw, js, numbers
from gencallbacks import bounds
from gencallbacks._plan import Job, Plan
from gencallbacks.data import ThresholdData
from gencallbacks.models import Threshold
from tests.support.training import loader, measure, seeded

ONE_EPOCH = {"max_epochs": 1}


def planted(size, a=PLANTED, **options):
    options = {"loss_fn": planted_loss, "loss_range": (0, 16), "trainer": ONE_EPOCH, **options}
    return measure(Planted(size, a), indices(size), **options).report


@pytest.mark.slow
def test_planted_information_is_lost_at_the_middle_layer():
    report = planted(2000, runs=32, twins=4, probe_pairs=1000)
    first, middle, last = report.layers
    # The score adds the noise of three tables. The last one's witness takes its own off, and the middle one's the rest.
    in_weights, without_last, in_score = (1000 * js(PLANTED / np.sqrt(variance)) for variance in (1, 2, 3))
    for found, truth in [
        (report.information, in_weights),
        (first.information, in_weights),
        (middle.information, without_last),
        (last.information, in_score),
        (report.information_in_loss, 1000 * channel_capacity(PLANTED / np.sqrt(6))),
    ]:
        assert found.status == "ok"
        assert found.value == pytest.approx(truth, rel=0.15)
    assert report.gap.low < PLANTED < report.gap.high

    # A twin moves two entries by a. The witness sees one of them: along three tables, or along the middle one.
    assert report.transport.upper.value == pytest.approx(PLANTED * np.sqrt(2), rel=1e-5)
    assert report.transport.K.value == pytest.approx(np.sqrt(3))
    assert report.transport.lower.value == pytest.approx(PLANTED / np.sqrt(3), rel=0.1)
    assert middle.transport.lower.value == pytest.approx(PLANTED, rel=0.1)
    assert first.transport.upper.status == "unavailable"
    assert report.transport.R.value == pytest.approx(np.sqrt(2 * 6000 + 1000 * PLANTED**2), rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("name", KNOWN)
def test_the_information_after_each_layer_is_that_of_the_closed_form(name):
    known = KNOWN[name]
    report = measure(seeded(known.module), known.data(), runs=16, twins=0, probe_pairs=1000, trainer=ONE_EPOCH).report
    found = [report.information, *(layer.information for layer in report.layers)]
    assert [each.value / report.n for each in found] == pytest.approx(known.truth, rel=0.15)
    assert [each.out_of_fold / report.n for each in found] == pytest.approx(known.truth, rel=0.15)
    assert found[-1].value == report.information_in_outputs.value

    etas = [layer.eta.value for layer in report.layers]
    assert etas == pytest.approx(np.divide(known.truth[1:], known.truth[:-1]), rel=0.15)
    assert max(etas) <= 1
    assert np.prod(etas) == pytest.approx(report.contraction.eta.value ** len(etas))

    bound, given = report.bounds["contraction"], dict(report.bounds["contraction"].inputs)
    assert bound.value == pytest.approx(bounds.contraction(K=1, R=given.pop("KR"), **given))
    assert bound.value == pytest.approx(np.sqrt(2 * report.information_in_outputs.value / report.n))
    assert report.gap.value <= bound.value < report.bounds["no_contraction"].value


@pytest.mark.slow
def test_the_transport_of_predictions_is_found_where_the_gap_is_0():
    report = measure(Seesaw(1000), numbers(1000), runs=16, twins=32, trainer=ONE_EPOCH).report
    cost, bound = report.transport.predictions, report.bounds["transport_predictions"]
    assert [cost.lower.value, cost.plug_in.value] == pytest.approx([MOVE, MOVE], rel=0.05)
    assert cost.twins.value == pytest.approx(MOVE, rel=1e-4)
    assert bound.low <= MOVE <= bound.high < 1.1 * MOVE
    assert (bound.status, bound.loss, abs(bound.gap) < 0.01) == ("ok", "soft error", True)
    assert bound.inputs == {"K": 1, **{name: each.value for name, each in vars(cost).items()}}


@pytest.mark.slow
def test_the_direct_estimate_saturates_where_the_training_set_is_plain_to_see():
    first, middle, _ = planted(200, a=6.0, repeats=3).layers
    assert middle.direct.status == "saturated"
    assert middle.direct.value == pytest.approx(middle.direct.ceiling) == pytest.approx(np.log(4), abs=0.15)
    assert first.direct.value < middle.direct.value / 4


@pytest.mark.slow
def test_a_blind_learner_is_noise(capsys):
    report = measure(seeded(Blind), loader(600, batch_size=100), runs=16, twins=2).report
    figures = [report.information, report.bounds["contraction"], report.bounds["transport_loss"]]
    figures += [report.transport.predictions.lower, *(layer.information for layer in report.layers)]
    assert [figure.status for figure in figures] == ["noise"] * 6
    assert [each.eta.value for each in (report.contraction, *report.layers)] == [None] * 3
    assert report.gap.low < 0 < report.gap.high
    assert report.bounds["contraction"].high > 0
    assert report.transport.upper.status == "unavailable"
    assert "the contraction bound at most" in " ".join(capsys.readouterr().out.split())


def test_the_threshold_learners_report_is_what_its_training_sets_imply():
    """experiments/threshold_pools.py averages these figures over pools, and so reaches the closed forms."""
    data, plan = ThresholdData(a=0.6, size=20, seed=1), Plan(20, 10, 8, 24, 0, 0)
    options = {"runs": 8, "twins": 24, "loss_range": (0, 1), "trainer": {**ONE_EPOCH, "namespace": pl}}
    report = measure(Threshold(), datamodule=data, **options).report
    x = data.train_dataloader().dataset.tensors[0].numpy()
    w = {job: np.max(x[plan.subset(job)], where=x[plan.subset(job)] < 0.6, initial=0) for job in plan.jobs()}
    moves = [abs(w[job] - w[Job("run", job.run)]) for job in w if job.kind == "twin"]
    runs = [job for job in w if job.kind == "run"]
    loss = np.array([np.where(x < 0.6, np.maximum(x - w[job], 0), 0) for job in runs])
    heldout = np.array([~np.isin(np.arange(20), plan.subset(job)) for job in runs])
    # No training example has a loss.
    gaps = [loss[side, example].mean() for example, side in enumerate(heldout.T) if 0 < side.sum() < len(runs)]
    assert report.transport.upper.value == pytest.approx(np.mean(moves), rel=1e-5)
    assert report.gap.value == pytest.approx(np.mean(gaps), rel=1e-5)
    assert min(np.mean(moves), np.mean(gaps)) > 0
