"""What the charts show, whoever draws them: the page, matplotlib and W&B all get these same rows."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from gencallbacks._report import Bound, Quantity, Report
from gencallbacks._show.text import interval, number, value_or_limit

_CURVE_BOUNDS = ("contraction", "no_contraction", "loss_information")
_LABEL_LENGTH = 26
_BINS = 20


@dataclass(frozen=True)
class Point:
    """`x` is an epoch or another number in a curve or a map, and otherwise the name of a row."""

    series: str
    x: float | str
    figure: Quantity
    remark: str = ""

    @property
    def shown(self) -> float | None:
        """A bound that is noise has only its upper limit."""
        return self.figure.high if self.is_limit else self.figure.value

    @property
    def is_limit(self) -> bool:
        return isinstance(self.figure, Bound) and self.figure.status == "noise"

    @property
    def summary(self) -> str:
        figure = self.figure
        value = value_or_limit(figure) if self.is_limit else number(figure.value)
        parts = [value, interval(figure), "" if figure.null is None else f"null {number(figure.null)}", figure.status]
        return ", ".join(filter(None, [*parts, self.remark]))


@dataclass(frozen=True, kw_only=True)
class Panel:
    """The kind "rows" has a line per name, "curves" one per series, and "map" a cell per series and x."""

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

    @property
    def series(self) -> dict[str, list[Point]]:
        return {
            name: [p for p in self.points if p.series == name] for name in dict.fromkeys(p.series for p in self.points)
        }

    @property
    def limit(self) -> float | None:
        """Where the value axis ends, if vacuous bounds would otherwise flatten the rest."""
        if not any(point.figure.status == "vacuous" for point in self.points):
            return None
        useful = [p.figure.high or p.shown or 0 for p in self.points if p.figure.status != "vacuous"]
        return 1.25 * max(useful, default=0) or 1.0

    @property
    def rows(self) -> dict[float | str, str]:
        """Each row's label, with its status if that is one for the whole row and is not "ok"."""
        labels = {}
        for name in dict.fromkeys(point.x for point in self.points):
            (status, *others) = {point.figure.status for point in self.points if point.x == name}
            labels[name] = short(str(name)) + ("" if others or status == "ok" else f" ({status})")
        return labels


def short(name: str) -> str:
    return name if len(name) <= _LABEL_LENGTH else f"\N{HORIZONTAL ELLIPSIS}{name[1 - _LABEL_LENGTH :]}"


def panels(report: Report) -> list[Panel]:
    """Those that have something to show."""
    if report.gap.value is None:
        return []
    found = [_bounds(report), *_curves(report), *_layers(report), _memorisation(report), _ladder(report)]
    return [panel for panel in found if any(point.figure.value is not None for point in panel.points)]


def _bounds(report: Report) -> Panel:
    remarks = {key: f"{b.loss} loss, gap {number(b.gap)}" * (b.loss != report.loss) for key, b in report.bounds.items()}
    bounds = [
        Point("bound", key, bound, remarks[key]) for key, bound in report.bounds.items() if bound.value is not None
    ]
    return Panel(
        key="bounds",
        kind="rows",
        title="How far are the bounds from the gap?",
        reading="A bound should lie right of the dashed line, the observed gap; the nearer, the tighter. Bars are 95% "
        "intervals, and a cross is what pure noise would give. Vacuous bounds are off the scale. "
        "`binary_js` and `transport_loss` only restate the gap.",
        unit=report.loss,
        points=[Point("gap", "observed gap", report.gap), *bounds],
        mark=report.gap.value,
    )


def _curves(report: Report) -> list[Panel]:
    def over_epochs(series: str, figures: Iterable[Quantity | None]) -> list[Point]:
        remarks = [f"{moment.stopped} runs had stopped" * bool(moment.stopped) for moment in report.curve]
        rows = zip(report.curve, figures, remarks, strict=True)
        return [
            Point(series, m.epoch, figure, remark) for m, figure, remark in rows if figure and figure.value is not None
        ]

    curve = report.curve
    fewer = f" Curves use {curve[0].pairs} of the {report.n} pairs." if curve and curve[0].pairs < report.n else ""
    bounds = [point for key in _CURVE_BOUNDS for point in over_epochs(key, (m.bounds.get(key) for m in curve))]
    by_layer = [(layer.name, [m.layer_information[i] for m in curve]) for i, layer in enumerate(report.layers)]
    return [
        Panel(
            key="bounds_by_epoch",
            kind="curves",
            title="Since when does it overfit?",
            reading=f"At the latest from where the gap's band leaves 0. Hollow points are not `ok`.{fewer}",
            unit=report.loss,
            points=[*over_epochs("observed gap", (m.gap for m in curve)), *bounds],
        ),
        Panel(
            key="information_by_epoch",
            kind="curves",
            title="How much does it know about its training set?",
            reading=f"Both are lower estimates. Hollow points are noise, and crosses are the null.{fewer}",
            unit="nats",
            points=[
                *over_epochs("in the weights", (m.information for m in curve)),
                *over_epochs("in the loss", (m.information_in_loss for m in curve)),
            ],
        ),
        Panel(
            key="transport_by_epoch",
            kind="curves",
            title="How far does one example move the weights?",
            reading="The transport cost lies between the lines; the lower may be noise. The scale is logarithmic.",
            unit="distance between weights",
            points=[
                *over_epochs("lower", (m.transport.lower for m in curve)),
                *over_epochs("upper", (m.transport.upper for m in curve)),
            ],
            log=True,
        ),
        Panel(
            key="information_by_layer_and_epoch",
            kind="map",
            title="Which layer learns it when?",
            reading=f"Darker cells hold more. Grey means not detectable, which need not be nothing.{fewer}",
            unit="nats",
            points=[point for name, figures in by_layer for point in over_epochs(name, figures)],
        ),
    ]


def _layers(report: Report) -> list[Panel]:
    brackets = [("whole network", report.transport), *((layer.name, layer.transport) for layer in report.layers)]
    return [
        Panel(
            key="information_by_layer",
            kind="rows",
            title="In which layers?",
            reading="What each layer alone reveals about the training set, from the input at the top to the output. "
            '"noise" means not detectable, not that the layer memorises nothing.',
            unit="nats",
            points=[Point("information", layer.name, layer.information) for layer in report.layers],
            mark=0,
        ),
        Panel(
            key="eta_by_layer",
            kind="rows",
            title="How much does each layer contract its input?",
            reading="eta is the share of information about the input that a layer hands on. At the dashed line it "
            "loses nothing; a value above it is estimation error.",
            unit="eta",
            points=[Point("eta", layer.name, layer.eta) for layer in report.layers],
            mark=1,
        ),
        Panel(
            key="transport",
            kind="rows",
            title="Where does one example move the weights?",
            reading="The transport cost lies between a row's lower and upper point. A lower end that is noise is "
            "hollow or missing. The scale is logarithmic.",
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
        points=[Point("metric", name, figure) for name, figure in report.ladder.items() if figure.value is not None],
        mark=report.ladder["gap"].value if report.ladder else None,
    )
