"""Backends: the ways in which copies are trained. Where they are trained is an executor's business."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

import torch
from torchmetrics import Metric

from gencallbacks._compat.namespaces import Callback
from gencallbacks._course import Course
from gencallbacks._engines.bare_trainer import LoopOptions
from gencallbacks._engines.feeds import Feed
from gencallbacks._engines.loop import Loop
from gencallbacks._engines.loop_limits import check_loop_can_train
from gencallbacks._engines.shortcuts import Shortcuts, can_hold_data
from gencallbacks._engines.workload import Workload
from gencallbacks._errors import EngineNotSupported, first_line
from gencallbacks._measure.tracking import TrajectoryCallback
from gencallbacks._measure.trajectory import Tracked, Trajectory
from gencallbacks._plan import Job
from gencallbacks._state.memory import is_out_of_memory
from gencallbacks._state.weights import Weights, is_continuous, tensors
from gencallbacks._train.copies import Copies
from gencallbacks._train.course import CourseLog
from gencallbacks._train.learner import Fit
from gencallbacks._train.stopping import StopAfter

_STACK_BYTES = 2**29
_FEWEST_MEMBERS, _MOST_MEMBERS = 4, 48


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
class TrainedGroup:
    """A group of trained copies.

    Attributes:
        fit: A module, with its Trainer, in which each member's weights can be measured.
        weights: Each member's parameters and buffers.
        tracked: Gives what was followed of a member.
        course: The course that they took.
    """

    fit: Fit
    weights: Sequence[Weights]
    tracked: Callable[[int], Tracked]
    course: Course


@dataclass(frozen=True)
class Backend(ABC):
    """Trains groups of up to `members` copies. It is used only if its trial matches a plain Lightning fit."""

    name: ClassVar[str]
    # Whether one module and one Trainer serve a whole group.
    stacked: ClassVar[bool] = False
    # Roughly what a step costs one copy beyond its arithmetic, in seconds.
    overhead: ClassVar[float]
    members: int = 1

    @classmethod  # noqa: B027 (most backends train anything)
    def check(cls, copies: Copies, workload: Workload) -> None:
        """Raise `EngineNotSupported` for whatever rules it out before any trial."""

    @classmethod
    def variants(cls, copies: Copies, workload: Workload) -> "list[Backend]":
        """The settings of this backend that are worth a trial, the best first. It may raise `EngineNotSupported`."""
        return [cls()]

    @abstractmethod
    def train(self, request: TrainRequest) -> TrainedGroup:
        """Train one copy for each of the request's jobs."""

    def for_slots(self, jobs: int, slots: int) -> "Backend":
        """The same with groups of equal size, in a number that keeps so many processes busy."""
        groups = slots * math.ceil(jobs / self.members / slots)
        return replace(self, members=math.ceil(jobs / groups))


class LightningBackend(Backend):
    """One ordinary `Trainer.fit` per copy. It defines the right answer."""

    name, overhead = "lightning", 2e-3

    def train(self, request: TrainRequest) -> TrainedGroup:
        return _fitted(request)


@dataclass(frozen=True)
class TunedBackend(Backend):
    """The same fit with all of its hooks and callbacks, and with `Shortcuts`."""

    name, overhead = "tuned", LightningBackend.overhead
    channels_last: bool = False
    trunk: bool = False
    held: bool = False

    @classmethod
    def check(cls, copies: Copies, workload: Workload) -> None:
        if not cls.variants(copies, workload):
            raise EngineNotSupported("the training has no convolution, frozen trunk or data that could be held")

    @classmethod
    def variants(cls, copies: Copies, workload: Workload) -> list[Backend]:
        fastest = cls(1, workload.channels_last, bool(copies.trunk) and not workload.augmented, can_hold_data(copies))
        tried = dict.fromkeys([fastest, replace(fastest, channels_last=False)])
        return [each for each in tried if each != cls()]

    def train(self, request: TrainRequest) -> TrainedGroup:
        with Shortcuts(request.copies, channels_last=self.channels_last, trunk=self.trunk, held=self.held) as shortcuts:
            try:
                return _fitted(request, shortcuts, held=self.held)
            except RuntimeError as error:
                if not self.channels_last or is_out_of_memory(error):
                    raise
                # torch refuses a `.view` in that layout.
                raise EngineNotSupported(f"the training fails in the faster layout ({first_line(error)})") from error


