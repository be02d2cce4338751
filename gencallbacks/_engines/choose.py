"""Picks the engine by a rule, so that a script always gets the same. A fast one must match a plain fit in a trial."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial

from gencallbacks._engines.backends import (
    FAST_BACKENDS,
    Backend,
    LightningBackend,
    LoopBackend,
    StackBackend,
    TunedBackend,
)
from gencallbacks._engines.cluster import Cluster
from gencallbacks._engines.engine import Engine, Executor
from gencallbacks._engines.faults import reason_for, warn_if_unexplained
from gencallbacks._engines.match import TrialJudge
from gencallbacks._engines.trial import PlainSteps
from gencallbacks._engines.workers import Workers, default_worker_count, usable_cores
from gencallbacks._engines.workload import Workload
from gencallbacks._errors import EngineNotSupported, first_line, log
from gencallbacks._workers.worker import OutOfTime

# `engine=` takes each one's name. "auto" takes only the workers, since a cluster is not ours to use unasked.
EXECUTORS: tuple[type[Executor], ...] = (Workers, Cluster)
_BACKEND_NAMED = {LightningBackend.name: LightningBackend} | {kind.name: kind for kind in FAST_BACKENDS}
_EXECUTOR_NAMED = {kind.name: kind for kind in EXECUTORS}
ENGINES = ("auto", *_BACKEND_NAMED, *_EXECUTOR_NAMED)
# In nominal seconds. Below these a study is over before a trial, or new Python processes, would have paid.
_SECONDS_FOR_TRIALS, _SECONDS_FOR_PROCESSES = 3, 15
# A step on the CPU with more arithmetic, or one that convolves, gains nothing from a stack.
_ARITHMETIC_FOR_A_STACK = 0.02


class Chooser:
    """Applies the rule to one study. `lightning` is its engine of plain fits, and `workers` the user's argument."""

    def __init__(self, lightning: Engine, workers: int | None, workload: Workload) -> None:
        self._lightning, self._workers, self._workload = lightning, workers, workload
        self._copies, self._judge = lightning.runner.copies, TrialJudge(lightning)
        self._own_workers = partial(Workers, slots=workers, all_gpus=False)
        self._refused: dict[str, str] = {}

    def named(self, name: str) -> Engine:
        """The engine that the user has asked for, or `EngineNotSupported`. An executor gets the loop if it can."""
        if name == LightningBackend.name:
            return self._lightning
        if name in _BACKEND_NAMED:
            return self._local(_BACKEND_NAMED[name])
        return self._elsewhere(partial(_EXECUTOR_NAMED[name], slots=self._workers), self._one_by_one())

    def automatic(self, earlier: str) -> Engine:
        """The engine of the rule, or the `earlier` one that began the study: rounding differs between engines."""
        again = self._attempt(earlier, partial(self._stored, earlier))
        if again:
            return again
        workload, chosen = self._workload, None
        if self._nominal(LightningBackend.overhead) < _SECONDS_FOR_TRIALS:
            return replace(self._lightning, note="The study is too short for a fast path to pay.")
        is_small = workload.arithmetic <= _ARITHMETIC_FOR_A_STACK and not workload.channels_last
        # Each member needs draws of its own, so a stack would save no loading, and would not draw as a plain fit does.
        if (is_small or not workload.on_cpu) and not workload.augmented and not self._copies.trunk:
            chosen = self._attempt(StackBackend.name, partial(self._local, StackBackend))
        chosen = chosen or self._one_by_one()
        if self.processes(chosen.backend.overhead) > 1:
            chosen = self._attempt(Workers.name, partial(self._elsewhere, self._own_workers, chosen)) or chosen
        return replace(chosen, note=f"{chosen.note} {self._reasons()}".strip())

    def processes(self, overhead: float = LoopBackend.overhead) -> int:
        """Among how many processes the rule shares the copies of a backend with this `overhead`."""
        # Measuring takes about half as long as the bare loop trains.
        if self._nominal(overhead + LoopBackend.overhead / 2) < _SECONDS_FOR_PROCESSES:
            return 1
        return self._workers or default_worker_count(self._copies, all_gpus=False)

    def _one_by_one(self) -> Engine:
        """The fastest local engine that trains one copy after another."""
        loop = self._attempt(LoopBackend.name, partial(self._local, LoopBackend))
        tuned = loop or self._attempt(TunedBackend.name, partial(self._local, TunedBackend))
        # Most trainings have nothing to tune, which is not worth a word.
        self._refused.pop(TunedBackend.name, None)
        return tuned or self._lightning

    def _nominal(self, overhead: float) -> float:
        """Without the learning curve's jobs, which may be added later."""
        return self._workload.nominal(self._copies.plan.jobs_of_size_n(), overhead)

    @cached_property
    def _steps(self) -> PlainSteps:
        try:
            return self._judge.steps
        except OutOfTime:
            raise
        except Exception as error:
            log.warning("The trial of a plain fit failed.", exc_info=True)
            raise EngineNotSupported(f"a plain fit's trial failed ({first_line(error)})") from error

    def _stored(self, name: str) -> Engine | None:
        """The engine that a stored study names, unless that is none or a cluster."""
        place, _, backend = name.partition("+")
        if place == Workers.name:
            return self._elsewhere(self._own_workers, self.named(backend or LightningBackend.name))
        return self.named(name) if name in _BACKEND_NAMED else None

    def _local(self, kind: type[Backend]) -> Engine:
        """The first variant of a backend whose trial matches on the user's device."""
        local, failures = self._lightning.local, []
        local.call(kind.check, self._copies, self._workload)
        workload = replace(self._workload, activation_bytes=self._steps.activation_bytes)
        for backend in local.call(kind.variants, self._copies, workload):
            try:
                return self._tried(replace(self._lightning, backend=backend))
            except EngineNotSupported as reason:
                failures.append(str(reason))
        raise EngineNotSupported(failures[-1])

    def _elsewhere(self, make: Callable[..., Executor], local: Engine) -> Engine:
        """A local engine's backend on a new executor. One on this machine is the same program, and is only timed."""
        executor = make(local.runner, local.local, self._steps.activation_bytes)
        backend = local.backend.for_slots(len(self._copies.plan.jobs_of_size_n()), executor.width)
        engine = replace(local, backend=backend, executor=executor)
        try:
            if not executor.is_local:
                return replace(self._tried(engine), note=engine.note)
            if executor.threads < usable_cores() and self._workload.on_cpu:
                with _ruled_out_on_error(engine.name):
                    share = engine.trial().seconds / self._steps.trial.seconds
                return replace(engine, step_share=share, slowdown=max(share / local.step_share, 1))
        except BaseException:
            executor.close()
            raise
        return engine

    def _tried(self, engine: Engine) -> Engine:
        """The engine with what its trial has shown. Raises `EngineNotSupported` if that does not match."""
        with _ruled_out_on_error(engine.name):
            trial = engine.trial()
            note = self._judge.verdict(trial, partial(engine.trial, deterministic=True))
        return replace(engine, note=note, step_share=trial.seconds / self._steps.trial.seconds)

    def _attempt(self, name: str, make: Callable[[], Engine | None]) -> Engine | None:
        """Make an engine, or note why it cannot be used."""
        try:
            return make()
        except EngineNotSupported as reason:
            self._refused[name] = str(reason)
            return None

    def _reasons(self) -> str:
        by_reason: dict[str, list[str]] = {}
        for name, reason in sorted(self._refused.items()):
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
