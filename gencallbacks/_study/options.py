"""The arguments of `GeneralizationCallback`, `Study` and `measure_learner`, checked."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pytorch_lightning import LightningModule
from torch.utils.data import Dataset

from gencallbacks._analyse.bounds import BOUNDS
from gencallbacks._engines.choose import ENGINES
from gencallbacks._errors import SetupError
from gencallbacks._groups import checked_groups
from gencallbacks._loaders.spec import Indexed
from gencallbacks._measure.layers import Patterns, checked_patterns
from gencallbacks._metric_names import checked_metric_name
from gencallbacks._plan import Design
from gencallbacks._user_functions import checked_name, name_of
from gencallbacks._validation import (
    checked_constant,
    checked_eta,
    checked_loss_range,
    is_number,
    local_path,
    plain,
    whole_number,
)

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = r"(\d+(?:\.\d+)?)\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:ours?|rs?)?|d(?:ays?)?)\s*"


@dataclass(frozen=True, kw_only=True)
class Options(Design):
    """The user's arguments, by their public names. `GeneralizationCallback` explains each. `max_time` is in seconds."""

    out: Path | None = None
    max_time: float | None = None
    defer: bool = False
    loss_fn: Callable[[object, object], object] | None = None
    loss_range: tuple[float, float] | None = None
    unaugmented_dataset: Indexed | None = None
    test_loader: object = None
    eta: float | tuple[float, ...] | None = None
    layers: Patterns = None
    model_factory: Callable[[], LightningModule] | None = None
    loader_factory: Callable[[Dataset[object]], object] | None = None
    match: str = "auto"
    copy_callbacks: tuple[str, ...] = ()
    replay: bool = False
    strict: bool = False
    engine: str = "auto"
    workers: int | None = None
    vc_dimension: int | None = None
    validate: bool | None = None
    groups: np.ndarray | None = None
    K: float | None = None
    share_examples: bool = False
    metric: str | Callable[..., object] | None = None
    measure: Callable[..., object] | None = None
    bounds: Mapping[str, Callable[..., object]] = field(default_factory=dict)
    describe: Callable[..., object] | None = None
    verbose: bool = True

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Options":
        """Those of an entry point's arguments that are options, each brought into its one form."""
        forms: dict[str, Callable[..., Any]] = {
            **dict.fromkeys(("checkpoints", "defer", "replay", "strict", "validate", "match", "engine"), plain),
            **dict.fromkeys(("learning_curve", "share_examples", "verbose"), plain),
            "metric": _checked_metric,
            "bounds": _checked_bounds,
            "out": lambda out: None if out is None else local_path("out", out).absolute(),
            "max_time": seconds_of,
            "loss_range": checked_loss_range,
            "eta": checked_eta,
            "K": lambda K: checked_constant("K", K),
            "groups": checked_groups,
            "layers": checked_patterns,
            "copy_callbacks": _callback_names,
            "test_loader": partial(checked_loader, "test_loader"),
            "vc_dimension": lambda count: None if count is None else whole_number("vc_dimension", count, 1),
        }
        given = {name: value for name, value in arguments.items() if name in cls.__dataclass_fields__}
        return cls(**{name: forms[name](value) if name in forms else value for name, value in given.items()})

    @property
    def users_objects(self) -> tuple[object, ...]:
        """Those that hold the user's data or code."""
        functions = self.loss_fn, self.loader_factory, self.model_factory, self.measure, self.describe
        return self.unaugmented_dataset, self.test_loader, *functions

    @property
    def metric_name(self) -> str:
        """The `metric` if that is a name, and else empty."""
        return self.metric if isinstance(self.metric, str) else ""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("loss_fn", "model_factory", "loader_factory", "measure", "describe"):
            check_callable(name, getattr(self, name))
        if not self.runs and (self.measure is not None or self.bounds):
            raise SetupError("`measure` and `bounds` are about retrained copies, and `runs=0` makes none. Drop one.")
        switches = ["defer", "replay", "strict", "share_examples", "verbose"]
        for name in switches if self.validate is None else [*switches, "validate"]:
            if not isinstance(getattr(self, name), bool):
                raise SetupError(f"`{name}` must be True or False, not {getattr(self, name)!r}.")
        if self.match not in ("auto", "epochs", "steps"):
            raise SetupError(f'`match` must be "auto", "epochs" or "steps", not {self.match!r}.')
        if not isinstance(self.engine, str) or self.engine not in ENGINES:
            raise SetupError(f"`engine` must be one of {', '.join(ENGINES)}, not {self.engine!r}.")
        if self.workers is not None:
            whole_number("workers", self.workers, 1)


