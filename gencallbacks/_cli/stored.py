"""`gencallbacks report` and `gencallbacks compare`, which read stored studies and train nothing."""

import argparse
import json
import os

from gencallbacks._analyse.analysis import Assumptions
from gencallbacks._comparison import checked_page, compare, study_at
from gencallbacks._errors import SetupError
from gencallbacks._metric_names import checked_metric_name
from gencallbacks._report.report import as_data
from gencallbacks._show.figures import save_figures
from gencallbacks._show.panels import panels
from gencallbacks._show.progress import say
from gencallbacks._show.terminal import show_details
from gencallbacks._show.wandb_account import log_stored
from gencallbacks._store.store import Store
from gencallbacks._study.publish import publish
from gencallbacks._validation import LARGEST_CONSTANT, as_utf8, local_path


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
    metric = "" if arguments.metric is None else checked_metric_name(arguments.metric)
    found = publish(store, Assumptions(arguments.eta, arguments.K, arguments.R, arguments.vc_dimension, metric))
    if arguments.details:
        show_details(found)
    if arguments.figures:
        say(f"{len(save_figures(panels(found), store.path / 'figures'))} files are in {store.path / 'figures'}")
    if arguments.wandb or arguments.workspace:
        log_stored(found, store.path, with_workspace=arguments.workspace, share_examples=arguments.share_examples)


def compare_studies(arguments: argparse.Namespace) -> None:
    """Rank studies, in the terminal or as JSON, and as a page."""
    page = checked_page("--out", arguments.out)
    found = compare(arguments.studies, metric=arguments.metric)
    if arguments.json:
        typed = {study_at(local_path("DIR", each)): as_utf8(each) for each in arguments.studies}
        rows = [
            {
                "path": x.path and typed[x.path],
                "value": x.value,
                "heldout_loss": x.heldout_loss,
                "behind": as_data(x.behind),
            }
            for x in found.ranking
        ]
        print(json.dumps({"metric": found.metric, "ranking": rows}, indent=1, allow_nan=False))
        for warning in found.failed_checks:
            say(warning)
    else:
        found.print()
    found.save(page)
    say(f"The page is {page}")
