from dataclasses import replace

import numpy as np
import pytest

from gencallbacks import load_report
from gencallbacks._analyse.classes import classes
from gencallbacks._analyse.runs import Runs
from gencallbacks._plan import Job
from gencallbacks._store.records import Record, Request
from tests.support.labels import clusters, study


def simulated(errors, size, runs, seed, group=1):
    """Class c has the held-out error `errors[c]`, and a quarter of that in training.

    Half of the examples, or groups, are always right. Each run is better or worse at each class by up to 60%.
    """
    rng, units = np.random.default_rng(seed), len(errors) * size
    labels = np.arange(units) % len(errors)
    rate = np.array(errors)[labels] * 2 * (rng.random(units) < 0.5)
    records = []
    for number in range(runs):
        coins = rng.integers(2, size=units // 2)
        trained = np.stack([coins == 0, coins == 1], axis=1).ravel()
        chance = rate * rng.uniform(0.4, 1.6, len(errors))[labels] * np.where(trained, 0.25, 1)
        loss = (rng.random(units) < chance).repeat(group)
        records.append(Record(job=Job("run", number), coins=coins, final={"loss": loss, "rows/loss": loss}))
    return Runs(
        request=Request(runs=runs, loss="0-1 error", classification=True),
        n=units // 2,
        runs=records,
        pool={"labels": labels.repeat(group)},
        sizes=None if group == 1 else np.full(units, group),
    )


@pytest.mark.parametrize(("size", "runs", "group"), [(20, 4, 1), (400, 4, 1), (400, 16, 1), (40, 8, 10)])
def test_the_intervals_cover_each_class_s_true_error_and_gap(size, runs, group):
    errors = [0.01, 0.1, 0.3] * 10
    found = [each for seed in range(10) for each in classes(simulated(errors, size, runs, seed, group))]
    for error in set(errors):
        own = [each for each in found if errors[each.index] == error]
        for name, truth in (("heldout_loss", error), ("gap", 0.75 * error)):
            figures = [getattr(each, name) for each in own]
            assert np.mean([each.low <= truth <= each.high for each in figures]) >= 0.89
            if size == 400:
                values = [each.value for each in figures]
                assert np.mean(values) == pytest.approx(truth, rel=0.1)
                assert np.mean([each.high - each.value for each in figures]) < 4.5 * np.std(values)


def test_among_equal_classes_none_is_called_worse():
    studies = [classes(simulated([0.2] * 20, 100, 8, seed)) for seed in range(60)]
    assert sum(any(each.worse for each in found) for found in studies) <= 5


def test_the_one_worse_class_is_found():
    found = classes(simulated([0.05] * 9 + [0.3], 200, 16, seed=0))
    assert [each.index for each in found if each.worse] == [9]


def test_a_class_s_figures_are_the_means_of_its_examples_and_add_up_to_the_whole():
    X, y = clusters(300, apart=1.5)
    report = study(X, np.array(["ant", "bee", "cat"])[y], runs=4)
    assert [each.label for each in report.classes] == ["ant", "bee", "cat"]
    for each in report.classes:
        own = [e for e in report.examples if e.label == each.label and e.memorisation is not None]
        assert each.examples == len(own)
        assert each.heldout_loss.value == pytest.approx(np.mean([e.loss_without for e in own]), abs=1e-5)
        assert each.gap.value == pytest.approx(np.mean([e.memorisation for e in own]), abs=1e-5)
    whole = np.average([each.gap.value for each in report.classes], weights=[each.examples for each in report.classes])
    assert whole == pytest.approx(report.gap.value)
    assert load_report("out").classes == report.classes


def test_classes_with_too_few_examples_or_groups_are_left_out():
    assert classes(simulated([0.2] * 1000, 4, 8, seed=0)) == []
    assert classes(simulated([0.2] * 10, 4, 8, seed=0, group=50)) == []
    assert len(classes(simulated([0.2] * 1000, 6, 16, seed=0))) == 1000


def test_among_many_equally_hard_classes_on_which_all_runs_agree_none_is_called_worse():
    runs, marked = simulated([0.2] * 100, 30, 8, seed=0), 0
    for seed in range(150):
        loss = np.random.default_rng(seed).random(3000) < 0.7
        found = classes(replace(runs, runs=[replace(run, final={"loss": loss}) for run in runs.runs]))
        marked += any(each.worse for each in found)
    assert marked <= 7
