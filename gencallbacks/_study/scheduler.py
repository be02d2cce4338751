"""The loop of a study: each job that the store lacks is claimed, trained, measured and stored."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from contextvars import copy_context
from itertools import groupby
from typing import Protocol

from joblib import Parallel, delayed

from gencallbacks._engines.jobs import Assignment, Records
from gencallbacks._plan import FIRST_RUN, Job, is_essential
from gencallbacks._show.progress import Count
from gencallbacks._store.records import Record
from gencallbacks._store.store import Store

# The first runs may overrun `max_time` by this factor, since fewer of them give no report.
_GRACE = 1.5


class RecordSource(Protocol):
    """What the loop needs of an engine. It trains `members` jobs together, and `slots` such groups at a time."""

    @property
    def members(self) -> int: ...

    @property
    def slots(self) -> int: ...

    def run(self, assignment: Assignment, slot: int, on_progress: Callable[[float], None]) -> Records: ...


class TimeLimit:
    """The user's `max_time`, counted from now."""

    def __init__(self, seconds: float | None = None) -> None:
        self._seconds, self._began = seconds or math.inf, time.perf_counter()

    def left(self, with_grace: bool = False) -> float:
        return self._seconds * (_GRACE if with_grace else 1) - (time.perf_counter() - self._began)


def run_jobs(store: Store, jobs: Sequence[Job], engine: RecordSource, count: Count, limit: TimeLimit) -> None:
    """Train and store the jobs that the store lacks, as far as they fit into the time.

    Any number of processes may do this for one study: each takes the jobs that no other has claimed.
    """
    missing = set(missing_jobs(store, jobs))
    groups = [group for group in _grouped(jobs, engine.members, engine.slots) if missing.intersection(group)]
    # With each group, whether to wait for it if another process has claimed it.
    queue = deque((group, False) for group in groups)
    stopped, one_at_a_time = threading.Event(), threading.Lock()

    def next_group() -> tuple[list[Job], bool] | None:
        with one_at_a_time:
            return queue.popleft() if queue and not stopped.is_set() else None

    def train_and_store(group: list[Job], slot: int) -> None:
        wanted = missing_jobs(store, group)
        for _ in missing.intersection(group).difference(wanted):
            count.advance()
        if not wanted or stopped.is_set():
            return
        with closing(engine.run(Assignment(group, wanted, limit.left()), slot, count.under_way)) as records:
            for record in records:
                with one_at_a_time:
                    store.write(record)
                    if isinstance(record, Record):
                        count.advance()

    def work(slot: int) -> None:
        seconds_per_job = 0.0
        for group, waits in iter(next_group, None):
            if seconds_per_job > limit.left(with_grace=is_essential(group[0])):
                return
            patience = limit.left(with_grace=True) if waits else 0
            with ExitStack() as claims:
                if all(claims.enter_context(store.claim(job.name, patience)) for job in group):
                    began = time.perf_counter()
                    train_and_store(group, slot)
                    seconds_per_job = (time.perf_counter() - began) / len(group)
                else:
                    # Come back last, to wait for the other process or to take over if it died.
                    queue.append((group, True))

    # A single slot works in the calling thread. The context tells the others where to log, and whether to print.
    slots = [delayed(copy_context().run)(work, slot) for slot in range(engine.slots)]
    try:
        Parallel(engine.slots, backend="threading", batch_size=1)(slots)
    finally:
        stopped.set()


def missing_jobs(store: Store, jobs: Sequence[Job]) -> list[Job]:
    """Those of the jobs that have no sound record. The first run also stores the pool."""
    pool = store.read_pool()
    return [job for job in jobs if store.read(job.name, pool) is None or (job == FIRST_RUN and pool is None)]


def _grouped(jobs: Sequence[Job], members: int, slots: int) -> list[list[Job]]:
    """The jobs in groups of one training size. Those that train at once are dealt out in turn: runs take longest."""
    by_size = [list(alike) for _, alike in groupby(jobs, lambda job: job.share)]
    width = members * slots
    waves = [alike[start : start + width] for alike in by_size for start in range(0, len(alike), width)]
    return [wave[slot::slots] for wave in waves for slot in range(min(slots, len(wave)))]
