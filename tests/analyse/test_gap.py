import numpy as np
import pytest

from gencallbacks._analyse.analysis import analyse
from gencallbacks._analyse.gap import gap, sides
from gencallbacks._analyse.runs import Runs, membership
from gencallbacks._estimators.intervals import grid_variances, mean_of_grid
from gencallbacks._estimators.pairing import balanced_terms
from tests.support.stores import simulated


def coverage(losses_of, truth, *, runs, studies=400):
    """The share of simulated studies whose interval covers the true gap."""
    rng, hits = np.random.default_rng(0), 0
    for _ in range(studies):
        coins = rng.integers(2, size=(runs, 100))
        found = gap(losses_of(membership(coins), rng), coins, None)
        hits += found.low <= truth <= found.high
    return hits / studies


def test_the_examples_difficulty_cancels_from_the_gap(tmp_path):
    hardness = np.random.default_rng(1).uniform(0, 100, (200, 2))

    def loss(trained, rng):
        return hardness + 0.5 * ~trained + rng.uniform(0, 0.1, trained.shape)

    store = simulated(tmp_path, loss, classification=False, loss_range=[0, 101])
    report, runs = analyse(store), Runs.read(store)
    assert 0.49 < report.gap.low < 0.5 < report.gap.high < 0.51
    by_example = zip(runs.loss.reshape(8, -1).T, membership(runs.coins).reshape(8, -1).T, strict=True)
    means = [(own[seen].mean(), own[~seen].mean()) for own, seen in by_example if 0 < seen.sum() < 8]
    assert [report.train_loss.value, report.heldout_loss.value] == pytest.approx(np.mean(means, axis=0))
    assert report.gap.value == pytest.approx(report.heldout_loss.value - report.train_loss.value)
    assert {bound.gap for bound in report.bounds.values()} == {report.gap.value}
    assert "violated" not in {bound.status for bound in report.bounds.values()}


def test_every_bound_on_the_ramp_loss_is_judged_by_the_same_gap(tmp_path):
    bounds = analyse(simulated(tmp_path, lambda trained, rng: rng.random(trained.shape) < 0.3 - 0.1 * trained)).bounds
    assert bounds["transport_weights"].gap == pytest.approx(bounds["transport_loss"].gap) != bounds["contraction"].gap


@pytest.mark.parametrize("runs", [4, 16])
def test_the_interval_of_a_blind_learner_covers_0(runs):
    def loss(trained, rng):
        return 5 * rng.normal(size=trained.shape[1:]) + rng.normal(size=(runs, 1, 1)) + rng.normal(size=trained.shape)

    assert 0.93 <= coverage(loss, 0, runs=runs) <= 0.995


@pytest.mark.parametrize("runs", [4, 16])
def test_the_interval_counts_runs_that_differ_in_their_gap(runs):
    def loss(trained, rng):
        return 5 * rng.normal(size=trained.shape[1:]) + ~trained * rng.normal(1, 0.5, (runs, 1, 1))

    assert 0.92 <= coverage(loss, 1, runs=runs) <= 0.98


def test_the_interval_counts_examples_that_act_on_each_other():
    """Each example has a partner in another pair, and is misled by it if their labels differ."""

    def loss(trained, rng):
        differ = np.tile(rng.integers(2, size=(50, 2)), (2, 1))
        return 1.0 * (~trained & np.roll(trained, 50, axis=1) & differ)

    assert 0.93 <= coverage(loss, 0.25, runs=32) <= 0.99


@pytest.mark.parametrize("runs", [3, 4, 16])
def test_the_terms_keep_the_whole_spread_between_runs(runs):
    rng = np.random.default_rng(0)
    own, coins = rng.normal(size=(runs, 1)), rng.integers(2, size=(runs, 20_000))
    run_part, _, _ = grid_variances(balanced_terms(np.broadcast_to(own, coins.shape), coins))
    assert run_part == pytest.approx(own.var(ddof=1) / runs, rel=0.05)


def test_with_one_usable_pair_the_gap_is_the_plain_mean():
    coins = np.array([[0, 1, 0], [0, 1, 1], [0, 1, 1], [0, 1, 1]])
    loss = np.random.default_rng(0).random((4, 3, 2))
    train, heldout = sides(loss, coins)
    assert gap(loss, coins, None).value == pytest.approx(mean_of_grid(heldout - train).value)


def test_losses_that_training_never_changes_give_no_interval_of_rounding_errors():
    rng = np.random.default_rng(0)
    found = gap(np.tile(rng.random((100, 2)), (16, 1, 1)), rng.integers(2, size=(16, 100)), (0, 1))
    assert found == pytest.approx((0, -0.03, 0.03))
