"""Studies side by side: which is best, by how much, and the settings in which they differ."""

from collections.abc import Mapping

from rich.console import Console
from rich.table import Table

from gencallbacks._report.quantity import ON_CURVE, Quantity, rare_outcomes
from gencallbacks._report.ranking import Ranking
from gencallbacks._report.report import Report
from gencallbacks._report.selections import bound_keys, quantities
from gencallbacks._show import earlier
from gencallbacks._show.differences import differences
from gencallbacks._show.markup import chart_section, document, section, table, tag
from gencallbacks._show.names import title_of
from gencallbacks._show.panel import Panel, Point, limit_if_noise
from gencallbacks._show.privacy import NO_ALL_CLEAR
from gencallbacks._show.ranking import caption, cells, columns, notes, verdict
from gencallbacks._show.terminal import line, plain_table
from gencallbacks._show.text import format_of, format_of_loss, format_of_metric, in_full

Rows = list[list[str]]
_SETTINGS_SHOWN = 8
_LETTERS = "A letter stands for code, for data, or for a value that Lightning does not log. Equal letters mean equal."
_AUDITS = ("model/privacy/weights", "model/privacy/outputs")


def show_comparison(
    console: Console, ranking: Ranking, reports: Mapping[str, Report], folders: Mapping[str, str]
) -> None:
    """Print the ranking. `reports` are in its order, and `folders` has those of the studies that go by another name."""
    header, *settings = _differences(reports)
    for failure in failures(reports):
        console.print(line(failure, "bold red"))
    console.print(line(verdict(ranking), "bold"), end="\n\n")
    console.print(_grid(_ranks(ranking, reports)))
    if ranking.ranked:
        console.print(line(caption(ranking), "dim"))
    shown = [header, *settings[:_SETTINGS_SHOWN], *_folder_row(reports, folders)]
    if len(shown) > 1:
        console.print()
        # Whichever of the studies and the settings are fewer go across.
        console.print(_grid(shown if len(header) <= max(len(shown), 4) else list(map(list, zip(*shown, strict=True)))))
    if settings[_SETTINGS_SHOWN:]:
        console.print(line(f"The page names all {len(settings)} settings that differ.", "dim"))
    for note in notes(ranking):
        console.print(line(f"Note: {note}", "yellow"))


def notebook_view(ranking: Ranking, reports: Mapping[str, Report]) -> str:
    """The same for a notebook, with no script and no style sheet."""
    (header, *ranks), (_, *settings) = _ranks(ranking, reports), _differences(reports)
    # Side by side, the many trials of a search would be too wide.
    by_study = list(zip(["study", *reports], *settings[:_SETTINGS_SHOWN], strict=True))
    parts = [
        *(tag("p", tag("b", each)) for each in [*failures(reports), verdict(ranking)]),
        table(header, ranks),
        tag("p", caption(ranking) if ranking.ranked else ""),
        *([table(by_study[0], by_study[1:])] if settings else []),
        *(tag("p", f"Note: {note}") for note in notes(ranking)),
    ]
    return tag("div", *parts, kind="tex2jax_ignore mathjax_ignore")


def comparison_page(ranking: Ranking, reports: Mapping[str, Report], folders: Mapping[str, str]) -> str:
    """The same as a page, with charts and each study's main figures."""
    found, differing = _panels(ranking, reports), [*_differences(reports), *_folder_row(reports, folders)]
    (header, *ranks), figures = _ranks(ranking, reports), table(["", *reports], _main_quantities(reports))
    reading = _LETTERS if differing[1:] else "No setting does."
    body = [
        tag("h1", f"{len(reports)} studies side by side"),
        *(tag("section", tag("p", each), kind="verdict failed") for each in failures(reports)),
        tag("section", *(tag("p", each) for each in [verdict(ranking), *notes(ranking)]), kind="verdict"),
        section("The ranking", caption(ranking) if ranking.ranked else "", table(header, ranks)),
        section("What differs", reading, table(["", *reports], differing[1:])),
        tag("div", *map(chart_section, found), kind="panels"),
        section("The figures", " ".join(["With their 95% intervals.", *_cautions(reports)]), figures),
    ]
    return document("Generalization studies", body, found)


def _grid(rows: Rows) -> Table:
    grid = plain_table(*rows[0])
    for row in rows[1:]:
        grid.add_row(*map(line, row))
    return grid


def _ranks(ranking: Ranking, reports: Mapping[str, Report]) -> Rows:
    """The header and a row per study, with the gap that goes with its metric and that of the user's own model."""
    gaps, own = zip(*(_gap_and_own(ranking, report) for report in reports.values()), strict=True)
    # The runs' gap is measured on the pool, and would not add up with their metric on other data.
    further = {"gap": () if ranking.basis == "outside" else gaps, "your model": () if ranking.basis == "model" else own}
    further = {title: values for title, values in further.items() if any(value is not None for value in values)}
    rows = [["study", *columns(ranking), *further]]
    for place, report, *values in zip(ranking.places, reports.values(), *further.values(), strict=True):
        show = format_of_loss(report) if ranking.metric.is_loss else format_of_metric(ranking.metric)
        rows.append([place.name, *cells(place, ranking), *map(show, values)])
    return rows


def _gap_and_own(ranking: Ranking, report: Report) -> tuple[float | None, float | None]:
    """In the ranking's metric, if the report has that: the gap of what is ranked, and how the user's model does."""
    model = report.model
    if ranking.metric.is_loss:
        own = report.model_gap if model is None else model.gap
        return (own if ranking.basis == "model" else report.gap).value, own.heldout_loss
    if report.metric.name != ranking.metric.name:
        return None, None
    ranked = model.metric if model is not None and ranking.basis == "model" else report.metric
    return ranked.gap.value, None if model is None else model.metric.value


