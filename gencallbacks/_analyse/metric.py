"""The metric that a model is judged by: which one that is, its figures, and what a constant guess achieves."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from gencallbacks._analyse import predicted
from gencallbacks._analyse.grids import Grids
from gencallbacks._analyse.learning_curve import LearningCurve
from gencallbacks._analyse.quantities import measured, unavailable
from gencallbacks._analyse.runs import Runs, clip
from gencallbacks._estimators.intervals import LEVEL, Estimate, mean_of_samples, share_of_draws
from gencallbacks._estimators.jackknife import Grid
from gencallbacks._estimators.performance import METRICS, MetricFunction, Predictions
from gencallbacks._metric_names import LOSS
from gencallbacks._plan import MIN_RUNS
from gencallbacks._report.loss_as_metric import with_loss_as_metric
from gencallbacks._report.parts import ModelReport
from gencallbacks._report.quantity import Metric, Quantity
from gencallbacks._report.report import Report
from gencallbacks._store.records import FunctionResults, ModelRecord

FOR_UNEVEN_CLASSES = "balanced_accuracy"
# The commonest class is then so many times as large as the others are on average: of two classes it has 80%.
_UNEVEN = 4
_NO_PREDICTIONS = "no predictions were stored for it. An earlier version stored the study, or they vary in shape."
_NOT_DEFINED = "it gives no number on these examples, as when one class has none."
_NOT_AT_HAND = "your function has not seen these predictions, or gave no number for them. Run the script again."
_OF_RUNS = "The mean over the runs, each on the examples that it held out. The interval counts examples and runs."
_OF_MODEL = "On your held-out data. The interval counts examples only."


def are_uneven(sizes: Sequence[int] | np.ndarray) -> bool:
    """Whether classes of these sizes are so uneven that always guessing the commonest has a low error.

    >>> are_uneven([94, 6]), are_uneven([70, 30]), are_uneven([10] * 100)
    (True, False, False)
    """
    *others, commonest = sorted(size for size in sizes if size) or [0]
    return bool(others) and bool(commonest >= _UNEVEN * np.mean(others))


def chosen_grids(runs: Runs, record: ModelRecord | None, results: FunctionResults, name: str = "") -> Grids | None:
    """The metric of this `name`, or else the user's, or one that suits uneven classes. None for the loss."""
    if results.metric and not name:
        return Grids.of_stored(results)
    name = name or runs.request.metric
    if not name and runs.request.classification:
        sample = predicted.any_predictions(runs, record)
        name = FOR_UNEVEN_CLASSES if sample is not None and are_uneven(np.bincount(sample.targets)) else ""
    return None if name in ("", LOSS) else Grids(METRICS[name])


def with_the_loss(report: Report, runs: Runs, record: ModelRecord | None, design_effect: float) -> Report:
    """The report as it is judged by its loss, with a constant guess beside that where the loss is a known one."""
    kind = _kind_of_loss(runs, record)
    report = replace(report, metric=Metric(name=kind.name, title=kind.title, perfect=0.0) if kind else Metric())
    sample = predicted.on_pool(runs, runs.runs[0]) if runs.enough else None
    if sample is not None:
        rows = np.flatnonzero(runs.labelled_rows)
        # With groups, the report's losses are means over those.
        weights = 1 / np.bincount(runs.group_of_row[rows])[runs.group_of_row[rows]]
        report = replace(report, constant_loss=_constant_loss(runs, kind, sample.take(rows), weights))
    if report.model is not None and record is not None and report.model.gap.heldout_loss is not None:
        sample = predicted.of_model(record, "heldout")
        constant = None if sample is None else _constant_loss(runs, kind, sample, np.ones(len(sample)))
        ends = _ends_of_heldout_loss(runs, record, design_effect)
        report = replace(report, model=replace(report.model, constant_loss=constant, metric=ends))
    return with_loss_as_metric(report)


def with_metric(
    report: Report,
    grids: Grids,
    runs: Runs,
    record: ModelRecord | None,
    moments: Mapping[int, Runs],
    by_size: LearningCurve,
    design_effect: float,
) -> Report:
    """The report as it is judged by a metric. `moments` are the runs at each epoch of its curve."""
    metric, reason = grids.metric, _why_missing(grids.metric, predicted.any_predictions(runs, record))
    whole = _of_runs(grids, runs, reason if runs.enough else report.gap.reason or "", with_gap=True)[0]
    whole = replace(whole, gain_from_data=_unitless(by_size.gain), predicted_gain=_unitless(by_size.predicted_gain))
    found = [_of_runs(grids, then, reason, with_gap=False) for then in moments.values()]
    curve = [
        replace(point, metric=replace(then, gain_from_epochs=_difference(grid, found[-1][1], len(found) - 1)))
        for point, (then, grid) in zip(report.curve[:-1], found, strict=False)
    ]
    curve += [replace(point, metric=found[-1][0]) for point in report.curve[-1:]]
    levels = {point.n: _from_loss(metric, point.heldout_loss) for point in by_size.points}
    sizes = [replace(point, metric=levels.get(point.n, unavailable(reason))) for point in report.learning_curve]
    model = report.model
    if model is not None and record is not None:
        model = replace(model, metric=_of_model(grids, runs, record, model, reason, design_effect))
    return replace(report, metric=whole, curve=curve, learning_curve=sizes, model=model)


