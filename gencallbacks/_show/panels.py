"""The charts of a report. The page, matplotlib and W&B all get this same list."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from gencallbacks._report.parts import ModelReport
from gencallbacks._report.quantity import ON_CURVE, Bound, Quantity
from gencallbacks._report.report import Report
from gencallbacks._report.selections import bound_keys
from gencallbacks._show import privacy
from gencallbacks._show.advice import data_panel, epoch_panel
from gencallbacks._show.earlier import without_earlier
from gencallbacks._show.labels import class_panel
from gencallbacks._show.layers import eta_panel, has_curve, information_panel
from gencallbacks._show.names import bound_title
from gencallbacks._show.panel import Panel, Point
from gencallbacks._show.text import format_of_loss
from gencallbacks._show.verdict import judged

_BINS = 20


def panels(report: Report) -> list[Panel]:
    """The report's charts, without those that would be empty. None shows a figure of the earlier method."""
    return [*decision_panels(report), *audit_panels(report), *main_panels(report), *further_panels(report)]


def decision_panels(report: Report) -> list[Panel]:
    """The charts that back the verdict's advice."""
    if report.gap.value is None:
        return []
    report = judged(report)
    return _finished(report, filter(None, [epoch_panel(report), data_panel(report), class_panel(report)]))


def audit_panels(report: Report) -> list[Panel]:
    """The charts of the membership audit of the user's own model."""
    if report.model is None:
        return []
    return _finished(report, [privacy.rate_panel(report.model), privacy.level_panel(report.model)])


def main_panels(report: Report) -> list[Panel]:
    """The first of the theory's charts: the information that is left after each layer."""
    return _finished(report, map(information_panel, _runs_and_model(without_earlier(report))))


def further_panels(report: Report) -> list[Panel]:
    """The rest of the theory's charts."""
    report = without_earlier(report)
    found = list(map(eta_panel, _runs_and_model(report)))
    if report.gap.value is not None:
        found += [_bounds(report), *_curves(report), *_predictions(report), _transport(report)]
        found += [_memorisation(report), _ladder(report)]
    if report.model is not None:
        found.append(_own_bounds(report.model, report.loss))
    return _finished(report, found)


def _runs_and_model(report: Report) -> list[Report | ModelReport]:
    return [report] if report.model is None else [report, report.model]


def _finished(report: Report, found: Iterable[Panel]) -> list[Panel]:
    """The charts that have something to draw. Those of a classifier's loss are in percent."""
    drawn = [panel for panel in found if any(point.quantity.value is not None for point in panel.points)]
    return [
        replace(panel, percent=True) if report.classification and panel.unit == report.loss else panel
        for panel in drawn
    ]


def other_loss(bound: Bound, report: Report) -> str:
    """A remark for a bound that is about another loss than the report's, and so has another gap."""
    if bound.loss == report.loss or bound.gap is None:
        return ""
    name = bound.loss if bound.loss.endswith(("error", "loss", "loss_fn")) else f"{bound.loss} loss"
    return f"{name}, gap {format_of_loss(report)(bound.gap)}"


def _bounds(report: Report) -> Panel:
    shown = {key: bound for key, bound in report.bounds.items() if bound.value is not None}
    bounds = [Point("bound", bound_title(key), bound, other_loss(bound, report)) for key, bound in shown.items()]
    restating = ", ".join(bound_title(key) for key, bound in report.bounds.items() if bound.restates_gap == "yes")
    formula = " The contraction bound cannot fall below it." if "contraction" in shown else ""
    return Panel(
        key="bounds",
        kind="rows",
        title="How far are the bounds from the gap?",
        reading="A bound should lie right of the dashed line, the observed gap; the nearer, the tighter. Bars are 95% "
        "intervals, and a cross is what pure noise would give. Vacuous bounds are off the scale. "
        f"These follow the gap by construction: {restating}.{formula}",
        unit=report.loss,
        points=[Point("gap", "observed gap", report.gap), *bounds],
        mark=report.gap.value,
    )


