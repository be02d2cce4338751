"""Tables as CSV files in which a user's text stays text."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import TypeVar

from gencallbacks._report.parts import Example, Exposed
from gencallbacks._report.report import EXAMPLE_COLUMNS, Report
from gencallbacks._report.rows import Rows
from gencallbacks._report.shown_examples import suspects

_SUSPECT_COLUMNS = ("index", "source_index", "label", "suggested_label", "heldout_score")
_EXPOSED_COLUMNS = ("index", "source_index", "level", "false_positive_rate")

T = TypeVar("T")


def as_csv(rows: Sequence[Mapping[str, object]], columns: Sequence[str] = ()) -> bytes:
    columns = columns or list(dict.fromkeys(key for row in rows for key in row))
    return _written(map(cell, columns), ([cell(row.get(column)) for column in columns] for row in rows))


def examples_csv(report: Report) -> bytes:
    return _rows_csv(report.examples, EXAMPLE_COLUMNS)


def suspects_csv(report: Report) -> bytes | None:
    """The suspects, the likeliest wrong label first, with their paths and texts if known. None if there are none."""
    found = suspects(report.examples)
    return _rows_csv(found, [*_SUSPECT_COLUMNS, *_known(found, "path", "text")]) if found else None


def exposed_csv(report: Report) -> bytes | None:
    """The training examples that the audit flags, the clearest first. None if there are none."""
    found = Rows.of(Exposed, [] if report.model is None else report.model.privacy.exposed)
    return _rows_csv(found, [*_EXPOSED_COLUMNS, *_known(found, "text")]) if found else None


def _known(rows: Rows[Example] | Rows[Exposed], *names: str) -> list[str]:
    """Those of these columns of texts that some row has."""
    return [name for name in names if any(rows.columns[name])]


def _rows_csv(rows: Rows[Example] | Rows[Exposed], names: Sequence[str]) -> bytes:
    texts = {name: list(map(cache(cell), rows.columns[name])) for name in names if rows.columns[name].dtype == object}
    return _written(names, Rows(rows.kind, {**rows.columns, **texts}).tuples(names))


def _written(header: Iterable[str], rows: Iterable[Iterable[object]]) -> bytes:
    file = io.BytesIO()
    with io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="") as text:
        writer = csv.writer(text)
        writer.writerow(header)
        writer.writerows(rows)
        text.flush()
        return file.getvalue()


def cell(value: T) -> T | str:
    """A value as it goes into a CSV file. Text that a spreadsheet would run as a formula gets an apostrophe first.

    >>> cell("=1+1"), cell("cat"), cell(-1.5)
    ("'=1+1", 'cat', -1.5)
    """
    risky = isinstance(value, str) and (value.lstrip()[:1] in tuple("=+-@") or value[:1] in ("\t", "\r"))
    return f"'{value}" if risky else value