def _of_runs(grids: Grids, runs: Runs, reason: str, with_gap: bool) -> tuple[Metric, Grid | None]:
    heldout = grids.on_pool(runs, runs.runs) if runs.enough else None
    if heldout is None or len(heldout.numbers) < MIN_RUNS:
        return _described(grids.metric, unavailable(reason)), None
    found = _figure(grids.metric, heldout, grids.on_pool(runs, runs.runs, trained=True, interval=with_gap), _OF_RUNS)
    return found if with_gap else replace(found, gap=Quantity()), heldout


def _of_model(
    grids: Grids, runs: Runs, record: ModelRecord, model: ModelReport, reason: str, design_effect: float
) -> Metric:
    # Whatever makes its gap meaningless, such as held-out examples that it was trained on, does so for the metric.
    heldout = None if model.gap.value is None else grids.of_model(record, "heldout", design_effect)
    if heldout is None:
        return _described(grids.metric, unavailable(model.gap.reason or reason))
    found = _figure(grids.metric, heldout, grids.of_model(record, "train", design_effect), _OF_MODEL)
    then, last = (grids.on_outside(runs, {0: x}, design_effect) for x in (record.midway_on_outside, record.on_outside))
    return replace(found, gain_from_epochs=_difference(then, last))


def _figure(metric: MetricFunction, heldout: Grid, train: Grid | None, note: str) -> Metric:
    def value_of(loss: float) -> float | None:
        return float(metric.from_loss(np.array(loss))) if math.isfinite(loss) else None

    return replace(
        _described(metric, _from_loss(metric, measured(heldout.estimate(), "", note))),
        train=None if train is None else value_of(train.mean),
        constant=value_of(heldout.constant),
        gap=_difference(heldout, train),
    )


def _described(metric: MetricFunction, figure: Quantity) -> Metric:
    return Metric(
        **{**vars(figure), "unit": metric.unit},
        name=metric.name,
        title=metric.title,
        is_loss=False,
        higher_is_better=metric.higher_is_better,
        perfect=metric.perfect,
    )


def _from_loss(metric: MetricFunction, loss: Quantity) -> Quantity:
    if loss.value is None:
        return _unitless(loss)
    value, *ends = metric.from_loss(np.array([loss.value, loss.low, loss.high])).tolist()
    return replace(loss, value=value, low=min(ends), high=max(ends), unit=metric.unit)


def _unitless(figure: Quantity) -> Quantity:
    return replace(figure, unit="")


def _difference(worse: Grid | None, better: Grid | None, tests: int = 1) -> Quantity:
    """By how much the first falls behind the second, as one of so many tests."""
    found = None if worse is None or better is None else worse.minus(better, LEVEL / tests)
    return unavailable("the metric is not known on both sides.") if found is None else measured(found, "")


def _why_missing(metric: MetricFunction, sample: Predictions | None) -> str:
    if sample is None:
        return _NO_PREDICTIONS
    return metric.why_not(sample) or (_NOT_AT_HAND if metric.compute is None else _NOT_DEFINED)


def _kind_of_loss(runs: Runs, record: ModelRecord | None) -> MetricFunction | None:
    """The mean squared or the mean absolute error, if that is what each example's loss turns out to be."""
    sample = predicted.any_predictions(runs, record)
    if sample is None or sample.classes or sample.values is None or runs.fixed_range is not None:
        return None
    if record is not None and predicted.of_model(record, "train") is not None:
        losses = record.shipped["train_loss"]
    else:
        losses = runs.runs[0].final.get("rows/loss", runs.runs[0].final["loss"]).ravel()[runs.labelled_rows]
    errors = np.abs(sample.values.astype(np.float64) - sample.targets)
    for name, power in (("mse", 2), ("mae", 1)):
        if np.allclose(losses, np.mean(errors**power, axis=1), rtol=1e-3, atol=1e-4 * np.abs(losses).mean()):
            return METRICS[name]
    return None


def _constant_loss(runs: Runs, kind: MetricFunction | None, sample: Predictions, weights: np.ndarray) -> float | None:
    """The weighted mean loss of the best constant guess. None if the loss is of no known `kind`."""
    if runs.request.classification:
        return float(1 - np.bincount(sample.targets, weights).max() / weights.sum())
    if kind is None:
        return None
    targets = sample.targets.astype(np.float64)
    if kind.name == "mse":
        losses = (targets - np.average(targets, axis=0, weights=weights)) ** 2
    else:
        losses = np.abs(targets - np.median(targets, axis=0))
    return float(np.average(losses.mean(axis=1), weights=weights))


def _ends_of_heldout_loss(runs: Runs, record: ModelRecord, design_effect: float) -> Metric:
    """A metric that has only the interval of the model's held-out loss."""
    losses = record.shipped.get("heldout_loss", record.heldout_loss)
    if losses is None or len(losses) < 2:
        return Metric()
    if runs.request.classification:
        found = share_of_draws(float(losses.mean()), len(losses) / design_effect)
        return Metric(low=found.low, high=found.high)
    mean, _, high = mean_of_samples(losses.astype(np.float64))
    margin = math.sqrt(design_effect) * (high - mean)
    found = Estimate(*clip(np.array([mean, mean - margin, mean + margin]), (min(losses.min(), 0), math.inf)).tolist())
    return Metric(low=found.low, high=found.high)
