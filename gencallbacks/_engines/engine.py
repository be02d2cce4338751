"""An engine is a backend, which trains copies, and an executor, which is the place where that happens."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, TypeVar

from gencallbacks._engines.backends import Backend, LightningBackend
from gencallbacks._engines.jobs import Assignment, JobRunner, Records
from gencallbacks._engines.trial import Trial, run_trial
from gencallbacks._workers.isolation import Isolation

T = TypeVar("T")


class Executor(ABC):
    """Runs tasks in up to `slots` other processes at a time. Making one raises `EngineNotSupported` if it cannot work.

    Args:
        runner: What each task gets as its first argument.
        local: The worker on the user's own device.
        activation_bytes: What one step keeps for its backward pass.
        slots: The user's `workers`, if given.

    Attributes:
        width: The slots among which a stack's copies are divided. Unlike `slots`, it never depends on free memory.
        threads: How many each process computes with.
        is_local: Whether its processes are on this machine, and so train just as the first one does.
    """

    name: ClassVar[str]
    slots: int
    width: int
    threads = 1
    is_local = False

    @abstractmethod
    def __init__(self, runner: JobRunner, local: Isolation, activation_bytes: int, slots: int | None) -> None: ...

    @abstractmethod
    def run(self, slot: int, task: Callable[..., Iterator[T]], *args: object) -> Iterator[T]:
        """Yield what `task(runner, *args)` yields. Each slot is used by one thread at a time."""

    @abstractmethod
    def close(self) -> None:
        """Stop whatever is still at work."""

    def trial(self, backend: Backend, deterministic: bool) -> Trial:
        """The result of `run_trial` in one of its processes."""
        (trial,) = self.run(0, run_trial, backend, deterministic)
        return trial


@dataclass(frozen=True)
class Engine:
    """Turns groups of jobs into records. Without an executor it works on the user's device.

    Attributes:
        runner: What trains and measures, wherever it is sent.
        local: The worker on the user's own device.
        note: In which sense it equals plain fits, and why other engines were not taken.
        step_share: What a step took in its trial, as a multiple of a plain fit's.
        slowdown: How much of that is owed to its executor, whose processes have fewer threads than the user's.
    """

    runner: JobRunner
    local: Isolation
    backend: Backend = field(default_factory=LightningBackend)
    executor: Executor | None = None
    note: str = ""
    step_share: float = 1
    slowdown: float = 1

    @property
    def name(self) -> str:
        """Such as "stacked", "workers" for Lightning fits in workers, or "workers+loop"."""
        if self.executor is None:
            return self.backend.name
        plain = isinstance(self.backend, LightningBackend)
        return self.executor.name if plain else f"{self.executor.name}+{self.backend.name}"

    @property
    def members(self) -> int:
        return self.backend.members

    @property
    def slots(self) -> int:
        """How many groups can be at work at a time."""
        return 1 if self.executor is None else self.executor.slots

    def trial(self, deterministic: bool = False) -> Trial:
        if self.executor is not None:
            return self.executor.trial(self.backend, deterministic)
        (trial,) = self.local.stream(run_trial, self.runner, self.backend, deterministic)
        return trial

    def run(self, assignment: Assignment, slot: int, on_progress: Callable[[float], None]) -> Records:
        """Train a group and yield its records: in a slot of the executor, or without one on the user's device."""
        if self.executor is None:
            task = self.runner.train_and_record
            yield from self.local.stream(task, self.backend, assignment, on_progress=on_progress)
        else:
            yield from self.executor.run(slot, JobRunner.train_and_record, self.backend, assignment)

    def close(self) -> None:
        if self.executor is not None:
            self.executor.close()
