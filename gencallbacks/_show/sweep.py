"""A sweep's tables in the terminal, and its figures."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from gencallbacks._report.ranking import Ranking
from gencallbacks._report.report import Report
from gencallbacks._report.selections import bound_keys
from gencallbacks._show.differences import short_keys
from gencallbacks._show.paper import axis_for, paper_panels, save_paper_figures, slices
from gencallbacks._show.ranking import caption, cells, columns, notes, verdict
from gencallbacks._show.terminal import line, plain_table
from gencallbacks._show.text import Format, format_of_loss

Row = Mapping[str, Any]
_MOST_SLICES = 6
_MOST_TAUS = 5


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
    ranked = len(points) > 1
    if ranked:
        console.print(line(verdict(ranking), "bold"), end="\n\n")
    else:
        figures.insert(0, "heldout_loss")
    grid = plain_table("point", *(columns(ranking) if ranked else []), *figures)
    for place in ranking.places:
        means = [_cell(points[place.name], name, format_of_loss(study)) for name in figures]
        grid.add_row(*map(line, [place.name, *(cells(place, ranking) if ranked else []), *means]))
    reading = [*([caption(ranking)] if ranking.ranked else []), "+- is the standard deviation between pools."]
    console.print(grid, line(" ".join(reading), "dim"), sep="\n")
    if ranked:
        for note in notes(ranking):
            console.print(line(f"Note: {note}", "yellow"))
    telling = [row for row in taus if row["tau"] is not None and row["restates_gap"] != "yes"]
    if telling:
        grid = plain_table("figure", "Kendall's tau with the gap", "p", "points", "restates the gap")
        for row in sorted(telling, key=lambda row: -abs(row["tau"]))[:_MOST_TAUS]:
            grid.add_row(row["figure"], f"{row['tau']:+.2f}", str(row["p"]), str(row["points"]), row["restates_gap"])
        console.print()
        console.print(grid)
    console.print(line(f"Tables and figures: {out}", "dim"), soft_wrap=True)


def save_sweep_figures(
    out: Path, points: Sequence[Row], keys: Sequence[str], bounds: Mapping[str, str], study: Report
) -> list[Path]:
    """Save the figures against each key, for the first few settings of the other keys. See `paper_panels`."""
    found = []
    for x in dict.fromkeys(axis_for(points, key) for key in keys):
        found += paper_panels(dict(list(slices(points, x, keys).items())[:_MOST_SLICES]), x, bounds, study)
    return save_paper_figures(found, out / "figures")


def _cell(point: Row, name: str, show: Format) -> str:
    spread, status = point[f"{name}_sd"], point[f"{name}_status"]
    if status in ("noise", "unavailable"):
        return status if status == "noise" else "-"
    text = show(point[name]) if spread is None else f"{show(point[name])} +-{show(spread)}"
    return text if status == "ok" else f"{text} {status}"
