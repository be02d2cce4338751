"""Learners with known answers, through the callback."""

import numpy as np
import pytest
import pytorch_lightning as pl

from experiments import learners
from experiments.learners import PLANTED, Blind, Funnel, Planted, bits, channel_capacity, indices, planted_loss
from gencallbacks._plan import Job, Plan
from gencallbacks.data import ThresholdData
from gencallbacks.models import Threshold
from tests.support.training import loader, measure, seeded

ONE_EPOCH = {"max_epochs": 1}


def planted(size, a=PLANTED, **options):
    options = {"loss_fn": planted_loss, "loss_range": (0, 16), "trainer": ONE_EPOCH, **options}
    return measure(Planted(size, a), indices(size), **options).report


@pytest.mark.slow
def test_planted_information_is_found_in_the_middle_layer():
    report = planted(2000, runs=32, twins=4)
    in_weights, in_loss = (1000 * channel_capacity(PLANTED / np.sqrt(variance)) for variance in (2, 6))
    first, middle, last = report.layers
    for found, truth in [
        (middle.information, in_weights),
        (report.information, in_weights),
        (report.information_in_loss, in_loss),
    ]:
        assert found.status == "ok"
        assert 0.8 * truth <= found.value <= 1.1 * truth
    assert max(abs(first.information.value), abs(last.information.value)) < 0.02 * in_weights
    assert report.gap.low < PLANTED < report.gap.high

    # A twin moves two entries by a. The witness sees one of them: along three tables, or along the middle one.
    assert report.transport.upper.value == pytest.approx(PLANTED * np.sqrt(2), rel=1e-5)
    assert report.transport.K.value == pytest.approx(np.sqrt(3))
    assert report.transport.lower.value == pytest.approx(PLANTED / np.sqrt(3), rel=0.1)
    assert middle.transport.lower.value == pytest.approx(PLANTED, rel=0.1)
    assert first.transport.upper.status == "unavailable"
    assert report.transport.R.value == pytest.approx(np.sqrt(2 * 6000 + 1000 * PLANTED**2), rel=0.05)

    assert report.contraction.eta.status == "unavailable"
    assert report.bounds["contraction"].inputs["eta"] == 1


@pytest.mark.slow
def test_information_planted_in_a_chain_is_noise_before_its_layer_and_found_from_there_on():
    options = {"loss_fn": learners.chain_loss, "loss_range": (0, 16), "trainer": ONE_EPOCH, "runs": 16}
    report = measure(learners.PlantedChain(1000), learners.numbered(1000), **options).report
    before, *after = (layer.cumulative_information for layer in report.layers)
    truth = 500 * channel_capacity(PLANTED / np.sqrt(2))
    assert before.status == "noise"
    assert all(point.status == "ok" and 0.8 * truth <= point.value <= 1.1 * truth for point in after)
    assert after[-1] == report.information
    # Swapped in without a map, the layer shows far less.
    assert report.layers[1].information.value < 0.3 * truth


@pytest.mark.slow
def test_the_direct_estimate_saturates_where_the_training_set_is_plain_to_see():
    first, middle, _ = planted(200, a=6.0, repeats=3).layers
    assert middle.direct.status == "saturated"
    assert middle.direct.value == pytest.approx(middle.direct.ceiling) == pytest.approx(np.log(4), abs=0.15)
    assert first.direct.value < middle.direct.value / 4


@pytest.mark.slow
def test_the_funnels_layers_each_lose_one_bit():
    report = measure(seeded(Funnel), bits(2000), trainer=ONE_EPOCH).report
    assert [layer.eta.value for layer in report.layers] == pytest.approx([5 / 6, 4 / 5, 3 / 4], abs=0.03)
    assert report.contraction.eta.value == pytest.approx(0.5 ** (1 / 3), abs=0.02)


@pytest.mark.slow
def test_a_blind_learner_is_noise(capsys):
    report = measure(seeded(Blind), loader(600, batch_size=100), runs=16, twins=2).report
    figures = [report.information, report.bounds["contraction"], report.bounds["transport_loss"]]
    assert [figure.status for figure in figures] == ["noise"] * 3
    assert [layer.cumulative_information.status for layer in report.layers] == ["noise"] * 2
    assert report.gap.low < 0 < report.gap.high
    assert report.bounds["contraction"].high > 0
    assert report.contraction.safe_eta.value is None
    assert report.transport.upper.status == "unavailable"
    line = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("contraction "))
    assert "at most" in line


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
