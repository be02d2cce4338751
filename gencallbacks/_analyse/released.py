"""The report on a stored study of any format. Today's estimators cannot repeat an earlier release's figures."""

from dataclasses import replace

from gencallbacks._analyse.analysis import analyse
from gencallbacks._analyse.inputs import Assumptions
from gencallbacks._errors import SetupError
from gencallbacks._report.file import read_report
from gencallbacks._report.format_1 import EARLIER_METHOD
from gencallbacks._report.report import FILE, Report
from gencallbacks._store.store import Store


def report_on(store: Store, assumptions: Assumptions | None = None) -> Report:
    """A new analysis, unless an earlier release stored the study and its report.

    If that report was written before the runs, they get today's analysis, as far as their scores allow one.
    """
    if not store.has_earlier_format() or not (store.path / FILE).exists():
        return analyse(store, assumptions)
    stored = read_report(store.path / FILE)
    if assumptions not in (None, Assumptions()):
        raise SetupError(
            f"Another version of gencallbacks stored the study in {store.path}. Its figures cannot be computed again, "
            "so they are kept, and take no new constants or metric. Leave those out, or put the constants with a "
            "bound's `inputs` into the formulas of `gencallbacks.bounds`."
        )
    if stored.gap.value is not None or store.has_only_a_model():
        return stored
    found = analyse(store)
    if found.gap.value is None:
        return stored
    notes = [*found.notes, *(note for note in stored.notes if note == EARLIER_METHOD)]
    return replace(found, model=stored.model or found.model, notes=notes)
