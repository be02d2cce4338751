"""Gets a Lightning study's copies trained: picks the engine, says what it will cost, and falls back if it fails."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace

from gencallbacks._engines.backends import Workload
from gencallbacks._engines.choose import Chooser
from gencallbacks._engines.engine import Engine
from gencallbacks._engines.jobs import JobRunner
from gencallbacks._errors import EngineNotSupported, SetupError, first_line, log
from gencallbacks._isolation.isolate import Isolation
from gencallbacks._plan import Job
from gencallbacks._show.progress import Count, duration, progress, say
from gencallbacks._study.options import Options
from gencallbacks._study.preflight import Prepared
from gencallbacks._study.scheduler import Records, Scheduler, is_essential


@dataclass(frozen=True)
class FitCost:
    """What the user's own fit took. `seconds` is 0 if it had nothing left to train."""

    batches: int
    seconds: float


def check_engine(options: Options, jobs: JobRunner, local: Isolation) -> None:
    """Refuse, before the user's training, an engine that they have asked for and that cannot work."""
    if options.engine in ("auto", "lightning"):
        return
    try:
        if jobs.copies.learner.parent.world_size > 1:
            raise EngineNotSupported("under DDP the ranks share the runs")
        workload = Workload(checkpoints=len(jobs.manifest.checkpoints))
        Chooser(jobs, local, options.workers, workload).named(options.engine).close()
    except EngineNotSupported as reason:
        raise SetupError(
            f'`engine="{options.engine}"` cannot be used: {reason}. `engine="auto"` always works.'
        ) from reason


class CopyTraining:
    """The training of whatever copies a study lacks.

    Attributes:
        notes: What the report must say if not everything fitted into `max_time`.
    """

    def __init__(self, options: Options, study: Prepared, jobs: JobRunner, local: Isolation, cost: FitCost) -> None:
        self._options, self._study, self._cost, self._plain = options, study, cost, Engine(jobs, local)
        self._trainer = study.copies.learner.parent
        self._runner = Scheduler(study.store, study.copies.plan, options.max_seconds)
        self.notes: list[str] = []
        if (reference := self._runner.reference()) is not None:
            local.call(jobs.check_pool, reference)

    def records(self, earlier: str, on_engine: Callable[[Engine], None]) -> Records:
        """Yield the missing records. `earlier` names the engine that began the study, if any."""
        limit, leader = self._options.max_seconds, self._trainer.is_global_zero
        if not (jobs := self._runner.missing()):
            return
        with closing(self._choose(earlier)) as engine:
            needed, whole = (self._seconds(each, engine) for each in (list(filter(is_essential, jobs)), jobs))
            choices = (
                f"Your choices: raise `max_time` (all of it needs about {duration(whole)}; None lifts the limit), "
                "lower `n`, or spread the runs over machines with `Study`. Finished runs are kept."
            )
            if limit is not None and needed > limit:
                cost = f"the first four need about {duration(needed)}, and `max_time` is {duration(limit)}"
                self.notes = [f"No run was started: {cost}. {choices}"]
                return
            if leader:
                self._announce(len(jobs), whole, engine)
            with progress(len(jobs), visible=leader) as count:
                yield from self._with_fallback(engine, count, on_engine)
        if limit is not None and self._runner.out_of_time:
            self.notes = [f"The study stopped at `max_time`, {duration(limit)}. {choices}"]

    def _choose(self, earlier: str) -> Engine:
        options, copies, plain = self._options, self._study.copies, self._plain
        if self._trainer.world_size > 1:
            return replace(plain, note="Under DDP the ranks share the runs.")
        workload = Workload(
            steps=self._cost.batches * copies.data.ratio * len(copies.plan.jobs()),
            seconds=self._seconds(copies.plan.jobs(), plain),
            max_seconds=options.max_seconds,
            checkpoints=len(plain.jobs.manifest.checkpoints),
        )
        chooser = Chooser(plain.jobs, plain.local, options.workers, workload)
        try:
            return chooser.automatic(earlier) if options.engine == "auto" else chooser.named(options.engine)
        except EngineNotSupported as reason:
            return replace(plain, note=f"Not `{options.engine}`: {reason}.")

    def _with_fallback(self, engine: Engine, count: Count, on_engine: Callable[[Engine], None]) -> Records:
        on_engine(engine)
        try:
            if engine.executor is not None:
                engine.executor.start()
            yield from self._runner.run(engine, count)
        except Exception as error:
            if engine.name == self._plain.name:
                raise
            engine.close()
            log.warning("`%s` failed after its trial.", engine.name, exc_info=True)
            say(note := f"`{engine.name}` failed after its trial ({first_line(error)}), so plain fits go on.")
            yield from self._with_fallback(replace(self._plain, note=note), count, on_engine)

    def _announce(self, trainings: int, seconds: float, engine: Engine) -> None:
        study, plan, limit = self._study, self._study.copies.plan, self._options.max_seconds
        stored = len(plan.jobs()) - trainings
        count = f"{trainings} trainings on {plan.n} examples each" + (f" ({stored} more are stored)" if stored else "")
        cost = f"about {duration(seconds)}" if self._cost.seconds else "time unknown"
        if limit is not None and seconds > limit:
            cost += f" (it stops at `max_time`, {duration(limit)})"
        say(f"{count}: {cost}, {study.disk_bytes / 1e6:,.1f} MB in {study.store.path}")
        width = max(engine.slots, engine.members)
        say(f"Engine: {engine.name}{f', {width} at a time' if width > 1 else ''}. {engine.note}".strip())

    def _seconds(self, jobs: list[Job], engine: Engine) -> float:
        """The jobs' time, projected from the user's own fit. Under DDP a copy takes longer and the ranks share them."""
        fit = self._cost.seconds * self._study.copies.data.ratio / engine.speedup
        return sum(fit + self._study.probe_seconds * (job.kind == "run") / self._trainer.world_size for job in jobs)
