"""Where a run is trained and measured. It does not touch the store, so it can work in any process."""

import math
import sys
import time
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace

import torch

from gencallbacks._engines.backends import Backend, TrainedGroup, TrainRequest
from gencallbacks._errors import log
from gencallbacks._measure.recorder import Recorder
from gencallbacks._plan import FIRST_RUN, Job, is_essential
from gencallbacks._scoring.averagers import WeightAveragers
from gencallbacks._scoring.eval_module import EvalModule, evaluating
from gencallbacks._state.memory import free_device_memory, free_if_large, is_out_of_memory
from gencallbacks._state.stubs import do_nothing
from gencallbacks._state.weights import lay_out_convolutions, load_state
from gencallbacks._store.records import Manifest, Pool, Record
from gencallbacks._train.copies import Copies

Records = Generator[Record | Pool, None, None]

_SECONDS_BETWEEN_UPDATES = 0.5


@dataclass(frozen=True)
class Assignment:
    """A group of jobs that train together.

    Attributes:
        jobs: All of them, stored or not, since a member's place in a stack decides its rounding.
        wanted: Those that need a record.
        seconds: What is left of `max_time`. No part of the group starts that would end later, unless it is essential.
    """

    jobs: Sequence[Job]
    wanted: Collection[Job]
    seconds: float = math.inf


@dataclass
class _Memory:
    """What a process keeps from one task to the next: how wide a group may be."""

    width: int = sys.maxsize

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Memory, ()


@dataclass(frozen=True)
class JobRunner:
    """Trains groups of jobs with a backend, and has the recorder measure each."""

    copies: Copies
    recorder: Recorder
    manifest: Manifest
    _memory: _Memory = field(default_factory=_Memory, init=False)

    def train_and_record(
        self, backend: Backend, group: Assignment, on_progress: Callable[[float], None] = do_nothing
    ) -> Records:
        """Yield the records of a group's wanted jobs, and before the first run's the pool.

        `on_progress` hears how many trainings' worth is done.
        A group that runs out of memory is trained in smaller parts.
        """
        left, wanted = list(group.jobs), set(group.wanted)
        deadline, seconds_per_job, short_of_memory = time.monotonic() + group.seconds, 0.0, False
        while wanted:
            jobs, began = tuple(left[: self._memory.width]), time.monotonic()
            if seconds_per_job and math.isfinite(deadline):
                jobs = jobs[: max(int((deadline - began) / seconds_per_job), sum(map(is_essential, jobs)))]
            if not jobs:
                return
            try:
                for record in self._records(backend, jobs, wanted, on_progress):
                    if isinstance(record, Record):
                        wanted.discard(record.job)
                    yield record
                left, short_of_memory = left[len(jobs) :], False
                seconds_per_job = (time.monotonic() - began) / len(jobs)
                continue
            except Exception as error:
                if short_of_memory and len(jobs) == 1:
                    raise
                short_of_memory = len(jobs) == 1
                self._narrow(jobs, error)
            left = [job for job in left if job in wanted]
            free_device_memory(self.copies.learner.device)

    def forget(self) -> None:
        """Free all that is kept to save time."""
        self.recorder.forget()
        self.copies.forget()

    def _narrow(self, jobs: Sequence[Job], error: Exception) -> None:
        """Let later groups be narrower if that mends the error, and else raise it."""
        if not is_out_of_memory(error):
            raise error
        self._memory.width = max(len(jobs) // 2, 1)
        log.warning("%d copies ran out of memory, so %d train at a time.", len(jobs), self._memory.width)
        self.forget()

    def _records(
        self,
        backend: Backend,
        jobs: tuple[Job, ...],
        wanted: Collection[Job],
        on_progress: Callable[[float], None],
    ) -> Records:
        if not any(job in wanted for job in jobs):
            return
        learner = self.copies.learner
        trained = self._trained(backend, jobs, _Progress(len(jobs), on_progress))
        for member, job in enumerate(jobs):
            if job not in wanted:
                continue
            with self.hosting(backend, trained, member) as evaluator:
                record = self.recorder.record(job, evaluator, trained.tracked(member), learner.start, self.manifest)
                pool = self.recorder.describe_pool(evaluator, learner.start) if job == FIRST_RUN else None
            if pool is not None:
                yield pool
            if job.kind == "run" and not record.diverged:
                record = replace(record, course=trained.course.rows())
            yield record

    def _trained(self, backend: Backend, jobs: Sequence[Job], on_step: Callable[[float], None]) -> TrainedGroup:
        manifest = self.manifest
        data = self.copies.data
        data = data if jobs[0].share == 1 else data.of_size(len(self.copies.plan.subset(jobs[0])))
        steps = None if manifest.stop_after is None else math.ceil(manifest.stop_after * data.ratio)
        checkpoints = manifest.checkpoints if any(job.kind in ("run", "twin", "rerun") for job in jobs) else ()
        trained = backend.train(TrainRequest(self.copies, jobs, steps, checkpoints, on_step))
        trained.fit.forget_training()
        free_if_large(self.copies.learner.weight_bytes)
        return trained

    @contextmanager
    def hosting(self, backend: Backend, trained: TrainedGroup, member: int) -> Iterator[EvalModule]:
        """A module with a member's weights, ready to be scored."""
        fit = trained.fit
        with evaluating(
            fit.module, fit.trainer, WeightAveragers.of(fit.trainer), self.copies.learner.on_cpu
        ) as evaluator:
            if backend.stacked:
                load_state(evaluator.module, trained.weights[member])
            with self.sped_up(evaluator):
                yield evaluator

    def sped_up(self, evaluator: EvalModule) -> AbstractContextManager[None]:
        """A context in which a module that may be changed is scored in the faster layout, and with the known trunk."""
        if self.recorder.channels_last:
            lay_out_convolutions(evaluator.module, torch.channels_last)
        return self.copies.trunk.reused(evaluator.module, self.copies.learner.start, training=False)


class _Progress:
    """Hears of a stack's steps, and now and then says how many trainings' worth is done."""

    def __init__(self, members: int, on_progress: Callable[[float], None]) -> None:
        self._members, self._on_progress, self._due = members, on_progress, 0.0

    def __call__(self, share: float) -> None:
        if self._members > 1 and time.monotonic() >= self._due:
            self._due = time.monotonic() + _SECONDS_BETWEEN_UPDATES
            self._on_progress(share * self._members)
