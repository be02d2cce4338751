"""The report on the user's own model, in the words and rows that the displays share."""

from gencallbacks._report.parts import ModelReport
from gencallbacks._report.quantity import Quantity
from gencallbacks._show.text import listed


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
    return [f"Your own model has {listed(names)}: {reason}" for reason, names in by_reason.items()]
