"""Evaluates the tables of analyses and bounds on a stored study, and assembles the report."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from gencallbacks._analyse.analyses import ANALYSES
from gencallbacks._analyse.bounds import BOUNDS, own_bounds
from gencallbacks._analyse.checks import make_checks
from gencallbacks._analyse.classes import classes
from gencallbacks._analyse.direct import direct
from gencallbacks._analyse.examples import examples
from gencallbacks._analyse.gap import above_last, model_gap
from gencallbacks._analyse.grids import Grids
from gencallbacks._analyse.inputs import DIRECT, Assumptions, Inputs
from gencallbacks._analyse.labels import wrong_labels
from gencallbacks._analyse.learning_curve import LearningCurve, learning_curve
from gencallbacks._analyse.metric import chosen_grids, with_metric, with_the_loss
from gencallbacks._analyse.model_report import model_report
from gencallbacks._analyse.more_runs import more_runs
from gencallbacks._analyse.other_bounds import ladder_of_metrics
from gencallbacks._analyse.outside import design_effect, overlaps
from gencallbacks._analyse.quantities import over_runs
from gencallbacks._analyse.runs import Runs, last_epoch
from gencallbacks._analyse.threads import run_all, threads_for
from gencallbacks._report.parts import Bracket, Check, Contraction, CurvePoint, Layer, PredictionCost, Transport
from gencallbacks._report.quantity import ON_CURVE, Bound, Quantity
from gencallbacks._report.report import Report
from gencallbacks._report.selections import failed_checks, has_failed
from gencallbacks._store.arrays import under
from gencallbacks._store.records import Manifest, ModelRecord
from gencallbacks._store.store import Store
from gencallbacks._validation import whole_number

_RUNS_END_ELSEWHERE = "The runs end where your training ends, so they and `model_gap` do not describe that checkpoint."
_GIVEN = "Given by you, so the interval is missing."


def analyse(
    store: Store, assumptions: Assumptions | None = None, *, first_runs: int | None = None, grids: Grids | None = None
) -> Report:
    """The report on whatever runs have finished. The same store always gives the same report.

    Args:
        store: The study.
        assumptions: Constants that the user vouches for.
        first_runs: Use only the runs up to this number, with their twins and repeats.
        grids: The user's own metric, while its function is at hand.
    """
    runs = Runs.read(store, None if first_runs is None else whole_number("first_runs", first_runs, 1))
    inputs, record = Inputs(runs, assumptions or Assumptions()), store.read_model()
    pictures, moments = store.read_pictures(), _moments(inputs, store.manifest) if runs.enough else {}
    checks, failed = make_checks(inputs, record)
    # The runs show how alike a group's losses are. Without them the worst is assumed.
    effect = design_effect(runs) if runs.enough or record is None else record.design_effect
    # No two parts draw from the same random stream, so their order makes no difference.
    parts: dict[object, Callable[[], Any]] = {
        "final": partial(_final_report, inputs, record, store, checks, effect),
        "model": lambda: None if record is None else model_report(record, runs, design_effect=effect, failed=failed),
        **{epoch: partial(_evaluate_analyses, then) for epoch, then in moments.items() if then is not inputs},
        "examples": partial(examples, runs, pictures) if runs.enough else list,
    }
    # The cascade's matrices are too small to gain from threads, and lose much if another process wants a core.
    with threadpool_limits(1, user_api="blas"):
        found = dict(zip(parts, run_all(list(parts.values()), threads_for(len(runs.runs) * runs.n)), strict=True))
    rises = above_last([then.runs for then in moments.values()])
    curve = [_curve_point(moments[epoch], epoch, rise) for epoch, rise in zip(moments, rises, strict=True)]
    report = replace(found["final"], model=found["model"], curve=curve, examples=found["examples"])
    report = with_the_loss(replace(report, path=store.path), runs, record, effect)
    grids = grids or chosen_grids(runs, record, store.read_functions(), inputs.assumptions.metric)
    if grids is not None:
        by_size = _learning_curve(runs, record, store, checks, grids)
        at_epochs = {epoch: then.runs for epoch, then in moments.items()}
        report = with_metric(report, grids, runs, record, at_epochs, by_size, effect)
    report = replace(report, more_runs=more_runs(report, runs, [then.runs for then in moments.values()]))
    return _with_failures(report)


def _final_report(
    inputs: Inputs, record: ModelRecord | None, store: Store, checks: list[Check], effect: float
) -> Report:
    """The report without the user's model, the curve and the examples. `effect` is the groups' design effect."""
    runs, request = inputs.runs, inputs.runs.request
    # The layers draw from the stream of the transport cost before the whole network does.
    layers = [_layer(inputs, index) for index in range(len(runs.layers))] if runs.enough else []
    results = _evaluate_analyses(inputs)
    by_size = _learning_curve(runs, record, store, checks)
    bounds = {key: entry.evaluate(inputs) for key, entry in BOUNDS.items() if entry.only_if(inputs)}
    diverged = Counter(job.kind for job in runs.diverged)
    return Report(
        n=runs.n,
        runs=len(runs.runs),
        diverged=diverged["run"],
        loss=request.loss,
        loss_range=None if runs.clip_range is None else list(runs.clip_range),
        clipped=runs.clipped_share if runs.enough else None,
        gap=results["gap"],
        train_loss=results["train_loss"],
        heldout_loss=results["heldout_loss"],
        model_gap=model_gap(record, runs.fixed_range, effect),
        information=results["information"],
        information_in_outputs=results["information_in_outputs"],
        information_in_loss=results["information_in_loss"],
        contraction=Contraction(results["eta"], results["critical_eta"]),
        transport=Transport(
            **_section(results, "transport/"), predictions=PredictionCost(**_section(results, "transport/predictions/"))
        ),
        layers=layers,
        bounds={**bounds, **own_bounds(inputs, store.read_functions())},
        replay=request.replay,
        notes=list(dict.fromkeys([*_notes(runs, store), *_model_notes(record, runs)])),
        classification=request.classification,
        finished=runs.finished,
        twins=len(runs.twins) + diverged["twin"],
        repeats=len(runs.repeats) + diverged["repeat"],
        match=None if not request.engine else "steps" if store.manifest.equal_steps else "epochs",
        loss_range_is_fixed=runs.fixed_range is not None,
        engine=request.engine,
        engine_note=request.engine_note,
        settings=request.named_settings,
        logged_settings=request.logged_settings,
        fingerprint=store.manifest.fingerprint if store.exists() else {},
        ladder=ladder_of_metrics(inputs) if runs.enough and runs.loss_range else {},
        predictors=_section(results, "predictors/"),
        unit=request.unit,
        checks=checks,
        wrong_labels=wrong_labels(runs, outside_failed=has_failed(checks, "outside")),
        classes=classes(runs) if runs.enough else [],
        learning_curve=by_size.points,
        gain_from_data=by_size.gain,
        predicted_gain=by_size.predicted_gain,
        planned_runs=request.runs,
        measured=_measured(runs),
    )


def _learning_curve(
    runs: Runs, record: ModelRecord | None, store: Store, checks: list[Check], grids: Grids | None = None
) -> LearningCurve:
    size, leaks = store.manifest.size if runs.enough else 0, has_failed(checks, "outside")
    return learning_curve(runs, record, size, leaks=leaks, overlaps=overlaps(runs, record, checks), grids=grids)


def _measured(runs: Runs) -> dict[str, Quantity]:
    """The means of the single numbers that the user's `measure` gave."""
    names = dict.fromkeys(name for run in runs.runs for name in under(run.final, "measured/")) if runs.enough else {}
    found = {name: runs.each(f"measured/{name}") for name in names}
    numbers = {name: [x.item() for x in each] for name, each in found.items() if all(x.size == 1 for x in each)}
    return {
        name: over_runs(values, "", "The mean over the runs, from your `measure`.") for name, values in numbers.items()
    }


