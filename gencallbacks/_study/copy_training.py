"""Gets a Lightning study's copies trained: picks the engine, says what it will cost, and falls back if it fails."""

import math
import time
from contextlib import closing
from dataclasses import replace

from gencallbacks._engines.choose import Chooser
from gencallbacks._engines.engine import Engine
from gencallbacks._engines.faults import reason_for, warn_if_unexplained
from gencallbacks._engines.workload import Workload
from gencallbacks._errors import EngineNotSupported, SetupError, log
from gencallbacks._plan import MIN_RUNS, Job, is_essential
from gencallbacks._show.progress import Count, Expected, duration, progress, say
from gencallbacks._study.forecast import Forecast, Pace
from gencallbacks._study.options import Options
from gencallbacks._study.preflight import PreparedStudy
from gencallbacks._study.scheduler import TimeLimit, missing_jobs, run_jobs
from gencallbacks._workers.worker import OutOfTime, start_workers

# A study's time is not quite in proportion to n, so the n that is advised leaves some of `max_time` over.
_MARGIN = 0.7
_LEAST_N = 10
# Runs are given up at this multiple of it: a copy may hang, and a cluster may never start one.
_PATIENCE = 2
# However short `max_time` is, the trials get so long, by which the report says what a study would take.
_LEAST_SECONDS = 15
_APART = (
    "Another engine trained the first runs. If it drew other random numbers, their twins do not share them, and the "
    "upper transport cost is too high."
)


def check_engine(options: Options, lightning: Engine) -> None:
    """Refuse, before the user's training, an engine that they have asked for and that cannot work."""
    if options.engine in ("auto", "lightning"):
        return
    try:
        if lightning.runner.copies.learner.parent.world_size > 1:
            raise EngineNotSupported("under DDP the ranks share the runs")
        runner = lightning.runner
        workload = Workload(checkpoints=len(runner.manifest.checkpoints), channels_last=runner.recorder.channels_last)
        Chooser(lightning, options.workers, workload).named(options.engine).close()
    except EngineNotSupported as reason:
        raise SetupError(
            f'`engine="{options.engine}"` cannot be used: {reason}. `engine="auto"` always works.'
        ) from reason


