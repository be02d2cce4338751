"""The size of a study. Engines are chosen by its nominal time, which is counted and not measured."""

from collections.abc import Sequence
from dataclasses import dataclass

from gencallbacks._plan import Job

# Of an ordinary core, and of a GPU.
_OPERATIONS_PER_SECOND, _ON_A_GPU = 3e10, 3e12
# A kill loses the stack in training, so that should take no longer.
_STACK_SECONDS = 240


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What a study has to do.

    Attributes:
        steps: The steps of one copy.
        operations: The arithmetic in one of them.
        on_cpu: Whether copies train on the CPU.
        checkpoints: The number of earlier epochs at which each copy's weights are kept.
        channels_last: Whether the module's convolutions work in that layout.
        activation_bytes: What one step keeps for its backward pass.
        augmented: Whether an example differs from one fetch to the next.
        equal_steps: Whether a copy takes as many steps on less data.
    """

    steps: float = 0
    operations: float = 0
    on_cpu: bool = True
    checkpoints: int = 0
    channels_last: bool = False
    activation_bytes: int = 0
    augmented: bool = False
    equal_steps: bool = False

    @property
    def arithmetic(self) -> float:
        """The nominal seconds of one step's arithmetic."""
        return self.operations / (_OPERATIONS_PER_SECOND if self.on_cpu else _ON_A_GPU)

    def trainings(self, jobs: Sequence[Job]) -> float:
        """How many trainings on n examples these jobs are worth."""
        return len(jobs) if self.equal_steps else sum(job.share for job in jobs)

    def nominal(self, jobs: Sequence[Job], overhead: float) -> float:
        """The nominal seconds of training these jobs, with a backend that has this `overhead`."""
        return self.trainings(jobs) * self.steps * (overhead + self.arithmetic)

    def members_in_time(self, overhead: float) -> int:
        """How many copies a stack can have, and still end within a few minutes."""
        return int(_STACK_SECONDS / (max(self.steps, 1) * (overhead + self.arithmetic)))