def _with_failures(report: Report) -> Report:
    """The report with each failed check first among its notes, and with no gap or bound "ok" if "outside" is one."""
    report = replace(report, notes=[*failed_checks(report), *report.notes])
    if not has_failed(report.checks, "outside"):
        return report

    def doubted(bounds: dict[str, Bound]) -> dict[str, Bound]:
        note = "The outside check failed, so it does not bound the gap on new data. See `checks`."
        return {key: replace(b, status="unproven", note=note) if b.status == "ok" else b for key, b in bounds.items()}

    curve = [replace(point, bounds=doubted(point.bounds)) for point in report.curve]
    note = "The outside check failed, so this is about the pool alone, and not about new data. See `checks`."
    gap, heldout = (replace(each, status="unproven", note=note) for each in (report.gap, report.heldout_loss))
    metric = report.metric if report.metric.value is None else replace(report.metric, status="unproven", note=note)
    return replace(report, gap=gap, heldout_loss=heldout, metric=metric, bounds=doubted(report.bounds), curve=curve)


def _evaluate_analyses(inputs: Inputs) -> dict[str, Quantity]:
    """Fill `inputs.results` from the table, and return it. A constant that the user gave replaces the measured one."""
    results, given = inputs.results, {"transport/K": inputs.given_K, "transport/R": inputs.assumptions.R}
    for key, entry in ANALYSES.items():
        if inputs.runs.epoch is None or entry.on_curve:
            results[key] = entry.evaluate(inputs)
            if given.get(key) is not None and inputs.runs.enough:
                results[key] = Quantity(value=given[key], unit=results[key].unit, status="ok", note=_GIVEN)
    return results


