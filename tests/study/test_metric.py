"""`metric=` through the public API, against scikit-learn on the model's own predictions."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from sklearn import metrics
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.svm import LinearSVC
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gencallbacks import (
    GeneralizationCallback,
    SetupError,
    compare,
    load_report,
    load_runs,
    measure_learner,
    measure_model,
)
from gencallbacks._cli.main import main
from gencallbacks._show.diagnosis import diagnosis
from gencallbacks._show.verdict import findings, next_steps, notes
from tests.support.training import Net, fit, loader, measure, seeded


def table(size=600, positives=0.08, seed=0):
    rng = np.random.default_rng(seed)
    y = (rng.random(size) < positives).astype(int)
    return rng.normal(size=(size, 8)) + 1.2 * np.outer(y, np.eye(8)[0]), y


def batches(x, y):
    return DataLoader(TensorDataset(torch.tensor(x).float(), torch.tensor(y)), 50, shuffle=True)


def learner(model=None, data=None, **options):
    return measure_learner(
        model or LogisticRegression(), *(data or table()), **{"runs": 4, "verbose": False, **options}
    )


def over_runs(function, runs, trained=False):
    sides = runs.member == trained
    return np.mean([function(runs.targets[side], own[side]) for side, own in zip(sides, runs.predictions, strict=True)])


def auroc(y, chances):
    return metrics.roc_auc_score(y, chances[:, 1])


class Stepping(Net):
    """A linear model whose training step is `loss(outputs, targets)`."""

    def __init__(self, loss, outputs=1):
        super().__init__(net=nn.Linear(8, outputs))
        self.loss = loss

    def training_step(self, batch, batch_idx):
        return self.loss(self(batch[0]).squeeze(1), batch[1])

    validation_step = None


@pytest.mark.slow
def test_the_model_and_the_runs_get_scikit_learns_figure_on_both_sides():
    train, test, model = table(), table(seed=1), seeded(Stepping, F.cross_entropy, 2)
    options = {"metric": "auroc", "checkpoints": [1], "learning_curve": True, "test_loader": batches(*test)}
    report = measure(model, batches(*train), twins=0, trainer={"max_epochs": 4}, **options).report
    with torch.no_grad():
        own = [auroc(y, model(torch.tensor(x).float()).softmax(1)) for x, y in (test, train)]
    assert [report.model.metric.value, report.model.metric.train] == pytest.approx(own, abs=1e-4)
    runs = load_runs(report.path)
    assert [report.metric.value, report.metric.train] == pytest.approx(
        [over_runs(auroc, runs, x) for x in (False, True)]
    )
    assert report.metric.low < report.metric.value < report.metric.high
    assert (report.metric.name, report.metric.constant, report.loss) == ("auroc", 0.5, "0-1 error")
    assert report.learning_curve[-2].metric.value == pytest.approx(own[0], abs=1e-4)
    first, last = (point.metric for point in report.curve)
    assert first.gain_from_epochs.value == pytest.approx(last.value - first.value)
    assert f"has an AUROC of {own[0]:.3f}" in findings(report)[0]
    assert all(
        "AUROC" in next_steps(report)[topic] or "own model" in next_steps(report)[topic]
        for topic in ("Epochs", "More data")
    )


@pytest.mark.parametrize(
    "loss",
    [
        F.mse_loss,
        F.smooth_l1_loss,
        lambda a, b: (a - b).square().mean(),
        lambda a, b: (b - a).abs().mean(),
        lambda a, b: F.mse_loss(a, b).sqrt(),
        lambda a, b: F.mse_loss(b, a),
    ],
    ids=["mse", "huber", "by hand", "reversed", "rmse", "targets first"],
)
def test_a_regressions_predictions_are_read_from_its_loss(loss):
    x, noise = table(120)[0], np.random.default_rng(2).normal(size=120)
    y, model = (2 * x[:, 0] + noise + 1).astype(np.float32), seeded(Stepping, loss)
    report = measure_model(model, batches(x[:60], y[:60]), batches(x[60:], y[60:]), metric="r2", verbose=False)
    guess = model(torch.tensor(x[60:]).float()).detach()[:, 0]
    assert report.model.metric.value == pytest.approx(metrics.r2_score(y[60:], guess), abs=1e-5)


def test_several_labels_and_a_loss_fn_have_their_metric():
    x = table(200)[0]
    y, model = (x[:, :3] > 0.5).astype(np.float32), seeded(Stepping, F.binary_cross_entropy_with_logits, 3)
    report = measure_model(model, batches(x[:100], y[:100]), batches(x[100:], y[100:]), metric="auroc", verbose=False)
    guess = model(torch.tensor(x[100:]).float()).detach()
    assert report.model.metric.value == pytest.approx(metrics.roc_auc_score(y[100:], guess), abs=1e-6)
    report = measure_model(model, batches(x[:100], y[:100]), batches(x[100:], y[100:]), metric="f1", verbose=False)
    assert report.model.metric.constant == pytest.approx(metrics.f1_score(y[100:], np.ones((100, 3)), average="macro"))

    def entropy(module, batch):
        return F.cross_entropy(module(batch[0]), batch[1], reduction="none")

    model, (x, y) = seeded(), (test := loader(seed=1)).dataset.tensors
    report = measure_model(model, loader(), test, loss_fn=entropy, metric="f1", verbose=False)
    assert report.model.metric.value == pytest.approx(metrics.f1_score(y, model(x).argmax(1), average="macro"))


@pytest.mark.parametrize(
    ("given", "name"),
    [
        (metrics.roc_auc_score, "auroc"),
        (metrics.f1_score, "f1"),
        (torchmetrics.AUROC("binary"), "auroc"),
        (torchmetrics.Accuracy("multiclass", num_classes=2, average="macro"), "balanced_accuracy"),
        (partial(torchmetrics.functional.average_precision, task="binary"), "average_precision"),
        (lambda preds, target: metrics.roc_auc_score(target, preds), "auroc"),
        (lambda y, guess: np.mean(y == guess), "accuracy"),
        (lambda y, chance: np.mean(chance[y == 1] > 0.5), "recall"),
    ],
)
def test_a_function_or_a_torchmetrics_object_gives_the_figure_of_its_name(given, name):
    model = LogisticRegression(class_weight="balanced")
    ours, theirs = (learner(model, metric=each).metric for each in (name, given))
    ends = ("value", "low", "high", "train", "constant", "higher_is_better")
    assert [getattr(theirs, end) for end in ends] == pytest.approx([getattr(ours, end) for end in ends], abs=1e-5)
    assert not getattr(given, "update_called", False)


def test_a_functions_figures_outlast_it_and_lower_may_be_better(capsys):
    reports = [
        learner(LogisticRegression(C=C), metric=metrics.log_loss, data=table(2000, 0.4), out=str(C)) for C in (1e-4, 1)
    ]
    assert not reports[0].metric.higher_is_better
    main(["report", "1"])
    assert load_report("1").metric == reports[1].metric
    result = compare("0.0001", "1")
    assert (result.metric, result.winner.name, result.winner.value) == (
        "log_loss",
        "1",
        pytest.approx(reports[1].metric.value),
    )
    main(["report", "1", "--metric=ROC-AUC"])
    assert load_report("1").metric.name == "auroc"
    assert "metric: AUROC" in capsys.readouterr().out


def test_two_functions_of_one_name_are_not_ranked_against_each_other():
    functions = {"a": lambda y, p: metrics.roc_auc_score(y, p), "b": lambda y, p: metrics.average_precision_score(y, p)}
    result = compare(
        [
            learner(LogisticRegression(C=C), table(2000, 0.4), metric=f, out=name)
            for C, (name, f) in zip((1, 1e-6), functions.items(), strict=True)
        ]
    )
    assert (result.metric, result.winner) == ("error", None)
    assert "the same `metric`" in result.notes[0]


def test_a_macro_and_a_weighted_average_are_two_metrics():
    scores = [partial(metrics.f1_score, average=each) for each in ("macro", "weighted")]
    macro, weighted = (learner(LogisticRegression(C=1 + i / 1000), metric=f) for i, f in enumerate(scores))
    assert macro.metric.high < weighted.metric.low
    result = compare([macro, weighted])
    assert (result.winner, result.metric) == (None, "error")


def test_a_step_that_rescales_its_targets_does_not_win_by_that():
    x = table(200)[0]
    steps = {"plain": F.mse_loss, "scaled": lambda guess, y: F.mse_loss(guess, y / 10)}
    data = batches(x, (5 * x[:, 0]).astype(np.float32))
    result = compare({k: measure(seeded(Stepping, f), data, metric="mae", twins=0).report for k, f in steps.items()})
    assert (result.winner, result.ranking[1].behind.status) == (None, "unproven")
    assert "different targets" in result.ranking[1].behind.note


def test_confident_probabilities_do_not_tie():
    x, y = table(positives=0.3)
    report = learner(GaussianNB(), (np.tile(x[:, :1], 40), y), metric="auroc")
    runs = load_runs(report.path)
    sides = [(runs.index[own], runs.index[~own]) for own in runs.member]
    chances = [
        (GaussianNB().fit(np.tile(x[a, :1], 40), y[a]).predict_proba(np.tile(x[b, :1], 40)), b) for a, b in sides
    ]
    assert report.metric.value == pytest.approx(np.mean([auroc(y[rows], each) for each, rows in chances]))


@pytest.mark.parametrize(
    ("labels", "function"),
    [([2, 1], metrics.recall_score), (["ham", "eggs"], lambda y, guess: np.mean(guess[y == "eggs"] == "eggs"))],
)
def test_a_function_gets_the_users_own_labels(labels, function):
    x, y = table(positives=0.3)
    found = learner(data=(x, np.array(labels)[y]), metric=function).metric
    assert found.value == pytest.approx(learner(data=(x, y), metric="recall").metric.value)


@pytest.mark.parametrize(
    "function",
    [
        lambda outcome, prediction: metrics.r2_score(outcome, prediction),
        lambda estimate, target: metrics.r2_score(target, estimate),
    ],
)
def test_the_order_of_a_functions_arguments_follows_their_names(function):
    x, noise = table()[0], np.random.default_rng(1).normal(size=600)
    ours, theirs = (learner(Ridge(), (x, x[:, 0] + noise), metric=each).metric.value for each in ("r2", function))
    assert theirs == pytest.approx(ours)


def test_a_function_may_have_a_tolerance_and_its_title_tells_what_it_got():
    x = table()[0]
    assert learner(Ridge(), (x, 9 * x[:, 0]), metric=lambda y, guess: np.mean(abs(y - guess) < 5)).metric.value == 1
    assert learner(metric=lambda y, p: 2 * (y * p).sum() / (y.sum() + p.sum())).metric.title == "score on probabilities"
    assert learner(metric=metrics.f1_score).metric.title == "f1_score"


@pytest.mark.parametrize("function", [F.cross_entropy, nn.NLLLoss(), metrics.hinge_loss, lambda logits, y: 0])
def test_a_function_of_logits_is_refused(function):
    with pytest.raises(SetupError, match="logits or margins"):
        learner(metric=function)


@pytest.mark.parametrize(("metric", "best"), [("recall", 1), (torchmetrics.CalibrationError("binary"), 0)])
def test_a_metric_that_a_constant_guess_wins_is_no_sign_of_underfitting(metric, best):
    report = learner(data=table(2000, 0.3), metric=metric)
    assert abs(report.metric.value - best) > 0.02
    assert report.metric.constant == pytest.approx(best, abs=1e-3)
    assert not any(words in diagnosis(report, report.metric) for words in ("underfits", "constant"))


def test_with_uneven_classes_the_model_that_ignores_the_rare_one_does_not_win():
    plain, weighted = (
        learner(LogisticRegression(C=0.01, class_weight=each), table(1000)) for each in (None, "balanced")
    )
    assert plain.heldout_loss.value < weighted.heldout_loss.value - 0.1
    assert (plain.metric.name, plain.metric.value, plain.metric.constant) == ("balanced_accuracy", 0.5, 0.5)
    assert "no better than a constant guess" in " ".join(findings(plain))
    assert plain.constant_loss == pytest.approx(table(1000)[1].mean())
    assert "constant guess" in plain.wrong_labels.reason
    assert compare(plain, weighted).winner.report is weighted
    assert compare(plain, weighted, metric="error").winner.report is plain


def test_with_no_argument_a_constant_guess_stands_beside_the_error_or_the_squared_error():
    x, y = table(positives=0.4)
    report = learner(data=(x, y))
    assert (report.metric.name, report.metric.value) == ("error", report.heldout_loss.value)
    assert f"a constant guess gets {y.mean():.1%} wrong" in findings(report)[0]
    report = learner(Ridge(), (x, x[:, 1] + y))
    assert (report.metric.name, report.metric.constant) == ("mse", pytest.approx(np.var(x[:, 1] + y)))


def test_a_decision_function_and_names_of_classes_do_for_a_ranking_metric():
    x, y = table()
    report = learner(LinearSVC(), (x, np.array(["no", "yes"])[y]), metric="auroc")
    runs = load_runs(report.path)
    seen, unseen = runs.index[runs.member[0]], runs.index[~runs.member[0]]
    expected = metrics.roc_auc_score(y[unseen], LinearSVC().fit(x[seen], y[seen]).decision_function(x[unseen]))
    assert auroc(runs.targets[~runs.member[0]], runs.predictions[0, ~runs.member[0]]) == pytest.approx(
        expected, abs=1e-3
    )
    assert report.metric.value == pytest.approx(over_runs(auroc, runs))


def test_rows_of_one_group_do_not_narrow_the_interval():
    x, y = table(200, 0.3)
    once = learner(data=(x, y), metric="auroc").metric
    jitter = 1e-3 * np.random.default_rng(0).normal(size=(1000, 8))
    repeated = learner(
        data=(x.repeat(5, axis=0) + jitter, y.repeat(5)), groups=np.arange(200).repeat(5), metric="auroc"
    ).metric
    assert repeated.high - repeated.low > 0.7 * (once.high - once.low)


def test_a_metric_without_a_value_is_missing_and_the_verdict_falls_back_on_the_error():
    x, y = table(200, 0.3)
    model = seeded(Stepping, F.cross_entropy, 2)
    report = measure_model(
        model, batches(x[:100], y[:100]), batches(x[100:], 0 * y[100:]), metric="auroc", verbose=False
    )
    assert (report.model.metric.name, report.model.metric.status) == ("auroc", "unavailable")
    assert "of your test data wrong" in findings(report)[0]
    assert any(note.startswith("Your own model has no AUROC") for note in notes(report))


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("mae", "is for a regression"),
        (metrics.roc_auc_score, "multi_class"),
        (lambda y, guess: 1.0, "the same for good predictions"),
        (torchmetrics.Accuracy("multiclass", num_classes=3, average=None), "one number"),
    ],
)
def test_a_metric_that_cannot_work_is_refused_before_the_first_step(metric, message):
    model = seeded()
    with pytest.raises(SetupError, match=message):
        fit(model, [GeneralizationCallback(metric=metric)])
    assert model.trainer.global_step == 0


def test_a_loss_without_targets_and_a_mistyped_name_are_refused():
    with pytest.raises(SetupError, match="none can be read"):
        measure_model(seeded(Stepping, lambda a, b: a.square().mean()), loader(), loader(seed=1), metric="mae")
    with pytest.raises(SetupError, match=r"must be one of .*auroc"):
        GeneralizationCallback(metric="aurok")
