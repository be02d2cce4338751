"""The report in the user's own W&B run, which stays open and keeps its own step axis."""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from gencallbacks._report import EXAMPLE_COLUMNS, FILES, Report, quantities
from gencallbacks._show.panel import Panel
from gencallbacks._show.panels import panels
from gencallbacks._show.scalars import EPOCH, PREFIX, at_epoch, headline
from gencallbacks._show.verdict import verdict
from gencallbacks._shown_examples import shown_examples

if TYPE_CHECKING:
    import wandb
    from pytorch_lightning.loggers import WandbLogger

_RUNS = f"{PREFIX}runs"
# W&B cuts a longer table without a word.
_ROWS = 10_000
_ENDS = ("value", "low", "high", "null", "status")


def log_report(report: Report, run: "wandb.Run", out: Path) -> None:
    """Log the report's numbers, tables, pictures and charts, and its files in `out` as an artifact."""
    import wandb

    for point in report.curve:
        _log(run, EPOCH, point.epoch, at_epoch(point), {})
    media = {**_tables(report), **_pictures(report), **{f"charts/{p.key}": _chart(p) for p in panels(report)}}
    _log(run, _RUNS, report.runs, headline(report), {PREFIX + key: each for key, each in media.items()})
    run.summary.update({f"{PREFIX}{name}_status": quantity.status for name, quantity in quantities(report)})
    outcomes = {True: "passed", False: "failed", None: "not made"}
    run.summary.update({f"{PREFIX}checks/{check.name}": outcomes[check.passed] for check in report.checks})
    run.summary.update({f"{PREFIX}verdict": " ".join(verdict(report))})
    artifact = wandb.Artifact(f"generalization-{run.id}"[:128], type="generalization-report")
    for name in FILES:
        if (out / name).exists():
            artifact.add_file(str(out / name))
    run.log_artifact(artifact)


def log_tables(logger: "WandbLogger", tables: Mapping[str, Sequence[Mapping[str, Any]]], files: Sequence[Path]) -> None:
    """Log a sweep's tables and the PNG files among its figures."""
    import wandb

    media: dict[str, Any] = {f"figures/{f.stem[:60]}": wandb.Image(str(f)) for f in files if f.suffix == ".png"}
    for name, rows in tables.items():
        columns = list(dict.fromkeys(key for row in rows for key in row))
        media.update(_in_parts(name, columns, [[row.get(key) for key in columns] for row in rows]))
    logger.experiment.log({f"{PREFIX}sweep/{key}": each for key, each in media.items()})


def _log(run: "wandb.Run", axis: str, place: int, scalars: dict[str, float], media: dict[str, Any]) -> None:
    """Log at `place` on an axis of our own, which leaves the user's step axis alone."""
    run.define_metric(axis)
    for key in scalars:
        # Each key by itself: a pattern loses to the "*" that Lightning's logger defines.
        run.define_metric(key, step_metric=axis)
    run.log({axis: place, **scalars, **media})


def _tables(report: Report) -> dict[str, "wandb.Table"]:
    listed = [[name, q.value, q.low, q.high, q.unit, q.status, q.note] for name, q in quantities(report)]
    names, layers = ("information", "direct", "eta", "transport_lower", "transport_upper", "cumulative_information"), []
    for layer in report.layers:
        cost = layer.transport
        own = (layer.information, layer.direct, layer.eta, cost.lower, cost.upper, layer.cumulative_information)
        layers.append([layer.name, *(cell for q in own for cell in (q.value, q.low, q.high, q.status))])
    by_layer = ["layer", *(f"{name}{end}" for name in names for end in ("", "_low", "_high", "_status"))]
    examples = [[getattr(example, name) for name in EXAMPLE_COLUMNS] for example in report.examples]
    return {
        **_in_parts("figures", ["figure", "value", "low", "high", "unit", "status", "note"], listed),
        **_in_parts("layers", by_layer, layers),
        **_in_parts("examples", EXAMPLE_COLUMNS, examples),
    }


def _in_parts(key: str, columns: list[str], rows: list[list[Any]]) -> dict[str, "wandb.Table"]:
    """The rows as a table under `key`, or as several numbered ones if they are too many for one."""
    import wandb

    parts = [rows[start : start + _ROWS] for start in range(0, len(rows), _ROWS)]
    names = [key] if len(parts) == 1 else [f"{key}_{part}_of_{len(parts)}" for part in range(1, len(parts) + 1)]
    return {name: wandb.Table(columns=list(columns), data=part) for name, part in zip(names, parts, strict=True)}


def _pictures(report: Report) -> dict[str, list["wandb.Image"]]:
    import wandb

    found: dict[str, list[wandb.Image]] = {}
    for key, shown in shown_examples(report).items():
        for example in (each for each in shown if each.picture):
            picture = Image.open(io.BytesIO(base64.b64decode(example.picture or "")))
            label = "" if example.label is None else f": {example.label}, taken for {example.heldout_prediction}"
            found.setdefault(key, []).append(wandb.Image(picture, caption=f"#{example.source_index}{label}"))
    return found


def _chart(panel: Panel) -> "wandb.plot.CustomChart":
    """A panel as one of W&B's own charts, which need no server.

    They draw the column `shown`, which is empty for a quantity that is vacuous or noise.
    """
    import wandb

    rows = []
    for point in panel.points:
        quantity = point.quantity
        name = f"{point.x}, {point.series}" if panel.shares_rows else str(point.x)
        if quantity.is_upper_limit:
            label, shown = f"{name} (at most, {quantity.status})", quantity.high
        else:
            label = f"{name} ({quantity.status})"
            shown = None if quantity.status == "vacuous" else quantity.detected_value
        rows.append([point.series, point.x, label, shown, *(getattr(quantity, end) for end in _ENDS)])
    table = wandb.Table(columns=["series", "x", "label", "shown", *_ENDS], data=rows)
    if panel.kind == "rows":
        return wandb.plot.bar(table, "label", "shown", title=panel.title)
    if panel.kind == "bars":
        return wandb.plot.scatter(table, "x", "shown", title=panel.title)
    return wandb.plot.line(table, "x", "shown", stroke="series", title=panel.title)
