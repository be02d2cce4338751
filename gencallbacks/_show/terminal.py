"""The report on one screen, and the further figures for those who ask."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gencallbacks._report import PAGE_FILE, Bound, Layer, Quantity, Report
from gencallbacks._show import own_model, theory
from gencallbacks._show.panels import other_loss
from gencallbacks._show.rises import is_stitched, steps
from gencallbacks._show.text import interval_of_value, number, printable, value_or_limit
from gencallbacks._show.theory import bracket, estimate
from gencallbacks._show.verdict import findings, headline, next_steps, notes

_STYLES = {"ok": "green", "violated": "bold red", "unproven": "yellow", "saturated": "yellow"}
_LAYER_ROWS = 8
_WIDTH = 100
# A name, its figure and a remark.
_Row = tuple[str, Quantity, str]


def show(report: Report, out: Path) -> None:
    """Print the verdict, and the formula beside the gap. `out` is the study's folder."""
    console = _console(stderr=False)
    console.print(line(f"Generalization: {headline(report)}", "bold"))
    _print(console, [" ".join(findings(report))], "bold")
    if topics := next_steps(report):
        table = Table.grid(padding=(0, 1, 0, 0))
        for topic, text in topics.items():
            table.add_row(line(f"{topic}:", "bold"), line(text))
        table.columns[0].no_wrap = True
        console.print(table)
    console.print()
    console.print(_figures(_first_rows(report)))
    _print(console, [*theory.formula(report), theory.ingredients(report), *_transport(report)[:1]])
    _print(console, [theory.on_the_bound(report)])
    _print(console, (f"Note: {note}" for note in notes(report)), "yellow")
    console.print(line(f"Full report: {out / PAGE_FILE}", "dim"), soft_wrap=True)


def show_details(report: Report) -> None:
    """Print what `show` leaves out: the other bounds, the layers and the predictors."""
    console, first = _console(stderr=False), [row[1] for row in _first_rows(report)]
    rows: list[_Row] = [(key, bound, other_loss(bound, report)) for key, bound in report.bounds.items()]
    own = own_model.figures(report.model) if report.model else []
    rows += [(f"your model's {name}", quantity, remark) for name, quantity, remark in own]
    if rows := [row for row in rows if row[1].value is not None and not any(row[1] is each for each in first)]:
        console.print(_figures(rows))
    _print(console, [*(own_model.eta_by_layer(report.model) if report.model else []), *_measurements(report)])
    if report.layers:
        console.print(_layers(report.layers))
    _print(console, [theory.on_information(report), theory.when_the_gap_began(report)])


def show_own_model(report: Report, out: Path) -> None:
    """Print the findings on the user's own model, on standard error, where the study's progress follows them."""
    if report.model is None or report.model.gap.value is None:
        return
    console = _console(stderr=True)
    console.print(line(" ".join(findings(report)), "bold"))
    console.print(line(f"The report so far: {out / PAGE_FILE}", "dim"), soft_wrap=True)


def _console(stderr: bool) -> Console:
    console = Console(highlight=False, stderr=stderr)
    console.width = min(console.width, _WIDTH)
    console.print()
    return console


def _print(console: Console, texts: Iterable[str], style: str = "") -> None:
    for text in filter(None, texts):
        console.print(line(text, style))


def line(text: str, style: str = "") -> Text:
    """Text that is printed as it is, whatever markup or control characters it holds."""
    return Text(printable(text), style=style)


def plain_table(*headers: str) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), header_style="underline")
    for header in headers:
        table.add_column(line(header), overflow="fold")
    return table


def _figures(rows: Iterable[_Row]) -> Table:
    table = plain_table("", "value", "95% interval", "status", "")
    for name, quantity, remark in rows:
        status = line(quantity.status, _STYLES.get(quantity.status, "dim"))
        table.add_row(*map(line, (name, value_or_limit(quantity), interval_of_value(quantity))), status, line(remark))
    return table


