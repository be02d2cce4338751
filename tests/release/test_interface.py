"""The release's interface is a floor: later versions may add to it, but may lose, reorder or change nothing."""

import json

import pytest

from tests.release import observe

GOLDEN = json.loads(observe.GOLDEN.read_text())


def test_calls_that_the_release_took_keep_their_meaning():
    today = observe.signatures()
    for name, released in GOLDEN["signatures"].items():
        known = {argument[0] for argument in released}
        assert [argument for argument in today[name] if argument[0] in known] == released, name
        added = [argument for argument in today[name] if argument[0] not in known]
        assert all(kind == "KEYWORD_ONLY" and default != "required" for _, kind, default in added), (name, added)


@pytest.mark.parametrize(
    "look",
    [
        *("exports", "members", "flags", "config", "toy", "sweep", "outputs"),
        pytest.param("wandb_run", marks=pytest.mark.slow),
    ],
)
def test_no_name_of_the_release_is_lost_or_moved(look):
    today = getattr(observe, look)()
    kept = {where: [name for name in today.get(where, []) if name in names] for where, names in GOLDEN[look].items()}
    assert kept == GOLDEN[look]


@pytest.mark.parametrize("look", ["subsets", "launched", "learner_seeds"])
def test_the_plan_draws_the_pool_coins_and_seeds_of_the_release(look):
    assert getattr(observe, look)() == GOLDEN[look]
