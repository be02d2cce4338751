"""Figures for a paper from many studies: the gap and bounds, and the information, against H, n or a setting."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gencallbacks._report.quantity import Quantity, Status
from gencallbacks._report.report import Report
from gencallbacks._show.differences import short_keys
from gencallbacks._show.figures import save_figures
from gencallbacks._show.names import title_of
from gencallbacks._show.panel import Panel, Point
from gencallbacks._show.tables import as_csv

Row = Mapping[str, Any]
DRAWN_FILE = "figures.csv"
_INFORMATIONS = ("information", "information_in_outputs", "information_in_loss")
_AXES = {"H": "number of layers, H", "n": "training examples, n"}


def axis_for(points: Sequence[Row], key: str) -> str:
    """H or n, if a setting changes that and nothing else does. Otherwise the setting."""
    return next((axis for axis in _AXES if _follows(points, axis, key) and _follows(points, key, axis)), key)


def captioned(points: Sequence[Row], x: str, keys: Sequence[str]) -> list[str]:
    """The settings that `x` does not fix. Each of their combinations gets figures of its own."""
    return [key for key in keys if not _follows(points, key, x)]


def slices(points: Sequence[Row], x: str, keys: Sequence[str]) -> dict[str, list[Row]]:
    """The sets of points that differ in `x` alone, by the other settings that they are for."""
    others = captioned(points, x, keys)
    names, found = short_keys(others), dict[str, list[Row]]()
    for point in points:
        found.setdefault(", ".join(f"{names[key]}={point[key]}" for key in others), []).append(point)
    return {caption: rows for caption, rows in found.items() if len({str(row[x]) for row in rows}) > 1}


def paper_panels(
    by_slice: Mapping[str, Sequence[Row]], x: str, bounds: Mapping[str, str], study: Report
) -> list[Panel]:
    """Three charts for each slice. `bounds` has the title of each column to draw, and `study` is any of the reports."""
    found = []
    for number, (caption, rows) in enumerate(by_slice.items(), 1):
        which = f"{number}-{caption[:80]}" if caption else ""
        name = re.sub(r"[^\w.=-]+", "_", "-".join(filter(None, [x, which])))
        informations = {column: title_of(column).removeprefix("information ") for column in _INFORMATIONS}
        charts = [
            replace(
                against(f"{name}-bounds", rows, x, {"gap": "observed gap", **bounds}, f"gap in the {study.loss}"),
                percent=study.classification,
            ),
            against(f"{name}-information", rows, x, informations, "information, nats"),
            _by_layer(f"{name}-layers", rows, x),
        ]
        found += [replace(chart, caption=caption) for chart in charts if chart.points]
    return found


def save_paper_figures(panels: Sequence[Panel], folder: Path) -> list[Path]:
    """Save each chart as PNG and PDF, and every number that they draw as a table. Returns the files."""
    rows = []
    for panel in panels:
        for point in panel.points:
            place = {"figure": panel.key, "settings": panel.caption, "series": point.series, "x_title": panel.x_title}
            numbers = {end: getattr(point.quantity, end) for end in ("value", "low", "high", "status")}
            rows.append({**place, "x": point.x, **numbers})
    if not rows:
        return []
    files = save_figures(panels, folder)
    (folder / DRAWN_FILE).write_bytes(as_csv(rows))
    return [*files, folder / DRAWN_FILE]


def against(name: str, rows: Sequence[Row], x: str, series: Mapping[str, str], unit: str) -> Panel:
    """Some columns, with their titles, against the column `x`."""
    try:
        placed: list[tuple[Any, Row]] = sorted(((float(row[x]), row) for row in rows), key=lambda pair: pair[0])
        wide = placed[0][0] > 0 and placed[-1][0] > 15 * placed[0][0]
    except (TypeError, ValueError):
        placed, wide = [(str(row[x]), row) for row in sorted(rows, key=lambda row: _number_or_last(row[x]))], False
    points = [
        Point(title, place, _quantity(row, column))
        for column, title in series.items()
        for place, row in placed
        if row.get(column) is not None
    ]
    return Panel(
        key=name, kind="curves", title=name, reading="", unit=unit, points=points, x_title=_title(x), log_x=wide
    )


def _number_or_last(value: object) -> float:
    try:
        return float(str(value))
    except ValueError:
        return math.inf


def _by_layer(name: str, rows: Sequence[Row], x: str) -> Panel:
    """A line for each point: the information in all weights, and what is left after each layer."""
    points = []
    for row in rows:
        columns = ["information", *(f"information_layer_{layer}" for layer in range(1, int(row["H"]) + 1))]
        if row["H"] and all(row.get(column) is not None for column in columns):
            series = f"{x.rpartition('.')[2]} = {row[x]}"
            points += [Point(series, layer, _quantity(row, column)) for layer, column in enumerate(columns)]
    unit, x_title = "information that is left, nats", "after layer (0 is all weights)"
    return Panel(key=name, kind="curves", title=name, reading="", unit=unit, points=points, x_title=x_title)


def _quantity(row: Row, name: str) -> Quantity:
    status: Status = next((each for each in row[f"{name}_status"].split("/") if each != "ok"), "ok")
    return Quantity(value=row[name], low=row.get(f"{name}_low"), high=row.get(f"{name}_high"), status=status)


def _title(x: str) -> str:
    return _AXES.get(x, x.rpartition(".")[2].replace("_", " "))


def _follows(points: Sequence[Row], column: str, other: str) -> bool:
    """Whether one column's value is fixed by another's."""
    return len({(str(point[other]), str(point[column])) for point in points}) == len(
        {str(point[other]) for point in points}
    )
