"""Picks the engine. A fast path is taken only if its trial matches the plain one."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch

from gencallbacks._engines.cluster import Cluster
from gencallbacks._engines.engine import Engine
from gencallbacks._engines.trial import Trial, check_match, run_trial
from gencallbacks._engines.workers import Workers, can_fork, free_workers
from gencallbacks._engines.workshop import Way, Workshop
from gencallbacks._errors import Unfit, describe

ENGINES = ("auto", "lightning", "stacked", "workers", "ray")
# Below these a study is over before trials, or new Python processes, would have paid for themselves.
_STEPS_FOR_TRIALS = 1500
_SECONDS_FOR_PROCESSES = 90
_FASTER = 1.15
_MEMBERS = 48
_STACK_BYTES = 2**29


@dataclass(frozen=True)
class Choice:
    """`speedup` is the trial's, over plain fits one after another."""

    engine: Engine
    speedup: float = 1.0
    note: str = ""


class Chooser:
    """`steps` and `seconds` are those of the whole study as plain fits, and `limit` is `max_time`."""

    def __init__(
        self, workshop: Workshop, workers: int | None, steps: float, seconds: float, limit: float | None
    ) -> None:
        self._workshop, self._workers, self._steps, self._seconds, self._limit = (
            workshop,
            workers,
            steps,
            seconds,
            limit,
        )
        self._device = workshop.copies.learner.device
        self._reasons: dict[str, str] = {}

    def forced(self, engine: str) -> Choice:
        """The named engine, or `Unfit`."""
        if engine == "lightning":
            return Choice(Engine(self._workshop))
        if engine == "stacked":
            return self._tried(self._stack)
        way: Way = "loop" if self._attempt("the bare loop", self._loop) else "fit"
        if engine == "ray":
            return self._tried(lambda: Cluster(self._workshop, way, self._workers))
        return self._tried(lambda: Workers(self._workshop, way, self._workers or free_workers(self._device, True)))

    def automatic(self, earlier: str) -> Choice:
        """The fastest engine, or the one that began the study: rounding differs between engines."""
        plain = Choice(Engine(self._workshop))
        if earlier == "lightning":
            return plain
        count = self._workers or free_workers(self._device, False)
        makers: dict[str, Callable[[], Engine]] = {
            "loop": self._loop,
            "stacked": self._stack,
            "workers": lambda: Workers(self._workshop, "fit", count),
            "workers+loop": lambda: Workers(self._workshop, self._loop().way, count),
        }
        if earlier in makers and (again := self._attempt(f"`{earlier}`", makers[earlier])):
            return again
        if self._steps < _STEPS_FOR_TRIALS and self._seconds < _SECONDS_FOR_PROCESSES:
            return Choice(plain.engine, note="The study is too short for a fast path to pay.")
        loop = self._attempt("the bare loop or a stack", self._loop)
        found = [loop, loop and self._attempt("a stack", self._stack)]
        way: Way = "loop" if loop else "fit"
        best = max(choice.speedup for choice in [plain, *found] if choice)
        if count < 2:
            self._reasons["workers"] = "torch has one thread or one device"
        elif best >= count * (loop or plain).speedup:
            self._reasons["workers"] = "they could not be faster"
        elif not can_fork(way) and self._seconds / best < _SECONDS_FOR_PROCESSES:
            self._reasons["workers"] = "starting them would cost more than they save"
        else:
            found.append(self._attempt("workers", makers["workers+loop" if loop else "workers"]))
        chosen = max(filter(None, found), key=lambda choice: choice.speedup, default=plain)
        chosen = chosen if chosen.speedup >= _FASTER else plain
        for choice in filter(None, found):
            if choice is not chosen:
                choice.engine.close()
                self._reasons[f"`{choice.engine.name}`"] = "its trial was not the fastest"
        shown = {what: why for what, why in self._reasons.items() if chosen is plain or "faste" not in why}
        return Choice(chosen.engine, chosen.speedup, " ".join(f"Not {what}: {why}." for what, why in shown.items()))

    @cached_property
    def _plain(self) -> Trial:
        return run_trial(self._workshop, "fit")

    def _attempt(self, what: str, make: Callable[[], Engine]) -> Choice | None:
        try:
            return self._tried(make)
        except Unfit as reason:
            self._reasons[what] = str(reason)
            return None

    def _tried(self, make: Callable[[], Engine]) -> Choice:
        engine = None
        try:
            engine = make()
            trial = engine.trial()
            check_match(self._plain, trial, self._workshop.copies.learner.start)
        except BaseException as error:
            if engine is not None:
                engine.close()
            if isinstance(error, Exception) and not isinstance(error, Unfit):
                raise Unfit(f"its trial failed ({describe(error).splitlines()[0][:160]})") from error
            raise
        timed = math.isfinite(self._plain.seconds + trial.seconds)
        return Choice(engine, engine.slots * (self._plain.seconds / trial.seconds if timed else 1.0))

    def _loop(self) -> Engine:
        self._workshop.load_table().channels_last = self._channels_last
        return Engine(self._workshop, "loop")

    @cached_property
    def _channels_last(self) -> bool:
        """Convolutions on the CPU are faster in this layout, but it breaks `.view` and reorders dropout's masks."""
        parts = self._workshop.copies.learner.template.modules()
        if self._device.type != "cpu" or not any(isinstance(part, torch.nn.Conv2d) for part in parts):
            return False
        self._workshop.load_table().channels_last = True
        try:
            self._tried(lambda: Engine(self._workshop, "loop"))
        except Unfit:
            return False
        return True

    def _stack(self) -> Engine:
        self._workshop.load_table()
        copies = self._workshop.copies
        # Weights, gradients, the optimiser's two moments, the trajectory's two and the checkpoints.
        weights = sum(a.nbytes for a in copies.learner.start.values()) * (6 + len(self._workshop.manifest.checkpoints))
        cuda = self._device.type == "cuda"
        budget = torch.cuda.get_device_properties(self._device).total_memory // 8 if cuda else _STACK_BYTES
        most, jobs = min(budget // (weights + self._plain.activation_bytes + 1), _MEMBERS), len(copies.plan.jobs())
        if self._limit is not None and self._seconds > self._limit:
            # A stack ends as a whole, so it must end within `max_time` even if it is no faster.
            most = min(most, max(int(jobs * self._limit / self._seconds), 5))
        if most < 4:
            raise Unfit("four copies at once would take too much memory")
        return Engine(self._workshop, "stack", math.ceil(jobs / math.ceil(jobs / most)))
