"""A trial: a few steps of training, by which an engine is compared with a plain fit and timed against it."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import psutil
import torch
from pytorch_lightning import LightningModule, Trainer

from gencallbacks._compat.namespaces import Callback
from gencallbacks._engines.backends import Backend, TrainRequest
from gencallbacks._engines.jobs import JobRunner
from gencallbacks._errors import EngineNotSupported
from gencallbacks._plan import Job
from gencallbacks._train.copies import Copies
from gencallbacks._train.learner import StopAfter
from gencallbacks._train.weights import State, as_array, state_of, uncompiled_name

_STEPS = 7
_COMPARED = 2
# Of a tensor's move. Adam magnifies rounding wherever a gradient is nearly 0, so rounding itself is far below this.
_TOLERANCE = 0.02


@dataclass(frozen=True)
class Trial:
    """What a trial found.

    Attributes:
        states: The weights of the first two runs after their first steps.
        seconds: The time of one step of one copy.
        process_bytes: The memory that the process did not share with any other.
        activation_bytes: What one step kept for its backward pass. Only the baseline has it.
        noisy: The weights whose gradient is rounding noise, which cannot be compared. Only the baseline has them.
    """

    states: list[State]
    seconds: float
    process_bytes: int = 0
    activation_bytes: int = 0
    noisy: set[str] = field(default_factory=set)


def baseline_trial(runner: JobRunner) -> Trial:
    """The trial of plain Lightning fits, with which all others are compared."""
    copies, states = _with_short_epochs(runner.copies), []
    for run in range(1, _COMPARED + 1):
        observer = _FirstStep(copies.learner.device)
        states.append(state_of(copies.fit(Job("run", run), observer, StopAfter(_STEPS)).module))
    return Trial(states, observer.clock.typical(), activation_bytes=observer.activation_bytes, noisy=observer.noisy)


def run_trial(runner: JobRunner, backend: Backend) -> Iterator[Trial]:
    """The trial of a backend, at its full width. It yields its one result, as an executor's tasks do."""
    copies, states = _with_short_epochs(runner.copies), []
    for first in range(1, _COMPARED + 1, backend.members):
        clock = _Stopwatch(copies.learner.device)
        group = [Job("run", run) for run in range(first, first + backend.members)]
        members = backend.train(TrainRequest(copies, group, _STEPS, (), clock)).weights[:_COMPARED]
        states += [{name: as_array(tensor) for name, tensor in weights.items()} for weights in members]
    yield Trial(states, clock.typical() / backend.members, int(psutil.Process().memory_full_info().uss))


def check_match(baseline: Trial, trial: Trial, start: State) -> None:
    """Raise `EngineNotSupported` unless each tensor agrees with the baseline's to 2% of how far it moved."""
    for expected, found in zip(baseline.states, trial.states, strict=True):
        for name in sorted(expected.keys() - baseline.noisy):
            first = start.get(name, expected[name])
            wanted, got = (_widened(each) for each in (expected[name], found.get(name, first)))
            if np.array_equal(wanted, got):
                continue
            move = np.linalg.norm(wanted - first if wanted.shape == first.shape else wanted)
            if wanted.shape != got.shape or not np.linalg.norm(got - wanted) <= _TOLERANCE * move:
                raise EngineNotSupported(f"its trial differs from a plain fit in {name}")


def _widened(array: np.ndarray) -> np.ndarray:
    """The array in double precision, real or complex."""
    return array.astype(np.promote_types(array.dtype, np.float64))


def _with_short_epochs(copies: Copies) -> Copies:
    """Epochs so short that a last, smaller batch and a new epoch are among a trial's steps."""
    data, size = copies.data, copies.data.spec.batch_size
    draws = data.draws if data.factory else min(data.draws, 3 * size + data.draws % size)
    return replace(copies, data=replace(data, draws=draws))


class _Stopwatch:
    """Called at the end of each step."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.ends: list[float] = []

    def __call__(self, share: float = 0) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self.ends.append(time.perf_counter())

    def typical(self) -> float:
        """The median time of a step."""
        return float(np.median(np.diff(self.ends))) if len(self.ends) > 1 else float("inf")


class _FirstStep(Callback):
    """Times a plain fit's steps, and looks at the memory and the gradients of the first."""

    def __init__(self, device: torch.device) -> None:
        self.clock = _Stopwatch(device)
        self.activation_bytes = 0
        self.noisy: set[str] = set()
        self._hooks = ExitStack()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        if not self.clock.ends and pl_module.automatic_optimization:
            self._hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(self._weigh, lambda tensor: tensor))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        self._hooks.close()
        if not self.clock.ends:
            named = [(uncompiled_name(name), weight.grad) for name, weight in pl_module.named_parameters()]
            sizes = {name: float(grad.norm()) for name, grad in named if grad is not None}
            # Such as a bias just before BatchNorm, which Adam moves at random and which changes no output.
            self.noisy = {name for name, size in sizes.items() if 0 < size < 1e-5 * max(sizes.values())}
        self.clock()

    def on_exception(self, *args: Any, **kwargs: Any) -> None:
        self._hooks.close()

    def _weigh(self, tensor: torch.Tensor) -> torch.Tensor:
        self.activation_bytes += tensor.numel() * tensor.element_size()
        return tensor.detach()
