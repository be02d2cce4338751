"""Keeps copies out of the user's W&B run, TensorBoard writers and log files."""

import logging
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from gencallbacks._isolation.switches import Guard, Replacement, active_guard, unguarded

_READABLE = ("id", "name", "project", "entity", "group", "job_type", "notes", "tags", "sweep_id", "settings")
# What the `wandb` module offers on behalf of the active run.
_OF_THE_RUN = (
    *("alert", "config", "define_metric", "finish", "link_model", "log", "log_artifact", "log_model", "save"),
    *("summary", "teardown", "unwatch", "use_artifact", "use_model", "watch"),
)
_latest_run: Any = None


def remember_wandb_run() -> None:
    """Note the active run, so that copies can still read its config after the user's own hook has finished it."""
    global _latest_run
    _latest_run = getattr(sys.modules.get("wandb"), "run", None) or _latest_run


def tracker_replacements() -> list[Replacement]:
    """For the trackers that the user's script has imported."""
    found = [Replacement(logging.FileHandler, name, _nothing) for name in ("emit", "close")]
    found += [Replacement(logging, "basicConfig", _nothing), Replacement(logging.Logger, "removeHandler", _nothing)]
    found += [Replacement(logging.Logger, "addHandler", _add_handler)]
    for name in ("tensorboard.summary.writer.event_file_writer", "tensorboardX.event_file_writer"):
        writer = getattr(sys.modules.get(name), "EventFileWriter", None)
        found += [Replacement(writer, method, _nothing) for method in ("add_event", "flush")]
        found += (
            [Replacement(writer, "__init__", _open_writer), Replacement(writer, "close", _nothing)] if writer else []
        )
    if (wandb := sys.modules.get("wandb")) is not None:
        run = wandb.sdk.wandb_run.Run
        found += [
            Replacement(wandb, "init", lambda guard, *_, **__: stand_in_run(guard)),
            # The methods that `from wandb import log` has bound already read the run's attributes through these.
            Replacement(run, "__getattribute__", _attribute_of_run),
            Replacement(run, "__setattr__", _nothing),
        ]
    return found


@contextmanager
def wandb_module_switched() -> Iterator[None]:
    """Give guarded threads a stand-in for `wandb.run` and its shortcuts, whether or not a run is active."""
    wandb = sys.modules.get("wandb") or ModuleType("wandb")
    kind, wandb.__class__ = type(wandb), _SwitchedModule
    try:
        yield
    finally:
        wandb.__class__ = kind


class _SwitchedModule(ModuleType):
    def __getattribute__(self, name: str) -> Any:
        if (name == "run" or name in _OF_THE_RUN) and (guard := active_guard()) is not None:
            return stand_in_run(guard) if name == "run" else getattr(stand_in_run(guard), name)
        return super().__getattribute__(name)


class _Sink:
    """Takes any call, attribute or `with` block, and does nothing."""

    def __call__(self, *args: Any, **kwargs: Any) -> "_Sink":
        return self

    __enter__ = __getitem__ = __setitem__ = __call__

    def __exit__(self, *args: Any) -> None:
        return None

    def __getattr__(self, name: str) -> "_Sink":
        if name.startswith("__"):
            raise AttributeError(name)
        return _Sink()


class _Values(dict[str, Any]):
    """A run's config or summary: a dict whose keys are attributes too."""

    __setattr__ = dict.__setitem__

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def update(self, values: Any = (), **_: Any) -> None:  # type: ignore[override]
        super().update(vars(values) if hasattr(values, "__dict__") and not hasattr(values, "keys") else values)

    def as_dict(self) -> dict[str, Any]:
        return dict(self)


class _Summary(_Values):
    """A run's summary, in which a key that the user has set reads as NaN."""

    def __missing__(self, key: str) -> float:
        return math.nan


def stand_in_run(guard: Guard) -> _Sink:
    """A run that has the user's names and config, an empty summary, and logs nothing."""
    if "wandb" not in guard.stand_ins:
        run = guard.stand_ins["wandb"] = _Sink()
        vars(run).update(config=_Values(), summary=_Summary(), step=0, id="copy", _attach_id=None, _is_finished=False)
        with unguarded():
            vars(run)["dir"] = os.getcwd()
            if _latest_run is not None:
                # In a forked child, reading a property would otherwise connect to the user's run.
                attach, _latest_run._attach_id = _latest_run._attach_id, None
                vars(run).update({name: getattr(_latest_run, name, None) for name in _READABLE})
                vars(run).update(config=_Values(_latest_run.config.as_dict()), _settings=_latest_run._settings)
                _latest_run._attach_id = attach
    return guard.stand_ins["wandb"]


def _add_handler(guard: Guard, real: Callable[..., Any], logger: logging.Logger, handler: logging.Handler) -> None:
    """A handler of a copy's private file would stay, and keep the user's own code from adding the real one."""
    if not isinstance(handler, logging.FileHandler):
        real(logger, handler)


def _open_writer(guard: Guard, real: Callable[..., Any], writer: Any, /, *args: Any, **kwargs: Any) -> None:
    """A TensorBoard writer that a copy opens is closed with the copy. Only the user's own must stay open."""
    real(writer, *args, **kwargs)
    guard.undo.callback(writer.close)


def _attribute_of_run(guard: Guard, real: Callable[..., Any], run: Any, name: str) -> Any:
    return real(run, name) if name.startswith("__") else getattr(stand_in_run(guard), name)


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None
