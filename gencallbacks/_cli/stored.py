"""`gencallbacks report` and `gencallbacks compare`, which read stored studies and train nothing."""

import argparse
import os
from pathlib import Path

from gencallbacks._analyse.analysis import Assumptions, analyse
from gencallbacks._errors import LARGEST_CONSTANT, SetupError, as_utf8, local_path
from gencallbacks._report import FILE, Report
from gencallbacks._report_file import load_report
from gencallbacks._show.compare import comparison_page, show_comparison
from gencallbacks._show.figures import save_figures
from gencallbacks._show.panels import panels
from gencallbacks._show.progress import say
from gencallbacks._show.terminal import show_details
from gencallbacks._show.wandb_account import log_stored
from gencallbacks._store.files import write_atomically
from gencallbacks._store.store import Store
from gencallbacks._study.publish import publish


def report(arguments: argparse.Namespace) -> None:
    """Analyse a stored study again with the user's constants, and rewrite its report."""
    for flag, value in (("--K", arguments.K), ("--R", arguments.R)):
        if value is not None and value > LARGEST_CONSTANT:
            raise SetupError(f"`{flag}` can be at most {LARGEST_CONSTANT:g}, or the bounds overflow, not {value:g}.")
    # Otherwise POT imports these when it is first used, which takes seconds and hundreds of megabytes.
    for library in ("PYTORCH", "JAX", "CUPY", "TENSORFLOW"):
        os.environ.setdefault(f"POT_BACKEND_DISABLE_{library}", "1")
    store = Store(local_path("DIR", arguments.out))
    found = publish(store, assumptions=Assumptions(arguments.eta, arguments.K, arguments.R, arguments.vc_dimension))
    if arguments.details:
        show_details(found)
    if arguments.figures:
        say(f"{len(save_figures(panels(found), store.path / 'figures'))} files are in {store.path / 'figures'}")
    if arguments.wandb or arguments.workspace:
        log_stored(found, store.path, arguments.workspace)


def compare(arguments: argparse.Namespace) -> None:
    """Show studies side by side, in the terminal and as a page."""
    paths = list(dict.fromkeys(local_path("DIR", each).resolve() for each in arguments.studies))
    page = local_path("--out", arguments.out)
    if len(paths) < 2:
        raise SetupError("Name at least two different studies. `gencallbacks report DIR` shows a single one.")
    if page.suffix not in (".html", ".htm") or ((page.parent / "manifest.json").exists() and page.stem == "report"):
        raise SetupError(f"`--out` must name an HTML file other than a study's own report, not {page}.")
    shared = os.path.commonpath([path.parent for path in paths])
    reports = {as_utf8(str(path.relative_to(shared))): _report_of(path) for path in paths}
    show_comparison(reports)
    write_atomically(page, comparison_page(reports).encode())
    say(f"The page is {page}")


def _report_of(path: Path) -> Report:
    """The stored report, or for a study without one a new analysis that is not written."""
    return load_report(path) if path.is_file() or (path / FILE).exists() else analyse(Store(path))
