"""The paper's formula and what goes into it, in the lines and sentences that the terminal and the page share."""

from gencallbacks._report import DOUBTS, Bracket, ModelReport, Quantity, Report, failed_checks, rare_outcomes
from gencallbacks._show.earlier import without_earlier
from gencallbacks._show.layers import has_curve, steepest
from gencallbacks._show.text import interval, number, value_or_limit

_NO_EVIDENCE = "that it holds is no evidence"


def formula(report: Report) -> list[str]:
    """Two lines: the contraction bound in symbols, and with the report's numbers filled in."""
    bound = _subject(report).bounds["contraction"]
    if not bound.inputs:
        return []
    symbols = "contraction = exp(-(H/2) log(1/eta)) * sqrt((K*R)^2 I(S_n;W) / (2n))"
    if bound.is_noise:
        return [symbols, f"{'<=':>13} {number(bound.high)}, since the outputs show no detectable information"]
    H, eta, KR, nats, n = (bound.inputs[key] for key in ("H", "eta", "KR", "information", "n"))
    filled = f"exp(-({H}/2) log(1/{number(eta)})) * sqrt({KR:.3g}^2 * {number(nats)} / (2*{n}))"
    return [symbols, f"{'=':>13} {filled} = {number(bound.value)}"]


def ingredients(report: Report) -> str:
    """The formula's two measured inputs, with their intervals. Empty if the information was not measured."""
    subject = _subject(report)
    if subject.information.value is None:
        return ""
    eta = subject.eta if isinstance(subject, ModelReport) else subject.contraction.eta
    if eta.value is None:
        kept = "not measurable, taken as 1" if subject.bounds["contraction"].inputs else "not measurable"
    else:
        kept = value_or_limit(eta) if eta.is_noise else estimate(eta)
    return f"I(S_n;W) in nats: {estimate(subject.information)}; eta: {kept}"


def _subject(report: Report) -> Report | ModelReport:
    """Whose formula is shown: that of the runs, or without them that of the user's model."""
    report = without_earlier(report)
    return report.model if report.gap.value is None and report.model is not None else report


def estimate(quantity: Quantity) -> str:
    if quantity.is_noise:
        return "not detectable"
    remark = "saturated" if quantity.status == "saturated" else interval(quantity)
    return f"{number(quantity.value)} ({remark})" if remark else number(quantity.value)


def bracket(cost: Bracket) -> str:
    lower = "noise" if cost.lower.is_noise else number(cost.lower.value)
    upper = "unknown" if cost.upper.value is None else number(cost.upper.value)
    return f"{lower} to {upper}{' (noise)' * cost.upper.is_noise}"


def prediction_cost(report: Report) -> str:
    """The transport cost in function space, beside the gap that it bounds. Empty if it was not measured."""
    cost, bound = report.transport.predictions, report.bounds.get("transport_predictions")
    if bound is None or cost.plug_in.value is None:
        return ""
    ends = bracket(Bracket(cost.lower, cost.plug_in))
    return f"transport cost of the predictions: {ends}; {bound.loss}'s gap: {number(bound.gap)}"


def on_the_bound(report: Report) -> str:
    """How to read the formula. Empty after a failed check, and if there is none and a note says why."""
    subject = _subject(report)
    bound, plain = subject.bounds["contraction"], subject.bounds["no_contraction"]
    if subject.gap.value is None or bound.earlier_method or failed_checks(report):
        return ""
    value = value_or_limit(bound)
    if bound.status in DOUBTS:
        return DOUBTS[bound.status].verdict.format(value=value)
    if bound.value is None:
        return f"There is no bound. {bound.note}" if isinstance(subject, Report) else ""
    if bound.value < (bound.gap or 0):
        found = f"The formula gives {value}, a little under the observed gap, which its uncertainty explains."
    elif plain.value is not None and plain.value > bound.value and number(plain.value) != value:
        lowered = f"eta lowers the formula from {number(plain.value)} to {value}"
        found = f"{lowered}, but never below the gap: {_NO_EVIDENCE}."
    else:
        found = f"The formula gives {value} and cannot fall below the gap: {_NO_EVIDENCE}."
    return f"{found} {rare_outcomes(subject.runs)}" if isinstance(subject, Report) else found


def on_information(report: Report) -> str:
    """How much the weights hold about the training set, and where it is lost. Empty after a failed check."""
    subject = _subject(report)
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
    if (layer := steepest(information, subject.layers)) is None:
        return f"{total} No single layer clearly lowers it."
    return f"{total} It falls most at {layer}, which need not be the layer whose weights hold it."


def when_the_gap_began(report: Report) -> str:
    """A sentence on the checkpoint from which the gap stays clear of 0, if there is one."""
    clear = [point.gap.is_clearly_positive for point in report.curve]
    if not clear or not clear[-1] or not report.gap.is_clearly_positive or failed_checks(report):
        return ""
    if all(clear):
        return f"The gap is already there at epoch {report.curve[0].epoch}, the first that was measured."
    before = len(clear) - 1 - clear[::-1].index(False)
    return f"The gap is detectable from epoch {report.curve[before + 1].epoch} on, and may have begun earlier."
