"""The report on one screen, and the further figures for those who ask."""

import math
from collections.abc import Iterable
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gencallbacks._report import PAGE_FILE, Bound, Layer, ModelReport, Quantity, Report
from gencallbacks._show import earlier, own_model, privacy, theory
from gencallbacks._show.layers import Layers, falls, has_curve
from gencallbacks._show.panels import other_loss
from gencallbacks._show.text import in_full, interval_of_value, number, value_or_limit
from gencallbacks._show.theory import bracket, estimate
from gencallbacks._show.verdict import findings, headline, next_steps, notes
from gencallbacks._terminal import printable, unrecorded

_STYLES = {"ok": "green", "violated": "bold red", "unproven": "yellow", "saturated": "yellow"}
_LAYER_ROWS = 8
_WIDTH = 100
# Bounds that the first screen gives in its sentences, and not in its table.
_IN_WORDS = ("no_contraction", "transport_predictions")
# A name, its figure and a remark.
_Row = tuple[str, Quantity, str]


@unrecorded()
def show(report: Report, out: Path) -> None:
    """Print the verdict, and the formula beside the gap. `out` is the study's folder."""
    console, has_earlier = _console(stderr=False), bool(earlier.figures(report))
    report = earlier.without_earlier(report)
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
    _print(console, [*theory.formula(report), theory.ingredients(report)])
    if report.gap.value is not None:
        _print(console, [theory.on_the_bound(report), *_transport(report)[:1]])
    if has_earlier:
        _print(console, [f"{earlier.TITLE}: on the page, and with `report --details`."])
    _print(console, (f"Note: {note}" for note in notes(report)), "yellow")
    console.print(line(f"Full report: {out / PAGE_FILE}", "dim"), soft_wrap=True)


def show_details(report: Report) -> None:
    """Print what `show` leaves out: the other bounds, the layers, the audit's rates and the predictors."""
    of_earlier_method, report = earlier.figures(report), earlier.without_earlier(report)
    console, first = _console(stderr=False), [row[1] for row in _first_rows(report)]
    rows: list[_Row] = [(key, bound, other_loss(bound, report)) for key, bound in report.bounds.items()]
    own = own_model.figures(report.model) if report.model else []
    rows += [(f"your model's {name}", quantity, remark) for name, quantity, remark in own]
    if rows := [row for row in rows if row[1].value is not None and not any(row[1] is each for each in first)]:
        console.print(_figures(rows))
    _print(console, _measurements(report))
    if report.layers:
        console.print(_layers("layer", report.information, report.layers, _of_the_weights(report.layers)))
    _print(console, [theory.on_information(report), theory.when_the_gap_began(report)])
    if report.model is not None:
        _show_own_details(console, report.model)
    if of_earlier_method:
        console.print()
        console.print(line(f"{earlier.TITLE}. {earlier.CAUTION}", "bold"))
        _print(console, (f"earlier {name}: {_by_place(each)}" for name, each in of_earlier_method.items()))


def _show_own_details(console: Console, model: ModelReport) -> None:
    if has_curve(model.layers):
        console.print(_layers("your model's layer", model.information, model.layers, {}))
    if rates := privacy.rates(model.privacy):
        # Not in a table with statuses, whose "ok" would read as an all-clear.
        console.print(line("The share of training examples that the audit finds, by false-positive rate:"))
        for name, rate in rates.items():
            console.print(line(f"  {name}: {'no more than chance' if rate.is_noise else theory.estimate(rate)}"))
        _print(console, [f"{privacy.extent(model.privacy)} {privacy.NO_ALL_CLEAR}"])


def _by_place(quantities: dict[str, Quantity]) -> str:
    return "; ".join(f"{place}: {in_full(each)}" if place else in_full(each) for place, each in quantities.items())


