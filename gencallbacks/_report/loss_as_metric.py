"""Fills a report's metrics from its losses, for a model that is judged by its error or its loss."""

from dataclasses import fields, replace

from gencallbacks._report.parts import ModelReport
from gencallbacks._report.quantity import Metric, Quantity
from gencallbacks._report.report import Report


def with_loss_as_metric(report: Report) -> Report:
    """The report with its loss in every `metric`. A name that the analysis has found for that loss is kept."""
    known = report.metric if report.metric.is_loss else Metric()
    kind = Metric(name=known.name, title=known.title, perfect=known.perfect)
    if report.classification:
        kind = Metric(name="error", title="error", unit="share", perfect=0.0)
    whole = replace(
        _filled(kind, report.heldout_loss),
        train=report.train_loss.value,
        constant=report.constant_loss,
        gap=report.gap,
        gain_from_data=report.gain_from_data,
        predicted_gain=report.predicted_gain,
    )
    curve = []
    for at in report.curve:
        then = replace(_filled(kind, at.heldout_loss), train=at.train_loss.value, gain_from_epochs=at.above_last)
        curve.append(replace(at, metric=replace(then, gap=at.gap)))
    sizes = [replace(point, metric=point.heldout_loss) for point in report.learning_curve]
    model = None if report.model is None else replace(report.model, metric=_of_model(kind, report.model))
    return replace(report, metric=whole, curve=curve, learning_curve=sizes, model=model)


def _of_model(kind: Metric, model: ModelReport) -> Metric:
    """Only the analysis has the examples' losses, so the interval is the one that it has left in the model's metric."""
    gap, ends = model.gap, model.metric if model.metric.is_loss else Metric()
    return replace(
        _filled(kind, replace(gap, value=gap.heldout_loss, low=ends.low, high=ends.high)),
        train=gap.train_loss,
        constant=model.constant_loss,
        gap=Quantity(**_as_quantity(gap)),
        gain_from_epochs=model.gain_from_epochs,
    )


def _filled(kind: Metric, quantity: Quantity) -> Metric:
    return replace(kind, **{**_as_quantity(quantity), "unit": kind.unit})


def _as_quantity(figure: Quantity) -> dict:
    return {each.name: getattr(figure, each.name) for each in fields(Quantity)}
