"""`gencallbacks report` and `gencallbacks compare`, which read stored studies and train nothing."""

import argparse
import json
import os
from collections.abc import Mapping
from pathlib import Path

from gencallbacks._analyse.analysis import Assumptions
from gencallbacks._analyse.candidate import Candidate, read_candidate
from gencallbacks._analyse.ranking import rank
from gencallbacks._analyse.released import report_on
from gencallbacks._errors import LARGEST_CONSTANT, SetupError, as_utf8, local_path
from gencallbacks._ranking import Ranking
from gencallbacks._report import FILE, Report, as_data
from gencallbacks._report_file import load_report
from gencallbacks._show.compare import comparison_page, failures, show_comparison
from gencallbacks._show.differences import names_of, with_letters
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
    if arguments.share_examples and not (arguments.wandb or arguments.workspace):
        raise SetupError("`--share-examples` says what W&B gets, and nothing is logged. Add `--wandb`, or drop it.")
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
        log_stored(found, store.path, with_workspace=arguments.workspace, share_examples=arguments.share_examples)


def compare(arguments: argparse.Namespace) -> None:
    """Rank studies by their held-out loss, in the terminal or as JSON, and as a page."""
    typed = {_study_at(local_path("DIR", each).resolve()): as_utf8(each) for each in arguments.studies}
    page = local_path("--out", arguments.out)
    if len(typed) < 2:
        raise SetupError("Name at least two different studies. `gencallbacks report DIR` shows a single one.")
    in_a_study = any((page.parent / name).exists() for name in ("manifest.json", FILE))
    if page.suffix not in (".html", ".htm") or (in_a_study and page.stem == "report"):
        raise SetupError(f"`--out` must name an HTML file other than a study's own report, not {page}.")
    shared = os.path.commonpath([path.parent for path in typed])
    paths = {as_utf8(str(path.relative_to(shared))): path for path in typed}
    reports = {folder: _report_of(path) for folder, path in paths.items()}
    candidates = {folder: read_candidate(reports[folder], _store_at(path)) for folder, path in paths.items()}
    ranking, in_order, renamed = _ranked(reports, candidates)
    if arguments.json:
        rows = [
            {
                "path": typed[paths[renamed.get(x.name, x.name)]],
                "heldout_loss": x.heldout_loss,
                "behind": as_data(x.behind),
            }
            for x in ranking.places
        ]
        print(json.dumps({"ranking": rows}, indent=1, allow_nan=False))
        for warning in failures(in_order):
            say(warning)
    else:
        show_comparison(ranking, in_order, renamed)
    # A study may be named after its settings, and the ranking's sentences quote the names.
    write_atomically(page, comparison_page(*_ranked(with_letters(reports), candidates)).encode())
    say(f"The page is {page}")


def _ranked(
    reports: Mapping[str, Report], candidates: Mapping[str, Candidate]
) -> tuple[Ranking, dict[str, Report], dict[str, str]]:
    """The ranking of the studies in some folders, their reports in its order, and the folder of each renamed one."""
    folders = {name: folder for folder, name in names_of(reports).items()}
    ranking = rank({name: [candidates[folder]] for name, folder in folders.items()})
    in_order = {place.name: reports[folders[place.name]] for place in ranking.places}
    return ranking, in_order, {name: folder for name, folder in folders.items() if name != folder}


def _study_at(path: Path) -> Path:
    """The folder of a study's own report, and any other path as it is."""
    return path.parent if path.name == FILE and path.is_file() else path


def _store_at(path: Path) -> Store | None:
    """None for a report that is there without its study."""
    store = Store(path)
    return store if (store.exists() and (path / "request.json").exists()) or store.has_only_a_model() else None


def _report_of(path: Path) -> Report:
    """The stored report. A study without one, or that may have gone on since, gets an analysis that is not written."""
    if not path.is_file() and not (path / FILE).exists():
        return report_on(Store(path))
    stored, store = load_report(path), _store_at(path)
    return stored if stored.finished or store is None else report_on(store)
