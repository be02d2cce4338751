from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression

from gencallbacks import Quantity, load_report, measure_learner
from gencallbacks._analyse.analysis import analyse
from gencallbacks._report.parts import Check, SizePoint
from gencallbacks._show.advice import data_panel, epoch_panel
from gencallbacks._show.verdict import findings, judged, next_steps, verdict
from tests.support.reports import by_hand
from tests.support.stores import FORMAT_1, simulated
from tests.support.training import loader, measure


def within(value, margin=0.01):
    return Quantity(value=value, low=value - margin, high=value + margin, status="ok")


def with_errors(*errors, **changes):
    """The stored study, with these held-out errors at its epochs 1, 2, 4 and 8."""
    report = load_report(FORMAT_1)
    curve = [
        replace(point, epoch=2**i, heldout_loss=within(error), above_last=within(error - errors[-1]))
        for i, (point, error) in enumerate(zip(report.curve, errors, strict=True))
    ]
    return replace(report, curve=[*curve[:-1], replace(curve[-1], above_last=Quantity())], **changes)


@pytest.mark.parametrize(
    ("train", "heldout", "meaning"),
    [
        (0, 0.2, "Most of its error is the gap"),
        (0, 0.006, "The gap is only 0."),
        (0.3, 0.36, "most of its error is there on its own examples too"),
        (0.2, 0.2, "There is no clear gap: at most"),
        (0.3, 0.2, "The gap is negative"),
    ],
)
def test_a_gap_is_weighed_against_the_heldout_error_and_is_not_called_overfitting(tmp_path, train, heldout, meaning):
    def errors(trained, rng):
        return rng.random(trained.shape) < trained * train + ~trained * heldout

    sentences = verdict(analyse(simulated(tmp_path, errors, n=600)))
    assert meaning in sentences[1]
    assert "overfit" not in " ".join(sentences)


@pytest.mark.parametrize(
    ("errors", "advice", "best"),
    [
        ((0.3, 0.15, 0.18, 0.2), "It overfits: the runs' held-out error went from 15.0% at epoch 2 to 20.0% at", 2),
        (
            (0.4, 0.3, 0.25, 0.2),
            "Longer may help: the runs' held-out error still improved from 25.0% at epoch 4 to 20.0%",
            8,
        ),
        ((0.4, 0.3, 0.195, 0.2), "No clear change", 4),
    ],
)
def test_the_advice_on_epochs_follows_what_is_clear_and_the_chart_marks_the_best(errors, advice, best):
    report = with_errors(*errors)
    assert next_steps(report)["Epochs"].startswith(advice)
    panel = epoch_panel(judged(report))
    assert panel.mark_x[0] == best
    assert [point.quantity.value for point in panel.series["held out"]] == list(errors)
    assert [point.quantity for point in panel.series["training"]] == [at.train_loss for at in report.curve]


@pytest.mark.parametrize(
    ("train", "errors", "said"),
    [
        (0.55, (0.6, 0.6, 0.6, 0.6), "It underfits: even on its own examples it is little better than a constant"),
        (0.2, (0.4, 0.3, 0.25, 0.25), "Unless the labels are that noisy, it underfits. Try a larger model"),
        (0.2, (0.3, 0.15, 0.2, 0.25), ""),
        (0.02, (0.4, 0.1, 0.03, 0.03), ""),
        (0.0, (0.6, 0.6, 0.6, 0.6), "not clearly better than a constant guess"),
    ],
    ids=["poor", "middling", "was better earlier", "good", "memorises"],
)
def test_underfitting_is_named_with_a_remedy_unless_that_contradicts_the_advice_on_epochs(train, errors, said):
    figures = {
        "train_loss": within(train),
        "heldout_loss": within(errors[-1]),
        "gap": within(errors[-1] - train, 0.005),
    }
    found = findings(with_errors(*errors, constant_loss=0.6, **figures))[1]
    assert said in found
    assert ("underfits" in found) == ("underfits" in said)


def test_the_verdict_does_not_deny_a_gap_that_the_runs_show():
    report = by_hand()
    unclear = replace(report.model.gap, value=0.05, low=-0.1, high=0.2)
    found = " ".join(findings(replace(report, model=replace(report.model, gap=unclear))))
    assert "Its own gap is not clear (at most 20.0%), but the runs, on less data, have one of 46.6%." in found


