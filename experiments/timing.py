"""What the benchmarks share: new processes, and timed fits and studies."""

import contextlib
import io
import logging
import multiprocessing
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pytorch_lightning as pl

from experiments.learners import QUIET
from gencallbacks import GeneralizationCallback, Report
from gencallbacks._show.progress import duration
from gencallbacks.data import Images

Rows = Iterator[tuple[str, str]]


@dataclass(frozen=True)
class Timed:
    """A study's seconds: all that its hooks add, those after the user's fit, and those announced for the latter."""

    seconds: float
    after_the_fit: float
    announced: float
    report: Report

    def __str__(self) -> str:
        return f"{self.seconds:.0f} s; {self.forecast()}"

    def forecast(self) -> str:
        off = self.announced / self.after_the_fit - 1
        return f"announced {self.announced:.0f} s for the {self.after_the_fit:.0f} s after the fit ({off:+.0%})"


def images(data: Path, kind: str, size: int) -> Images:
    source = {"mnist": ("mnist", data), "cifar": ("folder", data / "cifar10-jpeg")}[kind]
    module = Images(*source if source[1].is_dir() else ("cifar10", data), size=size, test_size=2000)
    module.setup("fit")
    return module


def seconds_to_fit(model: Callable[[], Any], *loaders: Any, seed: int = 0, **trainer: Any) -> float:
    pl.seed_everything(seed)
    began = time.perf_counter()
    pl.Trainer(**{**QUIET, "devices": 1, **trainer}).fit(model(), *loaders)
    return time.perf_counter() - began


def timed_study(fit: Callable[..., Any], out: Path, **options: Any) -> Timed:
    """`fit(callbacks=...)` is the user's training."""
    callback = GeneralizationCallback(out=out, strict=True, **options)
    spent = time_hooks([callback])
    with patch("gencallbacks._study.copy_training.duration", wraps=duration) as said:
        fit(callbacks=[callback])
    assert callback.report is not None
    assert not (out / "errors.log").exists(), (out / "errors.log").read_text()
    return Timed(sum(spent), spent[-1], said.call_args.args[0], callback.report)


def time_hooks(callbacks: list[Any]) -> list[float]:
    """A list that gets the seconds of each call of these callbacks' hooks, and of `run`, which follows the hooks."""

    def timed(hook: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> None:
            began = time.perf_counter()
            hook(*args, **kwargs)
            spent.append(time.perf_counter() - began)

        return run

    spent: list[float] = []
    for callback in callbacks:
        for name in [name for name in vars(type(callback)) if name in ("setup", "run") or name.startswith("on_")]:
            setattr(callback, name, timed(getattr(callback, name)))
    return spent


def fresh(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(quietly, function, *arguments, **keywords).result()


def quietly(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    # As in a script. A spawned process would spawn its loaders' workers too.
    multiprocessing.set_start_method(None, force=True)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return function(*arguments, **keywords)
