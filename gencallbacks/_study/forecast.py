"""How long a study will take. It is announced and held against `max_time`, and never chooses an engine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gencallbacks._analyse.duration import analysis_seconds
from gencallbacks._engines.backends import BARE_BACKENDS
from gencallbacks._engines.engine import Engine
from gencallbacks._engines.workload import Workload
from gencallbacks._plan import Job
from gencallbacks._store.records import Manifest
from gencallbacks._study.preflight import PreparedStudy

# In nominal seconds: what a stack's step costs whatever its width.
_STACK_STEP = 1.5e-3
# The members of a stack in its trial.
_TRIED_MEMBERS = 2


@dataclass(frozen=True)
class Pace:
    """The user's fit: its batches, the seconds of each, and those of all validations. 0 if nothing was timed."""

    batches: int = 0
    step: float = 0
    validation: float = 0


class Forecast:
    """Scales the user's own pace to a study's engine."""

    def __init__(self, study: PreparedStudy, manifest: Manifest, workload: Workload, pace: Pace) -> None:
        self._study, self._manifest, self._workload, self._pace = study, manifest, workload, pace
        self._ranks = study.copies.learner.parent.world_size

    def runs(self, jobs: Sequence[Job], engine: Engine) -> float:
        """The seconds of training and measuring these jobs."""
        if not jobs:
            return 0
        found, runs = self._study.found, sum(job.kind == "run" for job in jobs)
        measuring = found.speeds.seconds(self._manifest, found.outside_examples)
        groups = math.ceil(len(jobs) / engine.members)
        work = self._workload.trainings(jobs) * self._training(engine) + groups * found.setup_seconds
        work += engine.slowdown * (runs * measuring.per_run + measuring.once * (jobs[0].run <= 1))
        slots = min(max(engine.slots, self._ranks), groups)
        # The last groups may leave some processes idle.
        return work / groups * math.ceil(groups / slots) + measuring.per_process

    def analysis(self) -> float:
        """The seconds from the last run to the report."""
        spec = self._study.spec
        pairs, layers = len(self._study.found.recorder.pool) // 2, len(spec.layer_sizes)
        return analysis_seconds(self._manifest, pairs, spec.plan.runs, layers, has_model=bool(spec.outside[0]))

    def _training(self, engine: Engine) -> float:
        """The seconds of one copy on n examples. Under DDP its step is that of all ranks."""
        pace, workload = self._pace, self._workload
        step = pace.step * self._ranks * engine.step_share
        if engine.backend.stacked:
            member = engine.backend.overhead + workload.arithmetic
            step *= (_STACK_STEP / engine.members + member) / (_STACK_STEP + _TRIED_MEMBERS * member)
        validates = self._study.spec.options.validate is not False and not isinstance(engine.backend, BARE_BACKENDS)
        validation = pace.validation * self._ranks * engine.step_share if validates else 0
        return workload.steps * step + validation
