"""A report's tables as DataFrames with plain columns."""

from collections.abc import Callable, Iterable
from dataclasses import is_dataclass

import pandas as pd

from gencallbacks._errors import SetupError
from gencallbacks._report.parts import Example, Exposed
from gencallbacks._report.quantity import Quantity
from gencallbacks._report.report import Report
from gencallbacks._report.rows import Rows
from gencallbacks._report.selections import quantities
from gencallbacks._report.shown_examples import suspects

_OF_A_FIGURE = ["value", "low", "high", "status", "unit", "note"]
_OF_A_BOUND = ["value", "low", "high", "status", "gap", "loss", "role", "restates_gap", "note"]


def frame_of(report: Report, table: str) -> pd.DataFrame:
    """See `Report.to_frame`."""
    model = report.model
    tables: dict[str, Callable[[], pd.DataFrame]] = {
        "figures": lambda: _by_name(quantities(report), _OF_A_FIGURE),
        "bounds": lambda: _by_name(report.bounds.items(), _OF_A_BOUND),
        "layers": lambda: _of_parts(report.layers),
        "model_layers": lambda: _of_parts([] if model is None else model.layers),
        "examples": lambda: _of_rows(report.examples),
        "suspects": lambda: _of_rows(suspects(report.examples)),
        "exposed": lambda: _of_rows(Rows.of(Exposed, [] if model is None else model.privacy.exposed)),
        "classes": lambda: _of_parts(report.classes),
        "curve": lambda: _of_parts(report.curve),
        "learning_curve": lambda: _of_parts(report.learning_curve),
        "checks": lambda: _of_parts(report.checks),
    }
    if table not in tables:
        raise SetupError(f"A report has no table {table!r}. It has {', '.join(tables)}.")
    return tables[table]()


def _by_name(named: Iterable[tuple[str, Quantity]], columns: list[str]) -> pd.DataFrame:
    rows = [[_marked(name, figure), *(getattr(figure, column) for column in columns)] for name, figure in named]
    return pd.DataFrame(rows, columns=["name", *columns]).astype(dict.fromkeys(("value", "low", "high"), float))


def _of_rows(rows: Rows[Example] | Rows[Exposed]) -> pd.DataFrame:
    return pd.DataFrame({name: column for name, column in rows.columns.items() if name != "picture"})


def _of_parts(parts: Iterable[object]) -> pd.DataFrame:
    return pd.DataFrame([_cells("", part) for part in parts])


def _cells(name: str, part: object) -> dict[str, object]:
    """The columns of one part of a report. Those of the parts inside it begin with their names."""
    if isinstance(part, Quantity):
        if part.is_retired:
            return {}
        name, ends = _marked(name, part), {"": part.value, "_low": part.low, "_high": part.high}
        numbers = {name + end: float("nan") if value is None else value for end, value in ends.items()}
        return {**numbers, f"{name}_status": part.status}
    if isinstance(part, list):
        part = {str(number): each for number, each in enumerate(part, 1)}
    elif is_dataclass(part):
        part = vars(part)
    if not isinstance(part, dict):
        return {name: part}
    prefix = f"{name}_" if name and name != "bounds" else ""
    return {column: cell for key, each in part.items() for column, cell in _cells(prefix + key, each).items()}


def _marked(name: str, figure: Quantity) -> str:
    """So that no column mixes a figure of the earlier method with today's."""
    return f"earlier_method/{name}" if figure.earlier_method else name
