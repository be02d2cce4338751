"""Backends: the ways in which copies are trained. Where they are trained is an executor's business."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch

from gencallbacks._errors import EngineNotSupported
from gencallbacks._plan import Job
from gencallbacks._record.tracking import Tracking
from gencallbacks._record.trajectory import Trajectory
from gencallbacks._train.copies import Copies
from gencallbacks._train.learner import Fit, StopAfter
from gencallbacks._train.loop import Loop, check_loop_can_train
from gencallbacks._train.weights import is_continuous, tensors

_MOST_MEMBERS = 48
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
        fit: A module, with its Trainer, in which each member's weights can be measured.
        weights: Each member's parameters and buffers, on the device.
        tracked: Gives a member's `Trajectory.recorded`.
    """

    fit: Fit
    weights: Sequence[Mapping[str, torch.Tensor]]
    tracked: Callable[[int], dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The size of a study, as plain Lightning fits.

    Attributes:
        steps: The training steps of all jobs together.
        seconds: The projected time of all jobs together.
        max_seconds: The user's `max_time`.
        checkpoints: The number of earlier epochs at which each copy's weights are kept.
        activation_bytes: What one step keeps for its backward pass.
    """

    steps: float = 0
    seconds: float = 0
    max_seconds: float | None = None
    checkpoints: int = 0
    activation_bytes: int = 0


@dataclass(frozen=True)
class Backend(ABC):
    """Trains groups of up to `members` copies. It is used only if its trial matches a plain Lightning fit."""

    name: ClassVar[str]
    members: int = 1

    @classmethod
    def variants(cls, copies: Copies, workload: Workload) -> "list[Backend]":
        """The settings of this backend that are worth a trial, the best first. It may raise `EngineNotSupported`."""
        return [cls()]

    @abstractmethod
    def train(self, request: TrainRequest) -> Trained:
        """Train one copy for each of the request's jobs."""


class LightningBackend(Backend):
    """One ordinary `Trainer.fit` per copy. It defines the right answer."""

    name = "lightning"

    def train(self, request: TrainRequest) -> Trained:
        tracking = Tracking(checkpoints=request.checkpoints)
        fit = request.copies.fit(request.jobs[0], StopAfter(request.steps, partial(request.on_step, 0)), tracking)
        return Trained(fit, [tensors(fit.module)], lambda _: tracking._recorded())


@dataclass(frozen=True)
class LoopBackend(Backend):
    """A bare loop over the step and the optimiser, on data that is held on the device.

    Convolutions on the CPU are faster with `channels_last`, but it breaks `.view` and reorders dropout's masks.
    """

    name = "loop"
    channels_last: bool = False

    @classmethod
    def variants(cls, copies: Copies, workload: Workload) -> list[Backend]:
        check_loop_can_train(copies)
        convolves = any(isinstance(part, torch.nn.Conv2d) for part in copies.learner.template.modules())
        return [cls(channels_last=True), cls()] if convolves and copies.learner.device.type == "cpu" else [cls()]

    def train(self, request: TrainRequest) -> Trained:
        named = request.copies.learner.template.named_parameters()
        frozen = {name for name, weight in named if not weight.requires_grad}
        trajectory, jobs = Trajectory({}, request.checkpoints, frozen), request.jobs

        def on_epoch(epoch: int, live: Mapping[str, torch.Tensor]) -> None:
            if not epoch:
                trajectory.follow({name: [name] for name, tensor in live.items() if is_continuous(tensor)})
            trajectory.snapshot(epoch, live)

        loop = Loop(
            request.copies, jobs, self.members > 1, self.channels_last, request.steps, request.on_step, on_epoch
        )
        fit = request.copies.fit(jobs[0], loop)
        members = [{name: tensor[member] for name, tensor in loop.weights.items()} for member in range(len(jobs))]
        for part in fit.module.modules() if self.channels_last else ():
            if isinstance(part, torch.nn.Conv2d):
                part.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        return Trained(fit, members, trajectory.recorded)


class StackBackend(LoopBackend):
    """The bare loop for many copies at once, under `torch.func.vmap`."""

    name = "stacked"

    @classmethod
    def variants(cls, copies: Copies, workload: Workload) -> list[Backend]:
        check_loop_can_train(copies)
        if (sizes := copies.plan.pool_sizes()) is not None and sizes.min() < sizes.max():
            raise EngineNotSupported("the groups differ in size, and so do the runs' training sets")
        device, jobs = copies.learner.device, len(copies.plan.jobs())
        # Weights, gradients, the optimiser's two moments, the trajectory's two and the checkpoints.
        member_bytes = copies.learner.weight_bytes * (6 + workload.checkpoints) + workload.activation_bytes + 1
        budget = torch.cuda.get_device_properties(device).total_memory // 8 if device.type == "cuda" else _STACK_BYTES
        most = min(budget // member_bytes, _MOST_MEMBERS)
        if workload.max_seconds is not None and workload.seconds > workload.max_seconds:
            # A stack ends as a whole, so it must end within `max_time` even if it is no faster.
            most = min(most, max(int(jobs * workload.max_seconds / workload.seconds), 5))
        if most < 4:
            raise EngineNotSupported("four copies at once would take too much memory")
        return [cls(members=math.ceil(jobs / math.ceil(jobs / most)))]


# `engine=` takes each one's name, and "auto" tries them all.
FAST_BACKENDS: tuple[type[Backend], ...] = (LoopBackend, StackBackend)
