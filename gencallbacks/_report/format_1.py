"""Brings a `report.json` of an earlier release into today's layout. No figure in it is changed or dropped."""

from collections.abc import Iterator
from typing import Any

Json = dict[str, Any]

EARLIER_METHOD = (
    "A release before 0.2.0 stored the information, eta and the contraction formula here. Its method was another one: "
    "eta measured which inputs stay near each other, and a layer's information was that of the layer alone. Do not "
    "compare them with today's figures."
)
_FIGURES = (
    *("information", "cumulative_information", "swapped_loss", "eta", "safe_eta", "critical_eta"),
    *("contraction", "no_contraction", "contraction_weights", "contraction_assumed"),
)


def from_format_1(content: Json) -> Json:
    """The report, with `earlier_method` on each figure that meant something else then, and a note on that."""
    content = content if "finished" in content else _with_derived_keys(content)
    marked = [figure for figure in _figures_of_the_earlier_method(content) if figure["value"] is not None]
    for figure in marked:
        figure["earlier_method"] = True
    return {**content, "notes": [*content["notes"], EARLIER_METHOD]} if marked else content


def _figures_of_the_earlier_method(content: Json) -> Iterator[Json]:
    model, curve = content.get("model") or {}, content.get("curve", [])
    for owner in (content, model, *curve):
        for part in (owner, owner.get("contraction", {}), owner.get("bounds", {}), *owner.get("layers", [])):
            yield from (part[name] for name in _FIGURES if "value" in part.get(name, {}))
        yield from owner.get("layer_information", [])


def _with_derived_keys(content: Json) -> Json:
    """A report of commit 24d979a, with the keys that it lacks and that `Report` and the displays need.

    They are derived from that release's bounds and wording, which are fixed. So nothing here grows with a new bound.
    """
    roles = dict.fromkeys(("f_cmi", "e_cmi", "variance", "binary_js"), "comparison")
    roles.update(contraction="headline", no_contraction="curve", loss_information="curve")
    restates = dict.fromkeys(("loss_information", "transport_loss", "e_cmi", "variance", "binary_js"), "yes")
    restates.update(transport_weights="no", vc="no")
    for owner in (content, *content.get("curve", [])):
        for key, bound in owner["bounds"].items():
            bound.update(role=roles.get(key, "listed"), restates_gap=restates.get(key, "partly"))
    _add_reasons(content)
    unfinished = any("`max_time`" in note or note.endswith("runs are finished.") for note in content["notes"])
    return {**content, "classification": content["loss"] == "0-1 error", "finished": not unfinished}


def _add_reasons(content: object) -> None:
    """Give every unavailable quantity in such a report the `reason` that its note holds."""
    if isinstance(content, dict) and content.get("status") == "unavailable":
        content["reason"] = content["note"].partition("Missing: ")[2] or None
    elif isinstance(content, dict | list):
        for part in content.values() if isinstance(content, dict) else content:
            _add_reasons(part)