def _own_bounds(model: ModelReport, loss: str) -> Panel:
    bounds = [Point("bound", bound_title(key), bound) for key, bound in model.bounds.items() if bound.value is not None]
    return Panel(
        key="model_bounds",
        kind="rows",
        title="How far does eta bring the formula down for your own model?",
        reading="The paper's formula at your full training size, with your model's eta and with eta = 1. It cannot "
        "fall below the dashed line, the gap, so that it holds is no evidence. Bars are 95% intervals.",
        unit=loss,
        points=[Point("gap", "your model's gap", model.gap), *bounds] if bounds else [],
        mark=model.gap.value,
    )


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
    bounds = [point for key in keys for point in over_epochs(bound_title(key), (at.bounds.get(key) for at in curve))]
    layered = has_curve(report.layers)
    by_layer = [
        (f"after {layer.name}", [at.layer_information[i] for at in curve]) for i, layer in enumerate(report.layers)
    ]
    return [
        Panel(
            key="bounds_by_epoch",
            kind="curves",
            title="How do the gap and the bounds grow?",
            reading=f"There is a gap at the latest where its band is above 0. Hollow points are in doubt.{fewer}",
            unit=report.loss,
            points=[*over_epochs("observed gap", (at.gap for at in curve)), *bounds],
        ),
        Panel(
            key="information_by_epoch",
            kind="curves",
            title="How much does it know about its training set?",
            reading="All are lower estimates. That in the loss sets a pair's two examples against each other, so it "
            f"can be above the others. Hollow points are noise, and crosses are the null.{fewer}",
            unit="nats",
            points=[
                *over_epochs("in the weights", (at.information if layered else None for at in curve)),
                *over_epochs("in the outputs", (at.information_in_outputs for at in curve)),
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
            title="How much is left after each layer, epoch by epoch?",
            reading=f"Darker cells are more information. Grey means not detectable, which need not be nothing.{fewer}",
            unit="nats",
            points=[point for name, quantities in by_layer for point in over_epochs(name, quantities)],
        ),
    ]


def _predictions(report: Report) -> list[Panel]:
    """The chart of the transport cost in function space, which only classifiers have."""
    bound, cost = report.bounds.get("transport_predictions"), report.transport.predictions
    if bound is None or bound.value is None:
        return []
    ends = {"lower estimate": cost.lower, "plug-in estimate": cost.plug_in, "twins": cost.twins}
    twins = "" if cost.twins.value is None else " Twins give the paper's own bound, from the most changed example."
    panel = Panel(
        key="transport_predictions",
        kind="rows",
        title="How far does one example move the predictions?",
        reading="The transport cost between an example's predicted probabilities with it and without it lies between "
        "the lower and the plug-in estimate. It reads no label, and bounds the gap of the soft error (1 minus the "
        f"probability of the true class), which is the dashed line.{twins}",
        unit="total variation",
        percent=True,
        points=[
            Point("gap", f"{bound.loss}'s gap", Quantity(value=bound.gap, status="ok")),
            *(Point("cost", name, end) for name, end in ends.items() if end.value is not None),
        ],
        mark=bound.gap,
    )
    return [panel]


def _transport(report: Report) -> Panel:
    brackets = [("whole network", report.transport), *((layer.name, layer.transport) for layer in report.layers)]
    return Panel(
        key="transport",
        kind="rows",
        title="Where does one example move the weights?",
        reading="The transport cost given the pool lies between a row's lower and upper point. A lower end that is "
        "noise is hollow or missing. The scale is logarithmic.",
        unit="distance between weights",
        points=[Point(end, name, getattr(each, end)) for name, each in brackets for end in ("lower", "upper")],
        log=True,
    )


def _memorisation(report: Report) -> Panel:
    values = [value for (value,) in report.examples.tuples(["memorisation"]) if value is not None]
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
        percent=report.classification,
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
        points=[
            Point("metric", name.replace("_", " "), rung)
            for name, rung in report.ladder.items()
            if rung.value is not None
        ],
        mark=report.ladder["gap"].value if report.ladder else None,
    )
