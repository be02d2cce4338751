"""Tables as CSV files in which a user's text stays text."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any

from gencallbacks._report import Example, Report

EXAMPLE_COLUMNS = [name for name in Example.__dataclass_fields__ if name != "picture"]


def as_csv(rows: Sequence[Mapping[str, Any]], columns: Sequence[str] = ()) -> bytes:
    columns = columns or list(dict.fromkeys(key for row in rows for key in row))
    with io.StringIO() as text:
        writer = csv.writer(text)
        writer.writerow(map(cell, columns))
        writer.writerows([cell(row.get(column)) for column in columns] for row in rows)
        return text.getvalue().encode(errors="backslashreplace")


def examples_csv(report: Report) -> bytes:
    return as_csv([vars(example) for example in report.examples], EXAMPLE_COLUMNS)


def cell(value: Any) -> Any:
    """A value as it goes into a CSV file. Text that a spreadsheet would run as a formula gets an apostrophe first.

    >>> cell("=1+1"), cell("cat"), cell(-1.5)
    ("'=1+1", 'cat', -1.5)
    """
    risky = isinstance(value, str) and (value.lstrip()[:1] in tuple("=+-@") or value[:1] in ("\t", "\r"))
    return f"'{value}" if risky else value
