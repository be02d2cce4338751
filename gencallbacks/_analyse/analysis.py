"""Assembles the report of a stored study."""

from dataclasses import dataclass, replace

import numpy as np

from gencallbacks._analyse import comparison
from gencallbacks._analyse import gap as gaps
from gencallbacks._analyse.contraction import measured_etas, thresholds
from gencallbacks._analyse.curve import curve
from gencallbacks._analyse.direct import direct
from gencallbacks._analyse.ensemble import Ensemble, loss_range
from gencallbacks._analyse.examples import examples
from gencallbacks._analyse.information import information, information_in_loss
from gencallbacks._analyse.predictors import predictors
from gencallbacks._analyse.quantities import measured, over_runs, unavailable
from gencallbacks._analyse.transport import loss_transport, weight_transport
from gencallbacks._analyse.verdicts import KEYS, Ingredients, Target, all_bounds, missing
from gencallbacks._errors import Refusal, checked_eta, is_number, whole_number
from gencallbacks._plan import MIN_RUNS
from gencallbacks._report import FILE, Contraction, Layer, Quantity, Report, Transport
from gencallbacks._store.files import write_json
from gencallbacks._store.records import Record, Request
from gencallbacks._store.store import Store


@dataclass(frozen=True)
class Assumptions:
    """Constants that the user vouches for. `K` and `R` replace the measured ones."""

    eta: float | list[float] | None = None
    K: float | None = None
    R: float | None = None
    vc_dimension: int | None = None

    def __post_init__(self) -> None:
        checked_eta(self.eta)
        if self.vc_dimension is not None:
            whole_number("vc_dimension", self.vc_dimension, 1)
        for name, value in (("K", self.K), ("R", self.R)):
            if value is not None and not (is_number(value) and value > 0):
                raise Refusal(
                    f"`{name}` must be a positive number, not {value!r}. Leave it out to use the measured one."
                )


def analyse(store: Store, assumptions: Assumptions | None = None) -> Report:
    """The report on whatever runs have finished. The same store always gives the same report."""
    request = store.read_request()
    reference, records = store.read_all()
    report, assumptions = _empty(store, request, reference, records), assumptions or Assumptions()
    if (ensemble := ensemble_of(request, reference, records)) is None:
        return report
    report = _filled(report, ensemble, assumptions)
    return replace(
        report,
        predictors=predictors(ensemble),
        curve=curve(ensemble, store.manifest, report),
        examples=examples(ensemble, store.read_pictures().images),
    )


def ensemble_of(request: Request, reference: Record | None, records: list[Record]) -> Ensemble | None:
    runs, twins, repeats = ([r for r in records if r.kind == k and not r.diverged] for k in ("run", "twin", "repeat"))
    return None if reference is None or len(runs) < MIN_RUNS else Ensemble(request, reference, runs, twins, repeats)


def write_report(store: Store, report: Report) -> None:
    write_json(store.path / FILE, report.to_dict())


def _empty(store: Store, request: Request, reference: Record | None, records: list[Record]) -> Report:
    """What can be said without any run."""
    diverged = [record for record in records if record.diverged]
    finished = sum(record.kind == "run" for record in records)
    lost = sum(record.kind == "run" for record in diverged)
    ends = loss_range(request, reference)
    model_gap = gaps.model_gap(store.read_model(), ends)
    notes = [*request.notes, *(reference.notes if reference else [])]
    notes += [f"{name} is not used: {why}." for name, why in store.problems.items()]
    if finished < request.runs:
        notes.append(f"{finished} of {request.runs} runs are finished.")
    if waiting := store.waiting():
        notes.append(f"{len(waiting)} runs wait to be probed: finish run 0, then call `study.finish(model)`.")
    if diverged:
        notes.append(
            f"{lost} of {finished} runs, and {len(diverged) - lost} twins or repeats, diverged to NaN or infinity. "
            "The figures describe only the others, so they flatter the learner."
        )
    if reference is not None and reference.diverged:
        notes.append("The reference run diverged, so no layer was probed. Try another `seed`.")
    reason = f"it needs {MIN_RUNS} finished runs that did not diverge, and the study has {finished - lost}."
    absent = unavailable(reason)
    return Report(
        n=store.manifest.n,
        runs=finished - lost,
        diverged=lost,
        loss=request.loss,
        loss_range=None if ends is None else list(ends),
        clipped=None,
        gap=unavailable(reason, "loss"),
        train_loss=unavailable(reason, "loss"),
        heldout_loss=unavailable(reason, "loss"),
        model_gap=model_gap,
        information=unavailable(reason, "nats"),
        information_in_loss=unavailable(reason, "nats"),
        contraction=Contraction(absent, absent, absent),
        transport=Transport(absent, absent, absent, absent, absent),
        layers=[],
        bounds={key: missing(reason, request.loss) for key in (*KEYS, *comparison.KEYS)},
        replay=request.replay,
        notes=notes,
        twins=sum(record.kind == "twin" for record in records),
        repeats=sum(record.kind == "repeat" for record in records),
        engine=request.engine,
        engine_note=request.engine_note,
        settings=request.settings,
        fingerprint=store.manifest.fingerprint,
    )


