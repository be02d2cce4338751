"""The report says when more runs would change an answer."""

from dataclasses import replace

import numpy as np

from gencallbacks._analyse.analysis import analyse
from gencallbacks._analyse.more_runs import runs_to_settle
from gencallbacks._estimators.intervals import mean_of_grid
from gencallbacks._show.verdict import next_steps
from tests.support.stores import errors, simulated


def terms(rng, runs, effect, by_run=1.0, by_pair=0.0):
    return effect + by_run * rng.normal(size=(runs, 1)) + by_pair * rng.normal(size=100) + rng.normal(size=(runs, 100))


def test_the_advised_runs_show_an_effect_of_the_estimated_size_about_two_times_in_three():
    rng, shown = np.random.default_rng(0), []
    for _ in range(400):
        first = terms(rng, 8, 0.5)
        if mean_of_grid(first).low <= 0 and first.mean() > 0 and (runs := runs_to_settle(first)):
            shown.append(mean_of_grid(terms(rng, runs, first.mean(), first.mean(axis=1).std(ddof=1))).low > 0)
    assert len(shown) > 100
    assert 0.6 < np.mean(shown) < 0.85


def test_no_runs_are_advised_where_the_examples_are_too_few_or_nothing_varies():
    centred = terms(np.random.default_rng(0), 8, 0, by_run=0, by_pair=10)
    assert runs_to_settle(centred - centred.mean() + 1) is None
    assert runs_to_settle(np.zeros((8, 100))) is None


def test_a_gap_that_varies_from_run_to_run_gets_the_advice_and_a_clear_one_does_not(tmp_path):
    rates = iter([0, 0, 0, 0, 0, 0.1, 0.4, 0.5])
    unclear = analyse(simulated(tmp_path / "a", lambda trained, rng: errors(next(rates))(trained, rng), n=1000))
    assert unclear.gap.low < 0 < unclear.gap.value
    assert unclear.more_runs == {"gap": 20}
    said = next_steps(replace(unclear, match="steps"))["More runs"]
    assert said == "`runs=20` would show the gap if it is real. That adds 12 trainings, 12 times the steps of your fit."
    clear = analyse(simulated(tmp_path / "b", errors(0.2)))
    assert (clear.more_runs, "More runs" in next_steps(clear)) == ({}, False)
