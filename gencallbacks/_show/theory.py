"""The paper's formula and what goes into it, in the lines and sentences that the terminal and the page share."""

from gencallbacks._report import DOUBTS, Bound, Bracket, Quantity, Report, failed_checks, rare_outcomes
from gencallbacks._show.rises import largest_rises
from gencallbacks._show.text import interval, number, value_or_limit


def formula(report: Report) -> list[str]:
    """Two lines: the contraction bound in symbols, and with the report's numbers filled in."""
    bound, information, measured_eta = _parts(report)
    if not bound.inputs:
        return []
    H, eta, KR, nats, n = (bound.inputs[key] for key in ("H", "eta", "KR", "information", "n"))
    relation, result = "=", bound.value
    if bound.is_noise:
        relation, result = "<=", bound.high
        nats, eta = information.high or nats, measured_eta.high or eta
    filled = f"exp(-({H}/2) log(1/{number(eta)})) * sqrt({KR:.3g}^2 * {number(nats)} / (2*{n}))"
    return [
        "contraction = exp(-(H/2) log(1/eta)) * sqrt((K*R)^2 I(S_n;W) / (2n))",
        f"{relation:>13} {filled} = {number(result)}",
    ]


def ingredients(report: Report) -> str:
    """The formula's two measured inputs, with their intervals. Empty if there is no formula."""
    bound, information, eta = _parts(report)
    if not bound.inputs:
        return ""
    kept = "not measurable, taken as 1" if eta.value is None else estimate(eta)
    return f"I(S_n;W) in nats: {estimate(information)}; eta: {kept}"


def _parts(report: Report) -> tuple[Bound, Quantity, Quantity]:
    """The contraction bound, its information and its eta: those of the runs, or without them of the user's model."""
    if report.gap.value is None and report.model is not None:
        return report.model.bounds["contraction"], report.model.information, report.model.eta
    return report.bounds["contraction"], report.information, report.contraction.eta


def estimate(quantity: Quantity) -> str:
    if quantity.is_noise:
        return "not detectable"
    if quantity.value is None:
        return "-"
    return f"{number(quantity.value)} ({'saturated' if quantity.status == 'saturated' else interval(quantity)})"


def bracket(cost: Bracket) -> str:
    lower = "noise" if cost.lower.is_noise else number(cost.lower.value)
    upper = "unknown" if cost.upper.value is None else number(cost.upper.value)
    return f"{lower} to {upper}{' (noise)' * cost.upper.is_noise}"


def on_the_bound(report: Report) -> str:
    """How to read the runs' formula. Empty without runs, and after a failed check."""
    if report.gap.value is None or failed_checks(report):
        return ""
    bound = report.bounds["contraction"]
    value = value_or_limit(bound)
    if bound.status in DOUBTS:
        return DOUBTS[bound.status].verdict.format(value=value)
    if bound.value is None:
        return f"There is no bound. {bound.note}"
    if bound.value < (bound.gap or 0):
        return f"The formula gives {value}, a little under the observed gap, which its uncertainty explains."
    return f"The formula estimates the expected gap at {value} or less. {rare_outcomes(report.runs)}"


def on_information(report: Report) -> str:
    """How much the runs' weights hold about their training sets, and where. Empty where `on_the_bound` is."""
    if report.gap.value is None or failed_checks(report):
        return ""
    if not report.information.is_clearly_positive:
        if report.information_in_loss.is_clearly_positive:
            return "Its losses hold a little information about the training set, at the edge of what is detectable."
        if any(layer.cumulative_information.is_clearly_positive for layer in report.layers):
            return "Its first layers show information about the training set, though the whole network does not."
        return "No information about the training set is detectable in its weights, though there may be some."
    total = f"Its weights hold an estimated {number(report.information.value)} nats or more about the training set"
    if rises := largest_rises(report.layers):
        return f"{total}. The estimate rises most {' and '.join(rise.where for rise in rises)}."
    found = [layer for layer in report.layers if layer.information.is_clearly_positive]
    if not found:
        probed = any(layer.information.value is not None for layer in report.layers)
        return f"{total}, none of it detectable in a single layer." if probed else f"{total}."
    return f"{total}, most visibly in {max(found, key=lambda layer: layer.information.value or 0).name}."


def when_the_gap_began(report: Report) -> str:
    """A sentence on the checkpoint from which the gap stays clear of 0, if there is one."""
    clear = [point.gap.is_clearly_positive for point in report.curve]
    if not clear or not clear[-1] or not report.gap.is_clearly_positive or failed_checks(report):
        return ""
    if all(clear):
        return f"The gap is already there at epoch {report.curve[0].epoch}, the first that was measured."
    before = len(clear) - 1 - clear[::-1].index(False)
    return f"The gap is detectable from epoch {report.curve[before + 1].epoch} on, and may have begun earlier."