def _fitted(request: TrainRequest, *callbacks: Callback, held: bool = False) -> TrainedGroup:
    tracking, log = TrajectoryCallback(checkpoints=request.checkpoints), CourseLog()
    stop = StopAfter(request.steps, partial(request.on_step, 0))
    fit = request.copies.fit(request.jobs[0], *callbacks, stop, tracking, log=log, held=held)
    tracking._end()
    return TrainedGroup(fit, [tensors(fit.module)], lambda _: tracking._recorded(), log.course())


@dataclass(frozen=True)
class LoopBackend(Backend):
    """A bare loop over the step and the optimiser, for one copy after another."""

    name, overhead = "loop", 5e-4
    style: LoopOptions = field(default_factory=LoopOptions)
    trunk: bool = False

    @classmethod
    def check(cls, copies: Copies, workload: Workload) -> None:
        check_loop_can_train(copies)

    @classmethod
    def variants(cls, copies: Copies, workload: Workload) -> list[Backend]:
        learner = copies.learner
        layouts = (True, False) if workload.channels_last and not cls.stacked else (False,)
        styles = [LoopOptions(channels_last=layout) for layout in layouts]
        # A validation that is left out would have updated them.
        has_metrics = any(isinstance(part, Metric) for part in learner.template.modules())
        if has_metrics and not (learner.validates or cls.stacked):
            styles.append(LoopOptions(metrics=True))
        members = cls.width(copies, workload)
        trunk = bool(copies.trunk) and not (workload.augmented or cls.stacked)
        return [cls(members, style, trunk).for_slots(len(copies.plan.jobs_of_size_n()), 1) for style in styles]

    @classmethod
    def width(cls, copies: Copies, workload: Workload) -> int:
        """How many copies can train together."""
        return 1

    def train(self, request: TrainRequest) -> TrainedGroup:
        copies, jobs = request.copies, request.jobs
        frozen = {name for name, weight in copies.learner.template.named_parameters() if not weight.requires_grad}
        trajectory = Trajectory({}, request.checkpoints, frozen, on_device=True)

        def on_epoch(epoch: int, live: Weights) -> None:
            if not epoch:
                trajectory.follow({name: [name] for name, tensor in live.items() if is_continuous(tensor)})
            trajectory.snapshot(epoch, live)
            if copies.learner.data_attributes.changed():
                raise EngineNotSupported("the step changes the dataset")

        copies.learner.data_attributes.restore()
        loop = Loop(
            feed=Feed(copies, jobs, self.stacked),
            style=self.style,
            stack_seeds=list(map(copies.seed_of, jobs)) if self.stacked else None,
            steps=request.steps,
            on_step=request.on_step,
            on_epoch=on_epoch,
        )
        with Shortcuts(copies, trunk=self.trunk) as shortcuts:
            fit = copies.fit(jobs[0], shortcuts, loop, idle_loader=True)
        trajectory.end()
        members = [{name: tensor[member] for name, tensor in loop.weights.items()} for member in range(len(jobs))]
        weights = members if self.stacked else [tensors(fit.module)]
        return TrainedGroup(fit, weights, trajectory.recorded, loop.course_log.course())


class StackBackend(LoopBackend):
    """The bare loop for many copies at once, under `torch.func.vmap`."""

    name, overhead = "stacked", 1e-4
    stacked = True

    @classmethod
    def width(cls, copies: Copies, workload: Workload) -> int:
        if copies.learner.settings.precision == "16-mixed":
            raise EngineNotSupported("under 16-mixed each copy needs a loss scale of its own")
        sizes = copies.plan.pool_sizes()
        if sizes is not None and sizes.min() < sizes.max():
            raise EngineNotSupported("the groups differ in size, and so do the runs' training sets")
        device = copies.learner.device
        # Weights, gradients, the optimiser's two moments, the trajectory's two and the checkpoints.
        member_bytes = copies.learner.weight_bytes * (6 + workload.checkpoints) + workload.activation_bytes + 1
        # Of the whole GPU: what is free changes from start to start, and the width decides the rounding.
        budget = torch.cuda.mem_get_info(device)[1] // 4 if device.type == "cuda" else _STACK_BYTES
        if budget < _FEWEST_MEMBERS * member_bytes:
            raise EngineNotSupported(f"{_FEWEST_MEMBERS} copies at once would take too much memory")
        return min(budget // member_bytes, _MOST_MEMBERS, max(workload.members_in_time(cls.overhead), _FEWEST_MEMBERS))


BARE_BACKENDS: tuple[type[Backend], ...] = (LoopBackend, StackBackend)
# `engine=` takes each one's name.
FAST_BACKENDS: tuple[type[Backend], ...] = (TunedBackend, *BARE_BACKENDS)
