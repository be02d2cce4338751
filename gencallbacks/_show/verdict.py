"""What a report means, in plain sentences that the terminal and the page share."""

from gencallbacks._report import DOUBTS, Check, Report, failed_checks, rare_outcomes
from gencallbacks._show import own_model
from gencallbacks._show.rises import largest_rises
from gencallbacks._show.text import number, value_or_limit

_MUCH_CLIPPED = 0.1
_MOSTLY_WRONG = 0.5


def verdict(report: Report) -> list[str]:
    """A sentence each on the gap, the information, the contraction bound and what the runs can miss.

    Failed checks and the user's own model come before them. After a failure only the runs' losses follow.
    """
    first = [*failed_checks(report), *own_model.sentences(report)]
    if report.gap.value is None:
        return first
    if failed_checks(report):
        return [*first, _gap(report, unseen="its held-out examples")]
    return [*first, _gap(report), _information(report), _bound(report), rare_outcomes(report.runs)]


def headline(report: Report) -> str:
    """What the report is about, in one line."""
    study = f"{report.runs} runs on n = {report.n} {report.unit} each"
    return f"{study if report.n else 'your model, with no retraining'}; loss: {report.loss}"


def when_the_gap_began(report: Report) -> list[str]:
    """A sentence on the checkpoint from which the gap stays clear of 0, if there is one."""
    clear = [point.gap.is_clearly_positive for point in report.curve]
    if not clear or not clear[-1] or not report.gap.is_clearly_positive:
        return []
    if all(clear):
        return [f"The gap is already there at epoch {report.curve[0].epoch}, the first that was measured."]
    before = len(clear) - 1 - clear[::-1].index(False)
    return [f"The gap is detectable from epoch {report.curve[before + 1].epoch} on, and may have begun earlier."]


def formula(report: Report) -> list[str]:
    """Two lines: the contraction bound in symbols, and with the report's numbers filled in."""
    bound = report.bounds["contraction"]
    if not bound.inputs:
        return []
    H, eta, KR, nats, n = (bound.inputs[key] for key in ("H", "eta", "KR", "information", "n"))
    relation, result = "=", bound.value
    if bound.is_noise:
        relation, result = "<=", bound.high
        nats, eta = report.information.high or nats, report.contraction.eta.high or eta
    filled = f"exp(-({H}/2) log(1/{number(eta)})) * sqrt({KR:.3g}^2 * {number(nats)} / (2*{n}))"
    return [
        "contraction = exp(-(H/2) log(1/eta)) * sqrt((K*R)^2 I(S_n;W) / (2n))",
        f"{relation:>13} {filled} = {number(result)}",
    ]


def notes(report: Report) -> list[str]:
    """The report's notes that the verdict lacks, and those on checks, clipping and why the user's model has no gap."""
    found = [note for note in report.notes if note not in verdict(report)]
    found += [check.note for check in report.checks if check.passed is None and _has_figures_for(check, report)]
    if report.clipped and report.loss_range is not None:
        low, high = map(number, report.loss_range)
        found.append(f"The runs' losses are clipped to ({low}, {high}), which changed {report.clipped:.1%} of them.")
    if report.model is None and report.model_gap.value is None and report.model_gap.n is not None:
        found.append(f"Your own model has no gap: {report.model_gap.reason}")
    return found + ([] if report.model is None else own_model.missing(report.model))


def _has_figures_for(check: Check, report: Report) -> bool:
    """Whether the report has the figures that a check is about."""
    return (report.model_gap if check.name == "shift" else report.gap).value is not None


def _gap(report: Report, unseen: str = "unseen examples") -> str:
    gap, train, heldout = report.gap, report.train_loss.value or 0.0, report.heldout_loss.value or 0.0
    if report.classification:
        sides = f"gets {heldout:.1%} of {unseen} wrong and {train:.1%} of its own"
    else:
        sides = f"has a loss of {number(heldout)} on {unseen} and {number(train)} on its own"
    meaning = "it overfits" if gap.is_clearly_positive else "a negative gap" if (gap.high or 0) < 0 else "no clear gap"
    if report.classification and train > _MOSTLY_WRONG:
        meaning = f"it underfits, with {'a gap besides' if gap.is_clearly_positive else meaning}"
    if (report.clipped or 0) > _MUCH_CLIPPED:
        meaning += f", after {report.clipped:.0%} of the losses were clipped to `loss_range`"
    return f"Trained on {report.n} {report.unit}, this learner {sides}: {meaning}."


def _information(report: Report) -> str:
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


def _bound(report: Report) -> str:
    bound = report.bounds["contraction"]
    value = value_or_limit(bound)
    if bound.status in DOUBTS:
        return DOUBTS[bound.status].verdict.format(value=value)
    if bound.value is None:
        return f"There is no bound. {bound.note}"
    if bound.value < (bound.gap or 0):
        return f"The formula gives {value}, a little under the observed gap, which its uncertainty explains."
    return (
        f"The formula puts the expected gap at {value} or less. That is at or above the loss-difference bound, as "
        "estimated from these runs."
    )
