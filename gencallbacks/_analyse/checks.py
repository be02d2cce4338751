"""The table of checks. Each tests something that the figures assume.

To add one, write a function that returns a `Check`, and give it an entry. A check that fails comes first in the
terminal and on the page, and keeps the first screen from giving the bound, or advice on epochs or on more runs.
The note of a check that was made goes to loggers, so it must hold no name, path or example of the user's.
"""

from collections.abc import Callable
from dataclasses import dataclass

from gencallbacks._analyse.inputs import Inputs
from gencallbacks._analyse.outside import outside_check
from gencallbacks._analyse.shift import shift_check
from gencallbacks._report.parts import Check
from gencallbacks._store.records import ModelRecord


@dataclass(frozen=True)
class CheckEntry:
    """An entry of the table.

    Attributes:
        make: Gets the study's runs, of which there may be too few or none, and the record of the user's own model if
            there is one. It returns None if the report is to have no such check.
        compares_data: Whether a failure shows that the user's held-out data is unlike their training data. Their model
            then gets no information and no audit, since that difference would pass for both.
    """

    make: Callable[[Inputs, ModelRecord | None], Check | None]
    compares_data: bool = False


def make_checks(inputs: Inputs, record: ModelRecord | None) -> tuple[list[Check], bool]:
    """The report's checks, and whether one has found the held-out data to be different."""
    made = [(entry, entry.make(inputs, record)) for entry in CHECKS]
    differs = any(entry.compares_data and check is not None and check.passed is False for entry, check in made)
    return [check for _, check in made if check is not None], differs


def _outside(inputs: Inputs, record: ModelRecord | None) -> Check:
    return outside_check(inputs.runs, inputs.gap.value if inputs.runs.enough else None)


def _shift(inputs: Inputs, record: ModelRecord | None) -> Check | None:
    return None if record is None else shift_check(record)


def _course(inputs: Inputs, record: ModelRecord | None) -> Check | None:
    return Check("course", False, inputs.runs.withheld) if inputs.runs.withheld else None


CHECKS = (
    CheckEntry(_outside, compares_data=True),
    CheckEntry(_shift, compares_data=True),
    CheckEntry(_course),
)
