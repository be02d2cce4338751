"""The size of a study, and how long an engine will take for it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from gencallbacks._plan import Job
from gencallbacks._record.cost import MeasuringTime

# A kill loses the group in training, so that may take this long, or else as long as one plain fit.
GROUP_SECONDS = 240


@dataclass(frozen=True)
class Pace:
    """How fast an engine trains, in seconds for one copy.

    Attributes:
        step: One step, with the loading that it waits for.
        epoch: What each epoch takes beyond its steps.
        scoring: Scoring one batch, by which the time of all measuring is scaled. 0 if it was not timed.
    """

    step: float
    epoch: float = 0
    scoring: float = 0


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What a study has to do.

    Attributes:
        steps: The steps of one copy.
        epochs: Its epochs.
        setup: The seconds that it takes to make a copy and its Trainer.
        measuring: The seconds that measuring takes.
        checkpoints: The number of earlier epochs at which each copy's weights are kept.
        channels_last: Whether the module's convolutions work in that layout.
        activation_bytes: What one step keeps for its backward pass.
        equal_steps: Whether a copy takes as many steps on less data.
    """

    steps: float = 0
    epochs: float = 0
    setup: float = 0
    measuring: MeasuringTime = field(default_factory=MeasuringTime)
    checkpoints: int = 0
    channels_last: bool = False
    activation_bytes: int = 0
    equal_steps: bool = False

    def trainings(self, jobs: Sequence[Job]) -> float:
        """How many trainings on n examples these jobs are worth."""
        return len(jobs) if self.equal_steps else sum(job.share for job in jobs)

    def training(self, pace: Pace) -> float:
        """The seconds of one copy's training."""
        return self.steps * pace.step + self.epochs * pace.epoch

    def slowness(self, pace: Pace) -> float:
        """How many times longer an engine takes to measure than was projected."""
        return pace.scoring / self.measuring.batch if pace.scoring and self.measuring.batch else 1

    def seconds(self, jobs: Sequence[Job], pace: Pace, slots: int = 1, copies: int = 1) -> float:
        """The time of these jobs, spread over `slots` processes. One Trainer serves so many `copies`."""
        if not jobs:
            return 0
        runs, measuring = sum(job.kind == "run" for job in jobs), self.measuring
        training = self.trainings(jobs) * self.training(pace) + math.ceil(len(jobs) / copies) * self.setup
        shared = training + (runs * measuring.per_run + measuring.once * (jobs[0].run <= 1)) * self.slowness(pace)
        return shared / min(slots, len(jobs)) + measuring.per_process * self.slowness(pace)
