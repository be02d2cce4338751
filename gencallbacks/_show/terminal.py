"""The report on one screen, and the further figures for those who ask."""

import math
import textwrap
from collections.abc import Iterable
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gencallbacks._report.parts import Layer, ModelReport
from gencallbacks._report.quantity import Bound, Quantity
from gencallbacks._report.report import PAGE_FILE, Report
from gencallbacks._report.selections import failed_checks
from gencallbacks._show import earlier, model_summary, privacy, theory
from gencallbacks._show.first_screen import BOUND, FAILED, FINDINGS, NOTE, Paragraph, paragraphs
from gencallbacks._show.layers import Layers, falls, has_curve
from gencallbacks._show.panels import other_loss
from gencallbacks._show.progress import say
from gencallbacks._show.text import (
    format_of,
    format_of_metric,
    in_full,
    interval_of_value,
    listed,
    number,
    percent,
    value_or_limit,
)
from gencallbacks._show.theory import bracket, estimate
from gencallbacks._show.verdict import headline, judged
from gencallbacks._terminal import is_verbose, printable, unrecorded

_STYLES = {"ok": "green", "violated": "bold red", "unproven": "yellow", "saturated": "yellow"}
_STYLES_OF_TOPICS = {FAILED: "bold red", FINDINGS: "bold", NOTE: "yellow"}
_LAYER_ROWS = 8
_LINES, _NARROWEST, _WIDEST, _INDENT = 25, 80, 100, 11
# What gives way, in this order, to keep the report on one screen. Notes go from the last, and one comes up twice.
_DISPENSABLE = (
    "Checks",
    "Classes",
    "More runs",
    NOTE,
    "Labels",
    "More data",
    "Epochs",
    NOTE,
    "Yours",
    "Privacy",
    BOUND,
)
# A name, its figure and a remark.
_Row = tuple[str, Quantity, str]


@unrecorded()
def show(report: Report, out: Path) -> None:
    """Print the answer in at most 25 lines. `out` is the study's folder."""
    if not is_verbose():
        return
    console = _console()
    kept, left_out = _on_one_screen(report, console.width)
    _print(console, [f"Generalization: {headline(report)}"], "bold")
    _print_paragraphs(console, report, kept)
    console.print(line(f"Full report{_with(left_out)}: {out / PAGE_FILE}", "dim"), soft_wrap=True)


def show_details(report: Report) -> None:
    """Print what `show` leaves out: all gaps and bounds, the layers, the audit's rates and the predictors."""
    console, of_earlier_method = _console(), earlier.figures(report)
    _print_paragraphs(console, report, _on_one_screen(report, console.width)[1])
    report = earlier.without_earlier(report)
    rows = [row for row in _rows(report) if row[1].value is not None]
    if rows:
        console.print(_figures(report, rows))
    _print(console, [*_missing_bounds(report), theory.ingredients(report), *_measurements(report)])
    if report.layers:
        console.print(_layers("layer", report.information, report.layers, _of_the_weights(report.layers)))
    _print(console, [theory.on_information(report), theory.when_the_gap_began(report)])
    if report.model is not None:
        _show_own_details(console, report.model)
    if of_earlier_method:
        console.print()
        console.print(line(f"{earlier.TITLE}. {earlier.CAUTION}", "bold"))
        _print(console, (f"earlier {name}: {_by_place(each)}" for name, each in of_earlier_method.items()))


def _on_one_screen(report: Report, width: int) -> tuple[list[Paragraph], list[Paragraph]]:
    """The paragraphs that fit, and the others."""
    whole, width = paragraphs(report), max(width, _NARROWEST)
    # A blank line comes first, and the page's path last.
    room = _LINES - 2 - len(textwrap.wrap(f"Generalization: {headline(report)}", width))
    notes = [each for each in whole if each.topic == NOTE]
    by_turn = iter([notes[:0:-1], notes[:1]])
    order = [
        each for topic in _DISPENSABLE for each in (next(by_turn) if topic == NOTE else whole) if each.topic == topic
    ]
    kept = list(whole)
    for paragraph in order:
        if sum(len(_wrapped(report, each, width)) for each in kept) > room:
            kept.remove(paragraph)
    return kept, [each for each in whole if each not in kept]


def _wrapped(report: Report, paragraph: Paragraph, width: int) -> list[str]:
    """A paragraph's lines, with its topic in a margin."""
    topic, text = paragraph.topic, printable(paragraph.text)
    if topic in (FAILED, FINDINGS):
        return textwrap.wrap(text, width, break_on_hyphens=False)
    margins = {"initial_indent": f"{topic}:".ljust(_INDENT), "subsequent_indent": " " * _INDENT}
    lines = textwrap.wrap(text, width, break_on_hyphens=False, **margins)  # type: ignore[arg-type]
    if topic == BOUND and not failed_checks(report):
        lines += textwrap.wrap(
            theory.formula(report), width, initial_indent=" " * _INDENT, subsequent_indent=" " * _INDENT
        )
    return lines