def _checked_metric(metric: object) -> str | Callable[..., object] | None:
    if isinstance(metric, str):
        return checked_metric_name(metric)
    if metric is None or (callable(metric) and not isinstance(metric, type)):
        return metric
    raise SetupError(f'`metric` must be a name such as "auroc", a torchmetrics object or a function, not {metric!r}.')


def _checked_bounds(given: object) -> dict[str, Callable[..., object]]:
    """The argument `bounds` by name. It is a function, a list of them or a dict."""
    if isinstance(given, Mapping):
        named = list(given.items())
    else:
        listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
        named = [(name_of(function, "your bound"), function) for function in listed]
    found: dict[str, Callable[..., object]] = {}
    for name, function in named:
        if not callable(function):
            raise SetupError(f"`bounds` takes a function of the runs, a list or a dict of them, not {function!r}.")
        if checked_name("bounds", name) in {*BOUNDS, *found}:
            raise SetupError(f"There is a bound {name!r} already. Give `bounds` a dict with another name for it.")
        found[name] = function
    return found


def _callback_names(given: object) -> tuple[str, ...]:
    given = () if given is None else plain(given)
    names = tuple(given) if isinstance(given, Collection) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise SetupError(
            f'`copy_callbacks` takes the class names of callbacks, such as ["MyAveraging"], not {given!r}.'
        )
    return names


def check_callable(name: str, value: object) -> None:
    if value is not None and not callable(value):
        raise SetupError(f"`{name}` must be a function, not {value!r}.")


def checked_loader(name: str, loader: Any) -> object:
    """The argument `name`, with several loaders in a plain list or dict. Raises `SetupError` for a dataset."""
    parts = loader.values() if isinstance(loader, Mapping) else loader if isinstance(loader, Sequence) else ()
    if parts and all(hasattr(part, "dataset") for part in parts):
        return dict(loader) if isinstance(loader, Mapping) else list(loader)
    is_dataset = hasattr(loader, "__getitem__") and not isinstance(loader, list | tuple | dict)
    if loader is not None and (is_dataset or not hasattr(loader, "__iter__")):
        raise SetupError(
            f"`{name}` must give batches, and a {type(loader).__name__} does not. Wrap it in a DataLoader."
        )
    return loader


def seconds_of(max_time: object) -> float | None:
    """Parse a duration.

    >>> seconds_of("1h30m"), seconds_of("00:02:00:00"), seconds_of(90)
    (5400.0, 7200.0, 90.0)
    """
    if max_time is None:
        return None
    seconds = max_time.total_seconds() if isinstance(max_time, timedelta) else max_time
    if isinstance(max_time, str):
        text = max_time.strip().lower()
        if re.fullmatch(f"({_PART})+", text):
            seconds = sum(float(count) * _UNITS[unit[0]] for count, unit in re.findall(_PART, text))
        elif re.fullmatch(r"\d+(:\d+){2,3}", text):
            seconds = sum(
                int(count) * unit for count, unit in zip(text.split(":")[::-1], _UNITS.values(), strict=False)
            )
        elif re.fullmatch(r"\d+(\.\d+)?", text):
            seconds = float(text)
    if not is_number(seconds) or seconds <= 0:
        raise SetupError(
            f'`max_time` must be a positive duration such as "90s", "30m", "1h30m" or "DD:HH:MM:SS", a number of '
            f"seconds, or None for no limit, not {max_time!r}."
        )
    return float(seconds)
