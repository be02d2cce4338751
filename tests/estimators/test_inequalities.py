"""Every comparison bound, on exact small distributions."""

import math
from itertools import pairwise, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog
from scipy.stats import wasserstein_distance

from gencallbacks import bounds
from gencallbacks._estimators import inequalities
from gencallbacks._estimators.metrics import ladder

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)
SLACK = 1e-7


def laws(size):
    weights = st.lists(st.integers(0, 9), min_size=size, max_size=size).filter(any)
    return weights.map(lambda counts: np.array(counts) / sum(counts))


def information(outcomes, statistic):
    """Exact I(statistic; U) for outcomes (probability, U, first, second)."""
    joint = {}
    for p, coin, *pair in outcomes:
        joint.setdefault(statistic(*pair), [0, 0])[coin] += p
    return max(sum(p * math.log(2 * p / sum(row)) for row in joint.values() for p in row if p), 0)


def pair_outcomes(law, levels):
    """A learner's law of (training loss, held-out loss), laid out as the pair's two losses under a fair coin."""
    cells = zip(law, product(levels, repeat=2), strict=True)
    return [(p / 2, coin, *(losses[::-1] if coin else losses)) for p, losses in cells for coin in (0, 1)]


@seeded
@given(st.one_of(laws(4), laws(9)))
def test_the_information_bounds_hold(law):
    levels = np.linspace(0, 1, math.isqrt(len(law)))
    outcomes, table = pair_outcomes(law, levels), law.reshape(len(levels), -1)
    train, heldout = min(table.sum(1) @ levels, 1), table.sum(0) @ levels
    gap, in_difference = heldout - train, information(outcomes, lambda a, b: b - a)
    square = sum(p * (b - a) ** 2 for p, _, a, b in outcomes)
    one = inequalities.binary_js(train, information(outcomes, lambda a, b: a))
    assert gap <= inequalities.e_cmi(train, information(outcomes, lambda a, b: (a, b))) + SLACK
    assert gap <= inequalities.variance(square, in_difference) + SLACK
    assert gap <= bounds.loss_information(information=in_difference, n=1) + SLACK
    assert gap <= one + SLACK
    if len(levels) == 2 and gap > 0:
        assert one == pytest.approx(gap, abs=1e-6)


@seeded
@given(laws(9), laws(9), st.integers(0, 2), st.integers(0, 2))
def test_f_cmi_holds_for_any_pair_and_any_law_of_predictions(first, second, label_a, label_b):
    pairs = list(product(range(3), repeat=2))
    outcomes = [
        (p / 2, coin, *pair) for coin, law in enumerate((first, second)) for p, pair in zip(law, pairs, strict=True)
    ]
    gap = sum(p * (-1) ** coin * (int(b != label_b) - int(a != label_a)) for p, coin, a, b in outcomes)
    assert gap <= math.sqrt(2 * information(outcomes, lambda a, b: (a, b))) + SLACK


@seeded
@given(laws(6), st.integers(1, 4))
def test_the_vc_bound_holds_for_the_worst_threshold(law, n):
    """Thresholds on three points have VC dimension 1. The expectation is over every training set."""
    errors = np.array([[(x >= w) != y for x, y in product(range(3), range(2))] for w in range(4)])
    samples = np.array(list(product(range(6), repeat=n)))
    worst = np.max((errors @ law)[:, None] - errors[:, samples].mean(axis=2), axis=0)
    assert law[samples].prod(axis=1) @ worst <= inequalities.vc(1, n)


def test_the_vc_bound_is_the_formula():
    assert inequalities.vc(10, 1000) == pytest.approx(math.sqrt(20 * (1 + math.log(100)) / 1000))


@seeded
@given(laws(5), laws(5))
def test_the_ladder_of_metrics(P, Q):
    rung, levels = ladder(P, Q), np.linspace(0, 1, 5)
    chains = [("gap", "w1", "tv", "hellinger"), ("tv", "kl", "chi2"), ("w1", "prokhorov"), ("gap", "bounded_lipschitz")]
    for chain in chains:
        assert all(rung[low] <= rung[high] + SLACK for low, high in pairwise(chain)), chain
    assert rung["w1"] == pytest.approx(wasserstein_distance(levels, levels, P, Q), abs=1e-12)
    steps = np.diff(np.eye(5), axis=0)
    best = linprog(P - Q, np.vstack([steps, -steps]), np.full(8, 0.25), bounds=(-1, 1))
    assert rung["bounded_lipschitz"] == pytest.approx(-best.fun, abs=1e-9)


def test_the_ladder_on_cases_worked_by_hand():
    near = ladder(np.array([1.0, 0, 0, 0, 0]), np.array([0, 1.0, 0, 0, 0]))
    assert [near[name] for name in ("w1", "tv", "hellinger", "kl", "chi2", "prokhorov")] == [
        0.25,
        1,
        2**0.5,
        np.inf,
        np.inf,
        0.5,
    ]
    coins = ladder(np.array([1.0, 0.0]), np.array([0.5, 0.5]))
    assert [coins["kl"], coins["chi2"]] == pytest.approx([math.sqrt(math.log(2) / 2)] * 2)
