"""Writes `report.json`, and reads it as this or an earlier version wrote it."""

import io
import json
import os
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any, get_args, get_origin

from gencallbacks._errors import SetupError, local_path
from gencallbacks._released_reports import from_format_1
from gencallbacks._report import EXAMPLE_COLUMNS, FILE, FORMAT, Example, ModelReport, Report

_COMPACT = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode
_AT_ONCE = 10_000


def report_json(report: Report) -> bytes:
    """The content of `report.json`. An example is one line, which is shorter than indenting it and much faster."""
    bare, lines = replace(report, examples=[]), io.BytesIO()
    head, _, tail = json.dumps(bare.to_dict(), indent=1, allow_nan=False).partition('\n "examples": [')
    lines.write(f'{head}\n "examples": ['.encode())
    for start in range(0, len(report.examples), _AT_ONCE):
        some = replace(bare, examples=report.examples[start : start + _AT_ONCE]).to_dict()["examples"]
        lines.write(("," * bool(start) + ",".join(f"\n  {_COMPACT(example)}" for example in some)).encode())
    lines.write(f"{tail}\n".encode())
    return lines.getvalue()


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


def read_report(path: Path, *, only_pictured: bool = False) -> Report:
    """The report in a file. `only_pictured` skips the examples without a picture, which is far cheaper."""
    remedy = f"`gencallbacks report {path.parent}` writes it from a study's stored runs."
    try:
        content = json.loads(path.read_bytes(), object_hook=_unless_plain_example if only_pictured else None)
        if content["format"] <= FORMAT:
            content["examples"] = [each for each in content.get("examples", []) if each is not None]
            return _build(Report, content if content["format"] == FORMAT else from_format_1(content))
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no report at {path}. {remedy}") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise SetupError(f"{path} is damaged or is not a report ({error!r}). {remedy}") from error
    raise SetupError(f"{path} has format {content['format']}; this version reads up to {FORMAT}. Upgrade gencallbacks.")


def _unless_plain_example(content: dict[str, Any]) -> dict[str, Any] | None:
    return None if "picture" not in content and list(content)[: len(EXAMPLE_COLUMNS)] == EXAMPLE_COLUMNS else content


def _build(kind: Any, content: Any) -> Any:
    """JSON content as an instance of the type `kind`. Keys that a later version added are ignored."""
    if kind is Example:
        # Its fields are plain values, and a report can have tens of thousands, so this skips the recursion.
        return Example(**{name: value for name, value in content.items() if name in Example.__dataclass_fields__})
    if isinstance(kind, type) and is_dataclass(kind):
        return kind(**{f.name: _build(f.type, content[f.name]) for f in fields(kind) if f.name in content})
    if kind == ModelReport | None:
        return content and _build(ModelReport, content)
    if get_origin(kind) is list:
        return [_build(get_args(kind)[0], item) for item in content]
    if get_origin(kind) is dict:
        return {key: _build(get_args(kind)[1], item) for key, item in content.items()}
    return content
