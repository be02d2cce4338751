"""What a report means for the user's next decision, in plain sentences that all displays share."""

from gencallbacks._report.loss_as_metric import with_loss_as_metric
from gencallbacks._report.parts import Check
from gencallbacks._report.quantity import Metric
from gencallbacks._report.report import Report
from gencallbacks._report.selections import failed_checks
from gencallbacks._show import advice, labels, model_summary, privacy
from gencallbacks._show.diagnosis import diagnosis
from gencallbacks._show.text import format_of, format_of_metric, number, percent, with_interval

_RULED_OUT = {"outside": "duplicated or related training examples", "shift": "held-out data of another kind"}


def judged(report: Report) -> Report:
    """The report as the verdict sees it: by its metric, or by its loss if there is no value of that."""
    metrics = [report.metric, *([] if report.model is None else [report.model.metric])]
    has_own = any(not each.is_loss and each.value is not None for each in metrics)
    return report if has_own else with_loss_as_metric(report)


def verdict(report: Report) -> list[str]:
    """The findings, and then what to do next."""
    steps = {**next_steps(report), "Privacy": privacy.sentence(report)}
    return [*findings(report), *(f"{topic}: {text}" for topic, text in steps.items() if text)]


def findings(report: Report) -> list[str]:
    """The failed checks, and then how the user's model does, or else the runs, and what that means."""
    report, failed = judged(report), failed_checks(report)
    own = report.model.metric if report.model is not None and report.model.metric.value is not None else None
    on_the_runs = _on_the_runs(report, "its held-out examples" if failed else "unseen examples")
    sentences = [on_the_runs if own is None else on_own_model(report), _on_the_error(report)]
    # After a failed check the gap against the user's held-out data is in doubt too, so none is weighed.
    if any(sentences) and not failed:
        sentences.append(diagnosis(report, own or report.metric))
    sentences.append(_certificate(report))
    if failed and own is not None:
        sentences.append(on_the_runs)
    return [*failed, *filter(None, sentences)]


def next_steps(report: Report) -> dict[str, str]:
    """What the study says about each thing that the user could change, by its topic."""
    report = judged(report)
    steps = {
        "Epochs": advice.on_epochs(report),
        "More data": advice.on_data(report),
        "Labels": labels.sentence(report),
        "Classes": labels.worst_classes(report),
        "More runs": advice.on_runs(report),
        "Checks": _passed(report),
    }
    return {topic: text for topic, text in steps.items() if text}


def headline(report: Report) -> str:
    """What the report is about, in one line."""
    planned, finished = report.planned_runs or 0, report.runs + report.diverged
    runs = f"{report.runs} of {planned}" if finished < planned else str(report.runs)
    study = f"{runs} runs on n = {report.n} {report.unit} each" if report.n else "your model, with no retraining"
    metric = judged(report).metric
    if not metric.is_loss:
        return f"{study}; metric: {metric.title}"
    return f"{study}; loss: {report.loss if metric.name in ('loss', 'error') else metric.title}"


def notes(report: Report) -> list[str]:
    """The report's notes that the verdict lacks, and those on checks, clipping and the figures that are missing."""
    found = [note for note in report.notes if note not in failed_checks(report)]
    for whose, metric in _metrics_that_should_be_there(report).items():
        if metric.value is None and not metric.is_loss:
            found.append(f"{whose} no {metric.title}: {metric.reason}")
    found += [check.note for check in report.checks if check.passed is None and _has_figures_for(check, report)]
    if report.clipped and report.loss_range is not None:
        low, high = map(number, report.loss_range)
        whose = "The runs' losses are" if report.loss_range_is_fixed else "The bounds are about the runs' losses"
        found.append(f"{whose} clipped to ({low}, {high}), which changed {report.clipped:.1%} of them.")
    if report.model is None and report.model_gap.value is None and report.model_gap.n is not None:
        found.append(f"Your own model has no gap: {report.model_gap.reason}")
    return found + ([] if report.model is None else model_summary.missing(report.model))


def on_own_model(report: Report) -> str:
    """How the user's model does, in a `judged` report in which it has a metric."""
    assert report.model is not None
    model = report.model
    whose = "Your kept checkpoint" if model.weights == "checkpoint" else "Your model"
    # The certificate takes the place of an interval.
    has_interval = not (model.metric.is_loss and model.certificate.value is not None)
    return f"{whose}, trained on {model.n} examples, {_does(model.metric, f'your {model.against} data', has_interval)}."


def _on_the_runs(report: Report, unseen: str) -> str:
    if report.metric.value is None:
        return ""
    clips = report.clipped and report.loss_range_is_fixed and report.metric.is_loss
    # Even a few clipped losses can hold most of the mean.
    clipped = f", after {report.clipped:.1%} of the losses were clipped to `loss_range`" if clips else ""
    return f"Trained on {report.n} {report.unit}, this learner {_does(report.metric, unseen, True)}{clipped}."


def _does(metric: Metric, data: str, has_interval: bool) -> str:
    show = format_of_metric(metric)
    value = with_interval(metric, show) if has_interval else show(metric.value)
    if metric.name == "error":
        constant = "" if metric.constant is None else f"; a constant guess gets {show(metric.constant)} wrong"
        return f"gets {value} of {data} wrong and {show(metric.train)} of its own{constant}"
    constant = "" if metric.constant is None else f"; a constant guess has {show(metric.constant)}"
    article = "an" if metric.title.lower().startswith((*"aeiou", "f1", "r2")) else "a"
    return f"has {article} {metric.title} of {value} on {data} and {show(metric.train)} on its own{constant}"


def _on_the_error(report: Report) -> str:
    """A classifier's error beside that of a constant guess, if it is judged by something else."""
    if report.metric.is_loss or not report.classification:
        return ""
    error, constant = report.heldout_loss.value, report.constant_loss
    if report.model is not None and report.model.metric.value is not None:
        error, constant = report.model.gap.heldout_loss, report.model.constant_loss
    if error is None or constant is None:
        return ""
    return f"Its error is {percent(error)}, and that of a constant guess {percent(constant)}."


def _certificate(report: Report) -> str:
    model = report.model
    if model is None or model.certificate.value is None or model.metric.value is None or not model.metric.is_loss:
        return ""
    loss = "error" if report.classification else "clipped loss"
    limit = format_of(model.certificate, report)(model.certificate.value)
    return f"With {1 - model.certificate.delta:.0%} confidence, its {loss} on such data is at most {limit}."


def _metrics_that_should_be_there(report: Report) -> dict[str, Metric]:
    found = {} if report.gap.value is None else {"The runs have": report.metric}
    if report.model is not None and report.model.gap.value is not None:
        found["Your own model has"] = report.model.metric
    return found


def _passed(report: Report) -> str | None:
    """What the checks of the data ruled out. After a failure that would read as a contradiction."""
    passed = [_RULED_OUT[check.name] for check in report.checks if check.passed and check.name in _RULED_OUT]
    return f"No sign of {' or of '.join(passed)}." if passed and not failed_checks(report) else None


def _has_figures_for(check: Check, report: Report) -> bool:
    """Whether the report has the figures that a check is about."""
    return (report.model_gap if check.name == "shift" else report.gap).value is not None
