import numpy as np
import pytest
import torch
from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeClassifier
from torch.utils.data import DataLoader

from gencallbacks import GeneralizationCallback, SetupError, Study, load_report, measure_learner
from gencallbacks._cli.main import main
from gencallbacks._plan import SMALLER, Job, Plan
from tests.support.engines import arrays_of, assert_same_study, trained
from tests.support.labels import clusters, flipped
from tests.support.reporting import heard, tell
from tests.support.training import Net, blobs, files_of, fit, loader, measure, same_weights, seeded


class Counts(Net):
    """Its buffer ends as the number of examples that it has been trained on."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def training_step(self, batch, batch_idx):
        self.seen += len(batch[1]) * self.training
        return super().training_step(batch, batch_idx)


def sizes(report):
    return [(point.n, point.predicted) for point in report.learning_curve]


def test_smaller_trainings_take_a_part_of_a_run_and_together_cover_all_pairs():
    plan = Plan(100, 40, 4, 0, 0, 3, other_sizes=SMALLER)
    for job in SMALLER:
        assert len(set(plan.subset(job))) == 40 >> job.number
        assert set(plan.subset(job)) < set(plan.subset(Job("run", job.run)))
    quarters = np.concatenate([plan.subset(job) for job in SMALLER if job.number == 2])
    assert np.isin(plan.pool(), quarters).sum(axis=1).tolist() == [1] * 40
    assert len({plan.seed_of(job) for job in plan.jobs()}) == len(plan.jobs()) == 12


def test_it_extends_a_stored_study_whose_last_point_is_the_users_model():
    first = measure(seeded(), loader(128), loader(seed=1))
    before, stored = first.report, files_of(first.out / "runs")
    assert sizes(before) == [(64, False), (128, False)]
    model = seeded()
    second = measure(model, loader(128), loader(seed=1), learning_curve=True)
    assert second.out == first.out
    assert stored.items() < files_of(first.out / "runs").items()
    report, (x, y) = second.report, blobs(seed=1).tensors
    assert sizes(report) == [(16, False), (32, False), (64, False), (128, False), (256, True)]
    assert report.learning_curve[3].heldout_loss.value == pytest.approx((model(x).argmax(1) != y).float().mean())
    assert (report.gap, report.information, report.runs) == (before.gap, before.information, 4)
    assert report.finished
    assert list(report.to_dict()["learning_curve"][0]) == ["n", "heldout_loss", "predicted", "metric"]
    fit(plain := seeded(), [], loader(128), loader(seed=1))
    assert same_weights(model, plain)


def test_a_report_is_not_replaced_by_one_that_has_lost_its_smaller_trainings(capsys):
    out = measure(seeded(), loader(128), learning_curve=True).out
    assert sizes(load_report(out)) == [(16, False), (32, False), (64, False), (256, True)]
    for file in out.glob("runs/smaller-*"):
        file.unlink()
    with pytest.raises(SystemExit) as stopped:
        main(["report", str(out)])
    assert "smaller trainings" in f"{stopped.value}{capsys.readouterr().err}"


@pytest.mark.parametrize("engine", ["loop", "stacked", "workers"])
def test_every_engine_trains_the_smaller_copies_as_lightning_does(engine):
    plain, fast = (
        trained(seeded(), loader(128), loader(seed=1), learning_curve=True, engine=name, out=name)
        for name in ("lightning", engine)
    )
    assert fast.engine.startswith(engine)
    assert {job.name for job in SMALLER} < arrays_of(fast.out).keys()
    assert_same_study(plain, fast)


@pytest.mark.parametrize(("options", "seen"), [({}, [32, 64, 128]), ({"match": "steps"}, [256] * 3)])
def test_smaller_copies_take_as_many_epochs_or_steps_as_runs_do(options, seen):
    class Telling(Counts):
        def on_train_end(self):
            tell(int(self.seen))

    with heard() as found:
        trained(seeded(Telling), loader(128), learning_curve=True, engine="lightning", **options)
    assert set(found) - {16} == {*seen, 256}


def test_a_launcher_gets_the_smaller_trainings_last():
    study = Study("study", blobs(64), runs=4, learning_curve=True, checkpoints=0, strict=True)
    assert [len(study.subset(i)) for i in range(len(study))] == [32] * 4 + [16] * 4 + [8] * 4
    for i in reversed(range(len(study))):
        fit(seeded(), [study.recorder(i)], DataLoader(study.subset(i), 8))
    assert sizes(study.finish(seeded())) == [(8, False), (16, False), (32, False), (128, True)]


@pytest.mark.parametrize("groups", [None, np.arange(1600) // 2])
def test_least_squares_has_the_curve_that_theory_gives(groups):
    """With d inputs, noise of variance 1 and no intercept, the expected loss is 1 + d / (n - d - 1)."""
    rng, d = np.random.default_rng(0), 30
    (X, y), (X_test, y_test) = ((rng.normal(size=(size, d)), rng.normal(size=size)) for size in (1600, 2000))
    learner, test = LinearRegression(fit_intercept=False), {"X_test": X_test, "y_test": y_test, "groups": groups}
    rows = 1 if groups is None else 2
    assert sizes(measure_learner(learner, X, y, **test)) == [(800 // rows, False), (1600 // rows, False)]
    report = measure_learner(learner, X, y, learning_curve=True, **test)
    assert [point.n * rows for point in report.learning_curve] == [200, 400, 800, 1600, 3200]
    for point in report.learning_curve:
        assert point.heldout_loss.low < 1 + d / (point.n * rows - d - 1) < point.heldout_loss.high
        assert point.heldout_loss.high - point.heldout_loss.low < 0.25


def test_what_cannot_give_a_curve_is_refused_with_the_remedy():
    with pytest.raises(SetupError, match="True or False"):
        GeneralizationCallback(learning_curve="yes")
    with pytest.raises(SetupError, match="runs=0"):
        GeneralizationCallback(runs=0, learning_curve=True)
    with pytest.raises(SetupError, match="n = 8 or more"):
        measure(n=7, learning_curve=True)


def test_a_curve_that_falls_faster_than_one_over_n_is_not_carried_below_the_noise():
    covered = 0
    for seed in range(6):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(560, 50))
        y = X @ rng.normal(size=50) + rng.normal(size=560)
        last = measure_learner(LinearRegression(), X, y, runs=8, learning_curve=True).learning_curve[-1]
        covered += last.heldout_loss.low <= 1 + 51 / (last.n - 52) <= last.heldout_loss.high
        assert last.heldout_loss.high - last.heldout_loss.low < 2
    assert covered >= 5


def test_test_data_gives_no_curve_if_it_was_trained_on_but_does_if_it_only_has_better_labels():
    X, y = clusters(1200, apart=3)
    noisy, tree = flipped(y[:600], 200), DecisionTreeClassifier(random_state=0)
    seen = measure_learner(tree, X[:600], noisy, runs=8, X_test=X[:300], y_test=noisy[:300], out="seen")
    clean = measure_learner(tree, X[:600], noisy, runs=8, X_test=X[600:], y_test=y[600:], out="clean")
    assert [each.checks[0].passed for each in (seen, clean)] == [False, False]
    assert (sizes(seen), "examples of your training data" in seen.gain_from_data.reason) == ([], True)
    assert [point.n for point in clean.learning_curve] == [300, 600]
