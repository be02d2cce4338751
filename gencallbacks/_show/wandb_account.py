"""W&B from the command line: a run of our own, no login prompt, and the saved workspace."""

import netrc
import os
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from gencallbacks._errors import Refusal, describe
from gencallbacks._report import Report
from gencallbacks._show.progress import say
from gencallbacks._show.scalars import EPOCH, PREFIX, is_logger
from gencallbacks._show.wandb import log_report

_OFFLINE = ("offline", "dryrun", "disabled")
_HEADLINE = ("gap", "bounds/contraction", "information", "eta", "model_gap")
_CURVES = {
    "Gap and bounds": ("gap", "bounds/contraction", "bounds/no_contraction", "bounds/loss_information"),
    "Information, nats": ("information", "information_in_loss"),
    "eta": ("eta",),
    "Transport cost": ("transport/lower", "transport/upper"),
}


def never_prompt(logger: Any) -> None:
    if is_logger(logger, "WandbLogger"):
        arguments = logger._wandb_init
        if not logger._offline and arguments.get("mode") not in _OFFLINE and not _can_log_in():
            arguments["mode"] = _offline_mode()


def log_stored(report: Report, out: Path, with_workspace: bool) -> None:
    import wandb

    online = os.environ.get("WANDB_MODE") not in _OFFLINE and _can_log_in()
    if with_workspace and not online:
        raise Refusal("A workspace is saved on W&B's server. Run `wandb login` and go online, or drop `--workspace`.")
    project = os.environ.get("WANDB_PROJECT", "gencallbacks")
    if with_workspace:
        workspace("", project)
    try:
        with wandb.init(
            project=project, name=out.name, config=report.settings, mode=None if online else _offline_mode()
        ) as run:
            log_report(report, run, out)
            if with_workspace:
                say(f"The workspace is at {workspace(run.entity, run.project).save().url}")
    except Exception as error:
        raise OSError(f"The report is in {out}, but W&B did not take it ({describe(error)})") from error


def workspace(entity: str, project: str) -> Any:
    try:
        import wandb_workspaces.reports.v2 as panel
        import wandb_workspaces.workspaces as layout
    except ImportError:
        raise Refusal(
            "`--workspace` needs wandb-workspaces. Install gencallbacks with its extra [workspace]."
        ) from None
    sections: dict[str, list[Any]] = {
        "Generalization": [
            *(panel.BarPlot(title=name, metrics=[PREFIX + name]) for name in _HEADLINE),
            panel.ScatterPlot(title="The bound against the gap", x=f"{PREFIX}gap", y=f"{PREFIX}bounds/contraction"),
            panel.WeavePanelSummaryTable(table_name=f"{PREFIX}figures"),
        ],
        "Over epochs": [
            panel.LinePlot(title=title, x=EPOCH, y=[f"{PREFIX}curve/{name}" for name in names])
            for title, names in _CURVES.items()
        ],
        "Layers and examples": [
            panel.WeavePanelSummaryTable(table_name=f"{PREFIX}layers"),
            *(panel.MediaBrowser(media_keys=[PREFIX + key]) for key in ("most_memorised", "probably_mislabelled")),
        ],
    }
    built = [layout.Section(name=name, panels=panels, is_open=True) for name, panels in sections.items()]
    return layout.Workspace(name="Generalization", entity=entity, project=project, sections=built)


def _offline_mode() -> Any:
    if (mode := os.environ.get("WANDB_MODE")) in _OFFLINE:
        return mode
    say("You are not logged in to W&B, so the run is kept offline. `wandb login`, then `wandb sync`, uploads it.")
    return "offline"


def _can_log_in() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    import wandb

    host = urlsplit(wandb.setup().settings.base_url).netloc
    for file in filter(None, (os.environ.get("NETRC"), "~/.netrc", "~/_netrc")):
        with suppress(OSError, netrc.NetrcParseError):
            return netrc.netrc(os.path.expanduser(file)).authenticators(host) is not None
    return False
