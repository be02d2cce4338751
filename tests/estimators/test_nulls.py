"""The estimators that take many redraws at once agree with plain ones that take them one by one."""

import numpy as np
import pytest
from scipy.stats import wasserstein_distance
from sklearn.metrics import mutual_info_score

from gencallbacks._estimators import counting, knn
from gencallbacks._estimators.redraws import Redraws, skip_draws
from gencallbacks._estimators.transport import w1_on_line, witness_means, witness_terms


def rng(seed=0):
    return np.random.default_rng(seed)


@pytest.mark.parametrize("shape", [(4, 64), (5, 7), (3, 3)])
def test_redraws_are_numpys_random_coins_and_can_be_skipped(shape):
    plain, packed, skipping = rng(), rng(), rng()
    expected = [plain.integers(0, 2, shape, dtype=np.uint8) for _ in range(19)]
    assert np.array_equal(list(Redraws.draw(shape, packed, 19)), expected)
    assert packed.random() == plain.random()
    skip_draws(shape, skipping, 9)
    assert np.array_equal(list(Redraws.draw(shape, skipping, 10)), expected[9:])


@pytest.mark.parametrize(("size", "k"), [(12, 1), (45, 4), (200, 20), (3000, 20), (140_000, 20)])
@pytest.mark.parametrize("share", [0.5, 0.3, 0.02, 0.0])
def test_ross_on_many_draws_is_ross_on_each(size, k, share):
    draws = rng().random((3 if size > 10_000 else 40, size)) < share
    expected = [knn.ross_coin_terms(coins, k=k).mean() for coins in draws]
    assert knn.ross_coin_means(draws, size, k=k) == pytest.approx(expected, abs=1e-12)


def test_fair_coins_seldom_need_the_plain_estimator(monkeypatch):
    plain = []
    monkeypatch.setattr(knn, "ross_coin_terms", lambda coins, k: plain.append(coins) or np.zeros(1))
    knn.ross_coin_means(rng().random((99, 2000)) < 0.5, 2000, k=20)
    assert len(plain) < 5


def test_ties_are_sorted_as_a_stable_sort_does():
    values, shuffle = rng().integers(5, size=1000).astype(float), rng(1).permutation(1000)
    assert np.array_equal(knn.ascending(values, shuffle), shuffle[np.argsort(values[shuffle], kind="stable")])


@pytest.mark.parametrize("sizes", [(2, 2, 2, 2), (1, 6, 3, 2), (40, 40, 40)])
def test_shuffled_labels_at_once_give_what_they_give_one_by_one(sizes):
    labels = np.repeat(np.arange(1, len(sizes) + 1), sizes)
    distance, plain = knn.distances(rng(1).integers(3, size=(len(labels), 2))), rng()
    expected = [knn.ross_distance_terms(plain.permutation(labels), distance, k=3, rng=plain).mean() for _ in range(20)]
    assert knn.ross_distance_nulls(labels, distance, 20, k=3, rng=rng()) == pytest.approx(expected, abs=1e-12)


def test_counting_many_draws_is_scikit_learns_plug_in():
    values, redraws = rng().choice([0, 1, 4], (6, 30)), Redraws.draw((6, 30), rng(1), 11)
    found = counting.counting_means(counting.ones_by_value(values, redraws, 5), np.bincount(values.ravel()))
    assert found == pytest.approx([mutual_info_score(values.ravel(), coins.ravel()) for coins in redraws], abs=1e-12)


@pytest.mark.parametrize("runs", [12, 600])
def test_counting_by_column_is_scikit_learns_plug_in(runs, monkeypatch):
    monkeypatch.setattr(counting, "_BATCH", 50)
    values, redraws = rng().integers(0, 2 if runs > 12 else 5, (runs, 9)), Redraws.draw((runs, 9), rng(1), 10)
    expected = [[mutual_info_score(*column) for column in zip(values.T, bits.T, strict=True)] for bits in redraws]
    assert np.hstack(list(counting.counting_by_column(values, redraws))) == pytest.approx(np.array(expected), abs=1e-12)


@pytest.mark.parametrize("size", [2, 11, 12, 181, 182, 1000])
def test_w1_does_not_overflow_its_whole_numbers(size):
    values, side = np.sort(rng().normal(size=size)), np.arange(size) < size // 2
    assert w1_on_line(np.diff(values), side) == pytest.approx(wasserstein_distance(values[side], values[~side]))


def test_the_witness_means_are_those_of_its_terms():
    witness, side = rng().normal(size=(4, 50)), rng(1).random((4, 50)) < 0.5
    expected = witness_terms(witness, side).mean(axis=0)
    assert np.isnan(expected).any()
    assert witness_means(witness - witness.mean(axis=0), side) == pytest.approx(expected, nan_ok=True)