def test_a_failed_check_comes_first_and_a_leak_is_no_reason_to_train_longer():
    report = with_errors(0.4, 0.3, 0.25, 0.2, checks=[Check("outside", False, "It leaks.")])
    assert findings(report)[0] == "It leaks."
    assert "gap" not in " ".join(findings(report))
    assert "Epochs" not in next_steps(report)


def test_after_a_failed_check_the_certificate_follows_the_model_that_it_is_about():
    _, own, certificate, runs = findings(replace(by_hand(), checks=[Check("outside", False, "It leaks.")]))
    assert (own[:10], certificate[:19], runs[:10]) == ("Your model", "With 95% confidence", "Trained on")


@pytest.mark.parametrize(
    ("gain", "further", "advice"),
    [
        (0.02, 0.015, "improved from 10.0% to 8.0%. With 400, expect 6.5% (5.5% to 7.5%)."),
        (0.005, 0.002, "went from 8.5% to 8.0%, which may be chance. With 400, expect 7.8% (6.8% to 8.8%),"),
        (-0.02, None, "got worse from 6.0% to 8.0%. There is no prediction: why."),
    ],
)
def test_the_advice_on_data_claims_only_a_clear_gain(gain, further, advice):
    predicted = Quantity(reason="why.") if further is None else within(0.08 - further)
    points = [SizePoint(100, within(0.08 + gain), False), SizePoint(200, within(0.08), False)]
    report = replace(
        load_report(FORMAT_1),
        learning_curve=[*points, SizePoint(400, predicted, True)],
        gain_from_data=within(gain),
        predicted_gain=Quantity() if further is None else within(further),
    )
    assert next_steps(report)["More data"].startswith(
        f"From 100 to 200 examples, the error on your held-out data {advice}"
    )
    assert [point.x for point in data_panel(judged(report)).series.get("predicted", [])] == [400] * (
        further is not None
    )


def test_a_model_that_memorises_noise_is_told_to_stop_earlier_after_its_own_figures():
    data = loader(400)
    data.dataset.tensors[1][::3] = data.dataset.tensors[1][::3].roll(1)
    val = loader(400, seed=1)
    val.dataset.tensors[1][::3] = val.dataset.tensors[1][::3].roll(1)
    report = measure(None, data, val, runs=8, twins=0, checkpoints=[2], trainer={"max_epochs": 40}).report
    assert verdict(report)[0].startswith("Your model, trained on 400 examples")
    assert next_steps(report)["Epochs"].endswith("at epoch 40. Stop earlier, or regularise.")


def test_a_training_that_gets_worse_on_its_own_examples_too_is_not_said_to_overfit():
    report = with_errors(0.3, 0.15, 0.18, 0.2)
    curve = [replace(point, train_loss=within(point.heldout_loss.value - 0.01)) for point in report.curve]
    assert next_steps(replace(report, curve=curve))["Epochs"].startswith("It gets worse even on its own examples")


def test_losses_that_are_clipped_and_those_that_are_not_are_told_apart():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 20))
    y = X.sum(axis=1) + rng.normal(size=1000) * np.where(np.arange(1000) % 400, 1, 40)
    report = measure_learner(LinearRegression(), X, y, runs=4, learning_curve=True)
    assert 0 < report.clipped < 0.05
    assert "clipped" not in findings(report)[0] + next_steps(report)["More data"]
    fixed = measure_learner(LinearRegression(), X, y, runs=4, learning_curve=True, loss_range=report.loss_range)
    assert fixed.heldout_loss.value < report.heldout_loss.value / 2
    assert "were clipped" in findings(fixed)[0]
    assert "unclipped" in next_steps(fixed)["More data"]


def test_only_checks_that_passed_are_said_to_have_and_none_after_a_failure():
    def said(outside, shift):
        checks = [Check("outside", outside, ""), Check("shift", shift, "")]
        return next_steps(replace(load_report(FORMAT_1), checks=checks)).get("Checks")

    assert said(True, None) == "No sign of duplicated or related training examples."
    assert said(True, True).endswith("training examples or of held-out data of another kind.")
    assert said(None, True) == "No sign of held-out data of another kind."
    assert (said(None, None), said(True, False)) == (None, None)
