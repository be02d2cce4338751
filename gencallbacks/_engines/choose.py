"""Picks the engine. A fast one is taken only if its trial matches a plain fit."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial

from gencallbacks._engines.backends import FAST_BACKENDS, Backend, LightningBackend, Workload
from gencallbacks._engines.cluster import Cluster
from gencallbacks._engines.engine import Engine, Executor
from gencallbacks._engines.trial import Trial, baseline_trial, check_match
from gencallbacks._engines.workers import Workers, default_worker_count
from gencallbacks._errors import EngineNotSupported, first_line, log

# `engine=` takes each one's name. "auto" tries only the workers, since a cluster is not ours to use unasked.
EXECUTORS: tuple[type[Executor], ...] = (Workers, Cluster)
_BACKEND_NAMED = {LightningBackend.name: LightningBackend} | {kind.name: kind for kind in FAST_BACKENDS}
_EXECUTOR_NAMED = {kind.name: kind for kind in EXECUTORS}
ENGINES = ("auto", *_BACKEND_NAMED, *_EXECUTOR_NAMED)
# Below these a study is over before trials, or new Python processes, would have paid for themselves.
_STEPS_FOR_TRIALS = 1500
_SECONDS_FOR_PROCESSES = 90
_FASTER = 1.15


class Chooser:
    """Runs the trials of one study's engines against the `plain` one. `workers` is the user's argument."""

    def __init__(self, lightning: Engine, workers: int | None, workload: Workload) -> None:
        self._lightning, self._workers, self._workload = lightning, workers, workload
        self._refused: dict[str, str] = {}

    def named(self, name: str) -> Engine:
        """The engine that the user has asked for, or `EngineNotSupported`. An executor gets the fastest backend."""
        if name in _BACKEND_NAMED:
            return self._local_engine(_BACKEND_NAMED[name])
        single = next((engine for engine in self._fast_engines(stacks=False)), self._lightning)
        return self._executor_engine(_EXECUTOR_NAMED[name], single.backend, self._workers)

    def automatic(self, earlier: str) -> Engine:
        """The fastest engine, or the `earlier` one that began the study: rounding differs between engines."""
        count = self._workers or default_worker_count(self._lightning.runner.copies.learner.device, all_gpus=False)
        if again := self._attempt(earlier, partial(self._stored_engine, earlier, count)):
            return again
        if self._workload.steps < _STEPS_FOR_TRIALS and self._workload.seconds < _SECONDS_FOR_PROCESSES:
            return replace(self._lightning, note="The study is too short for a fast path to pay.")
        found = self._fast_engines(stacks=True)
        single = next((engine for engine in found if engine.members == 1), self._lightning)
        best = max(engine.speedup for engine in (self._lightning, *found))
        if count < 2:
            self._refused["workers"] = "torch has one thread or one device"
        elif not self._lightning.local.fork and self._workload.seconds / best < _SECONDS_FOR_PROCESSES:
            self._refused["workers"] = "starting them would cost more than they save"
        elif best < count * single.speedup:
            found += filter(
                None, [self._attempt("workers", partial(self._executor_engine, Workers, single.backend, count))]
            )
        fast = [engine for engine in found if engine.speedup >= _FASTER]
        chosen = max(fast, key=lambda engine: engine.speedup, default=self._lightning)
        for engine in found:
            if engine is not chosen:
                engine.close()
            if not fast:
                self._refused[engine.name] = "its trial was not clearly faster than a plain fit"
        return replace(chosen, note=self._reasons())

    @cached_property
    def _baseline(self) -> Trial:
        with _ruled_out_on_error(self._lightning.name):
            return self._lightning.local.call(baseline_trial, self._lightning.runner)

    def _stored_engine(self, name: str, count: int) -> Engine | None:
        """The engine that a stored study names, unless that is none or a cluster."""
        place, _, backend = name.partition("+")
        if place == Workers.name:
            return self._executor_engine(
                Workers, self._local_engine(_BACKEND_NAMED[backend or "lightning"]).backend, count
            )
        return self._local_engine(_BACKEND_NAMED[name]) if name in _BACKEND_NAMED else None

    def _fast_engines(self, stacks: bool) -> list[Engine]:
        """The backends whose trial matches on the user's device, the fastest first."""
        found = [self._attempt(kind.name, partial(self._local_engine, kind, stacks)) for kind in FAST_BACKENDS]
        return sorted(filter(None, found), key=lambda engine: -engine.speedup)

    def _local_engine(self, kind: type[Backend], stacks: bool = True) -> Engine:
        """The first variant of a backend whose trial matches on the user's device."""
        if kind is LightningBackend:
            return self._lightning
        runner, failure = self._lightning.runner, EngineNotSupported("it trains several copies at once")
        workload = replace(self._workload, activation_bytes=self._baseline.activation_bytes)
        for backend in kind.variants(runner.copies, workload):
            if stacks or backend.members == 1:
                try:
                    return self._checked_and_timed(replace(self._lightning, backend=backend))
                except EngineNotSupported as reason:
                    failure = reason
        raise failure

    def _executor_engine(self, kind: type[Executor], backend: Backend, slots: int | None) -> Engine:
        """A backend on a new executor, if its trial matches there."""
        executor = kind(self._lightning.runner, self._lightning.local, slots)
        try:
            return self._checked_and_timed(replace(self._lightning, backend=backend, executor=executor))
        except BaseException:
            executor.close()
            raise

    def _checked_and_timed(self, engine: Engine) -> Engine:
        """The engine with its speed, if its trial matches."""
        with _ruled_out_on_error(engine.name):
            trial = engine.trial()
        check_match(self._baseline, trial, engine.runner.copies.learner.start)
        ratio = self._baseline.seconds / trial.seconds if math.isfinite(self._baseline.seconds + trial.seconds) else 1
        return replace(engine, speedup=max(engine.slots, 1) * ratio)

    def _attempt(self, name: str, make: Callable[[], Engine | None]) -> Engine | None:
        """Make an engine, or note why it cannot be used."""
        try:
            return make()
        except EngineNotSupported as reason:
            self._refused[name] = str(reason)
            return None

    def _reasons(self) -> str:
        by_reason: dict[str, list[str]] = {}
        for name, reason in self._refused.items():
            by_reason.setdefault(reason, []).append(f"`{name}`")
        return " ".join(f"Not {' or '.join(names)}: {reason}." for reason, names in by_reason.items())


@contextmanager
def _ruled_out_on_error(name: str) -> Iterator[None]:
    """An error in a trial rules the engine out, and is logged in case it is a fault of ours."""
    try:
        yield
    except EngineNotSupported:
        raise
    except Exception as error:
        log.warning("The trial of `%s` failed.", name, exc_info=True)
        raise EngineNotSupported(f"its trial failed ({first_line(error)})") from error
