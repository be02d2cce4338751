"""Hands the jobs that a study still lacks to an engine, within a time limit."""

import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from contextvars import copy_context
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Protocol

from gencallbacks._engines.jobs import Assignment
from gencallbacks._plan import FIRST_RUN, Job, Plan, is_essential
from gencallbacks._show.progress import Count
from gencallbacks._store.records import Pool, Record
from gencallbacks._store.store import Store
from gencallbacks._study.pipeline import Records

# The first runs may overrun `max_time` by this factor, since fewer of them give no report.
_GRACE = 1.5
# Runs are given up at this multiple of it: a copy may hang, and a cluster may never start one.
PATIENCE = 2


class RecordSource(Protocol):
    """What the scheduler needs of an engine. It trains `members` jobs together, and `slots` such groups elsewhere."""

    @property
    def members(self) -> int: ...

    @property
    def slots(self) -> int: ...

    def run(
        self, assignment: Assignment, slot: int | None, on_progress: Callable[[float], None]
    ) -> Iterator[Record | Pool]: ...


@dataclass(frozen=True, eq=False)
class _Running:
    """A group that is at work elsewhere."""

    assignment: Assignment
    slot: int
    records: Iterator[Record | Pool]
    claims: ExitStack
    began: float


def _grouped(jobs: list[Job], members: int, slots: int) -> list[list[Job]]:
    """The jobs in groups of one training size. Those that train at once are dealt out in turn: runs take longest."""
    by_size, width = [list(alike) for _, alike in groupby(jobs, lambda job: job.share)], members * slots
    waves = [alike[start : start + width] for alike in by_size for start in range(0, len(alike), width)]
    return [wave[slot::slots] for wave in waves for slot in range(min(slots, len(wave)))]


class Scheduler:
    """Schedules one study's jobs. Any number of processes may do so: each takes those that no other has claimed.

    Attributes:
        out_of_time: Whether jobs were left undone because of `max_seconds`.
    """

    def __init__(self, store: Store, plan: Plan, max_seconds: float | None = None) -> None:
        self._store, self._jobs, self._limit = store, plan.jobs(), max_seconds or math.inf
        self._began, self._job_seconds, self.out_of_time = 0.0, 0.0, False

    def missing(self, jobs: Sequence[Job] | None = None) -> list[Job]:
        """Those of the jobs, by default of all, that have no sound record. The first run also stores the pool."""
        pool = self._store.read_pool()
        return [
            job
            for job in (self._jobs if jobs is None else jobs)
            if self._store.read(job.name, pool) is None or (job == FIRST_RUN and pool is None)
        ]

    def run(self, engine: RecordSource, count: Count) -> Records:
        """Yield each missing job's record. The caller stores it before asking for the next, while it is claimed."""
        self._began = self._began or time.perf_counter()
        missing = set(self.missing())
        groups = _grouped(self._jobs, engine.members, max(engine.slots, 1))
        # With each group, whether to wait for its claim if another process holds it.
        queue = deque((group, False) for group in groups if missing.intersection(group))
        with ExitStack() as held:
            elsewhere = _Elsewhere(engine, count, held)
            while queue or elsewhere.busy:
                # Waiting for the next group's claim while holding others could deadlock.
                if elsewhere.busy and (not queue or not elsewhere.free_slots() or queue[0][1]):
                    heard = yield from elsewhere.collect()
                    if not heard and self._elapsed() > PATIENCE * self._limit:
                        break
                    continue
                group, blocking = queue.popleft()
                seconds = self._job_seconds if engine.slots == 0 else elsewhere.job_seconds
                if self._elapsed() + seconds > self._limit * (_GRACE if is_essential(group[0]) else 1):
                    queue.clear()
                    continue
                claims, began = held.enter_context(ExitStack()), time.perf_counter()
                patience = _GRACE * self._limit - self._elapsed() if blocking else 0
                if not all(claims.enter_context(self._store.claim(job.name, patience)) for job in group):
                    # Another process has it. Come back last, to wait for it or to take over if it died.
                    claims.close()
                    queue.append((group, True))
                    continue
                wanted = self.missing(group)
                for _ in missing.intersection(group).difference(wanted):
                    count.advance()
                assignment = Assignment(group, wanted, self._limit - self._elapsed())
                if wanted and engine.slots:
                    elsewhere.start(assignment, claims)
                    continue
                if wanted:
                    with closing(engine.run(assignment, None, count.under_way)) as records:  # type: ignore[type-var]
                        for record in records:
                            yield record
                            if isinstance(record, Record):
                                count.advance()
                    self._job_seconds = (time.perf_counter() - began) / len(group)
                claims.close()
        self.out_of_time = math.isfinite(self._limit) and bool(self.missing())

    def _elapsed(self) -> float:
        return time.perf_counter() - self._began


class _Elsewhere:
    """The groups that are at work in an engine's slots.

    Attributes:
        job_seconds: What each job of the last finished group took.
    """

    def __init__(self, engine: RecordSource, count: Count, held: ExitStack) -> None:
        self._engine, self._count, self.job_seconds = engine, count, 0.0
        self._threads = ThreadPoolExecutor(max(engine.slots, 1))
        held.callback(self._threads.shutdown, wait=False)
        self._running: dict[Future[Any], _Running] = {}

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def free_slots(self) -> list[int]:
        taken = {group.slot for group in self._running.values()}
        return [slot for slot in range(self._engine.slots) if slot not in taken]

    def start(self, assignment: Assignment, claims: ExitStack) -> None:
        slot = self.free_slots()[0]
        records = self._engine.run(assignment, slot, self._count.under_way)
        self._listen(_Running(assignment, slot, records, claims, time.perf_counter()))

    def collect(self) -> Generator[Record | Pool, None, bool]:
        """Yield the records that come within a second, and return whether any group was heard of."""
        done = wait(self._running, timeout=1, return_when=FIRST_COMPLETED).done
        for future in done:
            group = self._running.pop(future)
            if (record := future.result()) is not None:
                yield record
                if isinstance(record, Record):
                    self._count.advance()
                self._listen(group)
            else:
                group.claims.close()
                self.job_seconds = (time.perf_counter() - group.began) / len(group.assignment.jobs)
        return bool(done)

    def _listen(self, group: _Running) -> None:
        """Wait for a record, or None at the end, in a thread whose log goes to this study's errors.log."""
        self._running[self._threads.submit(copy_context().run, lambda: next(group.records, None))] = group
