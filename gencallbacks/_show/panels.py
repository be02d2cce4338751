"""What the charts show, whoever draws them: the page, matplotlib and W&B all get these same rows."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from gencallbacks._report import ON_CURVE, Bound, ModelReport, Quantity, Report, bound_keys
from gencallbacks._show.rises import is_stitched
from gencallbacks._show.text import interval, number, value_or_limit

_LABEL_LENGTH = 26
_BINS = 20


@dataclass(frozen=True)
class Point:
    """One quantity in a chart. `x` is a number, such as an epoch, or in a chart of rows the name of its row."""

    series: str
    x: float | str
    quantity: Quantity
    remark: str = ""

    @property
    def summary(self) -> str:
        """Its numbers and status in one line, for a tooltip."""
        quantity = self.quantity
        value = value_or_limit(quantity) if quantity.is_upper_limit else number(quantity.value)
        null = "" if quantity.null is None else f"null {number(quantity.null)}"
        return ", ".join(filter(None, [value, interval(quantity), null, quantity.status, self.remark]))


@dataclass(frozen=True, kw_only=True)
class Panel:
    """One chart, described without reference to any plotting library.

    Attributes:
        key: Its name in files and loggers.
        kind: "rows" has a row per x, "curves" a line per series, "map" a cell per series and x, "bars" a bar per x.
        title: The question that it answers.
        reading: How to read it.
        unit: The title of the value axis.
        points: What it shows.
        x_title: The title of the other axis.
        log: Whether the value axis is logarithmic.
        log_x: Whether the other axis is.
        mark: A value at which to draw a dashed line.
        mark_x: In a chart of curves, a place on the other axis at which to draw one, and its label.
    """

    key: str
    kind: Literal["rows", "curves", "map", "bars"]
    title: str
    reading: str
    unit: str
    points: list[Point]
    x_title: str = "epoch"
    log: bool = False
    log_x: bool = False
    mark: float | None = None
    mark_x: tuple[float, str] | None = None

    @property
    def series(self) -> dict[str, list[Point]]:
        """The points of each series."""
        names = dict.fromkeys(point.series for point in self.points)
        return {name: [point for point in self.points if point.series == name] for name in names}

    @property
    def value_range(self) -> tuple[float, float] | None:
        """The ends of the value axis, if vacuous bounds would otherwise flatten the rest."""
        quantities = [point.quantity for point in self.points]
        useful = [each.high or each.shown_value or 0 for each in quantities if each.status != "vacuous"]
        if len(useful) == len(quantities):
            return None
        end = 1.25 * max(useful, default=0) or 1.0
        return min(-0.03 * end, *(each.low or 0 for each in quantities)), end

    @property
    def shares_rows(self) -> bool:
        """Whether a row has points of several series, which then need a legend."""
        return len(self.points) > len(self.rows)

    def fits(self, value: float | None) -> bool:
        """Whether a value has a place on the value axis."""
        return value is not None and (value > 0 or not self.log)

    def drawable(self, points: Iterable[Point]) -> list[Point]:
        return [point for point in points if self.fits(point.quantity.shown_value)]

    @property
    def rows(self) -> dict[float | str, str]:
        """Each row's label, with its status if that is one for the whole row and is not "ok"."""
        labels = {}
        for name in dict.fromkeys(point.x for point in self.points):
            (status, *others) = {point.quantity.status for point in self.points if point.x == name}
            labels[name] = short(str(name)) + ("" if others or status == "ok" else f" ({status})")
        return labels


def short(name: str) -> str:
    """A name, cut from the left to fit a label."""
    return name if len(name) <= _LABEL_LENGTH else f"\N{HORIZONTAL ELLIPSIS}{name[1 - _LABEL_LENGTH :]}"


def panels(report: Report) -> list[Panel]:
    """The report's charts, without those that would be empty."""
    found = [] if report.model is None else _own_model(report.model, report.loss)
    if report.gap.value is not None:
        found = [_bounds(report), *_curves(report), *_layers(report), _memorisation(report), _ladder(report), *found]
    return [panel for panel in found if any(point.quantity.value is not None for point in panel.points)]


def other_loss(bound: Bound, report: Report) -> str:
    """A remark for a bound that is about another loss than the report's, and so has another gap."""
    return f"{bound.loss} loss, gap {number(bound.gap)}" if bound.loss != report.loss and bound.gap is not None else ""


def _bounds(report: Report) -> Panel:
    shown = {key: bound for key, bound in report.bounds.items() if bound.value is not None}
    bounds = [Point("bound", key, bound, other_loss(bound, report)) for key, bound in shown.items()]
    restating = ", ".join(f"`{key}`" for key, bound in report.bounds.items() if bound.restates_gap == "yes")
    return Panel(
        key="bounds",
        kind="rows",
        title="How far are the bounds from the gap?",
        reading="A bound should lie right of the dashed line, the observed gap; the nearer, the tighter. Bars are 95% "
        "intervals, and a cross is what pure noise would give. Vacuous bounds are off the scale. "
        f"These follow the gap by construction: {restating}.",
        unit=report.loss,
        points=[Point("gap", "observed gap", report.gap), *bounds],
        mark=report.gap.value,
    )


def _own_model(model: ModelReport, loss: str) -> list[Panel]:
    bounds = [Point("bound", key, bound) for key, bound in model.bounds.items() if bound.value is not None]
    return [
        Panel(
            key="model_bounds",
            kind="rows",
            title="How far is the formula from your own model's gap?",
            reading="The paper's formula at your full training size, with your model's eta and with eta = 1. Left of "
            "the dashed line it is below the gap. Bars are 95% intervals.",
            unit=loss,
            points=[Point("gap", "your model's gap", model.gap), *bounds] if bounds else [],
            mark=model.gap.value,
        ),
        Panel(
            key="model_eta_by_layer",
            kind="rows",
            title="How far does each layer of your own model scramble neighbourhoods?",
            reading="At the dashed line, Euclidean neighbours tell as much about the input after a layer as before.",
            unit="eta",
            points=[Point("eta", layer.name, layer.eta) for layer in model.layers],
            mark=1,
        ),
    ]


