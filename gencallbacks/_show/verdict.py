"""What a report means for the user's next decision, in plain sentences that all displays share."""

from gencallbacks._report import Check, Quantity, Report, failed_checks
from gencallbacks._show import advice, labels, own_model, privacy
from gencallbacks._show.text import level, loss_word, number, points

_MOSTLY_WRONG = 0.5
# A classifier's gap that is too small to be worth a remedy, whatever share of the error it is.
_SMALL_GAP = 0.01
_RULED_OUT = {"outside": "duplicated or related training examples", "shift": "held-out data of another kind"}


def verdict(report: Report) -> list[str]:
    """The findings, and then what to do next."""
    return [*findings(report), *(f"{topic}: {text}" for topic, text in next_steps(report).items())]


def findings(report: Report) -> list[str]:
    """The failed checks, and then how the user's model does, or else the runs, and what the gap means for that."""
    failed, own = failed_checks(report), own_model.sentences(report)
    if failed:
        # The gap against the user's held-out data is then in doubt too, so none is weighed.
        return [*failed, *own, *([] if report.gap.value is None else [_runs(report, "its held-out examples")])]
    if own and report.model is not None:
        gap = report.model.gap
        return [own[0], _weighed(report, gap, gap.train_loss or 0, gap.heldout_loss or 0), *own[1:]]
    if report.gap.value is None:
        return []
    sides = report.train_loss.value or 0, report.heldout_loss.value or 0
    return [_runs(report, "unseen examples"), _weighed(report, report.gap, *sides)]


def next_steps(report: Report) -> dict[str, str]:
    """What the study says about each thing that the user could change, by its topic."""
    steps = {
        "Epochs": advice.on_epochs(report),
        "More data": advice.on_data(report),
        "Labels": labels.sentence(report),
        "Classes": labels.worst_classes(report),
        "Privacy": privacy.sentence(report),
        "More runs": advice.on_runs(report),
        "Checks": _passed(report),
    }
    return {topic: text for topic, text in steps.items() if text}


def headline(report: Report) -> str:
    """What the report is about, in one line."""
    study = f"{report.runs} runs on n = {report.n} {report.unit} each"
    return f"{study if report.n else 'your model, with no retraining'}; loss: {report.loss}"


def notes(report: Report) -> list[str]:
    """The report's notes that the verdict lacks, and those on checks, clipping and why the user's model has no gap."""
    found = [note for note in report.notes if note not in failed_checks(report)]
    found += [check.note for check in report.checks if check.passed is None and _has_figures_for(check, report)]
    if report.clipped and report.loss_range is not None:
        low, high = map(number, report.loss_range)
        whose = "The runs' losses are" if report.loss_range_is_fixed else "The bounds are about the runs' losses"
        found.append(f"{whose} clipped to ({low}, {high}), which changed {report.clipped:.1%} of them.")
    if report.model is None and report.model_gap.value is None and report.model_gap.n is not None:
        found.append(f"Your own model has no gap: {report.model_gap.reason}")
    return found + ([] if report.model is None else own_model.missing(report.model))


def _passed(report: Report) -> str | None:
    """What the checks ruled out. After a failure that would read as a contradiction."""
    passed = [_RULED_OUT[check.name] for check in report.checks if check.passed]
    return f"No sign of {' or of '.join(passed)}." if passed and not failed_checks(report) else None


def _has_figures_for(check: Check, report: Report) -> bool:
    """Whether the report has the figures that a check is about."""
    return (report.model_gap if check.name == "shift" else report.gap).value is not None


def _runs(report: Report, unseen: str) -> str:
    train, heldout = (level(report, side.value) for side in (report.train_loss, report.heldout_loss))
    sides = f"gets {heldout} of {unseen} wrong" if report.classification else f"has a loss of {heldout} on {unseen}"
    own = f"{train} {'of' if report.classification else 'on'} its own"
    clips = report.clipped and report.loss_range_is_fixed
    # Even a few clipped losses can hold most of the mean.
    clipped = f", after {report.clipped:.1%} of the losses were clipped to `loss_range`" if clips else ""
    return f"Trained on {report.n} {report.unit}, this learner {sides} and {own}{clipped}."


def _weighed(report: Report, gap: Quantity, train: float, heldout: float) -> str:
    """What the gap means beside the held-out loss. A gap alone is no fault: the best models often have a large one."""
    size, word = points(report, gap.value), loss_word(report)
    if report.classification and train > _MOSTLY_WRONG:
        return "It underfits: most of its own examples are wrong, so the gap is not what to work on."
    if (gap.high or 0) < 0:
        return "The gap is negative: it does better on unseen examples than on its own."
    if not gap.is_clearly_positive:
        return f"There is no clear gap{'' if gap.high is None else f': at most {points(report, gap.high)}'}."
    if train < 0:
        # Such a loss has no zero, so a share of it means nothing.
        return f"The gap is {size}."
    if heldout > 2 * train and report.classification and heldout - train < _SMALL_GAP:
        return f"The gap is only {size}."
    if heldout > 2 * train:
        return f"Most of that {word} is the gap, {size}, which fitting its own better would not remove."
    return f"The gap, {size}, is the smaller part of that {word}: the rest is there on its own examples too."
