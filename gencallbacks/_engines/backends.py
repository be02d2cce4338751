"""Backends: the ways in which copies are trained. Where they are trained is an executor's business."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

from torchmetrics import Metric

from gencallbacks._engines.workload import Workload
from gencallbacks._errors import EngineNotSupported
from gencallbacks._plan import Job
from gencallbacks._record.tracking import Tracking
from gencallbacks._record.trajectory import Trajectory
from gencallbacks._train.copies import Copies
from gencallbacks._train.learner import Fit, StopAfter
from gencallbacks._train.loop import Loop
from gencallbacks._train.loop_limits import check_loop_can_train, skipped_hooks
from gencallbacks._train.memory import free_bytes
from gencallbacks._train.trainee import Style
from gencallbacks._train.weights import Weights, is_continuous, tensors

_STACK_BYTES = 2**29


@dataclass(frozen=True)
class TrainRequest:
    """What a backend is asked to train.

    Attributes:
        jobs: One job for each member of the group.
        steps: The number of steps after which to stop, if earlier than the Trainer would.
        checkpoints: The epochs at which to keep the weights.
        on_step: To be called after each step, with the share of the training that is done, or 0 if that is unknown.
    """

    copies: Copies
    jobs: Sequence[Job]
    steps: int | None
    checkpoints: Collection[int]
    on_step: Callable[[float], None]


@dataclass(frozen=True)
class Trained:
    """A group of trained copies.

    Attributes:
        fits: For each member a module, with its Trainer, in which its weights can be measured. A stack's share one.
        weights: Each member's parameters and buffers.
        tracked: Gives a member's `Trajectory.recorded`.
        data: How the batches came: "held", "shared" or "streamed". See `Feed`.
        shares_data: Whether the data was augmented once for all members.
        shares_draws: Whether the step has drawn random numbers once for all members.
    """

    fits: Sequence[Fit]
    weights: Sequence[Weights]
    tracked: Callable[[int], dict[str, Any]]
    data: str = "streamed"
    shares_data: bool = False
    shares_draws: bool = False


@dataclass(frozen=True)
class Backend(ABC):
    """Trains groups of up to `members` copies. It is used only if its trial matches a plain Lightning fit."""

    name: ClassVar[str]
    # Whether one module and one Trainer serve a whole group.
    stacked: ClassVar[bool] = False
    members: int = 1

    @classmethod
    def variants(cls, copies: Copies, workload: Workload) -> "list[Backend]":
        """The settings of this backend that are worth a trial, the best first. It may raise `EngineNotSupported`."""
        return [cls()]

    @abstractmethod
    def train(self, request: TrainRequest) -> Trained:
        """Train one copy for each of the request's jobs."""

    def as_tried(self, shares_draws: bool) -> "Backend":
        """The same, held to what its trial has shown and the report will say."""
        return self

    def for_slots(self, jobs: int, slots: int) -> "Backend":
        """The same with groups of equal size, in a number that keeps so many processes busy."""
        groups = slots * math.ceil(jobs / self.members / slots)
        return replace(self, members=math.ceil(jobs / groups))


class LightningBackend(Backend):
    """One ordinary `Trainer.fit` per copy. It defines the right answer."""

    name = "lightning"

    def train(self, request: TrainRequest) -> Trained:
        tracking = Tracking(checkpoints=request.checkpoints)
        fit = request.copies.fit(request.jobs[0], StopAfter(request.steps, partial(request.on_step, 0)), tracking)
        tracking._end()
        return Trained([fit], [tensors(fit.module)], lambda _: tracking._recorded())


