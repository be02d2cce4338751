"""The part of a report that may leave the machine. Every logger gets this, and never the report itself.

Numbers go. A text, a list or a mapping goes only if its field is listed here, so a new one stays at home.
"""

from dataclasses import is_dataclass, replace
from numbers import Real
from typing import Any

from gencallbacks._report.parts import Check, ClassReport, CurvePoint, Layer, ModelLayer, ModelReport
from gencallbacks._report.quantity import FIXED_REASONS, Bound, Metric, ModelGap, Quantity
from gencallbacks._report.report import Report
from gencallbacks._report.rows import Rows
from gencallbacks._show.panel import Panel
from gencallbacks._show.panels import panels

_WITHHELD = "see the report in the study's folder."
# Each holds figures, this package's own words, the names of layers and functions, or what Lightning logs too.
_ALWAYS: dict[type, set[str]] = {
    Report: {
        *("loss", "loss_range", "unit", "match", "engine", "logged_settings", "checks"),
        *("layers", "bounds", "ladder", "predictors", "curve", "classes", "learning_curve", "more_runs", "measured"),
    },
    Quantity: {"unit", "status"},
    Metric: {"name", "title"},
    Bound: {"loss", "inputs", "role", "restates_gap"},
    ModelGap: {"against"},
    ModelReport: {"against", "weights", "layers", "bounds"},
    Layer: {"name"},
    ModelLayer: {"name"},
    CurvePoint: {"layer_information", "bounds"},
    Check: {"name"},
}
# A note or a reason may quote an error, and with it a path or an example.
_WITH_EXAMPLES: dict[type, set[str]] = {
    Report: {"notes", "engine_note"},
    Quantity: {"note", "reason"},
    ClassReport: {"label"},
    Check: {"note"},
}
# These charts count examples and name none.
_COUNTS = ("memorisation", "model_exposed_by_level")


def shared_report(report: Report, share_examples: bool) -> Report:
    """The report with only what a logger may get."""
    shared: Report = _kept(replace(report, path=None), [_ALWAYS, _WITH_EXAMPLES] if share_examples else [_ALWAYS])
    if share_examples:
        return replace(shared, examples=report.examples)
    return replace(
        shared,
        classes=[replace(each, label=str(each.index)) for each in shared.classes],
        checks=list(map(_without_cause, report.checks)),
        notes=[f"Notes limit these figures: {_WITHHELD}"] if report.notes else [],
    )


def shared_panels(report: Report, share_examples: bool) -> list[Panel]:
    """The charts of the shared report, and those that count the examples which it lacks."""
    shared = {panel.key: panel for panel in panels(shared_report(report, share_examples))}
    return [panel if panel.key in _COUNTS else shared[panel.key] for panel in panels(report)]


def _without_cause(check: Check) -> Check:
    """A check that was made has our words and numbers as its note. Why one was not made may be an error."""
    if check.passed is not None:
        return check
    return Check(check.name, None, f"The {check.name} check was not made: {_WITHHELD}")


def _kept(part: object, tables: list[dict[type, set[str]]]) -> Any:
    """A part of a report, with each field that the tables do not list for its class emptied."""
    if isinstance(part, list):
        return [_kept(each, tables) for each in part]
    if isinstance(part, dict):
        return {key: _kept(each, tables) for key, each in part.items()}
    if not is_dataclass(part) or isinstance(part, type):
        return part
    listed = set().union(*(table.get(kind, ()) for table in tables for kind in type(part).__mro__))
    fields = {}
    for name, value in vars(part).items():
        if name in listed or value is None or isinstance(value, Real) or is_dataclass(value):
            fields[name] = _kept(value, tables)
        elif name == "reason":
            fields[name] = value if value in FIXED_REASONS else _WITHHELD
        elif isinstance(value, Rows):
            fields[name] = value[:0]
        else:
            fields[name] = type(value)()
    return replace(part, **fields)
