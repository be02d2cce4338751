"""What every engine offers, and the engine that works in the user's own process."""

from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future

from gencallbacks._engines.trial import Trial, run_trial
from gencallbacks._engines.workshop import Way, Workshop
from gencallbacks._plan import Job
from gencallbacks._store.records import Record

Records = Iterable[tuple[Job, Record]]


class Engine:
    """Trains groups of `members` jobs here. Other engines keep up to `slots` groups at work elsewhere."""

    slots = 1

    def __init__(self, workshop: Workshop, way: Way = "fit", members: int = 1) -> None:
        self.workshop, self.way, self.members = workshop, way, members

    @property
    def name(self) -> str:
        return {"fit": "lightning", "loop": "loop", "stack": "stacked"}[self.way]

    def trial(self) -> Trial:
        return run_trial(self.workshop, self.way, max(self.members, 2))

    def groups(self) -> list[list[Job]]:
        """The same whichever jobs are stored: a member's place in a stack decides its rounding."""
        jobs = self.workshop.copies.plan.jobs()
        return [jobs[start : start + self.members] for start in range(0, len(jobs), self.members)]

    def submit(self, group: Sequence[Job], wanted: Collection[Job], reference: Record | None) -> "Future[Records]":
        future: Future[Records] = Future()
        future.set_result(self.workshop.work(self.way, group, wanted, reference))
        return future

    def start(self) -> None:
        """Called before any job is claimed, since a forked process would inherit the claim."""

    def close(self) -> None:
        """Stop whatever is still at work."""
