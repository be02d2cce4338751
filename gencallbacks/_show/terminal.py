"""The report on one screen."""

from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gencallbacks._report import PAGE_FILE, Bracket, Layer, Quantity, Report
from gencallbacks._show.text import interval, number, printable, value_or_limit
from gencallbacks._show.verdict import verdict

_STYLES = {"ok": "green", "violated": "bold red", "unproven": "yellow", "saturated": "yellow"}
_LAYER_ROWS = 8
_WIDTH = 100
_FOR_COMPARISON = ("f_cmi", "e_cmi", "variance", "binary_js")


def show(report: Report, out: Path) -> None:
    console = Console(highlight=False)
    console.width = min(console.width, _WIDTH)
    console.print()
    console.print(
        line(f"Generalization: {report.runs} runs on n = {report.n} examples each; loss: {report.loss}", "bold")
    )
    console.print(_figures(report))
    if report.gap.value is not None:
        for text in _ingredients(report):
            console.print(line(text))
        if report.layers:
            console.print(_layers(report.layers))
        console.print(line(" ".join(verdict(report)), "bold"))
    for note in notes(report):
        console.print(line(f"Note: {note}", "yellow"))
    console.print(line(f"Full report: {out / PAGE_FILE}", "dim"), soft_wrap=True)


def line(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style)


def plain_table(*headers: str) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), header_style="underline")
    for header in headers:
        table.add_column(line(header), overflow="fold")
    return table


def _figures(report: Report) -> Table:
    table = plain_table("", "value", "95% interval", "status", "")

    def row(name: str, quantity: Quantity, remark: str, style: str = "") -> None:
        span = "" if quantity.status == "noise" else interval(quantity)
        status = line(quantity.status, _STYLES.get(quantity.status, "dim"))
        table.add_row(line(name, style), line(value_or_limit(quantity), style), line(span), status, line(remark))

    row("observed gap", report.gap, _sides(report.train_loss.value, report.heldout_loss.value, "held out"), "bold")
    for key, bound in report.bounds.items():
        if report.gap.value is not None and key not in _FOR_COMPARISON:
            other = bound.loss != report.loss and bound.gap is not None
            row(
                key,
                bound,
                f"{bound.loss} loss, gap {number(bound.gap)}" if other else "",
                "bold" * (key == "contraction"),
            )
    own = report.model_gap
    if own.n is not None:
        against = "val." if own.against == "validation" else "test"
        row(f"your model, n={own.n}", own, _sides(own.train_loss, own.heldout_loss, against))
    return table


def _sides(train: float | None, heldout: float | None, name: str) -> str:
    return "" if train is None or heldout is None else f"train {train:.3f}, {name} {heldout:.3f}"


def _ingredients(report: Report) -> list[str]:
    contraction, transport = report.contraction, report.transport
    eta = "not measurable, taken as 1" if contraction.eta.value is None else _estimate(contraction.eta)
    if contraction.safe_eta.value is not None:
        safe, critical = number(contraction.safe_eta.value), number(contraction.critical_eta.value)
        eta += f"; proven from {safe}, under the gap below {critical}"
    K, R = number(transport.K.value), number(transport.R.value)
    return [
        "",
        *formula(report),
        f"I(S_n;W) in nats: {_estimate(report.information)}; in the loss: {_estimate(report.information_in_loss)}",
        f"eta: {eta}",
        f"transport cost of the weights: {_bracket(transport)}; K = {K}, R = {R}",
        "",
    ]


def formula(report: Report) -> list[str]:
    bound = report.bounds["contraction"]
    if not bound.inputs:
        return []
    H, eta, KR, nats, n = (bound.inputs[key] for key in ("H", "eta", "KR", "information", "n"))
    relation, result = "=", bound.value
    if bound.status == "noise":
        relation, result = "<=", bound.high
        nats, eta = report.information.high or nats, report.contraction.eta.high or eta
    filled = f"exp(-({H}/2) log(1/{number(eta)})) * sqrt({KR:.3g}^2 * {number(nats)} / (2*{n}))"
    return [
        "contraction = exp(-(H/2) log(1/eta)) * sqrt((K*R)^2 I(S_n;W) / (2n))",
        f"{relation:>13} {filled} = {number(result)}",
    ]


def _estimate(quantity: Quantity) -> str:
    if quantity.status == "noise":
        return "not detectable"
    if quantity.value is None:
        return "-"
    return f"{number(quantity.value)} ({'saturated' if quantity.status == 'saturated' else interval(quantity)})"


def _bracket(bracket: Bracket) -> str:
    lower = "noise" if bracket.lower.status == "noise" else number(bracket.lower.value)
    return f"{lower} to {'unknown' if bracket.upper.value is None else number(bracket.upper.value)}"


def _layers(layers: list[Layer]) -> Table:
    """A deep model shows its most informative layers, in their own order."""
    top = sorted(range(len(layers)), key=lambda index: -(layers[index].information.value or 0))[:_LAYER_ROWS]
    direct = any(layer.direct.value is not None for layer in layers)
    name = "layer" if len(layers) == len(top) else f"top {len(top)} of {len(layers)} layers"
    table = plain_table(name, "information, nats", "eta", "transport cost", *(["direct, nats"] if direct else []))
    for layer in (layers[index] for index in sorted(top)):
        cells = [layer.name, _estimate(layer.information), number(layer.eta.value), _bracket(layer.transport)]
        if direct:
            cells.append(
                "noise" if layer.direct.status == "noise" else f"{number(layer.direct.value)} {layer.direct.status}"
            )
        table.add_row(*map(line, cells))
    table.add_row()
    return table


def notes(report: Report) -> list[str]:
    found = list(report.notes)
    if report.clipped and report.loss_range is not None:
        low, high = map(number, report.loss_range)
        found.append(f"Losses are clipped to ({low}, {high}), which changed {report.clipped:.1%} of them.")
    if report.model_gap.value is None and report.model_gap.n is not None:
        found.append(f"Your own model has no gap: {report.model_gap.note.removeprefix('Missing: ')}")
    return found
