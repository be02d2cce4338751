import numpy as np
import pytest

from experiments import coverage
from gencallbacks._analyse.analysis import Assumptions, analyse
from tests.support.stores import simulated


def classifier(out, wrong_if_unseen, wrong_if_seen=0.0, **options):
    """Its predicted class is its error, since every label is 0."""
    last = []

    def errors(trained, rng):
        last[:] = [rng.random(trained.shape) < np.where(trained, wrong_if_seen, wrong_if_unseen)]
        return last[0]

    return simulated(out, errors, extra=lambda *_: {"predicted": last[0].astype(int)}, **options)


@pytest.mark.slow
def test_the_bounds_of_a_learner_without_training_error_have_closed_forms(tmp_path):
    report = analyse(classifier(tmp_path, 0.3, n=1000, runs=64))
    gap, value = report.gap.value, {key: bound.value for key, bound in report.bounds.items()}
    nats = gap * np.log(2)
    assert value["binary_js"] == pytest.approx(gap, rel=1e-3)
    assert "restates the gap" in report.bounds["binary_js"].note
    assert value["e_cmi"] == pytest.approx(2 * (1 - np.exp(-nats)), rel=0.01)
    assert value["variance"] == pytest.approx(nats + np.sqrt(nats**2 + 2 * nats * gap), rel=0.01)
    assert value["f_cmi"] == pytest.approx(np.sqrt(2 * nats), rel=0.02)
    assert {report.bounds[key].status for key in ("f_cmi", "e_cmi", "variance", "binary_js")} == {"ok"}
    assert report.ladder["gap"].value == pytest.approx(report.ladder["tv"].value) == pytest.approx(0.3, abs=0.01)
    assert report.ladder["hellinger"].value == pytest.approx(np.sqrt(2 - 2 * np.sqrt(0.7)), abs=0.01)


def test_a_blind_learners_f_cmi_is_large_and_is_noise(tmp_path):
    report = analyse(classifier(tmp_path, 0.3, 0.3, n=500))
    assert report.bounds["f_cmi"].value == pytest.approx(report.bounds["f_cmi"].null, rel=0.05)
    assert report.bounds["f_cmi"].null > 0.4
    assert {report.bounds[key].status for key in ("f_cmi", "e_cmi", "variance", "binary_js")} == {"noise"}
    assert report.ladder["tv"].status == "noise"
    assert report.ladder["kl"].value is None
    assert report.ladder["kl"].note.startswith("Infinite")


def test_the_bounds_of_a_continuous_loss_follow_its_scale(tmp_path):
    def report(scale):
        def loss(trained, rng):
            return 3 + scale * rng.beta(np.where(trained, 1, 3), 3)

        return analyse(simulated(tmp_path / str(scale), loss, classification=False, loss_range=[3, 3 + scale]))

    unit, wide = report(1), report(8)
    for key in ("e_cmi", "variance", "binary_js"):
        assert wide.bounds[key].value == pytest.approx(8 * unit.bounds[key].value, rel=0.02)
        assert unit.bounds[key].value > unit.gap.value
    assert wide.ladder["w1"].value == pytest.approx(8 * unit.ladder["w1"].value, rel=0.02)
    assert unit.bounds["f_cmi"].status == "unavailable"


def test_the_vc_bound_needs_a_dimension_of_at_most_n(tmp_path):
    store = classifier(tmp_path, 0.1)
    assert "vc" not in analyse(store).bounds
    assert analyse(store, Assumptions(vc_dimension=2)).bounds["vc"].value == pytest.approx(0.3348, abs=1e-4)
    assert analyse(store, Assumptions(vc_dimension=201)).bounds["vc"].status == "unavailable"


@pytest.mark.parametrize("learner", ["memoriser", "planted"])
@pytest.mark.slow
def test_the_intervals_cover_the_truth(learner):
    rows = [row for seed in range(20) for row in coverage.measure(learner=learner, seed=seed)]
    assert sum(row["gap_covered"] for row in rows) >= 17
    assert sum(row["information_covered"] for row in rows) >= 17
    assert not any(row["noise"] for row in rows)


@pytest.mark.slow
def test_a_blind_learners_information_is_mostly_noise():
    assert sum(row["noise"] for seed in range(20) for row in coverage.measure(learner="blind", seed=seed)) >= 17


def test_the_ladder_sees_a_gap_that_is_smaller_than_its_levels(tmp_path):
    report = analyse(simulated(tmp_path, lambda trained, rng: 0.1 * ~trained, classification=False, loss_range=[0, 1]))
    assert report.ladder["gap"].value == pytest.approx(report.ladder["w1"].value) == pytest.approx(0.1)


def rare_large_loss(if_unseen, if_seen):
    """Tiny losses, but for this share of them, which are 1."""

    def loss(trained, rng):
        large = rng.random(trained.shape) < np.where(trained, if_seen, if_unseen)
        return np.where(large, 1, 0.01 * rng.random(trained.shape))

    return {"loss_of": loss, "n": 1000, "classification": False, "loss_range": [0, 1]}


def test_binary_js_sees_a_rare_large_loss(tmp_path):
    report = analyse(simulated(tmp_path, **rare_large_loss(0.02, 0)))
    # Three standard errors of a share of 0.02 among 8000 held-out losses.
    assert report.gap.value == pytest.approx(0.02, abs=0.0047)
    assert report.bounds["binary_js"].status == "ok"
    assert report.gap.value <= report.bounds["binary_js"].value < 2 * report.gap.value
    assert "violated" not in {bound.status for bound in report.bounds.values()}


def test_binary_js_is_noise_if_a_rare_large_loss_is_as_common_in_training(tmp_path):
    assert analyse(simulated(tmp_path, **rare_large_loss(0.02, 0.02))).bounds["binary_js"].status == "noise"
