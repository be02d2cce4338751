"""Whether a model underfits or fails to carry over what it has fitted, and what to try then."""

from gencallbacks._report.quantity import Metric
from gencallbacks._report.report import Report
from gencallbacks._show.advice import epoch_before_it_got_worse
from gencallbacks._show.text import format_of_metric

# A gap of a share that is too small to be worth a remedy, whatever part of the error it is.
_SMALL_GAP = 0.01
# A model underfits if it misses more than the first share of what a constant guess misses, on its own examples. It
# may do so from the second on.
_CLEARLY_POOR, _PERHAPS_POOR = 0.75, 0.1
_NO_SHORTFALL = 1e-5
_TO_FIT = "Try a larger model, more epochs or another learning rate."


def diagnosis(report: Report, metric: Metric) -> str:
    """What the `metric` of the user's model or of the runs means. A gap is no fault: good models often have one."""
    train, heldout, constant = (_shortfall(metric, value) for value in (metric.train, metric.value, metric.constant))
    if not metric.is_loss and constant is not None and constant < _NO_SHORTFALL:
        # A constant guess has a perfect recall and calibration, which says nothing about the model.
        return _on_the_gap(report, metric, train, heldout)
    # Advice to fit better would contradict that to stop earlier.
    may_underfit = epoch_before_it_got_worse(report) is None
    if may_underfit and train is not None and constant and train > _CLEARLY_POOR * constant:
        remedy = _TO_FIT if metric.name != "balanced_accuracy" else f"Give the rare classes more weight. {_TO_FIT}"
        return f"It underfits: even on its own examples it is {_beside_a_constant(train, constant)}. {remedy}"
    found = _on_the_gap(report, metric, train, heldout)
    if _may_be_as_bad_as_a_constant(metric):
        return f"{found} On new examples it is not clearly better than a constant guess."
    if not may_underfit or train is None or heldout is None or not 0 < heldout <= 2 * train:
        return found
    if _wrong_labels_explain(report, metric):
        return f"{found} Wrong labels could explain that."
    if constant is None:
        return f"{found} If its training {metric.title} is too poor for you, it underfits. {_TO_FIT}"
    return (
        f"{found} Unless the labels are that noisy, it underfits. {_TO_FIT}"
        if train > _PERHAPS_POOR * constant
        else found
    )


def _on_the_gap(report: Report, metric: Metric, train: float | None, heldout: float | None) -> str:
    show, gap, of_runs = format_of_metric(metric), metric.gap, report.metric.gap
    if gap.value is None or gap.high is None:
        return ""
    if not gap.is_clearly_positive and of_runs.is_clearly_positive:
        return (
            f"Its own gap is not clear (at most {show(max(gap.high, 0))}), but the runs, on less data, have one of "
            f"{show(of_runs.value)}."
        )
    if gap.high < 0:
        return "The gap is negative: it does better on unseen examples than on its own."
    if not gap.is_clearly_positive:
        return f"There is no clear gap: at most {show(gap.high)}."
    if train is None or heldout is None or train < 0:
        # Such a loss has no zero, so a share of it means nothing.
        return f"The gap is {show(gap.value)}."
    what = "its error" if metric.name == "error" else "its loss" if metric.is_loss else "what it misses"
    if heldout <= 2 * train:
        return f"The gap is {show(gap.value)}, so most of {what} is there on its own examples too."
    if metric.unit == "share" and gap.value < _SMALL_GAP:
        return f"The gap is only {show(gap.value)}."
    from_data = report.metric.gain_from_data
    more_data = " or more data" if from_data.value is None or from_data.is_clearly_positive else ""
    return f"Most of {what} is the gap, {show(gap.value)}: try regularisation{more_data}."


def _shortfall(metric: Metric, value: float | None) -> float | None:
    """How far a value is from a perfect one. A loss is taken to be perfect at 0."""
    perfect = 0.0 if metric.is_loss else metric.perfect
    if value is None or perfect is None:
        return None
    return perfect - value if metric.higher_is_better else value - perfect


def _wrong_labels_explain(report: Report, metric: Metric) -> bool:
    """Whether the labels that look wrong are at least half as many as the training errors."""
    count = report.wrong_labels
    if metric.name != "error" or metric.train is None or count.value is None or not count.is_clearly_positive:
        return False
    return count.value >= metric.train * (count.among or 0) / 2


def _beside_a_constant(train: float, constant: float) -> str:
    return "no better than a constant guess" if train >= constant else "little better than a constant guess"


def _may_be_as_bad_as_a_constant(metric: Metric) -> bool:
    if metric.constant is None or metric.low is None or metric.high is None:
        return False
    return metric.low <= metric.constant if metric.higher_is_better else metric.high >= metric.constant