@unrecorded()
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
    table.columns[0].no_wrap = True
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
        rows += [(name, each, "never below the gap") for name, each, _ in figures if name == "contraction"]
    if report.n:
        rows.append(
            ("observed gap", report.gap, _sides(report.train_loss.value, report.heldout_loss.value, "held out"))
        )
    if report.gap.value is not None:
        shown = {key: bound for key, bound in report.bounds.items() if key not in _IN_WORDS and _says_more(bound)}
        rows += [(key, bound, other_loss(bound, report) or "a bound on that gap") for key, bound in shown.items()]
    return rows


def _says_more(bound: Bound) -> bool:
    """Whether a bound is the paper's formula, or else is neither missing, nor vacuous, nor made from the gap itself."""
    says_little = bound.status in ("vacuous", "unavailable") or bound.restates_gap == "yes"
    return bound.role == "headline" or not (says_little or bound.role == "comparison")


def _sides(train: float | None, heldout: float | None, name: str) -> str:
    return "" if train is None or heldout is None else f"train {train:.3f}, {name} {heldout:.3f}"


def _transport(report: Report) -> list[str]:
    """The lines on the transport costs, the most telling first."""
    cost, found = report.transport, [theory.prediction_cost(report)]
    if cost.lower.value is not None or cost.upper.value is not None:
        found.append(f"transport cost of the weights, given the pool: {bracket(cost)}")
        found.append(f"the transport bounds' constants: K = {number(cost.K.value)}, R = {number(cost.R.value)}")
    if cost.predictions.twins.value is not None:
        found.append(f"the twins' largest change of a prediction: {estimate(cost.predictions.twins)}")
    return list(filter(None, found))


def _measurements(report: Report) -> list[str]:
    """The lines on what else went into the bounds, and on the predictors."""
    if report.gap.value is None:
        return []
    informations = {"weights": report.information} if has_curve(report.layers) else {}
    informations.update(outputs=report.information_in_outputs, loss=report.information_in_loss)
    found = [_information(where, each) for where, each in informations.items() if each.value is not None]
    found += _transport(report)[1:]
    if (critical := report.contraction.critical_eta.value) is not None:
        found.append(f"the formula would meet the gap at eta = {number(critical)}")
    predictors = [f"{key} {value_or_limit(each)}" for key, each in report.predictors.items() if each.value is not None]
    return [*found, *([f"predictors: {', '.join(predictors)}"] if predictors else [])]


def _information(where: str, quantity: Quantity) -> str:
    has_second = quantity.out_of_fold is not None and not quantity.is_noise
    second = f"; out of fold: {number(quantity.out_of_fold)}" if has_second else ""
    return f"information in the {where}, nats: {estimate(quantity)}{second}"


def _of_the_weights(layers: list[Layer]) -> dict[str, list[str]]:
    """The columns that only the runs' layers have."""
    columns = {"transport cost": [bracket(layer.transport) for layer in layers]}
    if any(layer.direct.value is not None for layer in layers):
        columns["direct, nats"] = [_with_status(layer.direct) for layer in layers]
    return columns


def _layers(title: str, information: Quantity, layers: Layers, further: dict[str, list[str]]) -> Table:
    """The table of layers. A deep model shows its last one and those at which the information falls most."""
    columns = {}
    if has_curve(layers):
        columns["nats left after it"] = [estimate(layer.information) for layer in layers]
        columns["eta"] = [value_or_limit(layer.eta) for layer in layers]
    columns.update(further)
    sizes = [*falls(information, layers)[:-1], math.inf]
    top = sorted(range(len(layers)), key=lambda index: -sizes[index])[:_LAYER_ROWS]
    table = plain_table(title if len(layers) == len(top) else f"{title} ({len(top)} of {len(layers)})", *columns)
    for index in sorted(top):
        table.add_row(line(layers[index].name), *(line(cells[index]) for cells in columns.values()))
    return table


def _with_status(quantity: Quantity) -> str:
    return "noise" if quantity.is_noise else f"{number(quantity.value)} {quantity.status}"
