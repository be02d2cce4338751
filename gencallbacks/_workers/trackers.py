"""Stand-ins for W&B and other experiment trackers. They take any call, and record nothing."""

import math
import os
import sys
from importlib import import_module
from typing import Any

_READABLE = ("id", "name", "project", "entity", "group", "job_type", "notes", "tags", "sweep_id")
# The functions of a tracker's module that act on the active run, by how their names begin.
_ON_THE_RUN = {
    "wandb": ("alert", "define_", "finish", "link_", "log", "mark_", "save", "teardown", "unwatch", "use_", "watch"),
    "mlflow": ("active_run", "end_run", "log_", "set_experiment", "set_tag", "start_run"),
}
_RUN_PACKAGES = ("aim", "clearml", "comet_ml", "dvclive", "mlflow", "neptune", "tensorboardX")


class Sink:
    """Takes any call, attribute or `with` block, and does nothing."""

    def __call__(self, *args: object, **kwargs: object) -> "Sink":
        return self

    __enter__ = __getitem__ = __setitem__ = __call__

    def __exit__(self, *args: object) -> None:
        return None

    def __getattr__(self, name: str) -> "Sink":
        if name.startswith("__"):
            raise AttributeError(name)
        return Sink()


class _Values(dict[str, object]):
    """A run's config or summary: a dict whose keys are attributes too."""

    __setattr__ = dict.__setitem__

    def __getattr__(self, name: str) -> object:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def update(self, values: Any = (), **_: object) -> None:  # type: ignore[override]
        super().update(vars(values) if hasattr(values, "__dict__") and not hasattr(values, "keys") else values)

    def as_dict(self) -> dict[str, object]:
        return dict(self)


class _Summary(_Values):
    """A run's summary, in which a key that the user has set reads as NaN."""

    def __missing__(self, key: str) -> float:
        return math.nan


# What a copy gets in place of the user's W&B run.
run: Any = Sink()
vars(run).update(config=_Values(), summary=_Summary())


def describe_users() -> dict[str, dict[str, object]]:
    """The trackers that this process has imported, each with what a copy may read of its run."""
    found: dict[str, dict[str, object]] = {name: {} for name in _ON_THE_RUN if name in sys.modules}
    active = getattr(sys.modules.get("wandb"), "run", None)
    if active is not None:
        found["wandb"] = {name: getattr(active, name, None) for name in _READABLE}
        found["wandb"]["config"] = active.config.as_dict()
    return found


def stand_in(users: dict[str, dict[str, object]]) -> None:
    """In a worker, replace these trackers, and begin the stand-in's run anew."""
    described = dict(users.get("wandb", {}))
    run.summary.clear()
    run.config.clear()
    run.config.update(described.pop("config", {}))
    vars(run).update(described, step=0, dir=os.getcwd())
    for name in users:
        names = vars(import_module(name))
        names.update({each: Sink() for each in names if each.startswith(_ON_THE_RUN[name])})
        if name == "wandb":
            names.update(run=run, config=run.config, summary=run.summary, init=lambda *_, **__: run)


def reduction(kind: type) -> tuple[object, ...] | None:
    """How an object of this class is pickled if it is a tracker's, and else None."""
    package = kind.__module__.partition(".")[0]
    if package == "wandb" and kind.__name__ in ("Run", "Config", "SummaryDict"):
        return _of_the_run, ({"Config": "config", "SummaryDict": "summary"}.get(kind.__name__),)
    if package in _RUN_PACKAGES or any(base.__name__ == "SummaryWriter" for base in kind.__mro__):
        return Sink, ()
    return None


def _of_the_run(name: str | None) -> object:
    return run if name is None else getattr(run, name)
