"""The last steps of a study: writing its report, and showing it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from gencallbacks._analyse.analysis import Assumptions
from gencallbacks._analyse.released import report_on
from gencallbacks._compat.loggers import key_prefix
from gencallbacks._errors import SetupError, describe, log, warn
from gencallbacks._report.file import read_report, report_files
from gencallbacks._report.report import EXAMPLES_FILE, EXPOSED_FILE, FILE, FORMAT, PAGE_FILE, SUSPECTS_FILE, Report
from gencallbacks._show.page import page
from gencallbacks._show.scalars import is_logger, log_scalars
from gencallbacks._show.tables import examples_csv, exposed_csv, suspects_csv
from gencallbacks._show.terminal import show
from gencallbacks._show.wandb import log_report
from gencallbacks._store.files import write_atomically
from gencallbacks._store.store import Store

if TYPE_CHECKING:
    from pytorch_lightning.loggers import Logger, WandbLogger


def publish(store: Store, assumptions: Assumptions | None = None) -> Report:
    """Analyse, report and show whatever is stored: the end of `run_study`, for a study that trains nothing now."""
    report = report_on(store, assumptions)
    save_report(store, report)
    show_report(store, report)
    return report


def save_report(store: Store, report: Report) -> None:
    """Write the report's files. Raises `SetupError` if the present ones rest on more files."""
    files = {
        EXAMPLES_FILE: examples_csv(report),
        SUSPECTS_FILE: suspects_csv(report),
        EXPOSED_FILE: exposed_csv(report),
    }
    # A report of an earlier format was read from its file, which stays as it is.
    if report.format == FORMAT:
        _refuse_poorer(report, store)
        files = {**report_files(report), **files}
    for name, content in files.items():
        if content is None:
            (store.path / name).unlink(missing_ok=True)
        else:
            write_atomically(store.path / name, content)
    write_atomically(store.path / PAGE_FILE, page(report).encode())


def show_report(
    store: Store, report: Report, loggers: Sequence["Logger"] = (), step: int = 0, *, share_examples: bool = False
) -> None:
    """Print the report, and log what may be shared of it at the user's last `step`."""
    show(report, store.path)
    for logger in loggers:
        whom = "W&B" if is_logger(logger, "WandbLogger") else type(logger).__name__
        try_to_log(whom, store.path, partial(_log, report, logger, step, share_examples))


def try_to_log(whom: str, out: Path, send: Callable[[], None]) -> None:
    """Call `send`, and only warn if it fails, since the result is on the disk already."""
    try:
        send()
    except Exception as error:
        log.warning("%s did not take the report.", whom, exc_info=True)
        remedy = f" `gencallbacks report {out} --wandb` logs it to a new run." if whom == "W&B" else ""
        warn(f"The report is in {out}, but {whom} did not take it ({describe(error)}).{remedy}")


def _refuse_poorer(new: Report, store: Store) -> None:
    """Keep the study's present report if it rests on files that are now missing or damaged."""
    lost = []
    with suppress(FileNotFoundError, SetupError):
        old = read_report(store.path / FILE)
        runs = (old.runs + old.diverged, new.runs + new.diverged)
        counts = {
            "runs": runs,
            "twins": (old.twins or 0, new.twins or 0),
            "repeats": (old.repeats or 0, new.repeats or 0),
        }
        lost = [f"{before - now} of its {name}" for name, (before, now) in counts.items() if now < before]
        if not new.finished and _sizes_below_n(new) < _sizes_below_n(old):
            lost.append("its smaller trainings")
        if old.model_gap.value is not None and new.model_gap.n is None:
            lost.append("model.safetensors")
        if old.examples.columns["picture"].any() and not store.read_pictures().images:
            lost.append("pictures.safetensors")
        lost = lost if old.fingerprint == new.fingerprint else []
    if lost:
        raise SetupError(
            f"The report in {store.path} was made from files that are now missing or damaged ({', '.join(lost)}), so "
            f"it is left as it is. Restore them or run the training script again. Or remove {FILE}, for a report on "
            "what is left."
        )


def _sizes_below_n(report: Report) -> int:
    return sum(point.n < report.n for point in report.learning_curve)


def _log(report: Report, logger: "Logger", step: int, share_examples: bool) -> None:
    if is_logger(logger, "WandbLogger"):
        run = cast("WandbLogger", logger).experiment
        log_report(report, run, prefix=key_prefix(logger), share_examples=share_examples)
    else:
        log_scalars(report, logger, step, share_examples=share_examples)
        # Lightning has finalised the logger already, and logging may have opened it again.
        logger.finalize("success")
