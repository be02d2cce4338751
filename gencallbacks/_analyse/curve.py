"""The main figures at several epochs. All points, the last included, use the same pairs and the same estimators."""

from dataclasses import replace

import numpy as np

from gencallbacks._analyse import gap as gaps
from gencallbacks._analyse.contraction import measured_etas
from gencallbacks._analyse.ensemble import Ensemble
from gencallbacks._analyse.information import information
from gencallbacks._analyse.quantities import FEW_NULLS, measured
from gencallbacks._analyse.transport import bracket
from gencallbacks._analyse.verdicts import Target, information_bounds
from gencallbacks._report import Bracket, Moment, Report
from gencallbacks._store.records import Manifest, Record

_FIELDS = ("score", "loss", "probes", "witness", "gradient_norm", "chain")
_BOUNDS = ("contraction", "no_contraction", "loss_information")


def curve(ensemble: Ensemble, manifest: Manifest, report: Report) -> list[Moment]:
    """A run that stopped before a checkpoint counts there with its final weights."""
    if not all(run.epochs for run in ensemble.runs):
        return []
    ends, pairs = np.array([run.epochs[-1] for run in ensemble.runs]), manifest.curve_pairs
    moments, has_eta = [], report.contraction.eta.value is not None
    for epoch in (epoch for epoch in manifest.checkpoints if epoch < ends.max()):
        runs = [_at(run, epoch, pairs) for run in ensemble.runs]
        if all(run is not None and run.score is not None and np.isfinite(run.score).all() for run in runs):
            twins = [twin for each in ensemble.twins if (twin := _at(each, epoch, pairs))]
            then = replace(ensemble, runs=runs, twins=twins)  # type: ignore[arg-type]
            moments.append(_moment(then, epoch, int(np.sum(ends < epoch)), has_eta))
    if not moments:
        return []
    last, stopped = int(ends.max()), int(np.sum(ends < ends.max()))
    if pairs == ensemble.n:
        return [*moments, _final(report, last, stopped)]
    return [
        *moments,
        _moment(replace(ensemble, runs=[_at_end(run, pairs) for run in ensemble.runs]), last, stopped, has_eta),
    ]


def _at(record: Record, epoch: int, pairs: int) -> Record | None:
    if record.epochs and record.epochs[-1] <= epoch:
        return _at_end(record, pairs)
    keys = {key.partition("/")[2]: key for key in record.earlier if key.startswith(f"{epoch}/")}
    if not keys:
        return None
    fields = {name: record.earlier[keys[name]] if name in keys else None for name in _FIELDS}
    weights = {name.partition("/")[2]: record.earlier[key] for name, key in keys.items() if "/" in name}
    return replace(record, coins=record.coins[:pairs], weights=weights, **fields)  # type: ignore[arg-type]


def _at_end(record: Record, pairs: int) -> Record:
    arrays = {name: getattr(record, name) for name in ("score", "loss", "probes")}
    fewer = {name: array[..., :pairs, :] for name, array in arrays.items() if array is not None}
    whole = record.chain if record.run == 1 and pairs == len(record.coins) else None
    return replace(record, coins=record.coins[:pairs], chain=record.earlier.get("end/chain", whole), **fewer)


def _moment(ensemble: Ensemble, epoch: int, stopped: int, has_eta: bool) -> Moment:
    rng, ends = np.random.default_rng([int(ensemble.reference.coins.sum()), 100, epoch]), ensemble.loss_range
    gap, known = gaps.gap(ensemble.loss, ensemble.coins, ends), information(ensemble, rng, FEW_NULLS)
    eta, bounds = measured_etas(ensemble).overall, {}
    if ends is not None:
        target = Target(ensemble.request.loss, ends[1] - ends[0], gap, known.in_loss)
        bounds = information_bounds(target, known.network, eta, H=max(len(ensemble.layers), 1), n=ensemble.n)
        if eta.value is None and has_eta:
            # With eta taken as 1 at this point alone, the curve would jump.
            del bounds["contraction"]
    train, heldout = (gaps.mean_loss(side, ends) for side in gaps.sides(ensemble.loss, ensemble.coins))
    return Moment(
        epoch=epoch,
        stopped=stopped,
        pairs=ensemble.coins.shape[1],
        gap=measured(gap, "loss"),
        train_loss=train,
        heldout_loss=heldout,
        information=known.network,
        information_in_loss=known.in_loss,
        eta=eta,
        transport=bracket(ensemble, rng, FEW_NULLS),
        layer_information=known.layers,
        bounds=bounds,
    )


def _final(report: Report, epoch: int, stopped: int) -> Moment:
    shared = ("gap", "train_loss", "heldout_loss", "information", "information_in_loss")
    return Moment(
        epoch=epoch,
        stopped=stopped,
        pairs=report.n,
        **{name: getattr(report, name) for name in shared},
        eta=report.contraction.eta,
        transport=Bracket(report.transport.lower, report.transport.upper),
        layer_information=[layer.information for layer in report.layers],
        bounds={key: report.bounds[key] for key in _BOUNDS if report.loss_range is not None},
    )
