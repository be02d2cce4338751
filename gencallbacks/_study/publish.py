"""Analysing a study, and showing the result."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gencallbacks._analyse.analysis import Assumptions, analyse, write_report
from gencallbacks._errors import describe, warn
from gencallbacks._report import EXAMPLES_FILE, PAGE_FILE, Report
from gencallbacks._show.page import page
from gencallbacks._show.scalars import is_logger, log_scalars
from gencallbacks._show.tables import examples_csv
from gencallbacks._show.terminal import show
from gencallbacks._show.wandb import log_report
from gencallbacks._store.files import write_atomically
from gencallbacks._store.store import Store


def publish(store: Store, loggers: Sequence[Any] = (), step: int = 0, assumptions: Assumptions | None = None) -> Report:
    """The files come first, so that no failure of a display loses the result."""
    report = analyse(store, assumptions)
    write_report(store, report)
    write_atomically(store.path / EXAMPLES_FILE, examples_csv(report))
    write_atomically(store.path / PAGE_FILE, page(report).encode())
    show(report, store.path)
    for logger in loggers:
        if is_logger(logger, "WandbLogger"):
            try_to_log("W&B", store.path, partial(_to_wandb, report, logger, store))
        else:
            try_to_log(type(logger).__name__, store.path, partial(log_scalars, report, logger, step))
    return report


def try_to_log(whom: str, out: Any, log: Callable[[], None]) -> None:
    try:
        log()
    except Exception as error:
        warn(f"The report is in {out}, but {whom} did not take it ({describe(error)}).")


def _to_wandb(report: Report, logger: Any, store: Store) -> None:
    log_report(report, logger.experiment, store.path)
