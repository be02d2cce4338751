"""A sweep's tables in the terminal, and its figures."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from gencallbacks._report import ON_CURVE, Quantity, Report, bound_keys
from gencallbacks._show.figures import save_figures
from gencallbacks._show.panel import Panel, Point
from gencallbacks._show.terminal import line, plain_table
from gencallbacks._show.text import number

Row = Mapping[str, Any]
_MOST_SLICES = 6


def show_sweep(out: Path, points: Sequence[Row], taus: Sequence[Row], keys: Sequence[str], study: Report) -> None:
    """Print the points and the correlations. `study` is any of the sweep's reports, and says which bounds to show."""
    columns = ["gap", "train_loss", "information", "eta", *bound_keys(study, "headline")]
    console, grid = Console(highlight=False), plain_table(*(key.rpartition(".")[2] for key in keys), *columns)
    for point in points:
        grid.add_row(*(line(str(point[key])) for key in keys), *(line(_cell(point, name)) for name in columns))
    console.print(line("Means over pools, +- the standard deviation between pools", "bold"), grid, sep="\n")
    if ranked := sorted((row for row in taus if row["tau"] is not None), key=lambda row: -row["tau"]):
        grid = plain_table("figure", "Kendall's tau with the gap", "p", "points", "restates the gap")
        for row in ranked:
            grid.add_row(row["figure"], f"{row['tau']:+.2f}", str(row["p"]), str(row["points"]), row["restates_gap"])
        console.print()
        console.print(grid)
    console.print(line(f"Tables and figures: {out}", "dim"), soft_wrap=True)


def save_sweep_figures(out: Path, points: Sequence[Row], keys: Sequence[str], study: Report) -> list[Path]:
    """Save figures of the bounds and of the information against each key, and return the files.

    There is a pair for each setting of the other keys under which the key varies. The bounds are those that `study`
    has on its curve, and those for comparison that are about the same loss and do not just restate the gap.
    """
    compared = [key for key in bound_keys(study, "comparison") if study.bounds[key].restates_gap != "yes"]
    compared = [key for key in compared if study.bounds[key].loss == study.loss]
    found, bounds = [], ["gap", "train_loss", *bound_keys(study, *ON_CURVE), *compared]
    for key in keys:
        slices: dict[tuple[str, ...], list[Row]] = {}
        for point in points:
            slices.setdefault(tuple(point[other] for other in keys if other != key), []).append(point)
        varied = [rows for rows in slices.values() if len(rows) > 1][:_MOST_SLICES]
        for count, rows in enumerate(varied, 1):
            name = re.sub(r"[^\w.-]", "_", key) + (f"-{count}" if len(varied) > 1 else "")
            found.append(sweep_panel(f"{name}-bounds", rows, key, bounds, "loss"))
            found.append(sweep_panel(f"{name}-information", rows, key, ("information", "information_in_loss"), "nats"))
    return save_figures([panel for panel in found if panel.points], out / "figures")


def sweep_panel(name: str, rows: Sequence[Row], key: str, series: Sequence[str], unit: str) -> Panel:
    """The columns in `series` against the column `key`. Bands are one standard deviation between pools."""
    try:
        placed: list[tuple[Any, Row]] = sorted(((float(row[key]), row) for row in rows), key=lambda pair: pair[0])
        wide = placed[0][0] > 0 and placed[-1][0] > 15 * placed[0][0]
    except ValueError:
        placed, wide = [(str(row[key]), row) for row in rows], False
    points = [
        Point(each, x, _mean_over_pools(row, each)) for each in series for x, row in placed if row.get(each) is not None
    ]
    return Panel(key=name, kind="curves", title=name, reading="", unit=unit, points=points, x_title=key, log_x=wide)


def _mean_over_pools(row: Row, name: str) -> Quantity:
    value, spread, statuses = row[name], row[f"{name}_sd"], row[f"{name}_status"].split("/")
    ends = {} if spread is None else {"low": value - spread, "high": value + spread}
    return Quantity(value=value, status=next((each for each in statuses if each != "ok"), "ok"), **ends)


def _cell(point: Row, name: str) -> str:
    spread, status = point[f"{name}_sd"], point[f"{name}_status"]
    if status in ("noise", "unavailable"):
        return status if status == "noise" else "-"
    text = number(point[name]) if spread is None else f"{number(point[name])} +-{spread:.2g}"
    return text if status == "ok" else f"{text} {status}"
