"""Where a run is trained and measured. It does not touch the store, so it can work in any process."""

import gc
import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gencallbacks._engines.backends import Backend
from gencallbacks._plan import REFERENCE, Job
from gencallbacks._record.eval_module import evaluating
from gencallbacks._record.examples import Examples
from gencallbacks._record.layers import Patterns
from gencallbacks._record.prober import Prober
from gencallbacks._record.recorder import describe_reference, record_run
from gencallbacks._record.scorers import Scorer
from gencallbacks._store.records import Manifest, Record
from gencallbacks._store.store import reference_digest
from gencallbacks._train.copies import Copies
from gencallbacks._train.stubs import do_nothing
from gencallbacks._train.weights import as_array, load_state

_LARGE_BYTES = 2**22
_SECONDS_BETWEEN_UPDATES = 0.5


@dataclass(kw_only=True)
class JobRunner:
    """Trains groups of jobs, and measures each into a `Record`."""

    copies: Copies
    scorer: Scorer
    pool: Examples
    patterns: Patterns
    manifest: Manifest
    _prober: Prober | None = field(default=None, init=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_prober": None}

    def check_pool(self, reference: Record) -> None:
        """Refuse a stored reference whose pool differs from ours beyond the part that the fingerprint covers."""
        self._prober_for(reference)

    def train_and_record(
        self,
        backend: Backend,
        group: Sequence[Job],
        wanted: Collection[Job],
        reference: Record | None,
        on_progress: Callable[[float], None] = do_nothing,
    ) -> Iterator[tuple[Job, Record]]:
        """Train a group and record its wanted jobs. Without a reference, the group begins with it.

        `on_progress` hears how many trainings' worth of a stack is done.
        """
        if self.copies.learner.weight_bytes > _LARGE_BYTES:
            # A copy and its Trainer refer to each other, so many would pile up before Python frees them by itself.
            gc.collect()
        steps = self.manifest.stop_after
        steps = None if steps is None else math.ceil(steps * self.copies.data.ratio)
        on_curve = any(job != REFERENCE and job.kind != "repeat" for job in group)
        due = 0.0

        def on_step(share: float) -> None:
            nonlocal due
            if len(group) > 1 and time.monotonic() > due:
                due = time.monotonic() + _SECONDS_BETWEEN_UPDATES
                on_progress(share * len(group))

        trained = backend.train(self.copies, group, steps, self.manifest.checkpoints if on_curve else (), on_step)
        fit = trained.fit
        prober = None if reference is None else self._prober_for(reference)
        for member, job in enumerate(group):
            if job not in wanted:
                continue
            with evaluating(fit.module, fit.trainer) as model:
                if backend.members > 1:
                    load_state(model.module, {name: as_array(each) for name, each in trained.weights[member].items()})
                record = record_run(job, self.copies.plan.coins(job), model, self.scorer, self.pool)
                if prober is None:
                    start, notes = self.copies.learner.start, self.copies.learner.schedule_notes(fit.trainer)
                    record = describe_reference(record, model, self.scorer, self.pool, self.patterns, start)
                    record = replace(record, notes=notes)
                    prober = self._prober_for(record)
                else:
                    record = prober.complete(replace(record, **trained.tracked(member)), model)
            yield job, record

    def _prober_for(self, reference: Record) -> Prober:
        if self._prober is None or self._prober.digest != reference_digest(reference):
            self._prober = Prober(reference, self.scorer, self.pool, self.manifest)
        return self._prober
