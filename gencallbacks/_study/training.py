"""Gets a prepared study trained: picks the engine, says what it will cost, and keeps to `max_time`."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from gencallbacks._engines.choose import Choice, Chooser
from gencallbacks._engines.engine import Engine
from gencallbacks._engines.workshop import Workshop
from gencallbacks._errors import Refusal, Unfit, describe
from gencallbacks._plan import Job
from gencallbacks._show.progress import duration, progress, say
from gencallbacks._store.records import Manifest
from gencallbacks._study.options import Options
from gencallbacks._study.preflight import Prepared
from gencallbacks._study.runner import EngineFailed, Runner, essential


@dataclass(frozen=True)
class Cost:
    """Of the user's own fit. `seconds` is 0 if it had nothing left to train."""

    batches: int
    seconds: float


def check_engine(options: Options, study: Prepared, manifest: Manifest, trainer: Any) -> None:
    """Refuse, before the user's training, an engine that they have asked for and that cannot work."""
    if options.engine in ("auto", "lightning"):
        return
    try:
        if trainer.world_size > 1:
            raise Unfit("under DDP the ranks share the runs")
        Chooser(_workshop(options, study, manifest), options.workers, 0, 0, None).forced(options.engine).engine.close()
    except Unfit as reason:
        raise Refusal(
            f'`engine="{options.engine}"` cannot be used: {reason}. `engine="auto"` always works.'
        ) from reason


class Training:
    """`remember(name, note)` stores which engine is at work."""

    def __init__(self, options: Options, study: Prepared, trainer: Any, cost: Cost) -> None:
        self._options, self._study, self._trainer, self._cost = options, study, trainer, cost
        self._workshop = _workshop(options, study, study.store.manifest, partial(_schedule_notes, trainer))
        self._runner = Runner(study.store, self._workshop, lambda: trainer.received_sigterm)

    def run(self, earlier: str, remember: Callable[[str, str], None]) -> list[str]:
        """Train what is missing and fits into `max_time`. Gives a note if not everything did."""
        limit, leader = self._options.max_seconds, self._trainer.is_global_zero
        if not (jobs := self._runner.missing()):
            return []
        choice = self._choose(earlier)
        with closing(choice.engine) as engine:
            needed = self._projection([job for job in jobs if essential(job)], choice)
            whole = self._projection(jobs, choice)
            choices = (
                f"Your choices: raise `max_time` (all of it needs about {duration(whole)}; None lifts the limit), "
                "lower `n`, or spread the runs over machines with `Study`. Finished runs are kept."
            )
            if limit is not None and needed > limit:
                cost = f"the first four need about {duration(needed)}, and `max_time` is {duration(limit)}"
                return [f"No run was started: {cost}. {choices}"]
            if leader:
                self._announce(len(jobs), whole, choice)
            remember(engine.name, choice.note)
            with progress(len(jobs), visible=leader) as shown:
                self._workshop.tick = shown.under_way
                finished = self._finish(engine, shown.advance, remember)
        return [] if finished or limit is None else [f"The study stopped at `max_time`, {duration(limit)}. {choices}"]

    def _choose(self, earlier: str) -> Choice:
        options, jobs = self._options, self._study.copies.plan.jobs()
        plain = Choice(Engine(self._workshop))
        if self._trainer.world_size > 1:
            return Choice(plain.engine, note="Under DDP the ranks share the runs.")
        steps = self._cost.batches * self._study.copies.data.ratio * len(jobs)
        chooser = Chooser(self._workshop, options.workers, steps, self._projection(jobs, plain), options.max_seconds)
        try:
            return chooser.automatic(earlier) if options.engine == "auto" else chooser.forced(options.engine)
        except Unfit as reason:
            return Choice(plain.engine, note=f"Not `{options.engine}`: {reason}.")

    def _finish(self, engine: Engine, advance: Callable[[], None], remember: Callable[[str, str], None]) -> bool:
        try:
            return self._runner.run(engine, self._options.max_seconds, advance)
        except EngineFailed as failure:
            cause = failure.__cause__ or failure
        if engine.name == "lightning":
            raise cause
        engine.close()
        note = f"`{engine.name}` failed after its trial ({describe(cause).splitlines()[0][:160]}), so plain fits go on."
        say(note)
        remember("lightning", note)
        return self._finish(Engine(self._workshop), advance, remember)

    def _announce(self, trainings: int, seconds: float, choice: Choice) -> None:
        study, plan, limit = self._study, self._study.copies.plan, self._options.max_seconds
        stored = len(plan.jobs()) - trainings
        count = f"{trainings} trainings on {plan.n} examples each" + (f" ({stored} more are stored)" if stored else "")
        cost = f"about {duration(seconds)}" if self._cost.seconds else "time unknown"
        if limit is not None and seconds > limit:
            cost += f" (it stops at `max_time`, {duration(limit)})"
        say(f"{count}: {cost}, {study.disk_bytes / 1e6:,.1f} MB in {study.store.path}")
        width = max(choice.engine.slots, choice.engine.members)
        say(f"Engine: {choice.engine.name}{f', {width} at a time' * (width > 1)}. {choice.note}".strip())

    def _projection(self, jobs: list[Job], choice: Choice) -> float:
        """Seconds, from the user's own fit. Under DDP a copy takes longer and the ranks share the copies."""
        fit = self._cost.seconds * self._study.copies.data.ratio / choice.speedup
        return sum(fit + self._study.probe_seconds * (job.kind == "run") / self._trainer.world_size for job in jobs)


def _workshop(options: Options, study: Prepared, manifest: Manifest, judge: Any = None) -> Workshop:
    parts = {"copies": study.copies, "scorer": study.scorer, "pool": study.pool}
    return Workshop(**parts, patterns=options.layers, manifest=manifest, judge=judge)  # type: ignore[arg-type]


def _schedule_notes(parent: Any, copy: Any) -> list[str]:
    """A schedule whose length is written into the module stops midway in a copy with fewer steps."""
    configs = parent.lr_scheduler_configs
    if (
        not configs
        or parent.should_stop
        or copy.should_stop
        or any("Plateau" in type(c.scheduler).__name__ for c in configs)
    ):
        return []
    theirs, ours = (trainer.lr_scheduler_configs[0].scheduler.optimizer.param_groups[0] for trainer in (parent, copy))
    scale = max(float(theirs.get(key, 0)) for key in ("lr", "initial_lr", "max_lr"))
    if abs(float(theirs["lr"]) - float(ours["lr"])) <= 0.1 * scale:
        return []
    return [
        f"Copies end at a learning rate of {float(ours['lr']):.2g} and your training at {float(theirs['lr']):.2g}: "
        'the schedule counts steps, and copies take fewer. `match="steps"` gives them as many.'
    ]
