"""Rankings of simulated studies, whose true losses are known."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from scipy.special import ndtri
from scipy.stats import ttest_rel

from gencallbacks._analyse.analysis import analyse
from gencallbacks._analyse.candidate import Candidate, read_candidate
from gencallbacks._analyse.ranking import rank
from gencallbacks._estimators.difference import Losses, difference
from gencallbacks._plan import Plan
from gencallbacks._report.parts import Check
from gencallbacks._store.records import ModelRecord
from gencallbacks._store.store import Store
from tests.support.stores import FORMAT_1, errors, simulated

N, RUNS = 300, 8
_NUMBERS = count()


@pytest.fixture(scope="module")
def blank(tmp_path_factory):
    """A report whose figures play no part. Analysing each simulated study would take most of the time."""
    return replace(analyse(simulated(tmp_path_factory.mktemp("blank"), errors(0.2), n=20, runs=3)), runs=RUNS)


@pytest.fixture
def study(blank):
    """Makes a classifier with this true error. Example i has the difficulty `hard[i]`, in whichever pool it is."""

    def make(error, hard, rng, *, seed=0, start="shared", luck=0.0, run_sd=0.03, runs=RUNS, data="same", outside=None):
        difficulty = hard[Plan(len(hard), len(hard) // 2, runs, 0, 0, seed).pool()]
        limit = -ndtri(error) * np.sqrt(1 + 0.4**2 + run_sd**2) - luck

        def loss_of(trained, _):
            noise = run_sd * rng.normal() + 0.4 * rng.normal(size=trained.shape)
            return ~trained & (difficulty + noise > limit)

        extra = outside and (lambda *_: {"outside/test": (rng.random(1000) < outside).astype(np.float32)})
        store = simulated(str(next(_NUMBERS)), loss_of, n=len(hard) // 2, runs=runs, seed=seed, extra=extra)
        store.update_request(outside="test" if outside else "")
        found = read_candidate(blank, store)
        losses = {basis: replace(each, start=start) for basis, each in found.losses.items()}
        return replace(found, losses=losses, digests={**found.digests, "pool": {data}})

    return make


def ranking_of(**studies):
    return rank({name: [each] for name, each in studies.items()})


def with_report(candidate, **changes):
    return replace(candidate, report=replace(candidate.report, **changes))


def test_for_two_models_the_interval_is_that_of_the_paired_t_test():
    rng = np.random.default_rng(0)
    first, order = rng.normal(size=50), rng.permutation(50)
    second = first + rng.normal(0.1, 0.3, size=50)
    a = Losses(by_example=first, ids=np.arange(50), grid=first[None])
    b = Losses(by_example=second[order], ids=order, grid=second[None, order])
    for comparisons, level in ((1, 0.95), (10, 0.995)):
        expected = ttest_rel(first, second).confidence_interval(level)
        assert difference([a], [b], comparisons)[1:] == pytest.approx(tuple(expected))


def test_a_few_errors_decide_nothing():
    def behind(count):
        losses = (np.arange(500) < count).astype(float), np.zeros(500)
        return difference(*([Losses(by_example=x, ids=np.arange(500), grid=x[None], are_errors=True)] for x in losses))

    # The exact sign test needs 6 errors against none.
    assert [behind(count).low > 0 for count in (0, 5, 6)] == [False, False, True]
    assert behind(0).high == pytest.approx(3 / 500, rel=0.1)


@pytest.mark.parametrize("runs", [4, 16])
def test_the_ranked_loss_is_the_reports(runs):
    store = simulated("study", errors(0.2), n=60, runs=runs)
    report = analyse(store)
    assert read_candidate(report, store).loss_on("pool") == pytest.approx(report.heldout_loss.value)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1], ids=["one plan", "two plans"])
def test_a_known_difference_is_found_and_covered(study, seed):
    rng, found = np.random.default_rng(seed), []
    for _ in range(60):
        hard = rng.normal(size=2 * N)
        ranking = ranking_of(worse=study(0.14, hard, rng, seed=seed), better=study(0.1, hard, rng))
        assert ranking.places[0].name == "better"
        found.append(ranking.places[1].behind)
    assert np.mean([each.value for each in found]) == pytest.approx(0.04, abs=0.004)
    assert np.mean([each.low < 0.04 < each.high for each in found]) >= 0.9
    # Unpaired, the margin would be about 0.032, and a third of these would be missed.
    assert np.mean([each.status == "ok" for each in found]) >= 0.9
    assert np.mean([each.high - each.value for each in found]) < 0.025


@pytest.mark.slow
def test_equal_settings_with_their_own_initial_weights_seldom_have_a_winner(study):
    rng, winners = np.random.default_rng(0), {"own": 0, "ignored": 0}
    for _ in range(60):
        hard = rng.normal(size=2 * N)
        a, b = (study(0.2, hard, rng, seed=k, start=k, luck=0.15 * rng.normal(), run_sd=0.15) for k in (0, 1))
        winners["own"] += ranking_of(a=a, b=b).winner is not None
        b = replace(b, losses={"pool": replace(b.losses["pool"], start=0)})
        winners["ignored"] += ranking_of(a=a, b=b).winner is not None
    assert winners["own"] <= 4
    assert winners["ignored"] >= 15


def test_among_many_equal_settings_none_is_found_behind(blank):
    def candidate(hard, rng):
        grid = hard + rng.normal(size=(16, len(hard)))
        losses = Losses(by_example=grid.mean(axis=0), ids=np.arange(len(hard)), grid=grid, layout=0)
        return Candidate(report=blank, losses={"pool": losses}, digests={"pool": {"same"}})

    rng, together, alone = np.random.default_rng(0), 0, 0
    for _ in range(100):
        hard = rng.normal(size=100)
        studies = {str(number): candidate(hard, rng) for number in range(12)}
        places = ranking_of(**studies).places
        together += any(not place.behind.is_noise for place in places[1:])
        alone += ranking_of(best=studies[places[0].name], worst=studies[places[-1].name]).winner is not None
    assert together <= 8
    assert alone >= 40


def test_more_pools_of_the_same_examples_leave_their_part_of_the_interval():
    rng = np.random.default_rng(0)
    lasting = rng.normal(size=200)

    def margin(pools, lasting):
        grids = [[each + rng.normal(size=(16, 1)) * 0.02 for _ in range(pools)] for each in (lasting, 0 * lasting)]
        found = difference(*([Losses(by_example=x.mean(0), ids=np.arange(200), grid=x) for x in own] for own in grids))
        return found.high - found.value

    assert margin(16, lasting) == pytest.approx(margin(1, lasting), rel=0.02)
    assert margin(16, 0 * lasting) < margin(1, 0 * lasting) / 2


@pytest.fixture
def pair(study):
    """Makes two studies, of which the first is far better on the pool and far worse on the outside."""

    def make(outside=False, **other):
        rng = np.random.default_rng(0)
        hard = rng.normal(size=2 * N)
        first = study(0.05, hard, rng, outside=outside and 0.4)
        return first, study(0.3, hard, rng, outside=outside and 0.3, **other)

    return make


def test_the_same_pool_is_preferred_to_the_users_held_out_data(pair):
    ranking = rank(dict(zip("ab", ([each] for each in pair(outside=True)), strict=True)))
    assert (ranking.basis, ranking.winner.name) == ("pool", "a")


def test_other_training_data_is_ranked_on_held_out_data_in_common_or_gets_no_pick(pair):
    a, b = pair(outside=True, data="other")
    ranking = ranking_of(a=a, b=b)
    assert (ranking.basis, ranking.winner.name) == ("outside", "b")
    assert ranking.places[1].behind.value == pytest.approx(0.1, abs=0.02)
    ranking = ranking_of(a=a, b=replace(b, digests={**b.digests, "outside": {"another"}}))
    assert (ranking.basis, ranking.winner, ranking.places[1].behind.status) == ("pool", None, "unproven")
    assert "same data" in ranking.places[1].behind.note


def test_held_out_data_that_overlaps_the_training_data_is_not_ranked_on(blank):
    store = simulated("study", errors(0.2), extra=lambda *_: {"outside/test": np.zeros(100, np.float32)})
    store.update_request(outside="test")
    for dependent, basis in (("", "outside"), ("some were trained on.", "pool")):
        store.write_model(ModelRecord(n=400, dependent=dependent))
        assert ranking_of(a=read_candidate(blank, store), b=read_candidate(blank, store)).basis == basis


def test_labels_show_that_two_pools_are_of_one_dataset(pair):
    a, b = pair(seed=1, data="in another order")
    labels = np.random.default_rng(0).integers(10, size=2 * N)
    a, b = (replace(each, labels=labels[each.pool]) for each in (a, b))
    assert ranking_of(a=a, b=b).winner.name == "a"
    assert ranking_of(a=a, b=replace(b, labels=np.where(b.pool == 7, 10, b.labels))).winner is None
    assert ranking_of(a=replace(a, labels=0 * a.labels), b=replace(b, labels=0 * b.labels)).winner is None


def test_a_leak_does_not_win(pair):
    failed = [Check("outside", False, "")]
    a, b = pair(outside=True)
    ranking = ranking_of(a=with_report(a, checks=failed), b=b)
    assert (ranking.basis, ranking.winner.name) == ("outside", "b")
    assert ranking_of(a=with_report(a, checks=failed), b=pair()[1]).winner is None


def test_held_out_data_that_is_easier_than_the_pool_leaves_the_pick(study):
    rng = np.random.default_rng(0)
    hard, failed = rng.normal(size=2 * N), [Check("outside", False, "")]
    a, b = (with_report(study(error, hard, rng, outside=0.02), checks=failed) for error in (0.2, 0.4))
    assert (ranking_of(a=a, b=b).basis, ranking_of(a=a, b=b).winner.name) == ("pool", "a")


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ({"diverged": 1}, {}, "diverged"),
        ({"n": 300}, {"n": 100}, "same `n`"),
        (*({"fingerprint": {"module": "m", "initial weights": each}} for each in "ab"), "only in their seeds"),
        (
            *({"fingerprint": {"module": each}, "settings": {"model.random_state": each}} for each in "12"),
            "only in their seeds",
        ),
        (
            *({"classification": False, "loss": "loss_fn", "fingerprint": {"measurement": each}} for each in "ab"),
            "same loss",
        ),
        (
            *(
                {
                    "classification": False,
                    "loss": "training loss",
                    "settings": {"self.f": "HuberLoss", "self.f.delta": x},
                }
                for x in (1, 2)
            ),
            "same loss",
        ),
    ],
)
def test_a_lead_with_another_cause_is_no_pick(pair, first, second, cause):
    a, b = pair()
    ranking = ranking_of(a=with_report(a, **first), b=with_report(b, **second))
    assert (ranking.winner, ranking.places[1].behind.status) == (None, "unproven")
    (doubt,) = ranking.places[1].doubts
    assert cause in doubt


def test_a_loser_that_diverged_or_is_unfinished_only_gets_a_note(pair):
    a, b = pair()
    ranking = ranking_of(a=with_report(a, finished=True), b=with_report(b, diverged=2, finished=False))
    assert ranking.winner.name == "a"
    assert [note[:20] for note in ranking.notes] == ["b: 2 of its runs div", "b is not finished, a"]


def test_what_cannot_be_ranked_comes_last_with_its_reason(pair):
    a, b = pair()
    few, other = with_report(pair(runs=3)[1], runs=3), with_report(a, loss="loss_fn")
    ranking = ranking_of(other=other, few=few, alone=Candidate(report=a.report), b=b, a=a)
    assert [place.name for place in ranking.places] == ["a", "b", "other", "few", "alone"]
    for place, reason in zip(ranking.places[2:], ("another loss", "has 3 runs", "only its report"), strict=True):
        assert (place.heldout_loss, place.behind.status) == (None, "unavailable")
        assert reason in place.behind.reason
    assert (ranking_of(a=a, other=other).ranked, ranking_of(a=a, other=other).winner) == ([], None)


def test_losses_are_clipped_only_to_a_range_that_the_user_gave():
    def candidate(name, loss_of, **options):
        store = simulated(name, loss_of, n=1000, runs=4, classification=False, **options)
        return read_candidate(analyse(store), store)

    def rare(trained, rng):
        return np.where(np.arange(2000).reshape(-1, 2) % 250 == 0, 500, rng.random(trained.shape))

    spiky, even = candidate("spiky", rare), candidate("even", lambda trained, rng: 0.5 + rng.random(trained.shape))
    assert spiky.report.heldout_loss.value == pytest.approx(0.5 + 500 / 250, abs=0.05)
    assert [place.name for place in ranking_of(spiky=spiky, even=even).places] == ["even", "spiky"]
    fixed = candidate("fixed", rare, loss_range=[0, 1])
    assert fixed.loss_on("pool") == pytest.approx(0.5, abs=0.02)
    assert "same loss" in ranking_of(fixed=fixed, even=even).places[1].behind.note


def test_a_study_of_format_1_ties_with_itself():
    first = read_candidate(report := analyse(Store(FORMAT_1)), Store(FORMAT_1))
    second = ranking_of(a=first, b=first).places[1]
    assert (second.heldout_loss, second.behind.value) == (pytest.approx(report.heldout_loss.value), 0)
    assert second.behind.is_noise
