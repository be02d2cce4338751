"""The report in the user's own W&B run, which stays open and keeps its own step axis."""

import base64
import hashlib
import io
import json
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

from PIL import Image

from gencallbacks._compat.loggers import key_prefix
from gencallbacks._report import EXAMPLE_COLUMNS, FILE, FILES, Report, Status, quantities
from gencallbacks._show import earlier
from gencallbacks._show.charts import titled_chart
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
# Under `PREFIX`, the keys of a report that are neither a quantity nor pictures.
_OTHER_KEYS = re.compile(r"(curve|charts|checks)/.*|epoch|(figures|layers|examples|earlier_method)(_\d+_of_\d+)?")
_NOT_IN_ARTIFACT_NAME = re.compile(r"[^\w.-]", re.ASCII)
_ARTIFACT_NAME_LENGTH = 128


class _Table(NamedTuple):
    columns: Sequence[str]
    rows: list[list[Any]]


def log_report(report: Report, run: "wandb.Run", out: Path, *, prefix: str = "") -> None:
    """Log the report's numbers, tables, pictures and charts, and its files in `out` as an artifact.

    The summary then holds nothing of an earlier report with the same `prefix`, which goes before every key.
    """
    found = panels(report)
    tables = {**_tables(report), **{f"charts/{panel.key}_table": _numbers(panel) for panel in found}}
    media: dict[str, Any] = {PREFIX + key: each for key, each in _pictures(report).items()}
    media.update({f"{PREFIX}charts/{panel.key}": _chart(panel) for panel in found})
    media = _prefixed(prefix, media) | _wandb_tables(run, _prefixed(prefix + PREFIX, tables))
    last: dict[str, float] = {}
    for point in report.curve:
        last = _log(run, prefix + EPOCH, point.epoch, _prefixed(prefix, at_epoch(point)), {})
    _clear_summary(run, prefix + PREFIX, shown_examples(report), keep=last)
    _log(run, prefix + _RUNS, report.runs, _prefixed(prefix, headline(report)), media)
    run.summary.update(_prefixed(prefix + PREFIX, _texts(report)))
    run.log_artifact(_files(report, out, _artifact_name(f"{prefix}generalization-{run.id}")))


def _files(report: Report, out: Path, name: str) -> "wandb.Artifact":
    """The report's files as an artifact. Which examples the audit flags stays on the user's disk."""
    import wandb

    artifact = wandb.Artifact(name, type="generalization-report")
    for file in (out / each for each in FILES if (out / each).exists()):
        if file.name == FILE and report.model is not None and report.model.privacy.exposed:
            content = report.to_dict()
            content["model"]["privacy"]["exposed"] = []
            with artifact.new_file(FILE, encoding="utf-8") as copy:
                json.dump(content, copy, allow_nan=False)
        else:
            artifact.add_file(str(file))
    return artifact


def log_tables(logger: "WandbLogger", tables: Mapping[str, Sequence[Mapping[str, Any]]], files: Sequence[Path]) -> None:
    """Log a sweep's tables and the PNG files among its figures."""
    import wandb

    run, folder, found = logger.experiment, f"{key_prefix(logger)}{PREFIX}sweep/", {}
    for name, rows in tables.items():
        columns = list(dict.fromkeys(key for row in rows for key in row))
        found[folder + name] = _Table(columns, [[row.get(key) for key in columns] for row in rows])
    figures = {f"{folder}figures/{f.stem[:60]}": wandb.Image(str(f)) for f in files if f.suffix == ".png"}
    run.log({**figures, **_wandb_tables(run, found)})


