"""Simulated learners whose error at every size is known."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import ndtri

from gencallbacks._analyse.gap import above_last
from gencallbacks._analyse.learning_curve import learning_curve
from gencallbacks._analyse.runs import Runs
from gencallbacks._plan import SMALLER, Job, Plan
from gencallbacks._store.records import ModelRecord, Record, Request

N, HELDOUT, OUTSIDE = 2000, 6000, 2000
PLAN = Plan(N, N // 2, 8, 0, 0, 0)
LAWS = {
    "root": lambda n: 0.05 + 2 / np.sqrt(n),
    "steep": lambda n: 0.08 + 40 * n**-0.95,
    "slow": lambda n: 1.2 * n**-0.1,
    "flat": lambda n: 0.2,
}


def study(law, seed=0, smaller=True, outside=True, luck=lambda n: 0.2 / np.sqrt(n)):
    """Models share the examples' difficulties, and each has its own luck, which shrinks with its size."""
    rng = np.random.default_rng(seed)
    pool, heldout = rng.normal(size=(PLAN.n, 2)), rng.normal(size=HELDOUT)

    def errors(n):
        edge = ndtri(law(n) + rng.normal(0, luck(n)))
        return [(0.9 * hard + np.sqrt(0.19) * rng.normal(size=hard.shape) < edge) * 1.0 for hard in (pool, heldout)]

    def record(job):
        on_pool, on_heldout = errors(PLAN.n * job.share)
        return Record(job=job, coins=PLAN.coins(job), final={"loss": on_pool, "outside/x": on_heldout[:OUTSIDE]})

    runs = Runs(
        request=Request(runs=PLAN.runs, loss="0-1 error", classification=True, outside="x"),
        n=PLAN.n,
        runs=[record(Job("run", run)) for run in range(1, PLAN.runs + 1)],
        other_sizes=[record(job) for job in SMALLER if smaller],
        clip_range=(0, 1),
    )
    own = errors(N)[1]
    return runs, ModelRecord(n=N, heldout_loss=own, on_outside={"outside/x": own[:OUTSIDE]}) if outside else None


def curve(*args, **options):
    return learning_curve(*study(*args, **options), N, leaks=False)


def covers(quantity, truth):
    return quantity.low <= truth <= quantity.high


@pytest.mark.parametrize("outside", [True, False])
@pytest.mark.parametrize("name", LAWS)
def test_intervals_cover_the_known_curve_and_the_prediction_is_near_it(name, outside):
    law = LAWS[name]
    found = [curve(law, seed, outside=outside) for seed in range(100)]
    sizes = [point.n for point in found[0].points]
    assert sizes == [250, 500, 1000, *([2000] if outside else []), 4000]
    assert [point.predicted for point in found[0].points] == [n == 4000 for n in sizes]
    assert np.mean([covers(each.gain, law(sizes[-3]) - law(sizes[-2])) for each in found]) >= 0.85
    assert np.mean([covers(point.heldout_loss, law(point.n)) for each in found for point in each.points]) >= 0.9
    assert np.mean([covers(each.predicted_gain, law(sizes[-2]) - law(4000)) for each in found]) >= 0.9
    # Without the user's model the prediction is for four times the largest size, and with it for twice.
    misses = [abs(each.points[-1].heldout_loss.value - law(4000)) for each in found]
    assert np.mean(misses) < (0.015 if outside else 0.04)


def test_a_gain_is_found_where_there_is_one_and_rarely_where_there_is_none():
    def found(name):
        return np.mean([curve(LAWS[name], seed, smaller=False).gain.is_clearly_positive for seed in range(100)])

    assert found("slow") > 0.9
    assert found("flat") <= 0.06
    assert np.mean([curve(LAWS["flat"], seed).predicted_gain.is_clearly_positive for seed in range(40)]) <= 0.05


def test_luck_that_does_not_shrink_with_the_size_is_seldom_taken_for_a_change():
    gains = [curve(LAWS["flat"], seed, luck=lambda n: 0.03).gain for seed in range(200)]
    assert np.mean([covers(gain, 0) for gain in gains]) >= 0.92


def test_the_largest_size_has_the_loss_of_the_users_model_on_all_of_its_heldout_data():
    runs, own = study(LAWS["root"], 1, smaller=False)
    found = learning_curve(runs, own, N, leaks=False)
    assert [(point.n, point.predicted) for point in found.points] == [(1000, False), (2000, False)]
    assert own.heldout_loss.mean() != own.on_outside["outside/x"].mean()
    assert found.points[1].heldout_loss.value == pytest.approx(own.heldout_loss.mean())
    assert found.gain.value == pytest.approx(found.points[0].heldout_loss.value - own.heldout_loss.mean())
    assert "learning_curve=True" in found.predicted_gain.reason


def test_a_prediction_goes_no_further_than_four_times_the_largest_size():
    assert learning_curve(*study(LAWS["root"], outside=False), 100 * N, leaks=False).points[-1].n == 4 * PLAN.n


def test_a_curve_that_is_no_power_law_gets_no_prediction():
    found = curve({250: 0.5, 500: 0.48, 1000: 0.2, 2000: 0.19}.get)
    assert [point.heldout_loss.value is None for point in found.points] == [False] * 4 + [True]
    assert "power" in found.predicted_gain.reason
    assert found.gain.value == pytest.approx(0.01, abs=0.02)


def test_there_is_no_curve_from_one_size_from_a_leaking_pool_or_from_survivors():
    assert "second training size" in curve(LAWS["root"], smaller=False, outside=False).gain.reason
    runs, own = study(LAWS["root"])
    assert "outside check failed" in learning_curve(runs, None, N, leaks=True).gain.reason
    assert len(learning_curve(runs, own, N, leaks=True).points) == 5
    lost = replace(runs, other_sizes=[replace(runs.other_sizes[0], diverged=True, final={}), *runs.other_sizes[1:]])
    assert (found := learning_curve(lost, own, N, leaks=False)).points == []
    assert "diverged" in found.gain.reason


def test_smaller_trainings_that_were_scored_on_other_heldout_data_are_compared_on_the_pool():
    runs, own = study(LAWS["root"])
    others = [replace(each, final={"loss": each.final["loss"]}) for each in runs.other_sizes]
    found = learning_curve(replace(runs, other_sizes=others), own, N, leaks=False)
    assert found == learning_curve(runs, None, N, leaks=False)


def test_an_earlier_epoch_is_found_to_be_better_by_what_it_is_and_rarely_by_chance():
    def rises(errors, seed):
        rng = np.random.default_rng(seed)
        hard, runs = rng.random((PLAN.n, 2)), study(LAWS["flat"], smaller=False)[0]

        def at(error):
            def loss():
                return np.where(rng.random(hard.shape) < 0.2, rng.random(hard.shape), hard) < error

            return replace(runs, runs=[replace(run, final={"loss": loss()}) for run in runs.runs])

        return above_last([at(error) for error in errors])

    first, second, last = rises([0.3, 0.15, 0.2], 0)
    assert (first.value, second.value) == pytest.approx((0.1, -0.05), abs=0.015)
    assert second.high < 0 < first.low
    assert last.value is None
    assert np.mean([any(each.high < 0 for each in rises([0.2] * 6, seed)[:-1]) for seed in range(60)]) <= 0.05