class CopyTraining:
    """The training of whatever copies a study lacks. Rank 0 announces it, and stores the engine's name and notes.

    Args:
        lightning: The engine of plain Lightning fits.
        pace: That of the user's own fit.
        began: When the study began, by `time.perf_counter`.
    """

    def __init__(self, study: PreparedStudy, lightning: Engine, pace: Pace, began: float) -> None:
        self._study, self._lightning, self._began = study, lightning, began
        self._is_timed = bool(pace.step)
        self._options, self._store, self._trainer = study.spec.options, study.spec.store, study.copies.learner.parent
        found, manifest = study.found, lightning.runner.manifest
        self._workload = Workload(
            steps=pace.batches * study.copies.data.ratio,
            operations=3 * found.operations * study.copies.data.spec.batch_size,
            on_cpu=study.copies.learner.device.type == "cpu",
            checkpoints=len(manifest.checkpoints),
            channels_last=found.recorder.channels_last,
            augmented=found.augmented,
            equal_steps=manifest.equal_steps,
        )
        self._forecast = Forecast(study, manifest, self._workload, pace)
        self._chooser = Chooser(lightning, self._options.workers, self._workload)

    def start_workers(self) -> None:
        """Start the workers that the runs will probably have, so that they load torch while other work goes on."""
        if self._options.engine in ("auto", "workers") and self._trainer.world_size == 1:
            start_workers(max(min(self._chooser.processes(), len(self.missing())), 1))

    def missing(self) -> list[Job]:
        return missing_jobs(self._store, self._study.spec.plan.jobs())

    def train(self) -> None:
        """Train and store the missing copies, as far as they fit into `max_time`."""
        limit = self._options.max_time
        jobs = self.missing()
        if not jobs:
            return
        self._lightning.local.deadline = time.monotonic() + max(_PATIENCE * (limit or math.inf), _LEAST_SECONDS)
        try:
            self._within_the_limit(jobs)
        except OutOfTime:
            assert limit is not None
            log.warning("A copy was ended.", exc_info=True)
            if self._trainer.is_global_zero:
                self._store.add_note(
                    f"The study stopped at `max_time`, {duration(limit)}: a copy had not ended after twice that time. "
                    "If a hook waits for something that only your own fit does, skip it in copies."
                )

    def _within_the_limit(self, jobs: list[Job]) -> None:
        limit, leader = self._options.max_time, self._trainer.is_global_zero
        engine = self._choose()
        with closing(engine):
            needed, whole = (self._forecast.runs(each, engine) for each in (list(filter(is_essential, jobs)), jobs))
            choices = (
                f"Your choices: raise `max_time` (all of it needs about {duration(whole)}; None lifts the limit), "
                f"{self._smaller_study(engine)}, or spread the runs over machines with `Study`. Finished runs are kept."
            )
            if limit is not None and needed > limit:
                cost = f"the first four need about {duration(needed)}, and `max_time` is {duration(limit)}"
                if leader:
                    self._store.add_note(f"No run was started: {cost}. {choices}")
                return
            if limit is not None and whole > limit and engine.members > MIN_RUNS:
                # The copies of a stack end together, so a wide one could end with none.
                engine = replace(engine, backend=replace(engine.backend, members=MIN_RUNS))
            if leader:
                self._announce(jobs, whole, engine)
            expected = Expected(whole, self._forecast.analysis(), engine.slots, engine.members)
            with progress(len(jobs), leader, expected) as count:
                self._with_fallback(engine, count, TimeLimit(limit))
        if leader and limit is not None and self.missing():
            self._store.add_note(f"The study stopped at `max_time`, {duration(limit)}. {choices}")

    def _smaller_study(self, engine: Engine) -> str:
        """The advice to lower n, with an n whose whole study would fit into `max_time`."""
        plan, limit = self._study.spec.plan, self._options.max_time
        seconds = self._forecast.runs(plan.jobs(), engine)
        if limit is None or self._workload.equal_steps or not seconds:
            return "lower `n`"
        n = int(plan.n * min(_MARGIN * limit / seconds, _MARGIN))
        return f"start a smaller study (`n={n}` would fit)" if n >= _LEAST_N else "lower `n`"

    def _choose(self) -> Engine:
        """Run the trials. An engine that the user has named, and that now fails, gives way to plain fits."""
        options, lightning = self._options, self._lightning
        if self._trainer.world_size > 1:
            return replace(lightning, note="Under DDP the ranks share the runs.")
        chooser, earlier = self._chooser, self._store.read_request().engine
        try:
            return chooser.automatic(earlier) if options.engine == "auto" else chooser.named(options.engine)
        except EngineNotSupported as reason:
            return replace(lightning, note=f"Not `{options.engine}`: {reason}.")

    def _with_fallback(self, engine: Engine, count: Count, limit: TimeLimit) -> None:
        """Run the jobs on an engine, and if a fast one fails, the rest as plain fits."""
        before = self._store.read_request().engine if self._trainer.is_global_zero else engine.name
        if engine.name != before:
            apart = f" {_APART}" if before and self._twins_are_apart() else ""
            self._store.update_request(engine=engine.name, engine_note=engine.note + apart)
        try:
            run_jobs(self._store, self._study.spec.plan.jobs(), engine, count, limit)
        except Exception as error:
            if engine.name == self._lightning.name or isinstance(error, SetupError | OutOfTime):
                raise
            engine.close()
            note = f"`{engine.name}` failed after its trial ({reason_for(engine.name, error)}), so plain fits go on."
            say(note)
            self._with_fallback(replace(self._lightning, note=note), count, limit)
            warn_if_unexplained(engine.name, error)

    def _twins_are_apart(self) -> bool:
        """Whether a twin is still to be trained whose run is stored."""
        missing = self.missing()
        return any(job.kind in ("twin", "rerun") and Job("run", job.run) not in missing for job in missing)

    def _announce(self, jobs: list[Job], seconds: float, engine: Engine) -> None:
        spec, plan, limit = self._study.spec, self._study.spec.plan, self._options.max_time
        trainings, shares = len(jobs), [job.share for job in jobs]
        stored, sizes = len(plan.jobs()) - trainings, sorted({int(plan.n * end(shares)) for end in (min, max)})
        data = f"{' to '.join(map(str, sizes))} {plan.unit}"
        count = f"1 training on {data}" if trainings == 1 else f"{trainings} trainings on {data} each"
        count += f" ({stored} more {'is' if stored == 1 else 'are'} stored)" if stored else ""
        whole = time.perf_counter() - self._began + seconds + self._forecast.analysis()
        cost = f"about {duration(whole)}" if self._is_timed else "time unknown"
        if limit is not None and seconds > limit:
            cost += f" (it stops at `max_time`, {duration(limit)})"
        say(f"{count}: {cost}, {spec.disk_bytes() / 1e6:,.1f} MB in {spec.store.path}")
        width = min(engine.slots * engine.members, trainings)
        say(f"Each takes as many {'steps' if self._workload.equal_steps else 'epochs'} as your fit.")
        say(f"Engine: {engine.name}{f', {width} at a time' if width > 1 else ''}. {engine.note}".strip())
