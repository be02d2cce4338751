"""The charts of a report. The page, matplotlib and W&B all get this same list."""

from collections import Counter
from collections.abc import Iterable

from gencallbacks._report import ON_CURVE, Bound, ModelReport, Quantity, Report, bound_keys
from gencallbacks._show.advice import data_panel, epoch_panel
from gencallbacks._show.labels import class_panel
from gencallbacks._show.panel import Panel, Point
from gencallbacks._show.rises import is_stitched
from gencallbacks._show.text import number

_BINS = 20


def panels(report: Report) -> list[Panel]:
    """The report's charts, without those that would be empty."""
    found = [] if report.model is None else _own_model(report.model, report.loss)
    if report.gap.value is not None:
        theory = [_bounds(report), *_curves(report), *_layers(report), _memorisation(report), _ladder(report)]
        found = [*decision_panels(report), *theory, *found]
    return _with_points(found)


def decision_panels(report: Report) -> list[Panel]:
    """The first charts, which back the verdict."""
    return _with_points(filter(None, [epoch_panel(report), data_panel(report), class_panel(report)]))


def _with_points(found: Iterable[Panel]) -> list[Panel]:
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
            title="How do the gap and the bounds grow?",
            reading=f"There is a gap at the latest where its band is above 0. Hollow points are not `ok`.{fewer}",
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