def _first_rows(report: Report) -> list[_Row]:
    """The gaps, and the bounds that say something beyond them: those of the runs, or else of the user's model."""
    rows: list[_Row] = []
    own = report.model_gap if report.model is None else report.model.gap
    if own.n is not None:
        against = "val." if own.against == "validation" else "test"
        rows.append(("your model's gap", own, _sides(own.train_loss, own.heldout_loss, against)))
    if report.gap.value is None:
        figures = own_model.figures(report.model) if report.model else []
        rows += [(name, each, remark) for name, each, remark in figures if name == "contraction"]
    if report.n:
        rows.append(
            ("observed gap", report.gap, _sides(report.train_loss.value, report.heldout_loss.value, "held out"))
        )
    if report.gap.value is not None:
        shown = {key: bound for key, bound in report.bounds.items() if _says_more(bound)}
        rows += [(key, bound, other_loss(bound, report) or "a bound on that gap") for key, bound in shown.items()]
    return rows


def _says_more(bound: Bound) -> bool:
    """Whether a bound is the paper's formula, or else is neither missing, nor vacuous, nor made from the gap itself."""
    says_little = bound.status in ("vacuous", "unavailable") or bound.restates_gap == "yes"
    return bound.role == "headline" or not (says_little or bound.role == "comparison")


def _sides(train: float | None, heldout: float | None, name: str) -> str:
    return "" if train is None or heldout is None else f"train {train:.3f}, {name} {heldout:.3f}"


def _transport(report: Report) -> list[str]:
    if (cost := report.transport).lower.value is None and cost.upper.value is None:
        return []
    constants = f"K = {number(cost.K.value)}, R = {number(cost.R.value)}"
    return [f"transport cost given the pool: {bracket(cost)}", f"the transport bounds' constants: {constants}"]


def _measurements(report: Report) -> list[str]:
    """The lines on what else went into the bounds, and on the predictors."""
    if report.gap.value is None:
        return []
    found = [f"information in the loss, nats: {estimate(report.information_in_loss)}", *_transport(report)[1:]]
    if (contraction := report.contraction).safe_eta.value is not None:
        safe, critical = number(contraction.safe_eta.value), number(contraction.critical_eta.value)
        found.append(f"the formula is ok from eta = {safe}, and under the gap below {critical}")
    predictors = [f"{key} {value_or_limit(each)}" for key, each in report.predictors.items() if each.value is not None]
    return [*found, *([f"predictors: {', '.join(predictors)}"] if predictors else [])]


def _layers(layers: list[Layer]) -> Table:
    """The table of layers. A deep model shows only its most informative ones, in their own order."""
    stitched, top = is_stitched(layers), _most_informative(layers)
    columns: dict[str, Callable[[Layer], str]] = {}
    if stitched:
        columns["nats up to here"] = lambda layer: estimate(layer.cumulative_information)
        columns["alone"] = lambda layer: "noise" if layer.information.is_noise else number(layer.information.value)
    else:
        columns["information, nats"] = lambda layer: estimate(layer.information)
    columns["eta"] = lambda layer: number(layer.eta.value)
    columns["transport cost"] = lambda layer: bracket(layer.transport)
    if any(layer.direct.value is not None for layer in layers):
        columns["direct, nats"] = lambda layer: _with_status(layer.direct)
    table = plain_table("layer" if len(layers) == len(top) else f"top {len(top)} of {len(layers)} layers", *columns)
    for layer in (layers[index] for index in sorted(top)):
        table.add_row(line(layer.name), *(line(cell(layer)) for cell in columns.values()))
    return table


def _with_status(quantity: Quantity) -> str:
    return "noise" if quantity.is_noise else f"{number(quantity.value)} {quantity.status}"


def _most_informative(layers: list[Layer]) -> list[int]:
    """The indices of the layers that get a row: the last and those with the largest steps, or else the fullest."""
    sizes = [*steps(layers)[:-1], math.inf] if is_stitched(layers) else [x.information.value or 0 for x in layers]
    return sorted(range(len(layers)), key=lambda index: -sizes[index])[:_LAYER_ROWS]