def _curves(report: Report) -> list[Panel]:
    def over_epochs(series: str, quantities: Iterable[Quantity | None]) -> list[Point]:
        return [
            Point(series, at.epoch, quantity, f"{at.stopped} runs had stopped" if at.stopped else "")
            for at, quantity in zip(report.curve, quantities, strict=True)
            if quantity is not None and quantity.value is not None
        ]

    curve = report.curve
    fewer = f" Curves use {curve[0].pairs} of the {report.n} pairs." if curve and curve[0].pairs < report.n else ""
    keys = bound_keys(report, *ON_CURVE)
    bounds = [point for key in keys for point in over_epochs(key, (at.bounds.get(key) for at in curve))]
    by_layer = [(layer.name, [at.layer_information[i] for at in curve]) for i, layer in enumerate(report.layers)]
    return [
        Panel(
            key="bounds_by_epoch",
            kind="curves",
            title="Does it overfit, and since when?",
            reading=f"It does at the latest where the gap's band is above 0. Hollow points are not `ok`.{fewer}",
            unit=report.loss,
            points=[*over_epochs("observed gap", (at.gap for at in curve)), *bounds],
        ),
        Panel(
            key="information_by_epoch",
            kind="curves",
            title="How much does it know about its training set?",
            reading=f"Both are lower estimates. Hollow points are noise, and crosses are the null.{fewer}",
            unit="nats",
            points=[
                *over_epochs("in the weights", (at.information for at in curve)),
                *over_epochs("in the loss", (at.information_in_loss for at in curve)),
            ],
        ),
        Panel(
            key="transport_by_epoch",
            kind="curves",
            title="How far does one example move the weights?",
            reading="The transport cost given the pool lies between the lines; the lower may be noise. The scale is "
            "logarithmic.",
            unit="distance between weights",
            points=[
                *over_epochs("lower", (at.transport.lower for at in curve)),
                *over_epochs("upper", (at.transport.upper for at in curve)),
            ],
            log=True,
        ),
        Panel(
            key="information_by_layer_and_epoch",
            kind="map",
            title="Which layer learns it when?",
            reading=f"Darker cells hold more. Grey means not detectable, which need not be nothing.{fewer}",
            unit="nats",
            points=[point for name, quantities in by_layer for point in over_epochs(name, quantities)],
        ),
    ]


def _layers(report: Report) -> list[Panel]:
    brackets = [("whole network", report.transport), *((layer.name, layer.transport) for layer in report.layers)]
    stitched = report.layers if is_stitched(report.layers) else []
    return [
        Panel(
            key="cumulative_information_by_layer",
            kind="rows",
            title="Where does the training set enter?",
            reading="What each layer and all before it reveal about the training set, from the input at the top to the "
            "output. Each point is a lower estimate, so a step shows where more becomes detectable, and is no bound.",
            unit="nats",
            points=[Point("up to this layer", layer.name, layer.cumulative_information) for layer in stitched],
            mark=0,
        ),
        Panel(
            key="information_by_layer",
            kind="rows",
            title="What does each layer show alone?" if stitched else "In which layers?",
            reading="What each layer alone reveals about the training set, from the input at the top to the output. "
            '"noise" means not detectable, not that the layer memorises nothing.',
            unit="nats",
            points=[Point("information", layer.name, layer.information) for layer in report.layers],
            mark=0,
        ),
        Panel(
            key="eta_by_layer",
            kind="rows",
            title="How far does each layer scramble its input's neighbourhoods?",
            reading="At the dashed line, Euclidean neighbours tell as much about the input after the layer as before "
            "it. This is not the paper's eta: a layer that only rescales directions loses nothing, yet moves it.",
            unit="eta",
            points=[Point("eta", layer.name, layer.eta) for layer in report.layers],
            mark=1,
        ),
        Panel(
            key="transport",
            kind="rows",
            title="Where does one example move the weights?",
            reading="The transport cost given the pool lies between a row's lower and upper point. A lower end that is "
            "noise is hollow or missing. The scale is logarithmic.",
            unit="distance between weights",
            points=[Point(end, name, getattr(each, end)) for name, each in brackets for end in ("lower", "upper")],
            log=True,
        ),
    ]


def _memorisation(report: Report) -> Panel:
    values = [example.memorisation for example in report.examples if example.memorisation is not None]
    step = max(map(abs, values), default=0) / (_BINS // 2) or 1
    counts = Counter(round(value / step) for value in values)
    return Panel(
        key="memorisation",
        kind="bars",
        title="How much is each example memorised?",
        reading="Memorisation is an example's loss in runs without it minus that in runs with it. Each value rests on "
        "few runs, so chance spreads them even where all examples are alike. The scale is logarithmic.",
        unit="examples",
        x_title="memorisation",
        points=[Point("examples", b * step, Quantity(value=count, status="ok")) for b, count in sorted(counts.items())],
        log=True,
    )


def _ladder(report: Report) -> Panel:
    return Panel(
        key="ladder",
        kind="rows",
        title="What does each metric make of the same losses?",
        reading="Distances between an example's loss with it and without it. Each bounds the examples' mean gap, the "
        "dashed line. Crosses are what noise alone gives. Infinite ones are left out.",
        unit=report.loss,
        points=[Point("metric", name, rung) for name, rung in report.ladder.items() if rung.value is not None],
        mark=report.ladder["gap"].value if report.ladder else None,
    )
