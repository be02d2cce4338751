"""An engine is a backend, which trains copies, and an executor, which is the place where that happens."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from gencallbacks._engines.backends import Backend, LightningBackend
from gencallbacks._engines.jobs import Assignment, JobRunner
from gencallbacks._engines.trial import Trial, run_trial
from gencallbacks._isolation.isolate import Isolation
from gencallbacks._store.records import Record

T = TypeVar("T")


class Executor(ABC):
    """Runs tasks in up to `slots` other processes at a time. Making one raises `EngineNotSupported` if it cannot work.

    Args:
        runner: What each task gets as its first argument.
        local: The user's own device, where `runner` may be worked on and pickled.
        slots: The user's `workers`, if given.
    """

    name: ClassVar[str]
    slots: int

    @abstractmethod
    def __init__(self, runner: JobRunner, local: Isolation, slots: int | None) -> None: ...

    @abstractmethod
    def run(self, slot: int, task: Callable[..., Iterator[T]], *args: Any) -> Iterator[T]:
        """Yield what `task(runner, *args)` yields. Each slot is used by one thread at a time."""

    @abstractmethod
    def close(self) -> None:
        """Stop whatever is still at work."""

    def start(self) -> None:  # noqa: B027 (optional)
        """Get every slot ready."""

    def trial(self, backend: Backend) -> Trial:
        (trial,) = self.run(0, run_trial, backend)
        return trial


@dataclass(frozen=True)
class Engine:
    """Turns groups of jobs into records. Without an executor, and for the reference, it works on the user's device.

    Attributes:
        runner: What trains and measures, wherever it is sent.
        local: The isolation on the user's own device.
        speedup: Its speed over that of plain fits one after another: its trial's, times its slots.
        note: Why faster engines were not taken.
    """

    runner: JobRunner
    local: Isolation
    backend: Backend = field(default_factory=LightningBackend)
    executor: Executor | None = None
    speedup: float = 1.0
    note: str = ""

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
        """How many groups can be at work elsewhere."""
        return 0 if self.executor is None else self.executor.slots

    def trial(self) -> Trial:
        if self.executor is not None:
            return self.executor.trial(self.backend)
        (trial,) = self.local.stream(run_trial, self.runner, self.backend)
        return trial

    def run(self, assignment: Assignment, slot: int | None, on_progress: Callable[[float], None]) -> Iterator[Record]:
        """Train a group and yield its records: in a slot of the executor, or with None on the user's device."""
        if slot is None or self.executor is None:
            return self.local.stream(self.runner.train_and_record, self.backend, assignment, on_progress=on_progress)
        return self.executor.run(slot, JobRunner.train_and_record, self.backend, assignment)

    def close(self) -> None:
        if self.executor is not None:
            self.executor.close()
