"""The steps of a study, from its plan to its report. docs/architecture.md draws them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from pytorch_lightning.loggers import Logger

from gencallbacks._errors import SetupError
from gencallbacks._report.report import Report
from gencallbacks._show.terminal import show_own_model
from gencallbacks._store.records import ModelRecord, Request
from gencallbacks._store.store import Store
from gencallbacks._study.options import Options
from gencallbacks._study.publish import save_report, show_report
from gencallbacks._study.spec import StudySpec
from gencallbacks._study.users_functions import analyse_with


def run_study(spec: StudySpec, train: Callable[[], None], loggers: Sequence[Logger] = (), step: int = 0) -> Report:
    """Plan, train, record, store, analyse, report, show.

    Args:
        spec: The study.
        train: Trains, records and stores whatever the store lacks, by `run_jobs`.
        loggers: The user's loggers, which get the report at `step`.
    """
    store = plan_study(spec)
    train()
    return report_on_stored(store, spec.options, loggers, step)


def report_on_stored(store: Store, options: Options, loggers: Sequence[Logger] = (), step: int = 0) -> Report:
    """Analyse, report and show whatever is stored."""
    report = analyse_with(store, options)
    save_report(store, report)
    show_report(store, report, loggers, step, share_examples=options.share_examples)
    return report


def report_on_model(
    store: Store, record: ModelRecord, request: Request, options: Options, loggers: Sequence[Logger] = (), step: int = 0
) -> Report:
    """The same steps for the user's model alone, which needs no plan and no training."""
    store.check_for_model()
    store.write_request(request)
    store.write_model(record)
    return report_on_stored(store, options, loggers, step)


def report_before_the_runs(store: Store, options: Options) -> None:
    """Write the report as it stands before copies train, and say in a line how the user's model does."""
    report = analyse_with(store, options)
    with suppress(SetupError):
        save_report(store, report)
    show_own_model(report, store.path)


def plan_study(spec: StudySpec) -> Store:
    """Start the study's folder or join it, and store the analysis's settings. It keeps its engine and checks."""
    spec.store.create(spec.manifest(), spec.fingerprint)
    request = spec.request()
    with suppress(SetupError):
        earlier = spec.store.read_request()
        request = replace(request, engine=earlier.engine, engine_note=earlier.engine_note, excused=earlier.excused)
    spec.store.write_request(request)
    return spec.store
