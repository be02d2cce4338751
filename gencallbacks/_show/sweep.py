"""A sweep's tables in the terminal, and its figures."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from gencallbacks._ranking import Ranking
from gencallbacks._report import ON_CURVE, Quantity, Report, bound_keys
from gencallbacks._show.differences import short_keys
from gencallbacks._show.figures import save_figures
from gencallbacks._show.panel import Panel, Point
from gencallbacks._show.ranking import caption, cells, columns, notes, verdict
from gencallbacks._show.terminal import line, plain_table
from gencallbacks._show.text import number

Row = Mapping[str, Any]
_MOST_SLICES = 6
_MOST_TAUS = 5
_INFORMATIONS = ("information", "information_in_outputs", "information_in_loss")


def point_name(point: Row, keys: Sequence[str]) -> str:
    """What a point of a sweep is called.

    >>> point_name({"model.lr": "0.1", "data.size": "20"}, ["model.lr", "data.size"])
    'lr=0.1, size=20'
    """
    return ", ".join(f"{short}={point[key]}" for key, short in short_keys(list(keys)).items()) or "the config"


def show_sweep(out: Path, ranking: Ranking, points: Mapping[str, Row], taus: Sequence[Row], study: Report) -> None:
    """Print the points by rank, and what goes most with the gap. `study` is any report, and names the bounds."""
    console, figures = Console(highlight=False), ["gap", *bound_keys(study, "headline")]
    failed = [name for name, point in points.items() if point["failed_checks"]]
    if failed:
        console.print(line(f"A check failed at {len(failed)} of {len(points)} points; see their reports.", "bold red"))
    if ranked := len(points) > 1:
        console.print(line(verdict(ranking), "bold"), end="\n\n")
    else:
        figures.insert(0, "heldout_loss")
    grid = plain_table("point", *(columns(ranking) if ranked else []), *figures)
    for place in ranking.places:
        means = [_cell(points[place.name], name) for name in figures]
        grid.add_row(*map(line, [place.name, *(cells(place, ranking) if ranked else []), *means]))
    reading = [*([caption(ranking)] if ranking.ranked else []), "+- is the standard deviation between pools."]
    console.print(grid, line(" ".join(reading), "dim"), sep="\n")
    for note in notes(ranking) if ranked else ():
        console.print(line(f"Note: {note}", "yellow"))
    telling = [row for row in taus if row["tau"] is not None and row["restates_gap"] != "yes"]
    if telling:
        grid = plain_table("figure", "Kendall's tau with the gap", "p", "points", "restates the gap")
        for row in sorted(telling, key=lambda row: -abs(row["tau"]))[:_MOST_TAUS]:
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
    compared = [key for key in compared if study.bounds[key].loss.removeprefix("clipped ") == study.loss]
    found, bounds = [], ["gap", "train_loss", *bound_keys(study, *ON_CURVE), *compared]
    for key in keys:
        slices: dict[tuple[str, ...], list[Row]] = {}
        for point in points:
            slices.setdefault(tuple(point[other] for other in keys if other != key), []).append(point)
        varied = [rows for rows in slices.values() if len(rows) > 1][:_MOST_SLICES]
        for count, rows in enumerate(varied, 1):
            name = re.sub(r"[^\w.-]", "_", key) + (f"-{count}" if len(varied) > 1 else "")
            found.append(sweep_panel(f"{name}-bounds", rows, key, bounds, "loss"))
            found.append(sweep_panel(f"{name}-information", rows, key, _INFORMATIONS, "nats"))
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