@dataclass(frozen=True)
class LoopBackend(Backend):
    """A bare loop over the step and the optimiser, for one copy after another."""

    name = "loop"
    style: Style = field(default_factory=Style)

    @classmethod
    def variants(cls, copies: Copies, workload: Workload) -> list[Backend]:
        check_loop_can_train(copies)
        learner = copies.learner
        layouts = (True, False) if workload.channels_last and not cls.stacked else (False,)
        styles = [Style(channels_last=layout) for layout in layouts]
        # A hook or validation that is left out would have reset or updated them.
        skips = skipped_hooks(learner) or learner.validate
        if any(isinstance(part, Metric) for part in learner.template.modules()) and not (skips or cls.stacked):
            styles.append(Style(metrics=True))
        members = cls.width(copies, workload)
        return [cls(members, style).for_slots(len(copies.plan.jobs_of_size_n()), 1) for style in styles]

    @classmethod
    def width(cls, copies: Copies, workload: Workload) -> int:
        """How many copies can train together."""
        return 1

    def train(self, request: TrainRequest) -> Trained:
        named = request.copies.learner.template.named_parameters()
        frozen, jobs = {name for name, weight in named if not weight.requires_grad}, request.jobs
        paths = [
            Trajectory({}, request.checkpoints, frozen, on_device=True) for _ in jobs[: 1 if self.stacked else None]
        ]

        def on_epoch(epoch: int, modules: Sequence[Weights]) -> None:
            for trajectory, live in zip(paths, modules, strict=True):
                if not epoch:
                    trajectory.follow({name: [name] for name, tensor in live.items() if is_continuous(tensor)})
                trajectory.snapshot(epoch, live)

        loop = Loop(
            copies=request.copies,
            jobs=jobs,
            together=type(self) is not LoopBackend,
            stacked=self.stacked,
            style=self.style,
            steps=request.steps,
            on_step=request.on_step,
            on_epoch=on_epoch,
        )
        fits = loop.train()
        places = [(0, member) if self.stacked else (member, 0) for member in range(len(jobs))]
        tracked = [paths[module].recorded(member) for module, member in places]
        stack = loop.weights[0]
        weights = [
            {name: tensor[member] for name, tensor in stack.items()} if self.stacked else tensors(fits[module].module)
            for module, member in places
        ]
        hosts = [fits[module] for module, _ in places]
        return Trained(hosts, weights, tracked.__getitem__, loop.feed.way, loop.feed.shares, loop.shares_draws)


class LockstepBackend(LoopBackend):
    """The bare loop for several copies that take their steps in turn, and so can share the loading."""

    name = "lockstep"

    @classmethod
    def width(cls, copies: Copies, workload: Workload) -> int:
        # Each one's fit stays open while the later ones train, which Python's depth of calls limits.
        return _members_that_fit(copies, workload, 2, 24)


@dataclass(frozen=True)
class StackBackend(LoopBackend):
    """The bare loop for many copies at once, under `torch.func.vmap`."""

    name = "stacked"
    stacked = True
    may_share: bool = True

    def as_tried(self, shares_draws: bool) -> Backend:
        return replace(self, may_share=shares_draws)

    def train(self, request: TrainRequest) -> Trained:
        if (trained := super().train(request)).shares_draws and not self.may_share:
            raise EngineNotSupported("the step draws random numbers")
        return trained

    @classmethod
    def width(cls, copies: Copies, workload: Workload) -> int:
        if copies.learner.settings.precision == "16-mixed":
            raise EngineNotSupported("under 16-mixed each copy needs a loss scale of its own")
        return _members_that_fit(copies, workload, 4, 48)


def _members_that_fit(copies: Copies, workload: Workload, least: int, most: int) -> int:
    if (sizes := copies.plan.pool_sizes()) is not None and sizes.min() < sizes.max():
        raise EngineNotSupported("the groups differ in size, and so do the runs' training sets")
    device = copies.learner.device
    # Weights, gradients, the optimiser's two moments, the trajectory's two and the checkpoints.
    member_bytes = copies.learner.weight_bytes * (6 + workload.checkpoints) + workload.activation_bytes + 1
    budget = free_bytes(device) // 2 if device.type == "cuda" else _STACK_BYTES
    if budget < least * member_bytes:
        raise EngineNotSupported(f"{least} copies at once would take too much memory")
    return min(budget // member_bytes, most)


# `engine=` takes each one's name, and "auto" tries them in this order.
FAST_BACKENDS: tuple[type[Backend], ...] = (LoopBackend, StackBackend, LockstepBackend)