def _filled(report: Report, ensemble: Ensemble, assumptions: Assumptions) -> Report:
    request, coins, ends = ensemble.request, ensemble.coins, ensemble.loss_range
    eta = checked_eta(request.eta if assumptions.eta is None else assumptions.eta, ensemble.layers)
    # One stream per part, so that a change to one part moves no other part's figures.
    streams = [np.random.default_rng([int(ensemble.reference.coins.sum()), part]) for part in range(7)]
    H, B = max(len(ensemble.layers), 1), None if ends is None else ends[1] - ends[0]
    gap = gaps.gap(ensemble.loss, coins, ends)
    known = information(ensemble, streams[0])
    etas = measured_etas(ensemble)
    transport, brackets = weight_transport(ensemble, streams[1])
    transport = replace(transport, K=_given(assumptions.K, transport.K), R=_given(assumptions.R, transport.R))

    if B is None:
        reason = "the reference run's losses give no range. Pass `loss_range=(low, high)`."
        bounds = {key: missing(reason, request.loss, gap.value) for key in (*KEYS, *comparison.KEYS)}
    else:
        loss = lipschitz = Target(request.loss, B, gap, known.in_loss)
        if request.classification:
            ramp = ensemble.lipschitz_loss
            lipschitz = Target("ramp", B, gaps.gap(ramp, coins, ends), information_in_loss(ramp, coins, streams[2]))
        ingredients = Ingredients(
            n=ensemble.n,
            H=H,
            eta=etas.overall,
            assumed_eta=float(np.exp(np.log(eta).mean())) if isinstance(eta, tuple) else eta,
            information=known.network,
            transport=transport,
            K_is_given=assumptions.K is not None,
            loss_transport=loss_transport(ensemble.lipschitz_loss, coins, B, streams[3]),
            loss=loss,
            lipschitz=lipschitz,
        )
        dimension = assumptions.vc_dimension or request.vc_dimension
        bounds = {**all_bounds(ingredients), **comparison.other_bounds(ensemble, loss, dimension, streams[5])}

    swapped = ensemble.stack("swapped_loss")
    layers = [
        Layer(
            name=name,
            information=known.layers[index],
            direct=direct(ensemble, name, streams[4]),
            eta=etas.layers[index],
            transport=brackets[index],
            distance=over_runs(
                [run.trajectory.get(name, np.full((1, 3), np.nan))[-1, 1] for run in ensemble.runs], "weights"
            ),
            swapped_loss=over_runs([np.nan] if swapped is None else list(swapped[:, index]), "loss"),
        )
        for index, name in enumerate(ensemble.layers)
    ]
    train, heldout = gaps.sides(ensemble.loss, coins)
    return replace(
        report,
        clipped=float(np.mean(ensemble.loss != ensemble.raw_loss)),
        gap=measured(gap, "loss", "Held-out loss minus training loss, over all runs and pairs."),
        train_loss=gaps.mean_loss(train, ends),
        heldout_loss=gaps.mean_loss(heldout, ends),
        information=known.network,
        information_in_loss=known.in_loss,
        contraction=Contraction(etas.overall, *thresholds(known.network, known.in_loss, gap, H=H, n=ensemble.n, B=B)),
        transport=transport,
        layers=layers,
        bounds=bounds,
        ladder={} if B is None else comparison.ladder_of_metrics(ensemble, B, streams[6]),
    )


def _given(value: float | None, measurement: Quantity) -> Quantity:
    if value is None:
        return measurement
    return Quantity(value=value, unit=measurement.unit, status="ok", note="Given by you, so the interval is missing.")