def _print_paragraphs(console: Console, report: Report, found: Iterable[Paragraph]) -> None:
    texts = []
    for paragraph in found:
        text = Text("\n".join(_wrapped(report, paragraph, console.width)), _STYLES_OF_TOPICS.get(paragraph.topic, ""))
        text.stylize("bold", 0, _INDENT)
        texts.append(text)
    if texts:
        console.print(Text("\n").join(texts))


def _with(left_out: list[Paragraph]) -> str:
    """What the page has beyond the screen."""
    notes = sum(each.topic == NOTE for each in left_out)
    topics = [each.topic.lower() for each in left_out if each.topic != NOTE]
    topics += [f"{notes} more note{'s' if notes > 1 else ''}"] if notes else []
    return f", which also covers {listed(topics)}" if topics else ""


def _show_own_details(console: Console, model: ModelReport) -> None:
    if has_curve(model.layers):
        console.print(_layers("your model's layer", model.information, model.layers, {}))
    rates = privacy.rates(model.privacy)
    if rates:
        # Not in a table with statuses, whose "ok" would read as an all-clear.
        console.print(line("The share of training examples that the audit finds, by false-positive rate:"))
        for name, rate in rates.items():
            console.print(line(f"  {name}: {'no more than chance' if rate.is_noise else estimate(rate, percent)}"))
        _print(console, [f"{privacy.extent(model.privacy)} {privacy.NO_ALL_CLEAR}"])


def _by_place(quantities: dict[str, Quantity]) -> str:
    return "; ".join(f"{place}: {in_full(each)}" if place else in_full(each) for place, each in quantities.items())


def show_own_model(report: Report, out: Path) -> None:
    """Say in one line how the user's model does, while the study that follows is still to come."""
    model = judged(report).model
    if model is not None and model.metric.value is not None:
        found = f"{model.against} {model.metric.title} is {format_of_metric(model.metric)(model.metric.value)}"
        say(f"Your model's {found}. The report so far: {out / PAGE_FILE}")


def _console() -> Console:
    console = Console(highlight=False)
    console.width = max(min(console.width, _WIDEST), 2 * _INDENT)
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


def _figures(report: Report, rows: Iterable[_Row]) -> Table:
    table = plain_table("", "value", "95% interval", "status", "")
    table.columns[0].no_wrap = True
    for name, quantity, remark in rows:
        show = format_of(quantity, report)
        cells = name, value_or_limit(quantity, show), interval_of_value(quantity, show)
        table.add_row(*map(line, cells), line(quantity.status, _STYLES.get(quantity.status, "dim")), line(remark))
    return table


def _rows(report: Report) -> list[_Row]:
    """The gaps and the bounds, of the runs and then of the user's model."""
    rows: list[_Row] = [("observed gap", report.gap, "")]
    rows += [(key, bound, _remark(bound, report)) for key, bound in report.bounds.items()]
    rows.append(("your model's gap", report.model_gap if report.model is None else report.model.gap, ""))
    own = model_summary.figures(report.model) if report.model else []
    return rows + [(f"your model's {name}", quantity, remark) for name, quantity, remark in own]


def _remark(bound: Bound, report: Report) -> str:
    is_under = bound.status == "ok" and (bound.value or 0) < (bound.gap or 0)
    return other_loss(bound, report) or ("under the gap, within its uncertainty" if is_under else "")


def _missing_bounds(report: Report) -> list[str]:
    """Why a study that has a gap lacks some bounds. Those with the same reason share a line."""
    by_reason: dict[str | None, list[str]] = {}
    for key, bound in report.bounds.items():
        if bound.value is None and not bound.earlier_method and report.gap.value is not None:
            by_reason.setdefault(bound.reason, []).append(key)
    return [f"There is no {' and no '.join(keys)}: {reason}" for reason, keys in by_reason.items()]


def _transport(report: Report) -> list[str]:
    """The lines on the transport costs, the most telling first."""
    cost, found = report.transport, [theory.prediction_cost(report)]
    if cost.lower.value is not None or cost.upper.value is not None:
        found.append(f"transport cost of the weights, given the pool: {bracket(cost)}")
        found.append(f"the transport bounds' constants: K = {number(cost.K.value)}, R = {number(cost.R.value)}")
    if cost.predictions.twins.value is not None:
        found.append(f"the twins' largest change of a prediction: {estimate(cost.predictions.twins, percent)}")
    return list(filter(None, found))


def _measurements(report: Report) -> list[str]:
    """The lines on what else went into the bounds, and on the predictors."""
    if report.gap.value is None:
        return []
    informations = {"weights": report.information} if has_curve(report.layers) else {}
    informations.update(outputs=report.information_in_outputs, loss=report.information_in_loss)
    found = [_information(where, each) for where, each in informations.items() if each.value is not None]
    found += _transport(report)
    critical = report.contraction.critical_eta.value
    if critical is not None:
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
