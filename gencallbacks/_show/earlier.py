"""Keeps the figures of the earlier method, which released studies hold, apart from today's of the same names."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import is_dataclass, replace
from typing import Any

from gencallbacks._report.parts import CurvePoint, Layer, ModelLayer
from gencallbacks._report.quantity import Quantity
from gencallbacks._report.report import Report
from gencallbacks._report.selections import quantities

KEY = "earlier_method"
TITLE = "Figures of the earlier method"
CAUTION = "They meant something else than today's figures of the same names, so do not compare the two."
# Long lists that hold no quantity.
_NOT_SEARCHED = ("examples", "exposed")


def without_earlier(report: Report) -> Report:
    """The report with each figure of the earlier method made unavailable. Today's charts and sentences use this."""
    found: Report = _emptied(report)
    return found


def marked(named: Iterable[tuple[str, Quantity]]) -> Iterator[tuple[str, Quantity]]:
    """The same quantities, with `earlier_method/` before the name of each that is of the earlier method."""
    return ((f"{KEY}/{name}" if quantity.earlier_method else name, quantity) for name, quantity in named)


def figures(report: Report) -> dict[str, dict[str, Quantity]]:
    """Each figure of the earlier method, by its name and then by its place: a layer, an epoch, or "" for neither."""
    placed = [(name, "", quantity) for name, quantity in quantities(report)]
    placed += _by_layer("", report.layers)
    if report.model is not None:
        placed += _by_layer("model/", report.model.layers)
    for point in report.curve:
        placed += [(f"{name} by epoch", f"epoch {point.epoch}", each) for name, each in _at_epoch(point, report.layers)]
    found: dict[str, dict[str, Quantity]] = {}
    for name, place, quantity in placed:
        if quantity.earlier_method:
            found.setdefault(name, {})[place] = quantity
    return found


def _by_layer(prefix: str, layers: Sequence[Layer | ModelLayer]) -> Iterator[tuple[str, str, Quantity]]:
    for layer in layers:
        yield from ((f"{prefix}{name} by layer", layer.name, quantity) for name, quantity in _fields(layer))


def _at_epoch(point: CurvePoint, layers: Sequence[Layer]) -> Iterator[tuple[str, Quantity]]:
    yield from _fields(point)
    yield from ((f"bounds/{key}", bound) for key, bound in point.bounds.items())
    for layer, information in zip(layers, point.layer_information, strict=False):
        yield f"information of {layer.name}", information


def _fields(owner: object) -> list[tuple[str, Quantity]]:
    return [(name, value) for name, value in vars(owner).items() if isinstance(value, Quantity)]


def _emptied(part: object) -> Any:
    if isinstance(part, Quantity):
        return type(part)(unit=part.unit, earlier_method=True) if part.earlier_method else part
    if isinstance(part, list):
        return list(map(_emptied, part))
    if isinstance(part, dict):
        return {key: _emptied(value) for key, value in part.items()}
    if is_dataclass(part) and not isinstance(part, type):
        return replace(part, **{name: _emptied(each) for name, each in vars(part).items() if name not in _NOT_SEARCHED})
    return part
