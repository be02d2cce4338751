"""W&B from the command line: a run of our own, no login prompt, and the saved workspace."""

import netrc
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from gencallbacks._errors import SetupError, describe
from gencallbacks._report.quantity import ON_CURVE
from gencallbacks._report.report import Report
from gencallbacks._report.selections import bound_keys
from gencallbacks._report.shown_examples import shown_examples
from gencallbacks._show.progress import say
from gencallbacks._show.scalars import PREFIX
from gencallbacks._show.sharing import shared_panels
from gencallbacks._show.wandb import log_report

if TYPE_CHECKING:
    from wandb_workspaces.workspaces import Workspace

OFFLINE_MODES = ("offline", "dryrun", "disabled")
_CURVES = ("information", "information_in_outputs", "information_in_loss", "eta", "transport/lower", "transport/upper")


def mode_without_prompt() -> Any:
    """The `mode` for `wandb.init` with which it never asks for a login: None if the user is logged in and online."""
    mode = os.environ.get("WANDB_MODE")
    if mode in OFFLINE_MODES:
        return mode
    if _can_log_in():
        return None
    say("You are not logged in to W&B, so the run is kept offline. `wandb login`, then `wandb sync`, uploads it.")
    return "offline"


def log_stored(report: Report, out: Path, *, with_workspace: bool, share_examples: bool) -> None:
    """Log a stored study's report to a new run, and if asked save a workspace for its project."""
    import wandb

    project = os.environ.get("WANDB_PROJECT", "gencallbacks")
    if with_workspace and (os.environ.get("WANDB_MODE") in OFFLINE_MODES or not _can_log_in()):
        raise SetupError(
            "A workspace is saved on W&B's server. Run `wandb login` and go online, or drop `--workspace`."
        )
    if with_workspace:
        # If the extra is not installed, this refuses before a run is made.
        workspace(report, "", project)
    config, name = _nested(report.logged_settings), out.name if share_examples else None
    # W&B would record the command line, which names the study's folder, and the working folder's repository.
    settings = wandb.Settings(
        x_disable_meta=True, x_disable_machine_info=True, disable_git=True, disable_code=True, console="off"
    )
    try:
        with wandb.init(
            project=project, name=name, config=config, settings=settings, mode=mode_without_prompt()
        ) as run:
            log_report(report, run, share_examples=share_examples)
            if with_workspace:
                layout = workspace(report, run.entity, run.project, share_examples=share_examples)
                say(f"The workspace is at {layout.save().url}")
    except Exception as error:
        raise OSError(f"The report is in {out}, but W&B did not take it ({describe(error)})") from error


def workspace(report: Report, entity: str, project: str, *, share_examples: bool = False) -> "Workspace":
    """A layout of the report's keys for W&B's app. It is built without a server."""
    try:
        import wandb_workspaces.reports.v2 as panel
        import wandb_workspaces.workspaces as layout
    except ImportError:
        raise SetupError("`--workspace` needs wandb-workspaces. Install gencallbacks[workspace].") from None
    headlines = [f"bounds/{key}" for key in bound_keys(report, "headline")]
    bars = ["gap", *headlines, "information", "information_in_outputs", "eta", "model_gap"]
    if report.model is not None:
        bars += [f"model/privacy/{source}" for source in ("weights", "outputs")]
    curves = ["gap", *(f"bounds/{key}" for key in bound_keys(report, *ON_CURVE)), *_CURVES]
    charts = [f"charts/{each.key}" for each in shared_panels(report, share_examples)]
    pictures = list(shown_examples(report)) if share_examples else []
    sections: dict[str, list[Any]] = {
        "Generalization": [
            *(panel.BarPlot(title=name, metrics=[PREFIX + name]) for name in bars),
            *(panel.ScatterPlot(title="The bound against the gap", x=f"{PREFIX}gap", y=PREFIX + y) for y in headlines),
            panel.WeavePanelSummaryTable(table_name=f"{PREFIX}figures"),
        ],
        "Charts": [panel.MediaBrowser(media_keys=[PREFIX + key]) for key in charts],
        "Over epochs": [
            panel.CustomChart(
                query={"summaryTable": {"tableKey": f"{PREFIX}curve"}},
                chart_name="wandb/line/v0",
                chart_fields={"x": "epoch", "y": name},
                chart_strings={"title": name},
            )
            for name in curves
        ],
        "Layers and examples": [
            panel.WeavePanelSummaryTable(table_name=f"{PREFIX}layers"),
            *(panel.MediaBrowser(media_keys=[PREFIX + key]) for key in pictures),
        ],
    }
    built = [layout.Section(name=name, panels=panels, is_open=True) for name, panels in sections.items()]
    return layout.Workspace(name="Generalization", entity=entity, project=project, sections=built)


def _nested(settings: Mapping[str, object]) -> dict[str, dict[str, object]]:
    """The settings in a dict for each section, since W&B reads a period in a key as a step into one.

    >>> _nested({"model.lr": 0.1, "data.split.test": 8})
    {'model': {'lr': 0.1}, 'data': {'split_test': 8}}
    """
    sections: dict[str, dict[str, object]] = {}
    for key, value in settings.items():
        section, _, name = key.partition(".")
        sections.setdefault(section, {})[name.replace(".", "_")] = value
    return sections


def _can_log_in() -> bool:
    """Whether W&B would find a key without asking for one."""
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    import wandb

    host = urlsplit(wandb.setup().settings.base_url).netloc
    for file in filter(None, (os.environ.get("NETRC"), "~/.netrc", "~/_netrc")):
        with suppress(OSError, netrc.NetrcParseError):
            return netrc.netrc(os.path.expanduser(file)).authenticators(host) is not None
    return False
