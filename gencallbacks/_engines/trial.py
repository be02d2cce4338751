"""A trial: a few steps of training, by which an engine is compared with a plain fit."""

import copy
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np
import torch
from pytorch_lightning import LightningModule, Trainer

from gencallbacks._compat.namespaces import Callback, overrides
from gencallbacks._engines.backends import Backend, TrainRequest
from gencallbacks._engines.jobs import JobRunner
from gencallbacks._plan import Job
from gencallbacks._state.memory import wait_for
from gencallbacks._state.randomness import Randomness
from gencallbacks._state.weights import State, as_array, state_of
from gencallbacks._train.copies import Copies
from gencallbacks._train.hooks import IN_THE_STEP
from gencallbacks._train.learner import Fit
from gencallbacks._train.stopping import StopAfter

_STEPS = 7
_FULL_BATCHES, _VALIDATION_BATCHES = 3, 2


@dataclass(frozen=True)
class Trial:
    """A run's weights after its first steps. It is a stack's second, which would show what leaks from the first.

    `seconds` is what a step took. It is only for the announced time, and decides nothing.
    """

    run: int
    state: State
    seconds: float = 1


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
    copies, observer, watch = _with_short_epochs(runner.copies), _Observer(), _Stopwatch(runner.copies.learner.device)
    state = _state_after(copies.fit(Job("run", 1), observer, StopAfter(_STEPS, watch.step_ends)))
    hooked = any(overrides(owner, IN_THE_STEP) for owner in (copies.learner.template, copies.learner.datamodule))
    random = observer.drew() or _data_is_random(copies) or hooked
    return PlainSteps(Trial(1, state, watch.seconds), observer.activation_bytes, random)


def plain_state(runner: JobRunner, run: int, deterministic: bool, nudge: float = 0) -> State:
    """A run's weights after the first steps of a plain fit.

    With a `nudge`, each initial weight is off by about that share, as if by rounding. It is taken off at the end.
    """
    copies = _with_short_epochs(runner.copies.without_randomness() if deterministic else runner.copies)
    rng, start, learner = np.random.default_rng(0), copies.learner.start, copy.copy(copies.learner)
    weights = {name for name, array in start.items() if array.dtype.kind in "fc" and nudge}
    off = {name: (nudge * np.nan_to_num(start[name], posinf=0, neginf=0)) for name in weights}
    off = {name: (size * rng.normal(size=size.shape)).astype(size.dtype) for name, size in sorted(off.items())}
    learner.start = {name: np.asarray(array + off[name]) if name in off else array for name, array in start.items()}
    state = _state_after(replace(copies, learner=learner).fit(Job("run", run), StopAfter(_STEPS)))
    fits = {name for name in off if name in state and state[name].shape == off[name].shape}
    return {name: array - off[name] if name in fits else array for name, array in state.items()}


def run_trial(runner: JobRunner, backend: Backend, deterministic: bool = False) -> Iterator[Trial]:
    """The trial of a backend. It yields its one result, as an executor's tasks do."""
    copies = _with_short_epochs(runner.copies.without_randomness() if deterministic else runner.copies)
    jobs = [Job("run", 1 + member) for member in range(min(backend.members, 2))]
    watch = _Stopwatch(copies.learner.device)
    trained = backend.train(TrainRequest(copies, jobs, _STEPS, (), watch.step_ends))
    trained.fit.forget_training()
    yield Trial(len(jobs), {name: as_array(tensor) for name, tensor in trained.weights[-1].items()}, watch.seconds)


def _state_after(fit: Fit) -> State:
    fit.forget_training()
    return state_of(fit.module)


class _Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._ends: list[float] = []

    def step_ends(self, share: float = 0) -> None:
        wait_for(self._device)
        self._ends.append(time.perf_counter())

    @property
    def seconds(self) -> float:
        """Those of a usual step. Without two steps to time, all engines count as equally fast."""
        return float(np.median(np.diff(self._ends))) if len(self._ends) > 1 else 1


def _data_is_random(copies: Copies) -> bool:
    spec = copies.data.spec
    randomness = copies.randomness(None)
    with randomness.preserved(), randomness.watched() as drew:
        spec.batch(copies.plan.pool_positions()[: spec.batch_size])
    copies.learner.data_attributes.restore()
    return drew()


def _with_short_epochs(copies: Copies) -> Copies:
    """Epochs so short that a last, smaller batch and a new epoch are among a trial's steps, and validations too."""
    data, size, learner = copies.data, copies.data.spec.batch_size, copy.copy(copies.learner)
    # A hook may need all of the validation.
    if learner.settings.limit_val_batches and not copies.learner.has_own_hooks:
        learner.settings = replace(learner.settings, limit_val_batches=_VALIDATION_BATCHES)
    return replace(copies, learner=learner, data=replace(data, most_draws=_FULL_BATCHES * size + data.draws % size))


class _Observer(Callback):
    """Weighs what a plain fit's first step keeps, and notes whether it draws random numbers."""

    def __init__(self) -> None:
        self.activation_bytes, self.drew = 0, bool
        self._hooks, self._first = ExitStack(), True

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *args: object, **kwargs: object
    ) -> None:
        if self._first and pl_module.automatic_optimization:
            self.drew = self._hooks.enter_context(Randomness(pl_module).watched())  # type: ignore[assignment]
            self._hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(self._weigh, lambda tensor: tensor))
        self._first = False

    def on_train_batch_end(self, *args: object, **kwargs: object) -> None:
        self._hooks.close()

    on_exception = on_train_batch_end

    def _weigh(self, tensor: torch.Tensor) -> torch.Tensor:
        self.activation_bytes += tensor.numel() * tensor.element_size()
        return tensor.detach()
