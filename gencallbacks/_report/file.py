"""Writes `report.json` and the file of its rows, and reads them as this or an earlier version wrote them."""

import hashlib
import json
import os
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter
from safetensors.numpy import load, save

from gencallbacks._errors import SetupError
from gencallbacks._report.format_1 import from_format_1
from gencallbacks._report.loss_as_metric import with_loss_as_metric
from gencallbacks._report.parts import Example, Exposed
from gencallbacks._report.report import FILE, FORMAT, ROWS_FILE, Report
from gencallbacks._report.rows import Rows
from gencallbacks._texts import packed, unpacked
from gencallbacks._validation import local_path

_ROWS_ARE_MISSING = (
    f"{ROWS_FILE} is missing or belongs to another report, so no single example is listed. "
    "`gencallbacks report` writes it again."
)


def report_files(report: Report) -> dict[str, bytes | None]:
    """The file of the report's rows, or None if it has none, and then report.json, which holds that file's digest."""
    exposed = Rows.of(Exposed, [] if report.model is None else report.model.privacy.exposed)
    arrays = {**_encoded("examples", report.examples), **_encoded("exposed", exposed)}
    rows = save(arrays) if arrays else None
    content = _with_rows(report, report.examples[:0], []).to_dict()
    # An empty list would pass for a pool without examples.
    del content["examples"]
    if content["model"] is not None:
        del content["model"]["privacy"]["exposed"]
    if rows is not None:
        content["rows_digest"] = hashlib.sha256(rows).hexdigest()
    return {ROWS_FILE: rows, FILE: f"{json.dumps(content, indent=1, allow_nan=False)}\n".encode()}


def load_report(out: str | os.PathLike[str]) -> Report:
    """Read a study's report from the disk. It needs neither the model nor the data.

    Args:
        out: The study's folder, or the path of a `report.json`.

    Returns:
        The report, also if an earlier version wrote it.

    Raises:
        FileNotFoundError: If there is no report at `out`.
        ValueError: If the file is damaged, is no report, or has a newer format than this version reads.

    Example:
        >>> import tempfile
        >>> import numpy as np
        >>> from gencallbacks import load_report, measure_learner
        >>> points, folder = np.random.default_rng(0).normal(size=40), tempfile.TemporaryDirectory()
        >>> _ = measure_learner(np.mean, points, loss=lambda mean, x: (x - mean) ** 2, runs=4, out=folder.name)
        ... # doctest: +ELLIPSIS
        <BLANKLINE>
        Generalization: 4 runs ...
        >>> report = load_report(folder.name)
        >>> report.n, report.runs, report.gap.status
        (20, 4, 'ok')
        >>> folder.cleanup()
    """
    path = local_path("out", out, "Copy the study to a local folder, and name that.")
    return read_report(path if path.is_file() else path / FILE)


def read_report(path: Path) -> Report:
    """The report in a file, with the rows that lie beside it."""
    remedy = f"`gencallbacks report {path.parent}` writes it from a study's stored runs."
    try:
        content = json.loads(path.read_bytes())
        if content["format"] <= FORMAT:
            report = _from_json(content if content["format"] == FORMAT else from_format_1(content))
            report = replace(report if "metric" in content else with_loss_as_metric(report), path=_folder_of(path))
            return _with_stored_rows(report, path.with_name(ROWS_FILE), content.get("rows_digest"))
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no report at {path}. {remedy}") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise SetupError(f"{path} is damaged or is not a report ({error!r}). {remedy}") from error
    raise SetupError(f"{path} has format {content['format']}; this version reads up to {FORMAT}. Upgrade gencallbacks.")


def _folder_of(path: Path) -> Path:
    """The study's folder. A report that was saved under another name stands for itself."""
    return path.absolute().parent if path.name == FILE else path.absolute()


def _with_stored_rows(report: Report, path: Path, digest: str | None) -> Report:
    if digest is None:
        return report
    content = path.read_bytes() if path.is_file() else b""
    if hashlib.sha256(content).hexdigest() != digest:
        return replace(report, notes=[*report.notes, _ROWS_ARE_MISSING])
    arrays = load(content)
    examples, exposed = Rows(Example, _decoded("examples", arrays)), Rows(Exposed, _decoded("exposed", arrays))
    return _with_rows(report, examples, list(exposed))


def _with_rows(report: Report, examples: Rows[Example], exposed: list[Exposed]) -> Report:
    model = report.model
    if model is not None:
        model = replace(model, privacy=replace(model.privacy, exposed=exposed))
    return replace(report, examples=examples, model=model)


def _encoded(table: str, rows: Rows[Example] | Rows[Exposed]) -> dict[str, np.ndarray]:
    """The columns as "<table>/<field>". One of texts holds places in the `packed` list "texts/<table>/<field>"."""
    if not rows:
        return {}
    arrays = {}
    for name, column in rows.columns.items():
        if column.dtype == object:
            places = {text: place for place, text in enumerate(dict.fromkeys(column))}
            arrays[f"texts/{table}/{name}"] = packed(list(places))
            column = np.fromiter(map(places.get, column), np.int32, len(column))
        arrays[f"{table}/{name}"] = np.ascontiguousarray(column)
    return arrays


def _decoded(table: str, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    columns = {}
    for key, column in arrays.items():
        if key.startswith(f"{table}/"):
            if f"texts/{key}" in arrays:
                column = np.array(unpacked(arrays[f"texts/{key}"]), dtype=object)[column]
            columns[key.partition("/")[2]] = column
    return columns


def _from_json(content: dict[str, object]) -> Report:
    """Keys that a later version added are ignored. Only a report of format 1 lists its examples."""
    examples = _adapter(list[Example]).validate_python(content.pop("examples", []))
    return _adapter(Report).validate_python({**content, "examples": Rows.of(Example, examples)})


_adapter = cache(TypeAdapter)
