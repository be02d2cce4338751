"""The report on the user's own model, in the words and rows that the displays share."""

from math import ceil

from gencallbacks._report import ModelReport, Quantity, Report
from gencallbacks._show.text import number

_LAYERS = 8
_WEIGHTS = {"checkpoint": "kept checkpoint", "last": "last weights", "given": "given weights"}


def which_weights(model: ModelReport) -> str:
    return _WEIGHTS[model.weights]


def figures(model: ModelReport) -> list[tuple[str, Quantity, str]]:
    """The figures beside the gap, each with its name and a remark. Those that are missing are left out."""
    rows: list[tuple[str, Quantity, str]] = [
        ("information", model.information, "nats"),
        *((key, bound, "") for key, bound in model.bounds.items()),
        ("certificate", model.certificate, "the most on new data"),
    ]
    return [row for row in rows if row[1].value is not None]


def eta_by_layer(model: ModelReport) -> list[str]:
    """A line with the model's eta and that of its layers. A deep model shows the lowest."""
    if model.eta.value is None:
        return []
    known = [layer for layer in model.layers if layer.eta.value is not None]
    lowest = sorted(known, key=lambda layer: layer.eta.value or 0)[:_LAYERS]
    listed = ", ".join(f"{layer.name} {number(layer.eta.value)}" for layer in known if layer in lowest)
    by_layer = f"; {'by layer' if len(lowest) == len(known) else 'lowest'}: {listed}" if listed else ""
    return [f"your model's eta: {number(model.eta.value)}{by_layer}"]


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
    """Why the model has no gap, or else why it lacks other figures."""
    if model.gap.value is None:
        return [f"Your own model has no gap: {model.gap.reason}"]
    named = {"information and no bounds": model.information, "certificate": model.certificate}
    return [f"Your own model has no {name}: {each.reason}" for name, each in named.items() if each.value is None]