def _differences(reports: Mapping[str, Report]) -> Rows:
    return [["what differs", *reports], *([key, *values] for key, values in differences(reports).items())]


def _folder_row(reports: Mapping[str, Report], folders: Mapping[str, str]) -> Rows:
    return [["folder", *(folders.get(name, name) for name in reports)]] if folders else []


def failures(reports: Mapping[str, Report]) -> list[str]:
    """For each check that failed, what it found in the first study, and the other studies that failed it."""
    failed: dict[str, dict[str, str]] = {}
    for name, report in reports.items():
        for check in (check for check in report.checks if check.passed is False):
            failed.setdefault(check.name, {})[name] = check.note
    found = []
    for kind, by_study in failed.items():
        first, *others = by_study
        also = f" The {kind} check also failed in {'; '.join(others)}." if others else ""
        found.append(f"{first}: {by_study[first]}{also}")
    return found


def _panels(ranking: Ranking, reports: Mapping[str, Report]) -> list[Panel]:
    title, metric = "How far each is behind the first", ranking.metric
    reading = "Bars are 95% intervals. One that crosses the dashed line is too close to call."
    points, in_percent = [Point(title, place.name, place.behind) for place in ranking.ranked], metric.unit == "share"
    found = [
        Panel(
            key="behind",
            kind="rows",
            title=title,
            reading=reading,
            unit=metric.title,
            points=points,
            mark=0.0,
            percent=in_percent,
        )
    ]
    reading, are_errors = (
        "At each study's checkpoints, with its 95% band.",
        all(x.classification for x in reports.values()),
    )
    for key, name, title in (("heldout_curves", "heldout_loss", "The held-out loss"), ("curves", "gap", "The gap")):
        points = [Point(study, at.epoch, getattr(at, name)) for study, each in reports.items() for at in each.curve]
        title += " over epochs"
        found.append(
            Panel(key=key, kind="curves", title=title, reading=reading, unit="loss", points=points, percent=are_errors)
        )
    reading = "Bars are 95% intervals, for each study's pool. Where they overlap widely, no difference is shown."
    for key, title in _charted(reports).items():
        found_by_study = _across(reports, key).items()
        points = [Point(title, name, limit_if_noise(each) if key == "eta" else each) for name, each in found_by_study]
        name, unit = key.replace("/", "_"), points[0].quantity.unit or key
        in_percent = are_errors and unit == "loss"
        found.append(
            Panel(key=name, kind="rows", title=title, reading=reading, unit=unit, points=points, percent=in_percent)
        )
    return [panel for panel in found if sum(point.quantity.value is not None for point in panel.points) > 1]


def _charted(reports: Mapping[str, Report]) -> dict[str, str]:
    """The titles of the quantities that get a chart, by key."""
    bounds = {f"bounds/{key}": f"The {key} bound" for each in reports.values() for key in bound_keys(each, "headline")}
    informations = {
        "information": "Information about the training set",
        "information_in_outputs": "Information in the outputs",
    }
    return {"gap": "The observed gap", **bounds, **informations, "eta": "eta"}


def _across(reports: Mapping[str, Report], key: str) -> dict[str, Quantity]:
    """One quantity of each study. It is unavailable in a report that lacks it, or has that of the earlier method."""
    return {name: dict(earlier.marked(quantities(report))).get(key, Quantity()) for name, report in reports.items()}


def _main_quantities(reports: Mapping[str, Report]) -> Rows:
    """A row for each main figure that some study has. Those of the earlier method have rows of their own."""
    bounds = [f"bounds/{key}" for report in reports.values() for key in bound_keys(report, *ON_CURVE, "own")]
    own = ["model_gap", "model/gap", "model/certificate", *_AUDITS]
    costs = ["bounds/transport_predictions", "transport/upper"]
    keys = dict.fromkeys(["metric", "heldout_loss", "train_loss", *_charted(reports), *own, *bounds, *costs])
    keys.update(dict.fromkeys([f"{earlier.KEY}/{key}" for key in keys]))
    rows = []
    for key in (key for key in keys if _is_measured(reports, key)):
        figures = zip(_across(reports, key).values(), reports.values(), strict=True)
        rows.append([title_of(key), *(in_full(figure, format_of(figure, report)) for figure, report in figures)])
    return rows


def _is_measured(reports: Mapping[str, Report], key: str) -> bool:
    return any(quantity.value is not None for quantity in _across(reports, key).values())


def _cautions(reports: Mapping[str, Report]) -> list[str]:
    """What limits a comparison of the studies' own figures."""
    cautions = []
    if len({(report.loss, str(report.loss_range_is_fixed and report.loss_range)) for report in reports.values()}) > 1:
        cautions.append("The studies measure or clip their losses differently, so these figures are not on one scale.")
    if len({report.runs for report in reports.values()}) > 1:
        cautions.append("Information rises with `runs`, and the studies have different numbers of them.")
    if any(earlier.figures(report) for report in reports.values()):
        cautions.append(f"{earlier.TITLE} have rows of their own. {earlier.CAUTION}")
    if any(_is_measured(reports, key) for key in _AUDITS):
        cautions.append(f"The privacy rows are the shares of training examples that an attack finds. {NO_ALL_CLEAR}")
    sizes = [report.runs for report in reports.values() if report.gap.value is not None]
    if sizes:
        cautions.append(rare_outcomes(min(sizes)))
    return cautions
