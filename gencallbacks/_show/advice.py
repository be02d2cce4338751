"""What to try next: more data, or another number of epochs. Each has a sentence and a chart."""

from gencallbacks._report import Quantity, Report, failed_checks
from gencallbacks._show.panel import Panel, Point
from gencallbacks._show.text import amount, level, loss_word

_WITH_MORE_RUNS = {
    "gap": "show the gap if it is real",
    "epochs": "settle whether the last epochs matter",
    "audit": "strengthen the audit",
}


def on_data(report: Report) -> str | None:
    """What the last step in size bought, and what the next is predicted to."""
    known = [point for point in report.learning_curve if not point.predicted]
    if len(known) < 2:
        return None
    (smaller, larger), gain, last = known[-2:], report.gain_from_data, report.learning_curve[-1]
    whose = "last weights' " if report.model is not None and report.model.weights == "checkpoint" else ""
    clips = bool(report.clipped and report.loss_range_is_fixed)
    step = f"Going from {smaller.n} to {larger.n} {report.unit}"
    what = f"the {whose}{'unclipped ' * clips}held-out {loss_word(report)}"
    if gain.is_clearly_positive:
        found = f"{step} lowered {what} by {amount(report, gain)}."
    elif (gain.high or 0) < 0:
        found = f"{step} raised {what} by {amount(report, _negated(gain))}."
    else:
        found = f"{step} gained {amount(report, gain)}{' unclipped' * clips}, which may be chance."
    if not last.predicted:
        return f"{found}{'' if known[0].n < report.n else ' `learning_curve=True` looks ahead.'}"
    if (predicted := last.heldout_loss).value is None:
        return f"{found} There is no prediction: {predicted.reason}"
    value, low, high = (level(report, each) for each in (predicted.value, predicted.low, predicted.high))
    doubt = "" if report.predicted_gain.is_clearly_positive else ", which is no clear gain"
    return f"{found} With {last.n}, expect {value} ({low} to {high}){doubt}."


def on_epochs(report: Report) -> str | None:
    """Whether the runs were clearly better at an earlier epoch, or were clearly still improving at their end."""
    earlier = [point for point in report.curve if point.above_last.value is not None]
    if not earlier:
        return None
    what, end = f"the runs' held-out {loss_word(report)}", report.curve[-1]
    own = Quantity() if report.model is None else report.model.gain_from_epochs
    own_since = f"since epoch {report.model and report.model.since_epoch}"
    if better := [point for point in earlier if (point.above_last.high or 0) < 0]:
        best = min(better, key=lambda point: point.above_last.value or 0)
        kept = report.model is not None and report.model.weights == "checkpoint"
        rise = f"{what} rose by {amount(report, _negated(best.above_last))} from epoch {best.epoch} to {end.epoch}"
        stop = "Go on keeping the best checkpoint" if kept else "Stop earlier"
        if own.is_clearly_positive:
            return f"On half of your data, {rise}. But your own model's fell by {amount(report, own)} {own_since}."
        if (end.train_loss.value or 0) - (best.train_loss.value or 0) > -(best.above_last.value or 0) / 2:
            return f"It gets worse even on its own examples: {rise}. {stop}, or lower the learning rate."
        return f"It overfits: {rise}. {stop}, or regularise."
    # A leak rewards memorising, so that longer would always seem better.
    if failed_checks(report) or end.stopped:
        return None
    fall, since = amount(report, earlier[-1].above_last), f"from epoch {earlier[-1].epoch} to {end.epoch}"
    if earlier[-1].above_last.is_clearly_positive:
        if own.value is not None and not own.is_clearly_positive:
            return (
                f"Your own model has not clearly improved {own_since}, though the runs, on half of the data, still did."
            )
        return f"Longer may help: {what} still fell by {fall} {since}."
    return f"No clear change in {what} {since}, and no earlier epoch was clearly better."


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
    sides = {"training": "train_loss", "held out": "heldout_loss"}
    best = min(report.curve, key=lambda point: point.heldout_loss.value or 0, default=None)
    fewer = f" It uses {best.pairs} of the {report.n} pairs." if best and best.pairs < report.n else ""
    return Panel(
        key="loss_by_epoch",
        kind="curves",
        title="When should training stop?",
        reading="The runs' loss on their own examples and on those that they held out, with 95% intervals. The dashed "
        f"line marks the best of the measured epochs.{fewer}",
        unit=report.loss,
        points=[Point(name, at.epoch, getattr(at, side)) for name, side in sides.items() for at in report.curve],
        mark_x=None if best is None else (best.epoch, f"best: epoch {best.epoch}"),
    )


def data_panel(report: Report) -> Panel:
    shown = [point for point in report.learning_curve if point.heldout_loss.value is not None]
    predicts = any(point.predicted for point in shown)
    return Panel(
        key="learning_curve",
        kind="curves",
        title="Would more data help?",
        reading="The held-out loss after training on so many, with 95% intervals. "
        + (
            "The last point is predicted." if predicts else "`learning_curve=True` adds smaller sizes and a prediction."
        ),
        unit=report.loss,
        points=[Point("predicted" if each.predicted else "measured", each.n, each.heldout_loss) for each in shown],
        x_title=f"training {report.unit}",
        log_x=True,
    )


def _negated(quantity: Quantity) -> Quantity:
    value, low, high = (-(each or 0) for each in (quantity.value, quantity.high, quantity.low))
    return Quantity(value=value, low=low, high=high)
