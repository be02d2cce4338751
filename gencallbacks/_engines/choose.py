"""Picks the engine. A fast one is taken only if its trial matches a plain fit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial

from gencallbacks._engines.backends import (
    FAST_BACKENDS,
    Backend,
    LightningBackend,
    LockstepBackend,
    LoopBackend,
    StackBackend,
)
from gencallbacks._engines.cluster import Cluster
from gencallbacks._engines.engine import Engine, Executor
from gencallbacks._engines.faults import reason_for, warn_if_unexplained
from gencallbacks._engines.match import Judge
from gencallbacks._engines.trial import PlainSteps, Trial
from gencallbacks._engines.workers import Workers, default_worker_count
from gencallbacks._engines.workload import Workload
from gencallbacks._errors import EngineNotSupported, first_line, log
from gencallbacks._isolation.worker import OutOfTime
from gencallbacks._train.memory import give_back, is_out_of_memory

# `engine=` takes each one's name. "auto" tries only the workers, since a cluster is not ours to use unasked.
EXECUTORS: tuple[type[Executor], ...] = (Workers, Cluster)
_BACKEND_NAMED = {LightningBackend.name: LightningBackend} | {kind.name: kind for kind in FAST_BACKENDS}
_EXECUTOR_NAMED = {kind.name: kind for kind in EXECUTORS}
ENGINES = ("auto", *_BACKEND_NAMED, *_EXECUTOR_NAMED)
# Below these a study is over before trials, or new Python processes, would have paid for themselves.
_STEPS_FOR_TRIALS, _SECONDS_FOR_TRIALS = 1500, 30
_SECONDS_FOR_PROCESSES = 20
_FASTER = 1.15
# A step on the CPU that takes longer, or that convolves, is arithmetic, of which a stack saves nothing.
_STEP_FOR_A_STACK = 0.02
# The share of a step that must go to loading, for copies in lockstep to be worth a trial.
# Shared draws raise the information a little, so a small gain is not worth it.
_LOADING_FOR_GROUPS = 0.4


class Chooser:
    """Runs the trials of one study's engines against the `lightning` one. `workers` is the user's argument."""

    def __init__(self, lightning: Engine, workers: int | None, workload: Workload) -> None:
        self._lightning, self._workers, self._workload = lightning, workers, workload
        self._copies, self._judge = lightning.runner.copies, Judge(lightning)
        self._jobs, self._device = self._copies.plan.jobs(), self._copies.learner.device
        self._own_workers = partial(Workers, slots=workers, all_gpus=False)
        self._refused: dict[str, str] = {}
        self._trials: dict[str, Trial] = {}

    def named(self, name: str) -> Engine:
        """The engine that the user has asked for, or `EngineNotSupported`. An executor gets the loop if it can."""
        if name == LightningBackend.name:
            return self._lightning
        if name in _BACKEND_NAMED:
            return self._local(_BACKEND_NAMED[name])
        single = self._attempt(LoopBackend.name, partial(self._local, LoopBackend)) or self._plain
        return self._elsewhere(partial(_EXECUTOR_NAMED[name], slots=self._workers), single)

    def automatic(self, earlier: str) -> Engine:
        """The fastest engine, or the `earlier` one that began the study: rounding differs between engines."""
        if again := self._attempt(earlier, partial(self._stored, earlier)):
            return again
        steps = self._workload.steps * self._workload.trainings(self._jobs)
        if steps < _STEPS_FOR_TRIALS and self._seconds(self._lightning) < _SECONDS_FOR_TRIALS:
            return replace(self._lightning, note="The study is too short for a fast path to pay.")
        found = [self._plain]
        for kind in FAST_BACKENDS:
            found += filter(None, [self._attempt(kind.name, partial(self._if_promising, kind))])
        found += filter(None, [self._attempt(Workers.name, partial(self._in_workers, min(found, key=self._seconds)))])
        chosen = min(found, key=self._seconds)
        if self._seconds(chosen) * _FASTER > self._seconds(self._plain):
            self._refused.update({each.name: "its trial was not clearly faster than a plain fit" for each in found[1:]})
            chosen = self._plain
        for engine in found:
            if engine is not chosen:
                engine.close()
        return replace(chosen, note=f"{chosen.note} {self._reasons()}".strip())

    def _seconds(self, engine: Engine) -> float:
        return engine.seconds(self._workload, self._jobs)

    @cached_property
    def _steps(self) -> PlainSteps:
        try:
            return self._judge.steps
        except OutOfTime:
            raise
        except Exception as error:
            log.warning("The trial of a plain fit failed.", exc_info=True)
            raise EngineNotSupported(f"a plain fit's trial failed ({first_line(error)})") from error

    @cached_property
    def _plain(self) -> Engine:
        return replace(self._lightning, pace=self._steps.trial.pace)

    def _stored(self, name: str) -> Engine | None:
        """The engine that a stored study names, unless that is none or a cluster."""
        place, _, backend = name.partition("+")
        if place == Workers.name:
            return self._elsewhere(self._own_workers, self._local(_BACKEND_NAMED[backend]) if backend else self._plain)
        return self.named(name) if name in _BACKEND_NAMED else None

    def _if_promising(self, kind: type[Backend]) -> Engine | None:
        """A backend's engine, unless the loop's trial shows that it cannot win."""
        loop = self._trials.get(LoopBackend.name)
        if kind is not LoopBackend and loop is None:
            raise EngineNotSupported(self._refused[LoopBackend.name])
        if loop is not None:
            loading = 0 if loop.data == "held" else loop.loading
            arithmetic = self._workload.channels_last or loop.pace.step - loading > _STEP_FOR_A_STACK
            if kind is StackBackend and arithmetic and self._device.type == "cpu":
                return None
            if kind is LockstepBackend and loading < _LOADING_FOR_GROUPS * loop.pace.step:
                return None
        return self._local(kind)

    def _in_workers(self, best: Engine) -> Engine:
        """The best local engine in workers, on the user's device alone."""
        if (self._workers or default_worker_count(self._copies, all_gpus=False)) < 2:
            raise EngineNotSupported("there is only one thread or core for them")
        if self._seconds(best) < _SECONDS_FOR_PROCESSES:
            raise EngineNotSupported("starting them would cost more than they save")
        return self._elsewhere(self._own_workers, best)

    def _local(self, kind: type[Backend]) -> Engine:
        """The first variant of a backend whose trial matches on the user's device."""
        workload, failures = replace(self._workload, activation_bytes=self._steps.activation_bytes), []
        for backend in self._lightning.local.call(kind.variants, self._copies, workload):
            try:
                with _ruled_out_on_error(kind.name):
                    engine, trial = self._tried_with_fewer(replace(self._lightning, backend=backend))
                    note = self._judge.verdict(trial, partial(engine.trial, calm=True))
            except EngineNotSupported as reason:
                failures.append(str(reason))
                continue
            self._trials[kind.name] = trial
            return replace(engine, backend=engine.backend.as_tried(trial.shares_draws), pace=trial.pace, note=note)
        raise EngineNotSupported(failures[-1])

    def _tried_with_fewer(self, engine: Engine) -> tuple[Engine, Trial]:
        """An engine and its trial, with half as many members each time that memory runs out."""
        while True:
            try:
                return engine, engine.trial()
            except Exception as error:
                if engine.members < 4 or not is_out_of_memory(error):
                    raise
            self._lightning.local.call(give_back, self._device)
            engine = replace(engine, backend=replace(engine.backend, members=engine.members // 2))

    def _elsewhere(self, make: Callable[..., Executor], local: Engine) -> Engine:
        """A local engine's backend on a new executor. One on this machine is the same program, so it is only timed."""
        executor = make(local.runner, local.local, self._steps.activation_bytes)
        backend = local.backend.for_slots(len(self._copies.plan.jobs_of_size_n()), executor.slots)
        engine = replace(local, backend=backend, executor=executor)
        try:
            with _ruled_out_on_error(engine.name):
                trial = engine.trial()
                if not executor.is_local:
                    self._judge.verdict(trial, partial(engine.trial, calm=True))
        except BaseException:
            executor.close()
            raise
        return replace(engine, pace=trial.pace)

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
    try:
        yield
    except (EngineNotSupported, OutOfTime):
        raise
    except Exception as error:
        warn_if_unexplained(name, error)
        raise EngineNotSupported(f"its trial failed ({reason_for(name, error)})") from error
