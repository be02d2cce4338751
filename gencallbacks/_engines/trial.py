"""A trial: a few steps of training, by which an engine is compared with a plain fit and timed against it."""

import copy
import time
import timeit
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from joblib import cpu_count
from pytorch_lightning import LightningModule, Trainer

from gencallbacks._compat.namespaces import Callback, overrides
from gencallbacks._engines.backends import Backend, LightningBackend, Trained, TrainRequest
from gencallbacks._engines.jobs import JobRunner
from gencallbacks._engines.workload import Pace
from gencallbacks._plan import Job
from gencallbacks._record.cost import seconds_to_score
from gencallbacks._train.copies import Copies
from gencallbacks._train.learner import StopAfter
from gencallbacks._train.loop_limits import IN_THE_STEP
from gencallbacks._train.randomness import Randomness
from gencallbacks._train.weights import State, as_array, state_of

_STEPS = 7
_FULL_BATCHES = 3
# A stack this wide averages over as much work in each step.
_MANY = 12
# Steps that are faster than this are timed again, in a longer stretch after a warm-up.
_SHORT_STEP, _WARM_UP, _STRETCH = 0.02, 3, 12


@dataclass(frozen=True)
class Trial:
    """What a trial found.

    Attributes:
        run: The run that is compared: a group's second, which would show what leaks from the first.
        state: Its weights after the first steps.
        pace: How fast it trains.
        loading: The seconds in a step that go to reading its batch.
        data: See `Trained.data`.
        shares_data: See `Trained.shares_data`.
        shares_draws: See `Trained.shares_draws`.
    """

    run: int
    state: State
    pace: Pace
    loading: float = 0
    data: str = "streamed"
    shares_data: bool = False
    shares_draws: bool = False


@dataclass(frozen=True)
class PlainSteps:
    """What a plain fit's first steps show of the learner.

    Attributes:
        trial: Their trial.
        activation_bytes: What one step keeps for its backward pass.
        random: Whether the steps or the data draw random numbers, or a batch hook may.
    """

    trial: Trial
    activation_bytes: int
    random: bool


def first_steps(runner: JobRunner) -> PlainSteps:
    """The trial of one plain Lightning fit."""
    copies = _with_short_epochs(runner.copies)
    observer = _Observer(copies)
    state = state_of(copies.fit(Job("run", 1), observer, StopAfter(_STEPS)).module)
    loading, random_data = _loading(copies)
    pace = _pace(runner.copies, LightningBackend(), observer.clock, "streamed", loading)
    hooked = any(overrides(owner, IN_THE_STEP) for owner in (copies.learner.template, copies.learner.datamodule))
    random = observer.drew() or random_data or hooked
    return PlainSteps(Trial(1, state, pace, loading), observer.activation_bytes, random)


def plain_state(runner: JobRunner, run: int, calm: bool, nudge: float = 0) -> State:
    """A run's weights after the first steps of a plain fit.

    With a `nudge`, each initial weight is off by about that share, as if by rounding. It is taken off at the end.
    """
    copies = _with_short_epochs(runner.copies.calmed() if calm else runner.copies)
    rng, start, learner = np.random.default_rng(0), copies.learner.start, copy.copy(copies.learner)
    weights = {name for name, array in start.items() if array.dtype.kind in "fc" and nudge}
    off = {name: (nudge * np.nan_to_num(start[name], posinf=0, neginf=0)) for name in weights}
    off = {name: (size * rng.normal(size=size.shape)).astype(size.dtype) for name, size in sorted(off.items())}
    learner.start = {name: np.asarray(array + off[name]) if name in off else array for name, array in start.items()}
    state = state_of(replace(copies, learner=learner).fit(Job("run", run), StopAfter(_STEPS)).module)
    fits = {name for name in off if name in state and state[name].shape == off[name].shape}
    return {name: array - off[name] if name in fits else array for name, array in state.items()}


def run_trial(runner: JobRunner, backend: Backend, calm: bool = False) -> Iterator[Trial]:
    """The trial of a backend, untimed if it is `calm`. It yields its one result, as an executor's tasks do."""
    copies = _with_short_epochs(runner.copies.calmed() if calm else runner.copies)
    clock = _Stopwatch(copies.learner.device)
    trained = _train(copies, backend, _STEPS, clock, 2 if calm else _tried_members(backend))
    run = min(len(trained.weights), 2)
    state = {name: as_array(tensor) for name, tensor in trained.weights[run - 1].items()}
    found = Trial(run, state, Pace(0), 0, trained.data, trained.shares_data, trained.shares_draws)
    if not calm:
        with runner.hosting(backend, trained, 0) as host:
            scoring = seconds_to_score(host, runner.recorder.scorer, runner.recorder.pool)
        del trained, host
        loading = _loading(copies)[0]
        pace = replace(_pace(runner.copies, backend, clock, found.data, loading), scoring=scoring)
        found = replace(found, pace=pace, loading=loading)
    yield found


