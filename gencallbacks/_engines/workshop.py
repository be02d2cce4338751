"""Turns jobs into records. It knows nothing of the store or of the user's Trainer, so it can work anywhere."""

import gc
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from gencallbacks._errors import Unfit
from gencallbacks._plan import REFERENCE, Job
from gencallbacks._record.examples import Examples
from gencallbacks._record.layers import Patterns
from gencallbacks._record.prober import Prober
from gencallbacks._record.recorder import describe_reference, record_run
from gencallbacks._record.sandbox import sandboxed
from gencallbacks._record.scorers import Scorer
from gencallbacks._record.tracking import Tracking
from gencallbacks._record.trajectory import Trajectory
from gencallbacks._store.records import Manifest, Record
from gencallbacks._store.store import reference_digest
from gencallbacks._train.copies import Copies
from gencallbacks._train.learner import Fit, StopAfter
from gencallbacks._train.loop import Loop, check_plain
from gencallbacks._train.table import Table
from gencallbacks._train.weights import State, as_array, load_state

# A Lightning fit, the bare loop, or the bare loop over a stack.
Way = Literal["fit", "loop", "stack"]
_LARGE_BYTES = 2**22


@dataclass(kw_only=True)
class Workshop:
    """`judge` gives notes on the reference's Trainer, and `tick` hears how far a stack is. Only the driver has them."""

    copies: Copies
    scorer: Scorer
    pool: Examples
    patterns: Patterns
    manifest: Manifest
    judge: Callable[[Any], list[str]] | None = None
    tick: Callable[[float], None] | None = None
    table: Table | None = None
    _prober: Prober | None = field(default=None, init=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "judge": None, "tick": None, "_prober": None}

    def load_table(self) -> Table:
        """Make the bare loop possible, or raise `Unfit`."""
        if self.table is None:
            check_plain(self.copies.learner)
            if self.copies.data.factory is not None:
                raise Unfit("the loader comes from `loader_factory`")
            self.table = Table(self.copies.data.recipe, self.copies.plan.pool().ravel())
            self.pool.hold()
        return self.table

    def prober(self, reference: Record) -> Prober:
        if self._prober is None or self._prober.digest != reference_digest(reference):
            self._prober = Prober(reference, self.scorer, self.pool, self.manifest)
        return self._prober

    def work(
        self, way: Way, group: Sequence[Job], wanted: Collection[Job], reference: Record | None
    ) -> Iterator[tuple[Job, Record]]:
        """Train a group and record its wanted jobs. Without a reference, the group begins with it."""
        if sum(array.nbytes for array in self.copies.learner.start.values()) > _LARGE_BYTES:
            # A copy and its Trainer refer to each other, so many would pile up before Python frees them by itself.
            gc.collect()
        steps = self.manifest.stop_after
        steps = None if steps is None else math.ceil(steps * self.copies.data.ratio)
        fit, members = self._fit(group[0], steps) if way == "fit" else self._loop(group, way == "stack", steps)
        if way == "loop" and self.load_table().channels_last:
            for part in fit.module.modules():
                if isinstance(part, torch.nn.Conv2d):
                    part.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        prober = None if reference is None else self.prober(reference)
        for job, (state, tracked) in zip(group, members, strict=True):
            if job not in wanted:
                continue
            with sandboxed(fit.module, fit.trainer) as sandbox:
                load_state(sandbox.module, state)
                record = record_run(job, self.copies.plan.coins(job), sandbox, self.scorer, self.pool)
                if prober is None:
                    start, notes = self.copies.learner.start, self.judge(fit.trainer) if self.judge else []
                    record = describe_reference(record, sandbox, self.scorer, self.pool, self.patterns, start)
                    record = replace(record, notes=notes)
                    prober = self.prober(record)
                else:
                    record = prober.complete(replace(record, **tracked), sandbox)
            yield job, record

    def _fit(self, job: Job, steps: int | None) -> tuple[Fit, Iterator[tuple[State, dict[str, Any]]]]:
        tracking = Tracking(checkpoints=() if job.kind == "repeat" else self.manifest.checkpoints)
        extra = [*([] if steps is None else [StopAfter(steps)]), *([] if job == REFERENCE else [tracking])]
        return self.copies.fit(job, *extra), iter([({}, tracking._recorded())])

    def _loop(
        self, group: Sequence[Job], stacked: bool, steps: int | None
    ) -> tuple[Fit, Iterator[tuple[State, dict[str, Any]]]]:
        trajectory = Trajectory({}, self.manifest.checkpoints)

        def observe(epoch: int, share: float, live: Mapping[str, torch.Tensor]) -> None:
            if not epoch:
                trajectory.follow({name: [name] for name, tensor in live.items() if tensor.is_floating_point()})
            trajectory.snapshot(epoch, live)
            if stacked and self.tick is not None:
                self.tick(share * len(group))

        loop = Loop(self.copies, self.load_table(), group, stacked, steps, observe)
        fit = self.copies.fit(group[0], loop)
        states = ({n: as_array(t[i]) for n, t in loop.weights.items()} if stacked else {} for i in range(len(group)))
        return fit, zip(states, map(trajectory.recorded, range(len(group))), strict=True)
