"""What to try next: more data, or another number of epochs. Each has a sentence and a chart.

All of it reads a report that is `judged`.
"""

from gencallbacks._report.parts import CurvePoint
from gencallbacks._report.quantity import Quantity
from gencallbacks._report.report import Report
from gencallbacks._report.selections import failed_checks
from gencallbacks._show.panel import Panel, Point
from gencallbacks._show.text import format_of_metric, with_interval

_WITH_MORE_RUNS = {
    "gap": "show the gap if it is real",
    "epochs": "settle whether the last epochs matter",
    "audit": "strengthen the audit",
}


def on_data(report: Report) -> str | None:
    """What the last step in size bought, and what the next is predicted to."""
    known = [point for point in report.learning_curve if not point.predicted and point.metric.value is not None]
    if len(known) < 2:
        return None
    metric, (smaller, larger), last = report.metric, known[-2:], report.learning_curve[-1]
    show, gain = format_of_metric(metric), metric.gain_from_data
    whose = "last weights' " if report.model is not None and report.model.weights == "checkpoint" else ""
    clipping = "unclipped " if report.clipped and report.loss_range_is_fixed and metric.is_loss else ""
    change = "improved" if gain.is_clearly_positive else "got worse" if (gain.high or 0) < 0 else "went"
    levels = f"from {show(smaller.metric.value)} to {show(larger.metric.value)}"
    # Only the user's own held-out data can show a size beyond the runs', and its figures differ a little from theirs.
    what = f"{metric.title} on your held-out data" if larger.n > report.n else f"held-out {metric.title}"
    what = f"the {whose}{clipping}{what}"
    found = f"From {smaller.n} to {larger.n} {report.unit}, {what} {change} {levels}"
    found += ", which may be chance." if change == "went" else "."
    if not last.predicted:
        return found if known[0].n < report.n else f"{found} `learning_curve=True` predicts the next doubling."
    if last.metric.value is None:
        return f"{found} There is no prediction: {last.metric.reason}"
    doubt = "" if metric.predicted_gain.is_clearly_positive else ", which is no clear gain"
    return f"{found} With {last.n}, expect {with_interval(last.metric, show)}{doubt}."


def epoch_before_it_got_worse(report: Report) -> CurvePoint | None:
    """The best of the checkpoints at which the runs were clearly better than at their end."""
    better = [point for point in report.curve if (point.metric.gain_from_epochs.high or 0) < 0]
    return min(better, key=lambda point: point.metric.gain_from_epochs.value or 0, default=None)


def on_epochs(report: Report) -> str | None:
    """Whether the runs were clearly better at an earlier epoch, or were clearly still improving at their end."""
    earlier = [point for point in report.curve if point.metric.gain_from_epochs.value is not None]
    if not earlier:
        return None
    what, end = f"the runs' held-out {report.metric.title}", report.curve[-1]
    own = Quantity() if report.model is None else report.model.metric.gain_from_epochs
    own_since = f"since epoch {report.model and report.model.since_epoch}"
    best = epoch_before_it_got_worse(report)
    if best is not None:
        change = f"{what} went {_from_to(best, end)}"
        if own.is_clearly_positive:
            return f"On half of your data, {change}. But your own model has improved {own_since}."
        kept = report.model is not None and report.model.weights == "checkpoint"
        stop = "Go on keeping the best checkpoint" if kept else "Stop earlier"
        on_its_own = ((end.metric.train or 0) - (best.metric.train or 0)) * (-1 if end.metric.higher_is_better else 1)
        if on_its_own > -(best.metric.gain_from_epochs.value or 0) / 2:
            return f"It gets worse even on its own examples: {change}. {stop}, or lower the learning rate."
        return f"It overfits: {change}. {stop}, or regularise."
    # A leak rewards memorising, so that longer would always seem better.
    if failed_checks(report) or end.stopped:
        return None
    if not earlier[-1].metric.gain_from_epochs.is_clearly_positive:
        epochs = f"from epoch {earlier[-1].epoch} to {end.epoch}"
        return f"No clear change in {what} {epochs}, and no earlier epoch was clearly better."
    if own.value is not None and not own.is_clearly_positive:
        return f"Your own model has not clearly improved {own_since}, though the runs, on half of the data, still did."
    return f"Longer may help: {what} still improved {_from_to(earlier[-1], end)}."


def _from_to(then: CurvePoint, end: CurvePoint) -> str:
    show = format_of_metric(end.metric)
    return f"from {show(then.metric.value)} at epoch {then.epoch} to {show(end.metric.value)} at epoch {end.epoch}"


def on_runs(report: Report) -> str | None:
    """What more runs would change, and what they would cost."""
    if not report.more_runs:
        return None
    runs = max(report.more_runs.values())
    gains, more = " and ".join(_WITH_MORE_RUNS[answer] for answer in report.more_runs), runs - report.runs
    # Only the callback's runs are known to have half of the steps of a fit, or all of them.
    fits = {"steps": 1, "epochs": report.n / report.model.n if report.model and report.unit == "examples" else 0}
    times = more * fits.get(report.match or "", 0)
    cost = f", {times:.2g} times the steps of your fit" if times else ""
    return f"`runs={runs}` would {gains}. That adds {more} trainings{cost}."


def epoch_panel(report: Report) -> Panel:
    metric, curve = report.metric, [point for point in report.curve if point.metric.value is not None]
    best = (max if metric.higher_is_better else min)(curve, key=lambda point: point.metric.value or 0, default=None)
    fewer = f" It uses {best.pairs} of the {report.n} pairs." if best and best.pairs < report.n else ""
    is_clear = best is None or best is curve[-1] or epoch_before_it_got_worse(report) is not None
    by_chance = "" if is_clear else ", though it is not clearly better than the last"
    train = [at.train_loss if metric.is_loss else Quantity(value=at.metric.train, status="ok") for at in curve]
    return Panel(
        key="loss_by_epoch",
        kind="curves",
        title="When should training stop?",
        reading=f"The runs' {metric.title} on their own examples and on those that they held out, with 95% intervals. "
        f"The dashed line marks the best of the measured epochs{by_chance}.{fewer}",
        unit=metric.title,
        points=[
            *(Point("training", at.epoch, each) for at, each in zip(curve, train, strict=True)),
            *(Point("held out", at.epoch, at.metric) for at in curve),
        ],
        mark_x=None if best is None else (best.epoch, f"best: epoch {best.epoch}"),
        percent=metric.unit == "share",
    )


def data_panel(report: Report) -> Panel:
    shown = [point for point in report.learning_curve if point.metric.value is not None]
    predicts = any(point.predicted for point in shown)
    last = "The last point is predicted." if predicts else "`learning_curve=True` adds smaller sizes and a prediction."
    return Panel(
        key="learning_curve",
        kind="curves",
        title="Would more data help?",
        reading=f"The held-out {report.metric.title} after training on so many, with 95% intervals. {last}",
        unit=report.metric.title,
        points=[Point("predicted" if each.predicted else "measured", each.n, each.metric) for each in shown],
        x_title=f"training {report.unit}",
        log_x=True,
        percent=report.metric.unit == "share",
    )
