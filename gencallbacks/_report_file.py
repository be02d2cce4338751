"""Writes `report.json`, and reads it as this or an earlier version wrote it."""

import hashlib
import json
import os
from dataclasses import fields, is_dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Any, get_args, get_origin

from gencallbacks._errors import SetupError, local_path, warn
from gencallbacks._report import (
    COLUMNS_FILE,
    EXAMPLE_COLUMNS,
    FILE,
    FORMAT,
    Example,
    ModelReport,
    Report,
    examples_from,
)
from gencallbacks._shown_examples import shown_rows

# The largest pool whose examples are all in report.json, at about 200 bytes each.
MOST_LISTED = 100_000
_COMPACT = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


def report_files(report: Report) -> dict[str, bytes]:
    """The files that hold a report, by name, in the order in which to write them.

    For a very large pool, report.json lists only the examples that the displays show. All are in a second file.
    """
    files, examples, more = {}, report.examples, {}
    if len(examples) > MOST_LISTED:
        columns = (f'"{name}":{_COMPACT(list(map(attrgetter(name), examples)))}' for name in EXAMPLE_COLUMNS)
        files[COLUMNS_FILE] = ("{" + ",\n".join(columns) + "}\n").encode()
        rows = sorted({*shown_rows(examples), *(row for row, each in enumerate(examples) if each.picture)})
        more["all_examples"] = {
            "note": f"`examples` has only the {len(rows)} that the page shows. This file has all, as columns.",
            "file": COLUMNS_FILE,
            "count": len(examples),
            "sha256": hashlib.sha256(files[COLUMNS_FILE]).hexdigest(),
            "rows": rows,
        }
        examples = [examples[row] for row in rows]
    content = {**replace(report, examples=examples).to_dict(), **more}
    # An example is one line, which is shorter than indenting it and several times faster.
    lines = "[" + ",".join(f"\n  {_COMPACT(example)}" for example in content["examples"]) + "\n ]"
    text = json.dumps({**content, "examples": []}, indent=1, allow_nan=False)
    return {**files, FILE: (text.replace('\n "examples": []', f'\n "examples": {lines}') + "\n").encode()}


def load_report(out: str | os.PathLike[str]) -> Report:
    """Read a study's report from the disk. It needs neither the model nor the data.

    Args:
        out: The study's folder, or the path of a `report.json`.

    Returns:
        The report, also if an earlier version wrote it. With over 100,000 examples, those are read from
        `report-examples.json` beside it. Without that file it warns, and has only the examples that the page shows.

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
            report = _build(Report, content if "finished" in content else _upgraded(content))
            if not only_pictured and "all_examples" in content:
                return _with_all_examples(report, path, content["all_examples"])
            return report
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no report at {path}. {remedy}") from None
    except (ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
        raise SetupError(f"{path} is damaged or is not a report ({error!r}). {remedy}") from error
    raise SetupError(f"{path} has format {content['format']}; this version reads up to {FORMAT}. Upgrade gencallbacks.")


def _unless_plain_example(content: dict[str, Any]) -> dict[str, Any] | None:
    return None if list(content) == EXAMPLE_COLUMNS else content


def _with_all_examples(report: Report, path: Path, entry: dict[str, Any]) -> Report:
    """The report with the examples of the file beside it, or with a warning if that is not the one that it names."""
    file = path.with_name(COLUMNS_FILE)
    content = file.read_bytes() if file.is_file() else None
    if content is None or hashlib.sha256(content).hexdigest() != entry["sha256"]:
        warn(
            f"{file} {'is missing' if content is None else 'is damaged or belongs to another report'}, so the report "
            f"has only {len(report.examples)} of its {entry['count']:,} examples. Copy it together with {path.name}. "
            "`gencallbacks report` writes both from a study's stored runs."
        )
        return report
    examples = examples_from(json.loads(content))
    # Only these have their pictures.
    for row, example in zip(entry["rows"], report.examples, strict=True):
        examples[row] = example
    return replace(report, examples=examples)


def _upgraded(content: dict[str, Any]) -> dict[str, Any]:
    """A report of version 0.1.0, with the keys that later versions write.

    They are derived from that version's bounds and wording, which are fixed. So nothing here grows with a new bound.
    """
    roles = dict.fromkeys(("f_cmi", "e_cmi", "variance", "binary_js"), "comparison")
    roles.update(contraction="headline", no_contraction="curve", loss_information="curve")
    restates = dict.fromkeys(("loss_information", "transport_loss", "e_cmi", "variance", "binary_js"), "yes")
    restates.update(transport_weights="no", vc="no")
    for owner in (content, *content.get("curve", [])):
        for key, bound in owner["bounds"].items():
            bound.update(role=roles.get(key, "listed"), restates_gap=restates.get(key, "partly"))
    _add_reasons(content)
    unfinished = any("`max_time`" in note or note.endswith("runs are finished.") for note in content["notes"])
    return {**content, "classification": content["loss"] == "0-1 error", "finished": not unfinished}


def _add_reasons(content: Any) -> None:
    """Give every unavailable quantity in a report of version 0.1.0 the `reason` that its note holds."""
    if isinstance(content, dict) and content.get("status") == "unavailable":
        content["reason"] = content["note"].partition("Missing: ")[2] or None
    elif isinstance(content, dict | list):
        for part in content.values() if isinstance(content, dict) else content:
            _add_reasons(part)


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