def _tried_members(backend: Backend) -> int:
    """How many members show a group's speed."""
    return backend.members if backend.stacked else min(backend.members, 2)


def _train(copies: Copies, backend: Backend, steps: int, clock: "_Stopwatch", most: int) -> Trained:
    jobs = [Job("run", 1 + member) for member in range(min(backend.members, most))]
    return backend.train(TrainRequest(copies, jobs, steps, (), clock))


def _pace(copies: Copies, backend: Backend, clock: "_Stopwatch", data: str, loading: float) -> Pace:
    """The pace of one copy, from the times of a trial's steps."""
    times, members = np.diff(clock.ends), _tried_members(backend)
    if not len(times):
        return Pace(0)
    step = float(np.min(times[-2:]))
    first_epoch = _with_short_epochs(copies).data
    boundary = first_epoch.spec.batches(first_epoch.draws) - 1
    epoch = max(float(times[boundary]) - step, 0) if boundary < len(times) else 0
    if step < _SHORT_STEP and members < _MANY and copies.data.spec.batches(copies.data.draws) >= _WARM_UP + _STRETCH:
        stretch = _Stopwatch(copies.learner.device, only=(_WARM_UP, _WARM_UP + _STRETCH))
        _train(_with_short_epochs(copies, _WARM_UP + _STRETCH), backend, _WARM_UP + _STRETCH, stretch, members)
        step = float(np.diff(stretch.ends)[0]) / _STRETCH if len(stretch.ends) == 2 else step
    # A group that shares its draws reads the whole pool, which is twice a run's data.
    load = loading * {"held": 0, "shared": min(2 / backend.members, 1), "streamed": 1}[data]
    if workers := min(copies.data.spec.options.get("num_workers", 0), cpu_count()):
        # They have read a trial's few batches ahead, so its steps do not show whether they keep up.
        return Pace(max(step / members, load / workers), 0 if data == "shared" else epoch / members)
    return Pace(step / members + load, 0) if data == "shared" else Pace(step / members, epoch / members)


def _loading(copies: Copies) -> tuple[float, bool]:
    """The seconds that it takes to read a batch, and whether that draws random numbers."""
    spec, positions = copies.data.spec, copies.plan.pool_positions()[: copies.data.spec.batch_size]
    with (randomness := copies.randomness(None)).preserved(), randomness.watched() as drew:
        seconds = min(timeit.repeat(lambda: spec.batch(positions), number=1, repeat=2))
    copies.learner.data_attributes.restore()
    return seconds, drew()


def _with_short_epochs(copies: Copies, batches: int = _FULL_BATCHES) -> Copies:
    """Epochs so short that a last, smaller batch and a new epoch are among a trial's steps."""
    data, size = copies.data, copies.data.spec.batch_size
    draws = data.draws if data.factory else min(data.draws, batches * size + data.draws % size)
    return replace(copies, data=replace(data, draws=draws))


class _Stopwatch:
    """Called at the end of each step. It waits for the device and notes the time, after all steps or `only` some."""

    def __init__(self, device: torch.device, only: tuple[int, ...] = ()) -> None:
        self._device, self._only, self._steps = device, only, 0
        self.ends: list[float] = []

    def __call__(self, share: float = 0) -> None:
        self._steps += 1
        if not self._only or self._steps in self._only:
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)
            elif self._device.type == "mps":
                torch.mps.synchronize()
            self.ends.append(time.perf_counter())


class _Observer(Callback):
    """Times a plain fit's steps, weighs what the first keeps, and notes whether it draws random numbers."""

    def __init__(self, copies: Copies) -> None:
        self.clock, self.activation_bytes = _Stopwatch(copies.learner.device), 0
        self.drew = bool
        self._hooks = ExitStack()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        if not self.clock.ends and pl_module.automatic_optimization:
            self.drew = self._hooks.enter_context(Randomness(pl_module).watched())  # type: ignore[assignment]
            self._hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(self._weigh, lambda tensor: tensor))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        self._hooks.close()
        self.clock()

    def on_exception(self, *args: Any, **kwargs: Any) -> None:
        self._hooks.close()

    def _weigh(self, tensor: torch.Tensor) -> torch.Tensor:
        self.activation_bytes += tensor.numel() * tensor.element_size()
        return tensor.detach()