def _section(results: dict[str, Quantity], prefix: str) -> dict[str, Quantity]:
    """The results right under a prefix, by the rest of their keys."""
    inside = {key.removeprefix(prefix): result for key, result in results.items() if key.startswith(prefix)}
    return {key: result for key, result in inside.items() if "/" not in key}


def _layer(inputs: Inputs, index: int) -> Layer:
    runs, name = inputs.runs, inputs.runs.layers[index]
    distances = [trajectory[-1, 1] for trajectory in runs.each(f"trajectory/{name}")]
    return Layer(
        name=name,
        information=inputs.chain.left[index],
        direct=direct(runs, name, inputs.stream(DIRECT)),
        eta=inputs.chain.etas[index],
        transport=Bracket(*(ANALYSES[f"transport/{end}"].evaluate(inputs, layer=index) for end in ("lower", "upper"))),
        distance=over_runs(distances if runs.has(f"trajectory/{name}") else [], "weights"),
    )


def _moments(final: Inputs, manifest: Manifest) -> dict[int, Inputs]:
    """The runs at each checkpoint and at the end, by epoch, all on the same pairs. Empty without checkpoints."""
    runs, pairs = final.runs, manifest.curve_pairs
    last, moments = max(last_epoch(run) for run in runs.runs), {}
    for epoch in (epoch for epoch in manifest.checkpoints if epoch < last):
        then = runs.at_epoch(epoch, pairs)
        if then.has("score") and np.isfinite(then.stack("score")).all():
            moments[epoch] = Inputs(then, final.assumptions)
    if moments:
        moments[last] = (
            final if pairs == runs.n and not runs.lean else Inputs(runs.at_end(last, pairs), final.assumptions)
        )
    return moments


def _curve_point(inputs: Inputs, epoch: int, rise: Quantity) -> CurvePoint:
    runs, results = inputs.runs, inputs.results
    on_curve = [key for key, entry in BOUNDS.items() if runs.loss_range and entry.role in ON_CURVE]
    bounds = {key: BOUNDS[key].evaluate(inputs) for key in on_curve if BOUNDS[key].only_if(inputs)}
    figures: dict[str, Any] = {
        key: results[key] for key, entry in ANALYSES.items() if entry.on_curve and "/" not in key
    }
    return CurvePoint(
        epoch=epoch,
        stopped=sum((last_epoch(run) or epoch) < epoch for run in runs.runs),
        pairs=runs.coins.shape[1],
        **figures,
        transport=Bracket(results["transport/lower"], results["transport/upper"]),
        layer_information=inputs.chain.left,
        bounds=bounds,
        above_last=rise,
    )


def _model_notes(record: ModelRecord | None, runs: Runs) -> list[str]:
    if record is None:
        return []
    return [*record.notes, *([_RUNS_END_ELSEWHERE] if runs.enough and record.earlier else [])]


def _notes(runs: Runs, store: Store) -> list[str]:
    """Whatever limits the report, in words."""
    lost = sum(job.kind == "run" for job in runs.diverged)
    finished = len(runs.runs) + lost
    notes = list(dict.fromkeys([*runs.request.notes, *runs.notes]))
    notes += [f"{name} is not used: {why}." for name, why in store.problems.items()]
    if not runs.labelled_rows.all():
        share = 1 - runs.labelled_rows.mean()
        notes.append(f"{share:.0%} of the pool has no label that the loss counts. Losses are means over the rest.")
    if finished < runs.request.runs and not runs.withheld:
        notes.append(f"{finished} of {runs.request.runs} runs are finished.")
    if runs.diverged:
        notes.append(
            f"{lost} of {finished} runs, and {len(runs.diverged) - lost} twins or repeats, diverged to NaN or "
            "infinity. The figures describe only the others, so they flatter the learner."
        )
    # One reason for each measurement: an error's message may differ from run to run.
    failures = dict(failure for record in (*runs.repeats, *runs.twins, *runs.runs) for failure in record.failures)
    notes += [f"Some figures are missing: {reason}" for reason in dict.fromkeys(failures.values())]
    return notes
