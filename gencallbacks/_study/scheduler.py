"""Hands the jobs that a study still lacks to an engine, within a time limit."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any, Protocol

from gencallbacks._engines.jobs import Assignment
from gencallbacks._plan import MIN_RUNS, REFERENCE, Job, Plan
from gencallbacks._show.progress import Count
from gencallbacks._store.records import Record, Reference
from gencallbacks._store.store import Store
from gencallbacks._study.pipeline import Records

# The reference and the first runs may overrun `max_time` by this factor, since fewer of them give no report.
_GRACE = 1.5
# Runs that are at work elsewhere are given up at this multiple of it, since a cluster may never start them.
_PATIENCE = 2


class RecordSource(Protocol):
    """What the scheduler needs of an engine. It trains `members` jobs together, and `slots` such groups elsewhere."""

    @property
    def members(self) -> int: ...

    @property
    def slots(self) -> int: ...

    def run(
        self, assignment: Assignment, slot: int | None, on_progress: Callable[[float], None]
    ) -> Iterator[Record]: ...


@dataclass(frozen=True)
class _Running:
    """A group that is at work elsewhere."""

    slot: int
    records: Iterator[Record]
    claims: ExitStack
    began: float


def _next_record(records: Iterator[Record], threads: ThreadPoolExecutor) -> Future[Any]:
    """Wait for a record, or None at the end, in a thread whose log goes to this study's errors.log."""
    return threads.submit(copy_context().run, lambda: next(records, None))


def is_essential(job: Job) -> bool:
    """Whether there is no report without this job."""
    return job == REFERENCE or (job.kind == "run" and job.run <= MIN_RUNS)


class Scheduler:
    """Schedules one study's jobs. Any number of processes may do so: each takes those that no other has claimed.

    Attributes:
        out_of_time: Whether jobs were left undone because of `max_seconds`.
    """

    def __init__(self, store: Store, plan: Plan, max_seconds: float | None = None) -> None:
        self._store, self._jobs, self._limit = store, plan.jobs(), max_seconds or math.inf
        self._reference: Reference | None = None
        self._digest, self._began, self._group_seconds, self.out_of_time = "", 0.0, 0.0, False

    def reference(self) -> Reference | None:
        """The stored reference, if there is one yet."""
        if self._reference is None and (found := self._store.read_reference()) is not None:
            self._reference, self._digest = found, found.digest
        return self._reference

    def missing(self, jobs: Sequence[Job] | None = None) -> list[Job]:
        """Those of the jobs, by default of all, that have no sound record."""
        jobs = self._jobs if jobs is None else jobs
        if self.reference() is None:
            return list(jobs)
        return [job for job in jobs if job != REFERENCE and self._store.read(job.name, self._digest) is None]

    def run(self, engine: RecordSource, count: Count) -> Records:
        """Yield each missing job's record. The caller stores it before asking for the next, while it is claimed."""
        self._began = self._began or time.perf_counter()
        missing = set(self.missing())
        groups = [self._jobs[start : start + engine.members] for start in range(0, len(self._jobs), engine.members)]
        # With each group, whether to wait for its claim if another process holds it.
        queue = deque((group, REFERENCE in group) for group in groups if missing.intersection(group))
        running: dict[Future[Any], _Running] = {}
        with ExitStack() as held:
            threads = ThreadPoolExecutor(max(engine.slots, 1))
            held.callback(threads.shutdown, wait=False)
            while queue or running:
                # Waiting for the next group's claim while holding others could deadlock.
                if running and (not queue or len(running) == engine.slots or queue[0][1]):
                    done = wait(running, timeout=1, return_when=FIRST_COMPLETED).done
                    for future in done:
                        yield from self._collect(future, running, threads, count)
                    if not done and self._elapsed() > _PATIENCE * self._limit:
                        self.out_of_time = True
                        return
                    continue
                group, blocking = queue.popleft()
                if self._elapsed() + self._group_seconds > self._limit * (_GRACE if is_essential(group[0]) else 1):
                    queue, self.out_of_time = deque(), True
                    continue
                claims, began = held.enter_context(ExitStack()), time.perf_counter()
                if not all(claims.enter_context(self._store.claim(job.name, blocking)) for job in group):
                    # Another process has it. Come back last, to wait for it or to take over if it died.
                    claims.close()
                    queue.append((group, True))
                    continue
                wanted, reference = self.missing(group), self.reference()
                for _ in missing.intersection(group).difference(wanted):
                    count.advance()
                if reference is None and REFERENCE not in group:
                    raise OSError(f"The reference run in {self._store.path} was lost while the study ran.")
                assignment = Assignment(group, wanted, reference)
                elsewhere = bool(wanted and reference is not None and engine.slots)
                if elsewhere:
                    slot = min(set(range(engine.slots)) - {each.slot for each in running.values()})
                    records = engine.run(assignment, slot, count.under_way)
                    running[_next_record(records, threads)] = _Running(slot, records, claims, began)
                elif wanted:
                    with closing(engine.run(assignment, None, count.under_way)) as records:  # type: ignore[type-var]
                        for record in records:
                            yield record
                            count.advance()
                    self._group_seconds = time.perf_counter() - began
                if not elsewhere:
                    claims.close()

    def _collect(
        self, future: Future[Any], running: dict[Future[Any], _Running], threads: ThreadPoolExecutor, count: Count
    ) -> Records:
        """Take the next record of a group that is at work elsewhere, or free its slot if it has no more."""
        group = running.pop(future)
        if (record := future.result()) is None:
            group.claims.close()
            self._group_seconds = time.perf_counter() - group.began
        else:
            yield record
            count.advance()
            running[_next_record(group.records, threads)] = group

    def _elapsed(self) -> float:
        return time.perf_counter() - self._began
