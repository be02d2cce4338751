"""Has an engine train the runs that a study still lacks, and stores each as it finishes."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, contextmanager

from gencallbacks._engines.engine import Engine, Records
from gencallbacks._engines.workshop import Workshop
from gencallbacks._plan import MIN_RUNS, REFERENCE, Job
from gencallbacks._store.records import Record
from gencallbacks._store.store import Store

# The reference and the first runs may overrun `max_time` by this factor, since fewer of them give no report.
_GRACE = 1.5
# Runs that are at work elsewhere are given up at this multiple of it, since a cluster may never start them.
_PATIENCE = 2


class EngineFailed(Exception):
    """Training or recording failed, as opposed to storing. The cause is the error itself."""


def essential(job: Job) -> bool:
    return job.kind == "reference" or (job.kind == "run" and job.run <= MIN_RUNS)


class Runner:
    """Any number of processes may run one study: each takes the jobs that no other has claimed."""

    def __init__(self, store: Store, workshop: Workshop, terminated: Callable[[], bool]) -> None:
        self._store, self._workshop, self._terminated = store, workshop, terminated
        self._reference: Record | None = None
        self._digest = ""
        self._began: float | None = None
        # Read at once, because a study whose pool differs beyond the part in the fingerprint is refused.
        self._read_reference()

    def missing(self) -> list[Job]:
        return [job for job in self._workshop.copies.plan.jobs() if self._lacks(job)]

    def run(self, engine: Engine, max_seconds: float | None, advance: Callable[[], None]) -> bool:
        """Finish the missing jobs; False if the time ran out first."""
        self._began = began = self._began or time.perf_counter()
        missing, last, in_time = set(self.missing()), 0.0, True
        queue = deque((group, REFERENCE in group) for group in engine.groups() if missing.intersection(group))
        pending: dict[Future[Records], tuple[ExitStack, float]] = {}
        with ExitStack() as held:
            with _blamed():
                engine.start()
            while queue or pending:
                if self._terminated():
                    raise SystemExit(128 + 15)
                # Waiting for a claim while holding others could deadlock, and probes need the reference.
                if queue and len(pending) < engine.slots and not (pending and (queue[0][1] or not self._reference)):
                    group, patient = queue.popleft()
                    allowed = (max_seconds or math.inf) * (_GRACE if essential(group[0]) else 1)
                    if time.perf_counter() - began + last > allowed:
                        queue, in_time = deque(), False
                        continue
                    claims = held.enter_context(ExitStack())
                    if not all(claims.enter_context(self._store.claim(job.name, patient)) for job in group):
                        # Another process has it. Come back last, to wait for it or to take over if it died.
                        claims.close()
                        queue.append((group, True))
                        continue
                    wanted = [job for job in group if self._lacks(job)]
                    for _ in missing.intersection(group).difference(wanted):
                        advance()
                    if wanted:
                        with _blamed():
                            pending[engine.submit(group, wanted, self._host(wanted))] = claims, time.perf_counter()
                    else:
                        claims.close()
                    continue
                done = wait(pending, timeout=1, return_when=FIRST_COMPLETED).done
                if not done and time.perf_counter() - began > _PATIENCE * (max_seconds or math.inf):
                    return False
                for future in done:
                    claims, started = pending.pop(future)
                    for job, record in _results(future):
                        self._store.write(job, record)
                        advance()
                    claims.close()
                    last = time.perf_counter() - started
                    self._read_reference()
        return in_time

    def _lacks(self, job: Job) -> bool:
        return not self._read_reference() or (job != REFERENCE and self._store.read(job, self._digest) is None)

    def _host(self, wanted: list[Job]) -> Record | None:
        if self._reference is None and REFERENCE not in wanted:
            raise OSError(f"The reference run in {self._store.path} was lost while the study ran.")
        return self._reference

    def _read_reference(self) -> bool:
        if self._reference is None and (reference := self._store.read(REFERENCE)) is not None:
            self._digest, self._reference = self._workshop.prober(reference).digest, reference
        return self._reference is not None


def _results(future: "Future[Records]") -> Iterator[tuple[Job, Record]]:
    with _blamed():
        yield from future.result()


@contextmanager
def _blamed() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise EngineFailed from error
