"""The report in the user's own W&B run, which stays open and keeps its own step axis."""

from collections.abc import Iterator
from typing import Any

from gencallbacks._report import Quantity, Report

_PREFIX = "generalization/"
_AXIS = f"{_PREFIX}runs"


def log_report(report: Report, run: Any) -> None:
    import wandb

    scalars: dict[str, float] = {}
    for name, quantity in _figures(report):
        # The value of a figure that is noise would be read as a result, so only its interval is logged.
        ends = {
            "": None if quantity.status == "noise" else quantity.value,
            "_low": quantity.low,
            "_high": quantity.high,
        }
        scalars.update({f"{_PREFIX}{name}{end}": value for end, value in ends.items() if value is not None})
    run.define_metric(_AXIS)
    for key in scalars:
        # Each key by itself: a pattern loses to the "*" that Lightning's logger defines.
        run.define_metric(key, step_metric=_AXIS)
    figures = [[name, q.value, q.low, q.high, q.unit, q.status, q.note] for name, q in _figures(report)]
    layers = [
        [
            layer.name,
            *(
                cell
                for q in (layer.information, layer.direct, layer.eta, layer.transport.lower, layer.transport.upper)
                for cell in (q.value, q.low, q.high, q.status)
            ),
        ]
        for layer in report.layers
    ]
    names = ("information", "direct", "eta", "transport_lower", "transport_upper")
    tables = {
        f"{_PREFIX}figures": wandb.Table(
            columns=["figure", "value", "low", "high", "unit", "status", "note"], data=figures
        ),
        f"{_PREFIX}layers": wandb.Table(
            columns=["layer", *(f"{name}{end}" for name in names for end in ("", "_low", "_high", "_status"))],
            data=layers,
        ),
    }
    run.log({_AXIS: report.runs, **scalars, **tables})
    run.summary.update({f"{_PREFIX}{name}_status": quantity.status for name, quantity in _figures(report)})


def _figures(report: Report) -> Iterator[tuple[str, Quantity]]:
    for name in ("gap", "train_loss", "heldout_loss", "model_gap", "information", "information_in_loss"):
        yield name, getattr(report, name)
    for name in ("eta", "safe_eta", "critical_eta"):
        yield name, getattr(report.contraction, name)
    for name in ("lower", "upper", "K", "R"):
        yield f"transport/{name}", getattr(report.transport, name)
    for name, bound in report.bounds.items():
        yield f"bounds/{name}", bound