def _prefixed(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {prefix + key: value for key, value in values.items()}


def _log(run: "wandb.Run", axis: str, place: int, scalars: dict[str, float], media: dict[str, Any]) -> dict[str, float]:
    """Log at `place` on an axis of our own, which leaves the user's step axis alone. Returns the logged numbers."""
    run.define_metric(axis)
    for key in scalars:
        # Each key by itself: a pattern loses to the "*" that Lightning's logger defines.
        run.define_metric(key, step_metric=axis)
    run.log({axis: place, **scalars, **media})
    return {axis: place, **scalars}


def _clear_summary(run: "wandb.Run", folder: str, pictures: Collection[str], keep: Collection[str]) -> None:
    """Remove a report's keys in `folder` from the summary, which would keep a value that a later report lacks.

    The keys of the other callbacks and of the user stay. An earlier report's quantities are known by their statuses.
    """
    # The summary of an older wandb has `keys`, but no `items` and no iterator.
    held = [key.removeprefix(folder) for key in run.summary.keys() if key.startswith(folder)]  # noqa: SIM118
    statuses = [key for key in held if key.endswith("_status") and run.summary.get(folder + key) in get_args(Status)]
    figures = {key.removesuffix("_status") + end for key in statuses for end in ("", "_low", "_high", "_status")}
    for key in held:
        if (key in figures or key in pictures or _OTHER_KEYS.fullmatch(key)) and folder + key not in keep:
            del run.summary[folder + key]


def _texts(report: Report) -> dict[str, str]:
    outcomes = {True: "passed", False: "failed", None: "not made"}
    return {
        **{f"{name}_status": quantity.status for name, quantity in earlier.marked(quantities(report))},
        **{f"checks/{check.name}": outcomes[check.passed] for check in report.checks},
        "verdict": " ".join(verdict(report)),
    }


def _tables(report: Report) -> dict[str, _Table]:
    named = earlier.marked(quantities(report))
    listed = [[name, q.value, q.low, q.high, q.unit, q.status, q.note] for name, q in named]
    names, layers = ("information", "direct", "eta", "transport_lower", "transport_upper"), []
    for layer in earlier.without_earlier(report).layers:
        own = (layer.information, layer.direct, layer.eta, layer.transport.lower, layer.transport.upper)
        layers.append([layer.name, *(cell for q in own for cell in (q.value, q.low, q.high, q.status))])
    by_layer = ["layer", *(f"{name}{end}" for name in names for end in ("", "_low", "_high", "_status"))]
    examples = [[getattr(example, name) for name in EXAMPLE_COLUMNS] for example in report.examples]
    of_earlier_method = [
        [name, place, *(getattr(quantity, end) for end in _ENDS)]
        for name, by_place in earlier.figures(report).items()
        for place, quantity in by_place.items()
    ]
    return {
        "figures": _Table(["figure", "value", "low", "high", "unit", "status", "note"], listed),
        "layers": _Table(by_layer, layers),
        "examples": _Table(EXAMPLE_COLUMNS, examples),
        earlier.KEY: _Table(["figure", "place", *_ENDS], of_earlier_method),
    }


def _wandb_tables(run: "wandb.Run", tables: Mapping[str, _Table]) -> dict[str, "wandb.Table"]:
    """Each table under its key, or as several numbered ones if it has too many rows for one."""
    found = {}
    for key, (columns, rows) in tables.items():
        parts = [rows[start : start + _ROWS] for start in range(0, len(rows), _ROWS)]
        for count, part in enumerate(parts, 1):
            name = key if len(parts) == 1 else f"{key}_{count}_of_{len(parts)}"
            found[name] = _wandb_table(run, name, _Table(columns, part))
    return found


def _wandb_table(run: "wandb.Run", key: str, content: _Table) -> "wandb.Table":
    """A table that can be logged under `key`.

    W&B puts a logged table into an artifact that it names after the run and the key, and raises if that is no valid
    name. It leaves a table alone that is bound to the run already.
    """
    import wandb

    table = wandb.Table(columns=list(content.columns), data=content.rows)
    if _NOT_IN_ARTIFACT_NAME.search(run.id) or len(f"run-{run.id}-{key}-suffix") > _ARTIFACT_NAME_LENGTH:
        artifact = wandb.Artifact(_artifact_name(f"{key}-{run.id}"), type="generalization-table")
        artifact.add(table, key)
        run.log_artifact(artifact)
        table.bind_to_run(run, key, run.step)
    return table


def _artifact_name(wanted: str) -> str:
    """That name if W&B takes it, and else a similar one that ends in its digest.

    >>> _artifact_name("run-1.a"), _artifact_name("lr=0.1")
    ('run-1.a', 'lr_0.1-0dad9f96')
    """
    name = _NOT_IN_ARTIFACT_NAME.sub("_", wanted)[:_ARTIFACT_NAME_LENGTH]
    digest = f"-{hashlib.sha256(ascii(wanted).encode()).hexdigest()[:8]}"
    return name if name == wanted else name[: _ARTIFACT_NAME_LENGTH - len(digest)] + digest


def _pictures(report: Report) -> dict[str, list["wandb.Image"]]:
    import wandb

    found: dict[str, list[wandb.Image]] = {}
    for key, shown in shown_examples(report).items():
        for example in (each for each in shown if each.picture):
            picture = Image.open(io.BytesIO(base64.b64decode(example.picture or "")))
            label = "" if example.label is None else f": {example.label}, taken for {example.heldout_prediction}"
            found.setdefault(key, []).append(wandb.Image(picture, caption=f"#{example.source_index}{label}"))
    return found


def _chart(panel: Panel) -> "wandb.Plotly":
    """The page's own figure. W&B's built-in charts sort rows by name, and have no intervals and no log scales."""
    import wandb
    from plotly.graph_objects import Figure

    spec = titled_chart(panel)
    # Without a template of its own, a figure gets Plotly's default one, or whichever the user has set.
    return wandb.Plotly(Figure(spec["data"], {**spec["layout"], "template": {}}))


def _numbers(panel: Panel) -> _Table:
    """A panel's points. The column `shown` is for drawing: it is empty for a quantity that is vacuous or noise."""
    rows, shared = [], panel.shares_rows
    for point in panel.points:
        quantity = point.quantity
        name = f"{point.x}, {point.series}" if shared else str(point.x)
        if quantity.is_upper_limit:
            label, shown = f"{name} (at most, {quantity.status})", quantity.high
        else:
            label = f"{name} ({quantity.status})"
            shown = None if quantity.status == "vacuous" else quantity.detected_value
        rows.append([point.series, point.x, label, shown, *(getattr(quantity, end) for end in _ENDS)])
    return _Table(["series", "x", "label", "shown", *_ENDS], rows)
