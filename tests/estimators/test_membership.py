"""The cascade and its levels, on features whose information is known."""

import numpy as np
import pytest
from npeet_plus import micd

from experiments.planted import js
from gencallbacks._estimators.calibration import among_runs, normal_scores, side_means
from gencallbacks._estimators.cascade import cascade
from gencallbacks._estimators.intervals import Estimate
from gencallbacks._estimators.membership import in_bounded_loss, levels, share_kept

NO_FLOOR = Estimate(0.0, 0.0, 0.0)


def members(runs, pairs, rng):
    coins = rng.integers(2, size=(runs, pairs))
    return np.stack([coins == 0, coins == 1], axis=-1).reshape(runs, -1)


def chain(values, member, rng, floor=NO_FLOOR):
    """The levels of some values [runs, examples, 1]: the outputs', and then each layer's from the last one back."""
    runs, size = member.shape
    outputs, *layers = (among_runs(each, member) if runs > 1 else normal_scores(each[0]) for each in values)
    odds = cascade(outputs, layers, member.ravel(), np.tile(np.arange(size) // 2, runs), rng)
    return levels([each.reshape(member.shape) for each in odds], member, floor, rng)


def shifted(member, shifts, rng):
    return [(shift * member + rng.normal(size=member.shape))[..., None] for shift in shifts]


def test_each_level_adds_what_its_layer_shows_and_nothing_else():
    rng = np.random.default_rng(0)
    member = members(1, 6000, rng)
    found = chain(shifted(member, (0.8, 0.0, 1.2), rng), member, rng)
    truth = [js(0.8), js(0.8), js(np.hypot(0.8, 1.2))]
    assert [level.estimate.value for level in found] == pytest.approx(truth, rel=0.1)
    assert [level.out_of_fold.value for level in found] == pytest.approx(truth, rel=0.1)
    for after, before, share in ((found[0], found[1], 1), (found[1], found[2], truth[1] / truth[2])):
        kept = share_kept(after, before)
        assert kept.low <= share <= kept.high <= 1
        assert kept.high - kept.low < 0.2


def test_other_runs_take_off_how_hard_an_example_is():
    rng = np.random.default_rng(0)
    member, hardness = members(16, 500, rng), 5 * rng.normal(size=(1000, 1))
    (with_runs,) = chain([each + hardness for each in shifted(member, [1.5], rng)], member, rng)
    assert with_runs.estimate.value == pytest.approx(js(1.5), rel=0.2)
    assert js(1.5 / np.sqrt(26)) < with_runs.estimate.value / 10


def test_the_estimate_is_that_of_npeet_on_the_statistics_ranks():
    rng = np.random.default_rng(0)
    member = members(1, 2000, rng)
    odds = 1.5 * (1.5 * member + rng.normal(size=member.shape) - 0.75)
    (level,) = levels([odds], member, NO_FLOOR, rng)
    ranks = odds[0].argsort().argsort() + rng.uniform(-0.25, 0.25, 4000)
    assert level.estimate.value == pytest.approx(micd(ranks[:, None], member.T.astype(int), k=20, base=np.e), abs=0.005)
    assert level.estimate.low < js(1.5) < level.estimate.high


@pytest.mark.slow
@pytest.mark.parametrize("runs", [1, 8])
def test_information_is_seldom_claimed_where_there_is_none(runs):
    claimed = 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        member, hardness = members(runs, 100, rng), 3 * rng.normal(size=(200, 1))
        claimed += chain([each + hardness for each in shifted(member, (0, 0), rng)], member, rng)[-1].estimate.low > 0
    assert claimed <= 1


def test_runs_that_are_all_alike_show_nothing_of_their_coins():
    rng = np.random.default_rng(0)
    member, alike = members(16, 300, rng), np.tile(rng.normal(size=(1, 600, 1)), (16, 1, 1))
    (level,) = chain([alike], member, rng)
    assert (level.detected, level.estimate.value < 0.01) == (False, True)


def test_a_runs_own_coin_and_value_leave_no_trace_in_its_side_means():
    rng = np.random.default_rng(0)
    member, values = members(6, 20, rng), rng.normal(size=(6, 40, 2))
    before = side_means(values, member)
    member[2], values[2] = ~member[2], 1e9
    for first, second in zip(before, side_means(values, member), strict=True):
        assert np.array_equal(first[2], second[2])
        assert not np.array_equal(first[0], second[0])


def test_values_that_differ_by_rounding_alone_get_one_rank():
    assert np.ptp(normal_scores(np.float32(0.7) * np.array([[1.0], [1 + 1e-7], [1 - 1e-7]]))) == 0


def test_too_few_pairs_for_a_cascade_leave_only_what_the_gap_shows():
    rng = np.random.default_rng(0)
    member, floor = members(4, 5, rng), Estimate(0.3, 0.1, 0.5)
    found = chain(shifted(member, (9, 9), rng), member, rng, floor)
    assert [(level.estimate.value, level.estimate.low) for level in found] == [(0.3, 0.1)] * 2


@pytest.mark.parametrize(("train", "gap"), [(0, 0.01), (0, 0.6), (0.2, 0.3), (0.45, 0.1), (0.9, 0.3)])
def test_the_formula_on_the_information_in_the_loss_reaches_the_gap(train, gap):
    found = in_bounded_loss(train, Estimate(gap, 0.9 * gap, 1.1 * gap))
    assert gap <= np.sqrt(2 * found.value) < np.sqrt(gap * 2 * np.log(2))
    assert 0 < found.low < found.value < found.high
    assert in_bounded_loss(train, Estimate(gap, 0.1 * gap, 1.9 * gap)).low == 0
