"""Studies side by side, with the settings in which they differ."""

from collections.abc import Mapping

from rich.console import Console

from gencallbacks._report import Quantity, Report, figures
from gencallbacks._show.markup import chart_section, document, section, table, tag
from gencallbacks._show.panels import Panel, Point
from gencallbacks._show.terminal import line, plain_table
from gencallbacks._show.text import interval, value_or_limit

_CHARTED = {
    "gap": "The observed gap",
    "bounds/contraction": "The contraction bound",
    "information": "Information about the training set",
    "eta": "eta",
}
_LISTED = (*_CHARTED, "train_loss", "heldout_loss", "model_gap", "bounds/loss_information", "transport/upper")


def show_comparison(reports: Mapping[str, Report]) -> None:
    console, grid = Console(highlight=False), plain_table("", *reports)
    for row in [*_differences(reports), [], *_figures(reports, spans=False)]:
        grid.add_row(*map(line, row))
    console.print(grid)
    for caution in _cautions(reports):
        console.print(line(f"Note: {caution}", "yellow"))


def comparison_page(reports: Mapping[str, Report]) -> str:
    reading = (
        "Bars are 95% intervals, for the pool of each study. Where they overlap widely, the studies do not differ."
    )
    found = []
    for key, title in _CHARTED.items():
        points = [Point(title, name, dict(figures(report))[key]) for name, report in reports.items()]
        unit = points[0].figure.unit or key
        found.append(
            Panel(key=key.replace("/", "_"), kind="rows", title=title, reading=reading, unit=unit, points=points)
        )
    curves = [Point(name, moment.epoch, moment.gap) for name, report in reports.items() for moment in report.curve]
    reading = "Each study's gap at its checkpoints, with its 95% band."
    found.append(
        Panel(key="curves", kind="curves", title="The gap over epochs", reading=reading, unit="loss", points=curves)
    )
    found = [panel for panel in found if any(point.figure.value is not None for point in panel.points)]
    body = [
        tag("h1", f"{len(reports)} studies side by side"),
        section("What differs", " ".join(_cautions(reports)), table(["", *reports], _differences(reports))),
        tag("div", *map(chart_section, found), kind="panels"),
        section("The figures", "With their 95% intervals.", table(["", *reports], _figures(reports, spans=True))),
    ]
    return document("Generalization studies", body, found)


def _differences(reports: Mapping[str, Report]) -> list[list[str]]:
    settings = [
        {**report.settings, "n": report.n, "runs": report.runs, "loss": report.loss} for report in reports.values()
    ]
    rows = [
        [key, *(str(each.get(key, "-")) for each in settings)] for key in dict.fromkeys(k for s in settings for k in s)
    ]
    # A difference in code or data has no readable setting, but shows in the fingerprint.
    for part in dict.fromkeys(
        part for report in reports.values() for part in report.fingerprint if part != "first step"
    ):
        rows.append([f"{part} (digest)", *(report.fingerprint.get(part, "-")[:6] for report in reports.values())])
    return [row for row in rows if len(set(row[1:])) > 1]


def _figures(reports: Mapping[str, Report], spans: bool) -> list[list[str]]:
    def cell(figure: Quantity) -> str:
        span = f" ({interval(figure)})" if spans and interval(figure) and figure.status != "noise" else ""
        return value_or_limit(figure) + span + ("" if figure.status in ("ok", "unavailable") else f" {figure.status}")

    named = [dict(figures(report)) for report in reports.values()]
    return [[key.removeprefix("bounds/"), *(cell(each[key]) for each in named)] for key in _LISTED]


def _cautions(reports: Mapping[str, Report]) -> list[str]:
    cautions = {
        "The studies measure different losses, so their figures are not on one scale.": lambda r: (
            r.loss,
            str(r.loss_range),
        ),
        "Information rises with `runs`, and the studies have different numbers of them.": lambda report: report.runs,
    }
    return [caution for caution, key in cautions.items() if len(set(map(key, reports.values()))) > 1]
