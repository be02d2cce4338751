"""Trains the runs that a study still lacks, and stores each as it finishes."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gencallbacks._plan import MIN_RUNS, REFERENCE, Job
from gencallbacks._record.layers import Patterns
from gencallbacks._record.recorder import Prober, describe_reference, record_run
from gencallbacks._record.sandbox import sandboxed
from gencallbacks._record.tracking import Tracking
from gencallbacks._study.preflight import Prepared
from gencallbacks._train.learner import StopAfter

# The reference and the first runs may overrun `max_time` by this factor, since fewer of them give no report.
_GRACE = 1.5


def essential(job: Job) -> bool:
    return job.kind == "reference" or (job.kind == "run" and job.run <= MIN_RUNS)


class Runner:
    """Any number of processes may run one study: each takes the jobs that no other has claimed."""

    def __init__(self, study: Prepared, patterns: Patterns) -> None:
        self._study, self._store, self._patterns = study, study.store, patterns
        self._prober: Prober | None = None
        if self._store.read(REFERENCE) is not None:
            # Made at once, because it refuses a study whose pool differs beyond the part in the fingerprint.
            self._ready_prober()

    def missing(self) -> list[Job]:
        jobs = self._study.copies.plan.jobs()
        if self._prober is None:
            return jobs
        return [job for job in jobs[1:] if self._store.read(job, self._prober.digest) is None]

    def run(self, jobs: list[Job], max_seconds: float | None, advance: Callable[[], None]) -> bool:
        """Finish the jobs; False if the time ran out first."""
        began, last = time.perf_counter(), 0.0
        queue = [(job, job is REFERENCE) for job in jobs]
        for job, wait in queue:
            if self._study.copies.learner.parent.received_sigterm:
                raise SystemExit(128 + 15)
            allowed = math.inf if max_seconds is None else max_seconds * (_GRACE if essential(job) else 1)
            if time.perf_counter() - began + last > allowed:
                return False
            with self._store.claim(job.name, wait) as mine:
                if not mine:
                    # Another process has it. Come back last, to wait for it or to take over if it died.
                    queue.append((job, True))
                    continue
                if self._store.read(job, None if job is REFERENCE else self._ready_prober().digest) is None:
                    started = time.perf_counter()
                    self._train(job)
                    last = time.perf_counter() - started
            advance()
        return True

    def _ready_prober(self) -> Prober:
        if self._prober is None:
            reference = self._store.read(REFERENCE)
            if reference is None:
                raise OSError(f"The reference run in {self._store.path} was lost while the study ran.")
            self._prober = Prober(reference, self._study.scorer, self._study.pool)
        return self._prober

    def _train(self, job: Job) -> None:
        study, copies, tracking = self._study, self._study.copies, Tracking()
        steps = self._store.manifest.stop_after
        stop = [] if steps is None else [StopAfter(math.ceil(steps * copies.data.ratio))]
        fit = copies.fit(job, *stop, *([tracking] if job.kind == "run" else []))
        with sandboxed(fit.module, fit.trainer) as sandbox:
            record = record_run(job, copies.plan.coins(job), sandbox, study.scorer, study.pool)
            if job is REFERENCE:
                record = describe_reference(
                    record, sandbox, study.scorer, study.pool, self._patterns, copies.learner.start
                )
                record = replace(record, notes=_schedule_notes(copies.learner.parent, fit.trainer))
            else:
                record = self._ready_prober().complete(replace(record, **tracking._recorded()), sandbox)
        self._store.write(job, record)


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
