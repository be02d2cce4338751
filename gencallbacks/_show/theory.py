"""The paper's formula and what goes into it, in the lines and sentences that the terminal and the page share."""

from gencallbacks._report.parts import Bracket, ModelReport
from gencallbacks._report.quantity import DOUBTS, Quantity
from gencallbacks._report.report import Report
from gencallbacks._report.selections import bound_keys, failed_checks
from gencallbacks._show.earlier import without_earlier
from gencallbacks._show.layers import has_curve, steepest
from gencallbacks._show.text import Format, format_of_loss, interval, number, value_or_limit, with_interval

_NO_EVIDENCE = "It cannot fall below the gap, so that it holds is no evidence for the theory."


def formula(report: Report) -> str:
    """The contraction bound with the report's numbers filled in. Empty if they are missing, or are noise."""
    bound = subject_of(report).bounds["contraction"]
    if not bound.inputs or bound.is_noise:
        return ""
    H, eta, KR, nats, n = (bound.inputs[key] for key in ("H", "eta", "KR", "information", "n"))
    filled = f"exp(-({H}/2) log(1/{number(eta)})) * sqrt({KR:.3g}^2 * {number(nats)} / (2*{n}))"
    return f"{filled} = {format_of_loss(report)(bound.value)}"


def ingredients(report: Report) -> str:
    """The formula's two measured inputs, with their intervals. Empty if the information was not measured."""
    subject = subject_of(report)
    if subject.information.value is None:
        return ""
    eta = subject.eta if isinstance(subject, ModelReport) else subject.contraction.eta
    if eta.value is None:
        kept = "not measurable, taken as 1" if subject.bounds["contraction"].inputs else "not measurable"
    else:
        kept = value_or_limit(eta) if eta.is_noise else estimate(eta)
    return f"I(S_n;W) in nats: {estimate(subject.information)}; eta: {kept}"


def subject_of(report: Report) -> Report | ModelReport:
    """Whose formula is shown: that of the runs, or without them that of the user's model."""
    report = without_earlier(report)
    return report.model if report.gap.value is None and report.model is not None else report


def estimate(quantity: Quantity, show: Format = number) -> str:
    if quantity.is_noise:
        return "not detectable"
    remark = "saturated" if quantity.status == "saturated" else interval(quantity, show)
    return f"{show(quantity.value)} ({remark})" if remark else show(quantity.value)


def bracket(cost: Bracket, show: Format = number) -> str:
    """What is known of a transport cost.

    >>> known, noise = Quantity(value=2.0, status="ok"), Quantity(value=0.1, status="noise")
    >>> [bracket(Bracket(*ends)) for ends in ((known, Quantity()), (noise, known), (noise, Quantity()))]
    ['at least 2.00', 'at most 2.00', 'not detectable']
    """
    lower, upper = cost.lower.detected_value, cost.upper.value
    if upper is None:
        return "not detectable" if cost.lower.is_noise else "-" if lower is None else f"at least {show(lower)}"
    found = f"at most {show(upper)}" if lower is None else f"{show(lower)} to {show(upper)}"
    return f"{found} (noise)" if cost.upper.is_noise else found


def prediction_cost(report: Report) -> str:
    """The transport cost in function space, beside the gap that it bounds. Empty if it was not measured."""
    cost, bound = report.transport.predictions, report.bounds.get("transport_predictions")
    if bound is None or cost.plug_in.value is None:
        return ""
    show = format_of_loss(report)
    ends = bracket(Bracket(cost.lower, cost.plug_in), show)
    return f"transport cost of the predictions: {ends}; {bound.loss}'s gap: {show(bound.gap)}"


def on_the_bound(report: Report) -> str:
    """The observed gap, the contraction bound, and how to read that. Empty if there is neither, as a note then says."""
    subject, show = subject_of(report), format_of_loss(report)
    bound, gap = subject.bounds["contraction"], subject.gap
    if gap.value is None or (bound.value is None and isinstance(subject, ModelReport)):
        return ""
    whose = "your model's" if isinstance(subject, ModelReport) else "the runs'"
    loss = "error" if report.classification else "loss"
    found = f"The observed gap in {whose} {loss} is {with_interval(gap, show)}"
    if bound.earlier_method:
        return f"{found}."
    if failed_checks(report):
        return f"{found}. A check failed, so no bound is set beside it."
    if bound.value is None:
        return f"{found}. There is no contraction bound: {bound.reason}"
    found += f", and the contraction bound {with_interval(bound, show)}"
    if bound.loss != report.loss and report.clipped:
        found += f", for a clipped loss whose gap is {show(bound.gap)}"
    elif not report.metric.is_loss:
        found += f". Bounds are about the {loss}, not the {report.metric.title}"
    if bound.status in DOUBTS:
        return f"{found}. {DOUBTS[bound.status].verdict}"
    if bound.value < (bound.gap or 0):
        return f"{found}. That it is a little under the gap is within its uncertainty."
    return f"{found}. {_NO_EVIDENCE}"


def own_figures(report: Report) -> str:
    """What the user's `bounds` and `measure` gave. Empty if there are none."""
    show, found = format_of_loss(report), []
    for key in (key for key in bound_keys(report, "headline", "own") if key != "contraction"):
        bound = report.bounds[key]
        doubt = f", {bound.status}" if bound.status in ("violated", "vacuous") else ""
        found.append(
            f"{key} is missing: {bound.reason}"
            if bound.value is None
            else f"{key} = {with_interval(bound, show)}{doubt}"
        )
    found += [f"{name} = {with_interval(each)}" for name, each in report.measured.items()]
    return "; ".join(each.rstrip(".") for each in found) + "." if found else ""


def on_information(report: Report) -> str:
    """How much the weights hold about the training set, and where it is lost. Empty after a failed check."""
    subject = subject_of(report)
    information, in_outputs = subject.information, subject.information_in_outputs
    if information.value is None or failed_checks(report):
        return ""
    whose = "your model's" if isinstance(subject, ModelReport) else "the runs'"
    where = f"{whose} {'weights' if has_curve(subject.layers) else 'outputs'}"
    if not information.is_clearly_positive:
        if report.information_in_loss.is_clearly_positive:
            return "The losses hold a little information about the training set, at the edge of what is detectable."
        return f"No information about the training set is detectable in {where}, though there may be some."
    total = f"{where.capitalize()} hold an estimated {number(information.value)} nats or more about the training set"
    if not has_curve(subject.layers):
        return f"{total}."
    if in_outputs.is_clearly_positive:
        total += f", and the outputs show {number(in_outputs.value)}."
    else:
        total += ", of which none is detectable in the outputs."
    layer = steepest(information, subject.layers)
    if layer is None:
        return f"{total} No single layer clearly lowers it."
    return f"{total} It falls most at {layer}, which need not be the layer whose weights hold it."


def when_the_gap_began(report: Report) -> str:
    """A sentence on the checkpoint from which the gap stays clear of 0, if there is one."""
    clear = [point.gap.is_clearly_positive for point in report.curve]
    if not clear or not clear[-1] or not report.gap.is_clearly_positive or failed_checks(report):
        return ""
    first, last, show = report.curve[0], report.curve[-1], format_of_loss(report)
    if all(clear):
        values = [f"{show(point.gap.value)} at epoch {point.epoch}" for point in (first, last)]
        return f"The gap is {values[0]}, and {values[1]}."
    before = len(clear) - 1 - clear[::-1].index(False)
    return f"The gap is detectable from epoch {report.curve[before + 1].epoch} on, and may have begun earlier."
