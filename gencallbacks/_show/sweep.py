"""A sweep's tables in the terminal, and its figures."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from gencallbacks._report import Quantity
from gencallbacks._show.figures import save_figures
from gencallbacks._show.panels import Panel, Point
from gencallbacks._show.terminal import line, plain_table
from gencallbacks._show.text import number

Row = Mapping[str, Any]
_COLUMNS = ("gap", "train_loss", "information", "eta", "contraction")
_BOUNDS = ("gap", "train_loss", "contraction", "no_contraction", "loss_information", "f_cmi")
_MOST_SLICES = 6


def show_sweep(out: Path, points: Sequence[Row], correlations: Sequence[Row], keys: Sequence[str]) -> None:
    console, grid = Console(highlight=False), plain_table(*(key.rpartition(".")[2] for key in keys), *_COLUMNS)
    for point in points:
        grid.add_row(*(line(str(point[key])) for key in keys), *(line(_cell(point, name)) for name in _COLUMNS))
    console.print(line("Means over pools, +- the standard deviation between pools", "bold"), grid, sep="\n")
    if ranked := sorted((row for row in correlations if row["tau"] is not None), key=lambda row: -row["tau"]):
        grid = plain_table("figure", "Kendall's tau with the gap", "p", "points", "restates the gap")
        for row in ranked:
            grid.add_row(row["figure"], f"{row['tau']:+.2f}", str(row["p"]), str(row["points"]), row["restates_gap"])
        console.print()
        console.print(grid)
    console.print(line(f"Tables and figures: {out}", "dim"), soft_wrap=True)


def save_sweep_figures(out: Path, points: Sequence[Row], keys: Sequence[str]) -> list[Path]:
    """For each key, and each setting of the other keys under which it varies: the bounds, and the information."""
    found = []
    for key in keys:
        slices: dict[tuple[str, ...], list[Row]] = {}
        for point in points:
            slices.setdefault(tuple(point[other] for other in keys if other != key), []).append(point)
        varied = [rows for rows in slices.values() if len(rows) > 1][:_MOST_SLICES]
        for count, rows in enumerate(varied, 1):
            name = re.sub(r"[^\w.-]", "_", key) + f"-{count}" * (len(varied) > 1)
            found.append(sweep_panel(f"{name}-bounds", rows, key, _BOUNDS, "loss"))
            found.append(sweep_panel(f"{name}-information", rows, key, ("information", "information_in_loss"), "nats"))
    return save_figures([panel for panel in found if panel.points], out / "figures")


def sweep_panel(name: str, rows: Sequence[Row], key: str, series: Sequence[str], unit: str) -> Panel:
    """Bands are one standard deviation between pools."""
    try:
        placed: list[tuple[Any, Row]] = sorted(((float(row[key]), row) for row in rows), key=lambda pair: pair[0])
        wide = placed[0][0] > 0 and placed[-1][0] > 15 * placed[0][0]
    except ValueError:
        placed, wide = [(str(row[key]), row) for row in rows], False
    points = [Point(each, x, _spread(row, each)) for each in series for x, row in placed if row.get(each) is not None]
    return Panel(key=name, kind="curves", title=name, reading="", unit=unit, points=points, x_title=key, log_x=wide)


def _spread(row: Row, name: str) -> Quantity:
    value, spread, statuses = row[name], row[f"{name}_sd"], row[f"{name}_status"].split("/")
    ends = {} if spread is None else {"low": value - spread, "high": value + spread}
    return Quantity(value=value, status=next((each for each in statuses if each != "ok"), "ok"), **ends)


def _cell(point: Row, name: str) -> str:
    spread, status = point[f"{name}_sd"], point[f"{name}_status"]
    if status in ("noise", "unavailable"):
        return status if status == "noise" else "-"
    return (
        number(point[name]) + ("" if spread is None else f" +-{spread:.2g}") + ("" if status == "ok" else f" {status}")
    )
