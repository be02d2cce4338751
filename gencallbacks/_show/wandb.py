"""The report in the user's own W&B run, which stays open and stays at its step."""

import base64
import hashlib
import io
import re
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar, get_args

from PIL import Image

from gencallbacks._compat.loggers import key_prefix
from gencallbacks._report.file import report_files
from gencallbacks._report.quantity import Status
from gencallbacks._report.report import EXAMPLE_COLUMNS, EXAMPLES_FILE, PAGE_FILE, SUSPECTS_FILE, Report
from gencallbacks._report.selections import quantities
from gencallbacks._report.shown_examples import shown_examples
from gencallbacks._show import earlier
from gencallbacks._show.charts import titled_chart
from gencallbacks._show.page import page
from gencallbacks._show.panel import Panel
from gencallbacks._show.scalars import PREFIX, at_epoch, headline
from gencallbacks._show.sharing import shared_panels, shared_report
from gencallbacks._show.tables import examples_csv, suspects_csv
from gencallbacks._show.verdict import verdict

if TYPE_CHECKING:
    import wandb
    from pytorch_lightning.loggers import WandbLogger

_RUNS = f"{PREFIX}runs"
# W&B cuts a longer table without a word.
_ROWS = 10_000
_ENDS = ("value", "low", "high", "null", "status")
# Under `PREFIX`, the keys of a report that are neither a quantity nor pictures.
_OTHER_KEYS = re.compile(r"(charts|checks)/.*|(figures|layers|curve|examples|earlier_method)(_\d+_of_\d+)?")
_NOT_IN_ARTIFACT_NAME = re.compile(r"[^\w.-]", re.ASCII)
_ARTIFACT_NAME_LENGTH = 128

T = TypeVar("T")


class _Table(NamedTuple):
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]


def log_report(whole: Report, run: "wandb.Run", *, prefix: str = "", share_examples: bool = False) -> None:
    """Log what may be shared of a report: its numbers, tables and charts, and its files as an artifact.

    The summary then holds nothing of an earlier report with the same `prefix`, which goes before every key.
    """
    report, found = shared_report(whole, share_examples), shared_panels(whole, share_examples)
    tables = {**_tables(report), **{f"charts/{panel.key}_table": _numbers(panel) for panel in found}}
    media: dict[str, object] = {PREFIX + key: each for key, each in _pictures(report).items()}
    media.update({f"{PREFIX}charts/{panel.key}": _chart(panel) for panel in found})
    media = _prefixed(prefix, media) | _wandb_tables(run, _prefixed(prefix + PREFIX, tables))
    scalars, axis = _prefixed(prefix, headline(report)), prefix + _RUNS
    run.define_metric(axis)
    for key in scalars:
        # Each key by itself: a pattern loses to the "*" that Lightning's logger defines.
        run.define_metric(key, step_metric=axis)
    values, texts = {axis: report.runs, **scalars, **media}, _prefixed(prefix + PREFIX, _texts(report))
    _clear(run, _keys_of_a_report(run, prefix + PREFIX, shown_examples(report)) - {*values, *texts})
    _log(run, values)
    run.summary.update(texts)
    run.log_artifact(_files(report, _artifact_name(f"{prefix}generalization-{run.id}")))


def _files(report: Report, name: str) -> "wandb.Artifact":
    """A shared report's files as an artifact. Those in the study's folder hold more, so they are never uploaded."""
    import wandb

    artifact = wandb.Artifact(name, type="generalization-report")
    files: dict[str, bytes | None] = {**report_files(report), PAGE_FILE: page(report).encode()}
    if report.examples:
        files.update({EXAMPLES_FILE: examples_csv(report), SUSPECTS_FILE: suspects_csv(report)})
    # `add_file` keeps a copy until an offline run is synced, which `new_file` of an older wandb does not.
    with tempfile.TemporaryDirectory() as folder:
        for file, content in files.items():
            if content is not None:
                Path(folder, file).write_bytes(content)
                artifact.add_file(str(Path(folder, file)))
    return artifact


def log_tables(
    logger: "WandbLogger", tables: Mapping[str, Sequence[Mapping[str, object]]], files: Sequence[Path]
) -> None:
    """Log a sweep's tables and the PNG files among its figures."""
    import wandb

    run, folder = logger.experiment, f"{key_prefix(logger)}{PREFIX}sweep/"
    found = {folder + name: _from_rows(rows) for name, rows in tables.items()}
    figures = {f"{folder}figures/{f.stem[:60]}": wandb.Image(str(f)) for f in files if f.suffix == ".png"}
    _log(run, {**figures, **_wandb_tables(run, found)})


def _prefixed(prefix: str, values: Mapping[str, T]) -> dict[str, T]:
    return {prefix + key: value for key, value in values.items()}


def _log(run: "wandb.Run", values: dict[str, object]) -> None:
    """Add to the row of the run's present step. Committing it would move the step, and W&B drops what comes too late.

    The row is written with the user's next step or at the run's end, so the summary gets the values now.
    """
    run.log(values, commit=False)
    run.summary.update(values)


def _keys_of_a_report(run: "wandb.Run", folder: str, pictures: Collection[str]) -> set[str]:
    """The summary's keys in `folder`, less those of the other callbacks and of the user.

    An earlier report's quantities are known by their statuses.
    """
    # The summary of an older wandb has `keys`, but no `items` and no iterator.
    held = [key.removeprefix(folder) for key in run.summary.keys() if key.startswith(folder)]  # noqa: SIM118
    statuses = [key for key in held if key.endswith("_status") and run.summary.get(folder + key) in get_args(Status)]
    figures = {key.removesuffix("_status") + end for key in statuses for end in ("", "_low", "_high", "_status")}
    return {folder + key for key in held if key in figures or key in pictures or _OTHER_KEYS.fullmatch(key)}


def _clear(run: "wandb.Run", keys: Collection[str]) -> None:
    """Remove an earlier report's values from the summary, and from a row that is still open and would restore them."""
    logged = [key for key in keys if not isinstance(run.summary.get(key), str | None)]
    if logged:
        run.log(dict.fromkeys(logged), commit=False)
    for key in keys:
        del run.summary[key]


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
    examples = list(map(list, report.examples.tuples(EXAMPLE_COLUMNS)))
    of_earlier_method = [
        [name, place, *(getattr(quantity, end) for end in _ENDS)]
        for name, by_place in earlier.figures(report).items()
        for place, quantity in by_place.items()
    ]
    return {
        "figures": _Table(["figure", "value", "low", "high", "unit", "status", "note"], listed),
        "layers": _Table(by_layer, layers),
        "curve": _curve(report),
        "examples": _Table(EXAMPLE_COLUMNS, examples),
        earlier.KEY: _Table(["figure", "place", *_ENDS], of_earlier_method),
    }


def _curve(report: Report) -> _Table:
    """A row for each checkpoint. In the run's history each would take a step."""
    rows = []
    for point in report.curve:
        numbers = {key.removeprefix(f"{PREFIX}curve/"): value for key, value in at_epoch(point).items()}
        rows.append({"epoch": point.epoch, **numbers})
    return _from_rows(rows)


def _from_rows(rows: Sequence[Mapping[str, object]]) -> _Table:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    return _Table(columns, [[row.get(key) for key in columns] for row in rows])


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
            found.setdefault(key, []).append(wandb.Image(picture, caption=f"index {example.index}{label}"))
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
