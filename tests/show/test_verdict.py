from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression

from gencallbacks import Quantity, load_report, measure_learner
from gencallbacks._analyse.analysis import analyse
from gencallbacks._report import Check, SizePoint
from gencallbacks._show.advice import data_panel, epoch_panel
from gencallbacks._show.verdict import findings, next_steps, verdict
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
        (0, 0.2, "Most of that error is the gap"),
        (0, 0.006, "The gap is only 0."),
        (0.3, 0.36, "is the smaller part of that error"),
        (0.2, 0.2, "There is no clear gap: at most"),
        (0.3, 0.2, "The gap is negative"),
        (0.75, 0.85, "It underfits"),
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
        ((0.3, 0.15, 0.18, 0.2), "It overfits: the runs' held-out error rose by 5.0 points (4.0 to 6.0)", 2),
        ((0.4, 0.3, 0.25, 0.2), "Longer may help: the runs' held-out error still fell by 5.0 points (4.0 to 6.0)", 8),
        ((0.4, 0.3, 0.195, 0.2), "No clear change", 4),
    ],
)
def test_the_advice_on_epochs_follows_what_is_clear_and_the_chart_marks_the_best(errors, advice, best):
    report = with_errors(*errors)
    assert next_steps(report)["Epochs"].startswith(advice)
    panel = epoch_panel(report)
    assert panel.mark_x[0] == best
    assert [point.quantity.value for point in panel.series["held out"]] == list(errors)
    assert [point.quantity for point in panel.series["training"]] == [at.train_loss for at in report.curve]


def test_a_failed_check_comes_first_and_a_leak_is_no_reason_to_train_longer():
    report = with_errors(0.4, 0.3, 0.25, 0.2, checks=[Check("outside", False, "It leaks.")])
    assert findings(report)[0] == "It leaks."
    assert "gap" not in " ".join(findings(report))
    assert "Epochs" not in next_steps(report)


@pytest.mark.parametrize(
    ("gain", "further", "advice"),
    [
        (0.02, 0.015, "lowered the held-out error by 2.0 points (1.0 to 3.0). With 400, expect 6.5% (5.5% to 7.5%)."),
        (0.005, 0.002, "gained 0.5 points (-0.5 to 1.5), which may be chance. With 400, expect 7.8% (6.8% to 8.8%),"),
        (-0.02, None, "raised the held-out error by 2.0 points (1.0 to 3.0). There is no prediction: why."),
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
    assert next_steps(report)["More data"].startswith(f"Going from 100 to 200 examples {advice}")
    assert [point.x for point in data_panel(report).series.get("predicted", [])] == [400] * (further is not None)


def test_a_model_that_memorises_noise_is_told_to_stop_earlier_after_its_own_figures():
    data = loader(400)
    data.dataset.tensors[1][::3] = data.dataset.tensors[1][::3].roll(1)
    val = loader(400, seed=1)
    val.dataset.tensors[1][::3] = val.dataset.tensors[1][::3].roll(1)
    report = measure(None, data, val, runs=8, twins=0, checkpoints=[2], trainer={"max_epochs": 40}).report
    assert verdict(report)[0].startswith("Your model, trained on 400 examples")
    assert next_steps(report)["Epochs"].endswith("from epoch 2 to 40. Stop earlier, or regularise.")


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
