import numpy as np
import pytest

from experiments.learners import channel_capacity
from gencallbacks import bounds
from gencallbacks._analyse.analysis import Assumptions, analyse
from gencallbacks._analyse.direct import direct
from gencallbacks._analyse.gap import gap
from gencallbacks._analyse.information import information_in_loss
from gencallbacks._analyse.inputs import Inputs
from gencallbacks._analyse.runs import Runs
from gencallbacks._analyse.transport import loss_transport
from gencallbacks._estimators.intervals import NULLS
from gencallbacks._plan import Job
from gencallbacks._store.records import Record
from tests.support.stores import errors, simulated, witnessed


def chain_of(store):
    """The part of the analysis that the tests over many studies need."""
    return Inputs(Runs.read(store), Assumptions()).chain


def test_at_zero_training_error_the_information_in_the_loss_is_log_2_times_the_gap(tmp_path):
    report = analyse(simulated(tmp_path, errors(0.2), n=1000))
    assert report.gap.value == pytest.approx(0.2, abs=0.015)
    assert report.information_in_loss.value == pytest.approx(1000 * np.log(2) * report.gap.value, rel=0.01)
    assert report.bounds["loss_information"].value == pytest.approx(np.sqrt(2 * np.log(2) * report.gap.value), rel=0.01)


@pytest.fixture(scope="module")
def telling(tmp_path_factory):
    """A study whose one layer gives the training set away. About a seventh of that reaches the outputs."""
    return simulated(tmp_path_factory.mktemp("telling"), errors(0.2), extra=witnessed(3))


@pytest.mark.parametrize(("eta", "status"), [(0.5, "ok"), (0.07, "unproven"), (0.01, "violated"), (1.0, "vacuous")])
def test_an_assumed_eta_is_ok_only_if_it_leaves_what_the_outputs_show(telling, eta, status):
    bound = analyse(telling, Assumptions(eta=eta)).bounds["contraction_assumed"]
    assert bound.status == status
    assert ("below the observed gap" in bound.note) == (status == "violated")


def test_the_formula_is_the_outputs_bound_at_the_measured_eta_and_the_gap_at_the_critical_one(telling):
    report = analyse(telling)
    bound, contraction = report.bounds["contraction"], report.contraction

    def formula(eta):
        return bounds.contraction(H=1, eta=eta, K=1, R=2, information=report.information.value, n=200)

    assert bound.status == "ok"
    assert formula(contraction.eta.value) == pytest.approx(bound.value)
    assert bound.value == pytest.approx(np.sqrt(2 * report.information_in_outputs.value / 200))
    assert formula(contraction.critical_eta.value) == pytest.approx(report.gap.value)


def test_an_output_that_holds_nothing_gives_no_bound_of_zero(tmp_path):
    report = analyse(simulated(tmp_path, errors(0), extra=witnessed(3)))
    assert report.information.status == "ok"
    assert report.contraction.eta.status == report.bounds["contraction"].status == "noise"
    assert report.bounds["contraction"].shown_value > 0.1


def test_assumed_constants_are_used(telling):
    assert "contraction_assumed" not in analyse(telling).bounds
    report = analyse(telling, Assumptions(eta=[0.25], K=3, R=5))
    assert report.bounds["contraction_assumed"].value == pytest.approx(report.bounds["no_contraction"].value / 2)
    assert report.bounds["contraction_weights"].inputs["KR"] == 15
    assert report.bounds["contraction_weights"].loss == "ramp"
    with pytest.raises(ValueError, match="2 values but the model has 1"):
        analyse(telling, Assumptions(eta=[0.5, 0.5]))


def test_without_any_error_the_bound_is_an_upper_limit_and_not_zero(tmp_path):
    report = analyse(simulated(tmp_path, errors(0)))
    assert report.bounds["contraction"].status == report.bounds["loss_information"].status == "noise"
    assert report.bounds["loss_information"].high > 0.1
    assert min(report.gap.high, report.bounds["transport_loss"].high) > 0


def test_perfect_memorisation_saturates(tmp_path):
    report = analyse(simulated(tmp_path, errors(1)))
    information = report.information
    assert information.status == report.bounds["contraction"].status == "saturated"
    assert information.value == pytest.approx(information.ceiling, rel=0.01) == pytest.approx(200 * np.log(2), rel=0.01)


def test_a_constant_loss_asks_for_a_range(tmp_path):
    report = analyse(simulated(tmp_path, errors(0), classification=False))
    assert {bound.status for bound in report.bounds.values()} == {"unavailable"}
    assert "loss_range" in report.bounds["contraction"].note


def test_losses_are_clipped_and_the_share_is_reported(tmp_path):
    store = simulated(
        tmp_path, lambda trained, rng: 10 * errors(0.2)(trained, rng), classification=False, loss_range=[0, 2]
    )
    report = analyse(store)
    assert report.clipped == pytest.approx(0.1, abs=0.02)
    assert report.gap.value == pytest.approx(0.4, abs=0.06)
    assert report.bounds["contraction"].inputs["KR"] == 4


