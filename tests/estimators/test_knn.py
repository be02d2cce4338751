import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.feature_selection import mutual_info_classif
from sklearn.feature_selection._mutual_info import _compute_mi_cd

from experiments.learners import channel_capacity
from experiments.ross import ross
from gencallbacks._estimators.knn import distances, ross_coin_terms, ross_distance_terms


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.mark.parametrize(("k", "classes"), [(3, 2), (20, 2), (3, 5)])
def test_ross_equals_scikit_learn(rng, k, classes):
    labels = rng.integers(classes, size=3000)
    values = labels + rng.normal(size=3000)
    assert ross(labels, values, k=k, rank=False) == pytest.approx(_compute_mi_cd(values, labels, k), abs=1e-9)
    public = mutual_info_classif(values[:, None], labels, n_neighbors=k, random_state=0)[0]
    assert ross(labels, values, k=k, rank=False) == pytest.approx(public, abs=1e-4)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(2, 60), st.integers(1, 6), st.integers(1, 8), st.integers(0, 1000))
def test_ross_on_a_line_equals_ross_on_distances(size, classes, k, seed):
    rng = np.random.default_rng(seed)
    labels, values = rng.integers(classes, size=size), rng.normal(size=size)
    by_matrix = ross_distance_terms(labels, np.abs(values[:, None] - values), k=k, rng=rng).mean()
    assert ross(labels, values, k=k, rank=False) == pytest.approx(by_matrix, abs=1e-9)


@pytest.mark.parametrize("s", [0.0, 0.5, 1.5])
def test_ross_recovers_the_binary_gaussian_channel(rng, s):
    labels = rng.integers(2, size=40_000)
    values = s * (2 * labels - 1) + rng.normal(size=40_000)
    assert ross(labels, values, k=20) == pytest.approx(channel_capacity(s), abs=0.008)


def test_ross_recovers_separated_classes_in_many_dimensions(rng):
    labels = np.arange(800) % 8
    points = 10 * rng.normal(size=(8, 50))[labels] + rng.normal(size=(800, 50))
    assert ross(labels, points, rank=False) == pytest.approx(np.log(8), abs=0.01)


def test_tied_values_keep_their_information_and_gain_none(rng):
    labels = rng.integers(2, size=6000)
    assert ross(labels, labels.astype(float), k=10) == pytest.approx(np.log(2), abs=0.01)
    assert ross(labels, rng.integers(3, size=6000), k=10) == pytest.approx(0, abs=0.01)


def test_constants_hold_no_information_even_when_labels_are_sorted(rng):
    labels = np.repeat([0, 1], 1000)
    assert ross(labels, np.ones(2000), k=10) == pytest.approx(0, abs=0.02)
    assert ross(labels, np.ones((2000, 4)), k=10, rank=False) == pytest.approx(0, abs=0.02)
    assert ross(np.zeros(2000), rng.normal(size=2000)) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("change", [lambda v: 1e-12 * v, lambda v: 1e9 * v + 5, np.exp])
def test_rescaling_changes_nothing(rng, change):
    x, noise = rng.normal(size=(2, 1000))
    assert ross(x > 0, change(x + noise)) == ross(x > 0, x + noise) > 0.1


def test_negative_estimates_are_kept(rng):
    assert min(ross(rng.integers(2, size=50), rng.normal(size=50)) for _ in range(20)) < -0.02


def test_the_global_random_state_is_not_used(rng):
    x, before = rng.normal(size=100), np.random.get_state()[1:3]
    ross(x > 0, x)
    assert np.array_equal(np.random.get_state()[1], before[0])
    assert np.random.get_state()[2] == before[1]


def test_distances_stay_exact_far_from_the_origin():
    assert distances(1e8 + np.array([[0.0, 0.0], [3.0, 4.0]]))[0, 1] == pytest.approx(5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ross(np.arange(5) % 2, np.array([0, 1, np.nan, 3, 4])), "NaN"),
        (lambda: ross(np.arange(3), np.arange(3), k=0), "`k`"),
        (lambda: ross(np.arange(3), np.eye(4)), "3 and 4"),
    ],
)
def test_unusable_samples_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(("size", "k"), [(600, 20), (200, 3), (30, 20)])
def test_ross_on_ranked_coins_is_scikit_learns_on_a_line_that_favours_the_left(size, k):
    rank = np.arange(size)
    coins = (np.random.default_rng(0).random(size) < 0.1 + 0.8 * rank / size).astype(np.uint8)
    line, found = rank * (1 + rank / (4 * size**2)), ross_coin_terms(coins, k=k)
    assert found == pytest.approx(
        ross_distance_terms(coins, distances(line[:, None]), k=k, rng=np.random.default_rng(0))
    )
    # With k near the size of a class, scikit-learn rounds its radii in another way.
    assert found.mean() == pytest.approx(_compute_mi_cd(line, coins, k), abs=1e-9 if size > 10 * k else 0.01)
