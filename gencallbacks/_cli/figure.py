"""`gencallbacks figure`: the gap, the bounds and the information of stored studies, drawn for a paper."""

import argparse
import csv
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from gencallbacks._analyse.ranking import SEED
from gencallbacks._analyse.sweep import bound_column, points, row_of
from gencallbacks._comparison import report_at, study_at
from gencallbacks._errors import SetupError
from gencallbacks._report.parts import Example
from gencallbacks._report.report import Report
from gencallbacks._report.rows import Rows
from gencallbacks._report.selections import bound_keys
from gencallbacks._show.differences import MISSING, differences, telling_apart
from gencallbacks._show.names import bound_title
from gencallbacks._show.paper import axis_for, captioned, paper_panels, save_paper_figures, slices
from gencallbacks._show.progress import say
from gencallbacks._validation import local_path

_USUAL_BOUNDS = ("contraction", "no_contraction")
# Studies that differ only in these are pools of one point.
_NO_SETTINGS = ("initial weights", "runs")


def figure(arguments: argparse.Namespace) -> None:
    """Draw the studies against one axis, and write a table of all that is drawn."""
    out = local_path("--out", arguments.out)
    folders = {folder.resolve(): None for each in arguments.studies for folder in _studies_in(local_path("DIR", each))}
    reports = {str(folder): replace(report_at(folder), examples=Rows(Example, {})) for folder in folders}
    _check(reports)
    differing = {
        key: ["not set" if value == MISSING else value for value in values]
        for key, values in differences(reports).items()
        if key not in _NO_SETTINGS and not SEED.search(key)
    }
    chosen = None if arguments.x is None else _axis_named(arguments.x, list(differing))
    settings = telling_apart({**({chosen: differing[chosen]} if chosen in differing else {}), **differing})
    if not settings:
        raise SetupError("The studies differ in no setting, so there is no axis. Name at least two that do.")
    rows = [
        row_of({key: values[place] for key, values in settings.items()}, 0, folder, report)
        for place, (folder, report) in enumerate(reports.items())
    ]
    means, study = points(rows, list(settings)), next(iter(reports.values()))
    x = chosen or axis_for(means, next(iter(settings)))
    by_slice = slices(means, x, list(settings))
    if not by_slice:
        raise SetupError(
            f"No two studies differ in {x} alone. They differ in {', '.join(settings)}: give one as `--x`."
        )
    asked = None if arguments.bounds is None else arguments.bounds.split(",")
    files = save_paper_figures(paper_panels(by_slice, x, bounds_to_draw(list(reports.values()), asked), study), out)
    named = {x, *captioned(means, x, list(settings))}
    along = [key for key in differing if key not in named and not key.startswith("self.")]
    # One setting alone is what makes H or n differ.
    if len(along) > (x not in differing):
        say(f"These settings differ between the studies too, and the figures do not name them: {', '.join(along)}.")
    say(f"{len(files)} files are in {out}")


def bounds_to_draw(reports: Sequence[Report], asked: Sequence[str] | None = None) -> dict[str, str]:
    """The title of each bound by its column. By default the formula, with and without eta, and the user's own."""
    known = {key: bound for report in reports for key, bound in report.bounds.items()}
    usual = [*_USUAL_BOUNDS, *(key for report in reports for key in bound_keys(report, "own"))]
    found = {}
    for key in usual if asked is None else filter(None, map(str.strip, asked)):
        if key not in known:
            raise SetupError(f"The studies have no bound {key!r}. They have {', '.join(known)}.")
        # Such a bound is about another gap than the one that is drawn.
        other = "" if known[key].loss == reports[0].loss else f" ({known[key].loss})"
        found[bound_column(key)] = bound_title(key) + other
    return found


def _studies_in(folder: Path) -> list[Path]:
    """The present studies of a sweep, or the one study."""
    if not (folder / "studies.csv").is_file():
        return [study_at(folder)]
    with (folder / "studies.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    if not all(row.get("study") for row in rows):
        raise SetupError(
            f"{folder / 'studies.csv'} has lost its column `study`. Run the sweep again; it trains nothing."
        )
    return [folder / "studies" / row["study"] for row in rows]


def _check(reports: Mapping[str, Report]) -> None:
    for folder, report in reports.items():
        if report.gap.value is None:
            raise SetupError(f"The study in {folder} has no gap to draw: {report.gap.reason}")
    losses = {report.loss for report in reports.values()}
    if len(losses) > 1:
        raise SetupError(f"The studies measure different losses, {' and '.join(sorted(losses))}, which share no axis.")


def _axis_named(name: str, keys: list[str]) -> str:
    """H, n, or the setting with this name or this last word."""
    by_word = {key.rpartition(".")[2]: key for key in reversed(keys)}
    if name not in ("H", "n", *keys, *by_word):
        raise SetupError(
            f"`--x` must be H, n or a setting in which the studies differ ({', '.join(keys)}), not {name!r}."
        )
    return name if name in ("H", "n", *keys) else by_word[name]
