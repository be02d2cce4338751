"""Analysing a study, and showing the result."""

from collections.abc import Sequence
from typing import Any

from gencallbacks._analyse.analysis import Assumptions, analyse, write_report
from gencallbacks._errors import describe, warn
from gencallbacks._report import Report
from gencallbacks._show.terminal import show
from gencallbacks._show.wandb import log_report
from gencallbacks._store.store import Store


def publish(store: Store, loggers: Sequence[Any] = (), assumptions: Assumptions | None = None) -> Report:
    """The file comes first, so that no failure of a display loses the result."""
    report = analyse(store, assumptions)
    write_report(store, report)
    show(report, store.path)
    for logger in loggers:
        if any(kind.__name__ == "WandbLogger" for kind in type(logger).__mro__):
            try:
                log_report(report, logger.experiment)
            except Exception as error:
                warn(f"The report is in {store.path}, but W&B did not take it ({describe(error)}).")
    return report
