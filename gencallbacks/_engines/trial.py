"""A few steps of training, by which a fast path is held to the plain one and timed against it."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import psutil
import torch

from gencallbacks._engines.workshop import Way, Workshop
from gencallbacks._errors import Unfit
from gencallbacks._plan import Job
from gencallbacks._train.learner import StopAfter
from gencallbacks._train.loop import Loop
from gencallbacks._train.namespaces import Callback
from gencallbacks._train.shield import do_nothing
from gencallbacks._train.weights import State, as_array, plain, state_of

_STEPS = 7
_COMPARED = 2
# Of a tensor's move. Adam magnifies rounding wherever a gradient is nearly 0, so rounding itself is far below this.
_TOLERANCE = 0.02


@dataclass(frozen=True)
class Trial:
    """`seconds` is the time of one step of one copy. `idle` names weights whose gradient is rounding noise."""

    states: list[State]
    seconds: float
    activation_bytes: int = 0
    process_bytes: int = 0
    idle: set[str] = field(default_factory=set)


def run_trial(workshop: Workshop, way: Way, members: int = _COMPARED) -> Trial:
    """The first runs' first steps, in epochs cut so short that a last, smaller batch and a new epoch are among them."""
    data, size = workshop.copies.data, workshop.copies.data.recipe.batch_size
    draws = min(data.draws, 3 * size + data.draws % size)
    copies = replace(workshop.copies, data=replace(data, draws=data.draws if data.factory else draws))
    jobs = [Job("run", run) for run in range(1, members + 1)]
    if way == "fit":
        watches = [_Watch(copies.learner.device) for _ in jobs]
        states = [state_of(copies.fit(job, w, StopAfter(_STEPS)).module) for job, w in zip(jobs, watches, strict=True)]
        last = watches[-1]
        return Trial(states, last.clock.typical(), last.activation_bytes, last.process_bytes, last.idle)
    states = []
    for group in [jobs] if way == "stack" else [[job] for job in jobs]:
        loop = Loop(copies, workshop.load_table(), group, way == "stack", _STEPS, do_nothing)
        loop.after_step = clock = _Stopwatch(copies.learner.device)
        copies.fit(group[0], loop)
        states += [{n: as_array(t[i]) for n, t in loop.weights.items()} for i in range(min(len(group), _COMPARED))]
    return Trial(states, clock.typical() / len(group), process_bytes=_own_memory())


def check_match(plain_trial: Trial, fast: Trial, start: State) -> None:
    for expected, found in zip(plain_trial.states, fast.states, strict=True):
        for name in sorted(expected.keys() - plain_trial.idle):
            first = start.get(name, expected[name])
            wanted, got = (np.asarray(each, dtype=np.float64) for each in (expected[name], found.get(name, first)))
            if np.array_equal(wanted, got):
                continue
            move = np.linalg.norm(wanted - first if wanted.shape == first.shape else wanted)
            if wanted.shape != got.shape or not np.linalg.norm(got - wanted) <= _TOLERANCE * move:
                raise Unfit(f"its trial differs from a plain fit in {name}")


class _Stopwatch:
    """Called at the end of each step."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.ends: list[float] = []

    def __call__(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self.ends.append(time.perf_counter())

    def typical(self) -> float:
        return float(np.median(np.diff(self.ends))) if len(self.ends) > 1 else float("inf")


def _own_memory() -> int:
    return int(psutil.Process().memory_full_info().uss)


class _Watch(Callback):
    """Times a plain fit's steps, and weighs what its first one keeps for the backward pass."""

    def __init__(self, device: torch.device) -> None:
        self.clock = _Stopwatch(device)
        self.activation_bytes = self.process_bytes = 0
        self.idle: set[str] = set()
        self._hooks = ExitStack()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        if not self.clock.ends and pl_module.automatic_optimization:
            self._hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(self._weigh, lambda tensor: tensor))

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        self._hooks.close()
        if not self.clock.ends:
            named = [(plain(name), weight.grad) for name, weight in pl_module.named_parameters()]
            sizes = {name: float(grad.norm()) for name, grad in named if grad is not None}
            # Such as a bias just before BatchNorm, which Adam moves at random and which changes no output.
            self.idle = {name for name, size in sizes.items() if 0 < size < 1e-5 * max(sizes.values())}
            self.process_bytes = _own_memory()
        self.clock()

    def on_exception(self, *args: Any, **kwargs: Any) -> None:
        self._hooks.close()

    def _weigh(self, tensor: torch.Tensor) -> torch.Tensor:
        self.activation_bytes += tensor.numel() * tensor.element_size()
        return tensor.detach()
