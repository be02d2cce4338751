"""Where a run is trained and measured. It does not touch the store, so it can work in any process."""

import gc
import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from gencallbacks._engines.backends import Backend, TrainRequest
from gencallbacks._plan import REFERENCE, Job
from gencallbacks._record.eval_module import evaluating
from gencallbacks._record.holders import Holders
from gencallbacks._record.recorder import Recorder
from gencallbacks._store.records import Manifest, Record, Reference
from gencallbacks._train.copies import Copies
from gencallbacks._train.stubs import do_nothing
from gencallbacks._train.weights import load_state

_LARGE_BYTES = 2**22
_SECONDS_BETWEEN_UPDATES = 0.5


@dataclass(frozen=True)
class Assignment:
    """A group of jobs that train together.

    Attributes:
        jobs: All of them, stored or not, since a member's place in a stack decides its rounding.
        wanted: Those that need a record.
        reference: The stored reference. If there is none yet, it is the group's first job.
    """

    jobs: Sequence[Job]
    wanted: Collection[Job]
    reference: Reference | None


@dataclass(frozen=True)
class JobRunner:
    """Trains groups of jobs with a backend, and has the recorder measure each."""

    copies: Copies
    recorder: Recorder
    manifest: Manifest

    def train_and_record(
        self, backend: Backend, group: Assignment, on_progress: Callable[[float], None] = do_nothing
    ) -> Iterator[Record]:
        """Yield the records of a group's wanted jobs. `on_progress` hears how many trainings' worth is done."""
        learner, manifest, reference, due = self.copies.learner, self.manifest, group.reference, 0.0
        if learner.weight_bytes > _LARGE_BYTES:
            # A copy and its Trainer refer to each other, so many would pile up before Python frees them by itself.
            gc.collect()

        def on_step(share: float) -> None:
            nonlocal due
            if len(group.jobs) > 1 and time.monotonic() > due:
                due = time.monotonic() + _SECONDS_BETWEEN_UPDATES
                on_progress(share * len(group.jobs))

        steps = None if manifest.stop_after is None else math.ceil(manifest.stop_after * self.copies.data.ratio)
        checkpoints = manifest.checkpoints if any(job.kind in ("run", "twin") for job in group.jobs) else ()
        trained = backend.train(TrainRequest(self.copies, group.jobs, steps, checkpoints, on_step))
        for member, job in enumerate(group.jobs):
            if job not in group.wanted:
                continue
            with evaluating(trained.fit.module, trained.fit.trainer, Holders.of(trained.fit.trainer)) as host:
                if backend.members > 1:
                    load_state(host.module, trained.weights[member])
                if reference is None or job == REFERENCE:
                    notes = learner.schedule_notes(trained.fit.trainer)
                    record: Record = (reference := self.recorder.reference(host, learner.start, notes))
                else:
                    unprobed = self.recorder.score(job, host, trained.tracked(member))
                    record = self.recorder.measure(unprobed, host, reference, manifest)
            yield record