def test_the_default_range_covers_both_tails(tmp_path):
    report = analyse(
        simulated(tmp_path, lambda trained, rng: rng.normal(-5, 1, trained.shape), n=1000, classification=False)
    )
    assert report.loss_range == pytest.approx([-7.58, -2.42], abs=0.3)


@pytest.mark.slow
def test_a_blind_learner_is_rarely_called_informative(tmp_path):
    """Hard and easy examples, and runs that differ, but no dependence on the coins."""
    hardness = np.random.default_rng(0).normal(size=(40, 2))
    stores = (
        simulated(
            tmp_path / str(seed),
            lambda t, rng: hardness + rng.normal(size=t.shape) + rng.normal(),
            n=40,
            seed=seed,
            classification=False,
        )
        for seed in range(40)
    )
    assert sum(not chain_of(store).information.is_noise for store in stores) <= 5


def test_intervals_cover_the_gap_and_the_information_in_the_loss():
    rng, covered = np.random.default_rng(0), []
    for _ in range(100):
        coins = rng.integers(2, size=(8, 200), dtype=np.uint8)
        hard = rng.random((200, 2)) < 0.2
        loss = hard & (rng.random((8, 200, 2)) < 0.5) & (np.arange(2) != coins[..., None])
        found_gap, found = gap(1.0 * loss, coins, (0, 1)), information_in_loss(1.0 * loss, coins, 200, rng, NULLS)
        covered.append([found_gap.low <= 0.1 <= found_gap.high, found.low <= 200 * 0.1 * np.log(2) <= found.high])
    assert np.mean(covered, axis=0).min() >= 0.9


def test_transport_of_the_loss_bounds_its_own_gap_and_counts_what_it_skips():
    rng = np.random.default_rng(0)
    coins = rng.integers(2, size=(4, 300), dtype=np.uint8)
    loss = rng.random((4, 300, 2)) * 0.5 + 0.3 * (np.arange(2) != coins[..., None])
    found = loss_transport(loss, coins, 1.0, rng)
    assert found.cost.value >= found.gap == pytest.approx(0.3, abs=0.03)
    assert found.skipped == 2 * np.sum(np.ptp(coins, axis=0) == 0) > 0
    assert found.cost.status == "ok"


@pytest.mark.slow
def test_the_direct_estimate_of_unrelated_weights_is_rarely_more_than_noise():
    rng = np.random.default_rng(0)

    def status():
        runs = [
            Record(job=Job("run", run % 4), coins=np.zeros(1), final={"weights/w": rng.normal(size=50)})
            for run in range(12)
        ]
        return direct(Runs(request=None, n=1, runs=runs[:4], repeats=runs[4:]), "w", rng).status

    assert sum(status() != "noise" for _ in range(100)) <= 9


@pytest.mark.slow
def test_a_deep_model_without_information_in_its_layers_rarely_has_one_that_stands_out(tmp_path):
    unrelated = witnessed(*[0] * 8)
    stores = (
        simulated(tmp_path / str(seed), errors(0.3), n=30, runs=4, seed=seed, extra=unrelated) for seed in range(10)
    )
    found = list(map(chain_of, stores))
    assert sum(any((eta.high or 1) < 1 for eta in each.etas) for each in found) <= 1
    # The losses hold all that there is, and the luckiest layer must not add to it.
    assert sum(each.information.value > 1.05 * each.in_outputs.value for each in found) <= 2


def test_a_small_gap_that_counting_can_see_is_not_lost_in_the_networks_null(tmp_path):
    report = analyse(
        simulated(tmp_path, lambda trained, rng: rng.random(trained.shape) < 0.13 - 0.04 * trained, n=1000)
    )
    assert report.information_in_loss.status == report.information.status == "ok"


def test_information_in_the_outputs_that_is_noise_must_be_left_at_its_upper_end(tmp_path):
    store = simulated(tmp_path, lambda trained, rng: rng.random(trained.shape) < 0.1, extra=witnessed(3))
    report = analyse(store, Assumptions(eta=0.01))
    outputs = report.information_in_outputs
    assert outputs.status == "noise"
    assert outputs.value < 0.01 * report.information.value < outputs.high
    assert report.bounds["contraction_assumed"].status == "unproven"


@pytest.mark.slow
def test_a_layer_with_a_faint_signal_is_detected_and_measured(tmp_path):
    stores = [
        simulated(tmp_path / str(seed), errors(0), n=400, runs=16, seed=seed, extra=witnessed(0.3)) for seed in range(5)
    ]
    found = [chain_of(store).information for store in stores]
    assert sum(each.status == "ok" for each in found) >= 4
    assert np.median([each.value for each in found]) == pytest.approx(400 * channel_capacity(0.3 / 2), rel=0.5)
