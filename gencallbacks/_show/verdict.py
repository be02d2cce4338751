"""What a report means, in two or three plain sentences."""

from gencallbacks._report import Report
from gencallbacks._show.text import number

_MUCH_CLIPPED = 0.1
_MOSTLY_WRONG = 0.5


def verdict(report: Report) -> list[str]:
    if report.gap.value is None:
        return []
    return [_gap(report), _information(report), _bound(report)]


def since(report: Report) -> list[str]:
    """From which checkpoint on the gap stays clear of 0."""
    clear = [moment.gap.low is not None and moment.gap.low > 0 for moment in report.curve]
    if not clear or not clear[-1] or (report.gap.low or 0) <= 0:
        return []
    if all(clear):
        return [f"The gap is already there at epoch {report.curve[0].epoch}, the first that was measured."]
    before = len(clear) - 1 - clear[::-1].index(False)
    return [f"The gap is detectable from epoch {report.curve[before + 1].epoch} on, and may have begun earlier."]


def _gap(report: Report) -> str:
    gap, train, heldout = report.gap, report.train_loss.value or 0.0, report.heldout_loss.value or 0.0
    if report.loss == "0-1 error":
        sides = f"gets {heldout:.1%} of unseen examples wrong and {train:.1%} of its own"
    else:
        sides = f"has a loss of {number(heldout)} on unseen examples and {number(train)} on its own"
    meaning = "it overfits" if (gap.low or 0) > 0 else "a negative gap" if (gap.high or 0) < 0 else "no clear gap"
    if report.loss == "0-1 error" and train > _MOSTLY_WRONG:
        meaning = f"it underfits, with {'a gap besides' if (gap.low or 0) > 0 else meaning}"
    if (report.clipped or 0) > _MUCH_CLIPPED:
        meaning += f", after {report.clipped:.0%} of the losses were clipped to `loss_range`"
    return f"Trained on {report.n} examples, this learner {sides}: {meaning}."


def _information(report: Report) -> str:
    if report.information.status == "noise" and report.information_in_loss.status != "noise":
        return "Its losses hold a little information about the training set, at the edge of what is detectable."
    if report.information.status == "noise":
        return "No information about the training set is detectable in its weights, though there may be some."
    total = f"Its weights hold an estimated {number(report.information.value)} nats or more about the training set"
    found = [layer for layer in report.layers if layer.information.status in ("ok", "saturated")]
    if not found:
        probed = any(layer.information.status == "noise" for layer in report.layers)
        return f"{total}, none of it detectable in a single layer." if probed else f"{total}."
    return f"{total}, most visibly in {max(found, key=lambda layer: layer.information.value or 0).name}."


def _bound(report: Report) -> str:
    bound = report.bounds["contraction"]
    value = number(bound.value)
    if bound.status == "ok" and (bound.value or 0) < (bound.gap or 0):
        return f"The formula gives {value}, a little under the observed gap, which its uncertainty explains."
    return {
        "ok": f"The formula puts the expected gap at {value} or less, and a theorem backs that value.",
        "unproven": f"The formula predicts a gap of {value} or less, but no theorem backs a value that low.",
        "violated": f"The formula gives {value}, less than the observed gap, so it fails here with these estimates.",
        "saturated": f"That is all the estimator can see, so the formula's true value may be far above {value}.",
        "vacuous": f"The formula gives {value}, more than the loss can vary, so it says nothing here.",
        "noise": f"So the formula can only be said to be at most {number(bound.high)}.",
    }.get(bound.status, f"There is no bound. {bound.note}")
