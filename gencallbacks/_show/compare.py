"""Studies side by side, with the settings in which they differ."""

from collections.abc import Mapping

from rich.console import Console

from gencallbacks._report import ON_CURVE, Quantity, Report, bound_keys, failed_checks, quantities, rare_outcomes
from gencallbacks._show.markup import chart_section, document, section, table, tag
from gencallbacks._show.panel import Panel, Point
from gencallbacks._show.terminal import line, plain_table
from gencallbacks._show.text import interval_of_value, value_or_limit


def show_comparison(reports: Mapping[str, Report]) -> None:
    console, grid = Console(highlight=False), plain_table("", *reports)
    for failure in _failures(reports):
        console.print(line(failure, "bold red"))
    for row in [*_differences(reports), [], *_main_quantities(reports, with_intervals=False)]:
        grid.add_row(*map(line, row))
    console.print(grid)
    for caution in _cautions(reports):
        console.print(line(f"Note: {caution}", "yellow"))


def comparison_page(reports: Mapping[str, Report]) -> str:
    reading = "Bars are 95% intervals, for each study's pool. Where they overlap widely, no difference is shown."
    found = []
    for key, title in _charted(reports).items():
        points = [Point(title, name, quantity) for name, quantity in _across(reports, key).items()]
        name, unit = key.replace("/", "_"), points[0].quantity.unit or key
        found.append(Panel(key=name, kind="rows", title=title, reading=reading, unit=unit, points=points))
    curves = [Point(name, point.epoch, point.gap) for name, report in reports.items() for point in report.curve]
    reading = "Each study's gap at its checkpoints, with its 95% band."
    title = "The gap over epochs"
    found.append(Panel(key="curves", kind="curves", title=title, reading=reading, unit="loss", points=curves))
    found = [panel for panel in found if any(point.quantity.value is not None for point in panel.points)]
    body = [
        tag("h1", f"{len(reports)} studies side by side"),
        *(tag("section", tag("p", each), kind="verdict failed") for each in _failures(reports)),
        section("What differs", " ".join(_cautions(reports)), table(["", *reports], _differences(reports))),
        tag("div", *map(chart_section, found), kind="panels"),
        section(
            "The figures",
            "With their 95% intervals.",
            table(["", *reports], _main_quantities(reports, with_intervals=True)),
        ),
    ]
    return document("Generalization studies", body, found)


def _failures(reports: Mapping[str, Report]) -> list[str]:
    return [f"{name}: {note}" for name, report in reports.items() for note in failed_checks(report)]


def _charted(reports: Mapping[str, Report]) -> dict[str, str]:
    """The titles of the quantities that get a chart, by key."""
    bounds = {f"bounds/{key}": f"The {key} bound" for each in reports.values() for key in bound_keys(each, "headline")}
    return {"gap": "The observed gap", **bounds, "information": "Information about the training set", "eta": "eta"}


def _across(reports: Mapping[str, Report], key: str) -> dict[str, Quantity]:
    """One quantity of each study. It is unavailable in a report from before it was added."""
    return {name: dict(quantities(report)).get(key, Quantity()) for name, report in reports.items()}


def _differences(reports: Mapping[str, Report]) -> list[list[str]]:
    """A row for each setting that is not the same in all studies."""
    settings = [{**each.settings, "n": each.n, "runs": each.runs, "loss": each.loss} for each in reports.values()]
    # A difference in code or data has no readable setting, but shows in the fingerprint.
    digests = [
        {f"{part} (digest)": digest[:6] for part, digest in each.fingerprint.items() if part != "first step"}
        for each in reports.values()
    ]
    rows = []
    for columns in (settings, digests):
        keys = dict.fromkeys(key for column in columns for key in column)
        rows += [[key, *(str(column.get(key, "-")) for column in columns)] for key in keys]
    return [row for row in rows if len(set(row[1:])) > 1]


def _main_quantities(reports: Mapping[str, Report], with_intervals: bool) -> list[list[str]]:
    def cell(quantity: Quantity) -> str:
        span = f" ({interval_of_value(quantity)})" if with_intervals and interval_of_value(quantity) else ""
        status = "" if quantity.status in ("ok", "unavailable") else f" {quantity.status}"
        return value_or_limit(quantity) + span + status

    bounds = [f"bounds/{key}" for report in reports.values() for key in bound_keys(report, *ON_CURVE)]
    keys = dict.fromkeys(
        [
            *_charted(reports),
            "train_loss",
            "heldout_loss",
            "model_gap",
            "model/gap",
            "model/certificate",
            *bounds,
            "transport/upper",
        ]
    )
    return [[key.removeprefix("bounds/"), *map(cell, _across(reports, key).values())] for key in keys]


def _cautions(reports: Mapping[str, Report]) -> list[str]:
    """What limits a comparison of the studies' numbers."""
    cautions = []
    if len({(report.loss, str(report.loss_range)) for report in reports.values()}) > 1:
        cautions.append("The studies measure different losses, so their figures are not on one scale.")
    if len({report.runs for report in reports.values()}) > 1:
        cautions.append("Information rises with `runs`, and the studies have different numbers of them.")
    if sizes := [report.runs for report in reports.values() if report.gap.value is not None]:
        cautions.append(rare_outcomes(min(sizes)))
    return cautions
