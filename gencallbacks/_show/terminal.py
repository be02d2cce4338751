"""The report on one screen."""

import math
from collections.abc import Callable
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gencallbacks._report import PAGE_FILE, Bound, Bracket, Layer, Quantity, Report, failed_checks
from gencallbacks._show import own_model
from gencallbacks._show.panels import other_loss
from gencallbacks._show.rises import is_stitched, steps
from gencallbacks._show.text import interval, interval_of_value, number, printable, value_or_limit
from gencallbacks._show.verdict import formula, headline, notes, verdict

_STYLES = {"ok": "green", "violated": "bold red", "unproven": "yellow", "saturated": "yellow"}
_LAYER_ROWS = 8
_WIDTH = 100


def show(report: Report, out: Path) -> None:
    """Print the report. `out` is the study's folder."""
    console = _console(stderr=False)
    console.print(line(f"Generalization: {headline(report)}", "bold"))
    console.print(_gaps_and_bounds(report, with_study=bool(report.n)))
    for text in [*(own_model.eta_by_layer(report.model) if report.model else []), *_measurements(report)]:
        console.print(line(text))
    if report.layers:
        console.print(_layers(report.layers))
    if sentences := verdict(report):
        console.print(line(" ".join(sentences), "bold"))
    for note in notes(report):
        console.print(line(f"Note: {note}", "yellow"))
    console.print(line(f"Full report: {out / PAGE_FILE}", "dim"), soft_wrap=True)


def show_own_model(report: Report, out: Path) -> None:
    """Print the part on the user's own model, on standard error, where the study's progress follows it."""
    if report.model is None or report.model.gap.value is None:
        return
    console = _console(stderr=True)
    console.print(_gaps_and_bounds(report, with_study=False))
    for text in own_model.eta_by_layer(report.model):
        console.print(line(text))
    console.print(line(" ".join([*failed_checks(report), *own_model.sentences(report)]), "bold"))
    console.print(line(f"The report so far: {out / PAGE_FILE}", "dim"), soft_wrap=True)


def _console(stderr: bool) -> Console:
    console = Console(highlight=False, stderr=stderr)
    console.width = min(console.width, _WIDTH)
    console.print()
    return console


def line(text: str, style: str = "") -> Text:
    """Text that is printed as it is, whatever markup or control characters it holds."""
    return Text(printable(text), style=style)


def plain_table(*headers: str) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), header_style="underline")
    for header in headers:
        table.add_column(line(header), overflow="fold")
    return table


def _gaps_and_bounds(report: Report, with_study: bool) -> Table:
    table = plain_table("", "value", "95% interval", "status", "")

    def row(name: str, quantity: Quantity, remark: str, style: str = "") -> None:
        span = interval_of_value(quantity)
        status = line(quantity.status, _STYLES.get(quantity.status, "dim"))
        table.add_row(line(name, style), line(value_or_limit(quantity), style), line(span), status, line(remark))

    if with_study:
        row("observed gap", report.gap, _sides(report.train_loss.value, report.heldout_loss.value, "held out"), "bold")
    for key, bound in report.bounds.items():
        if with_study and report.gap.value is not None and bound.role != "comparison" and not _says_little(bound):
            row(key, bound, other_loss(bound, report), "bold" if bound.role == "headline" else "")
    own = report.model_gap if report.model is None else report.model.gap
    if own.n is not None:
        against = "val." if own.against == "validation" else "test"
        row(f"your model, n={own.n}", own, _sides(own.train_loss, own.heldout_loss, against), "bold")
    for name, quantity, remark in own_model.figures(report.model) if report.model else ():
        row(f"  {name}", quantity, remark)
    return table


def _says_little(bound: Bound) -> bool:
    """Whether a bound has no row, but only a mention: it is missing or vacuous, or follows from the gap itself."""
    return bound.role != "headline" and (bound.status in ("vacuous", "unavailable") or bound.restates_gap == "yes")


def _sides(train: float | None, heldout: float | None, name: str) -> str:
    return "" if train is None or heldout is None else f"train {train:.3f}, {name} {heldout:.3f}"


def _measurements(report: Report) -> list[str]:
    """The lines between the two tables: the formula, what went into the bounds, and the predictors."""
    if report.gap.value is None:
        return []
    contraction, transport = report.contraction, report.transport
    eta = "not measurable, taken as 1" if contraction.eta.value is None else _estimate(contraction.eta)
    if contraction.safe_eta.value is not None:
        safe, critical = number(contraction.safe_eta.value), number(contraction.critical_eta.value)
        eta += f"; ok from {safe}, under the gap below {critical}"
    K, R = number(transport.K.value), number(transport.R.value)
    predictors = [f"{key} {value_or_limit(each)}" for key, each in report.predictors.items() if each.value is not None]
    listed = {
        key: bound for key, bound in report.bounds.items() if bound.role != "comparison" and bound.value is not None
    }
    others = [
        f"{key} {'vacuous' if b.status == 'vacuous' else value_or_limit(b)}"
        for key, b in listed.items()
        if _says_little(b)
    ]
    return [
        *formula(report),
        f"I(S_n;W) in nats: {_estimate(report.information)}; in the loss: {_estimate(report.information_in_loss)}",
        f"eta: {eta}",
        f"transport cost given the pool: {_bracket(transport)}; K = {K}, R = {R}",
        *([f"other bounds: {', '.join(others)}"] if others else []),
        *([f"predictors: {', '.join(predictors)}"] if predictors else []),
    ]


def _estimate(quantity: Quantity) -> str:
    if quantity.is_noise:
        return "not detectable"
    if quantity.value is None:
        return "-"
    return f"{number(quantity.value)} ({'saturated' if quantity.status == 'saturated' else interval(quantity)})"


def _bracket(bracket: Bracket) -> str:
    lower = "noise" if bracket.lower.is_noise else number(bracket.lower.value)
    upper = "unknown" if bracket.upper.value is None else number(bracket.upper.value)
    return f"{lower} to {upper}{' (noise)' * bracket.upper.is_noise}"


def _layers(layers: list[Layer]) -> Table:
    """The table of layers. A deep model shows only its most informative ones, in their own order."""
    stitched, top = is_stitched(layers), _most_informative(layers)
    columns: dict[str, Callable[[Layer], str]] = {}
    if stitched:
        columns["nats up to here"] = lambda layer: _estimate(layer.cumulative_information)
        columns["alone"] = lambda layer: "noise" if layer.information.is_noise else number(layer.information.value)
    else:
        columns["information, nats"] = lambda layer: _estimate(layer.information)
    columns["eta"] = lambda layer: number(layer.eta.value)
    columns["transport cost"] = lambda layer: _bracket(layer.transport)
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
