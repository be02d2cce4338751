"""The report on the user's own model, in the words and rows that the displays share."""

from math import ceil

from gencallbacks._report import ModelReport, Quantity, Report
from gencallbacks._show.text import number

_WEIGHTS = {"checkpoint": "kept checkpoint", "last": "last weights", "given": "given weights"}


def which_weights(model: ModelReport) -> str:
    return _WEIGHTS[model.weights]


def figures(model: ModelReport) -> list[tuple[str, Quantity, str]]:
    """The figures beside the gap, each with its name and a remark. Those that are missing are left out."""
    rows: list[tuple[str, Quantity, str]] = [
        ("information", model.information, "nats"),
        ("outputs", model.information_in_outputs, "nats of that"),
        ("eta", model.eta, ""),
        *((key, bound, "") for key, bound in model.bounds.items()),
        ("certificate", model.certificate, "the most on new data"),
    ]
    return [row for row in rows if row[1].value is not None]


def sentences(report: Report) -> list[str]:
    """What the model's gap and certificate say. It is empty if the model has no gap."""
    if (model := report.model) is None or (gap := model.gap).train_loss is None or gap.heldout_loss is None:
        return []
    certified, data = model.certificate.value, f"your {model.against} data"
    if report.classification:
        sides = f"gets {gap.heldout_loss:.1%} of {data} wrong and {gap.train_loss:.1%} of its own"
        limit = f"its error on such data is at most {ceil(1000 * (certified or 0)) / 1000:.1%}"
    else:
        sides = f"has a loss of {number(gap.heldout_loss)} on {data} and {number(gap.train_loss)} on its own"
        limit = f"its clipped loss on such data is at most {number(certified)}"
    whose = "Your kept checkpoint" if model.weights == "checkpoint" else "Your model"
    found = f"{whose}, trained on {model.n} examples, {sides}."
    sure = f"Its certificate: with {1 - model.certificate.delta:.0%} confidence, {limit}."
    return [found, *([] if certified is None else [sure])]


def missing(model: ModelReport) -> list[str]:
    """Why the model has no gap, or else why it lacks other figures. Those that lack the same thing share a note."""
    if model.gap.value is None:
        return [f"Your own model has no gap: {model.gap.reason}"]
    information, privacy = model.information, model.privacy
    named = {"information": information, "bounds": model.bounds["contraction"]}
    if information.detected_value is not None:
        named["eta"] = model.eta
    if privacy.outputs.value is None:
        named["privacy audit"] = privacy.outputs
    else:
        named["audit of its weights"] = privacy.weights
    by_reason: dict[str | None, list[str]] = {}
    for name, each in {**named, "certificate": model.certificate}.items():
        if each.value is None and not each.earlier_method:
            by_reason.setdefault(each.reason, []).append(f"no {name}")
    return [f"Your own model has {_listed(names)}: {reason}" for reason, names in by_reason.items()]


def _listed(names: list[str]) -> str:
    *most, last = names
    return f"{', '.join(most)} and {last}" if most else last
