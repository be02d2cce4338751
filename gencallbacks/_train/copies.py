"""Trains the copy for each job of a plan, and tries one beforehand to see that this works."""

import copy
import errno
import math
import os
import time
import traceback
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pytorch_lightning import LightningModule, Trainer
from torch.utils.data import DataLoader

from gencallbacks._compat.namespaces import Callback, classes
from gencallbacks._compat.private import stop_now
from gencallbacks._errors import SetupError, describe, log, warn
from gencallbacks._loaders.held_data import PoolReader, held_loader
from gencallbacks._loaders.spec import read_loader
from gencallbacks._loaders.training_data import TrainingData
from gencallbacks._plan import FIRST_RUN, Job, Plan
from gencallbacks._state.memory import raise_if_out_of_memory
from gencallbacks._state.randomness import Randomness
from gencallbacks._state.weights import State, as_array, tensors
from gencallbacks._store.arrays import checksum
from gencallbacks._train.course import CourseLog
from gencallbacks._train.hooks import is_lightnings
from gencallbacks._train.learner import Fit, Learner
from gencallbacks._train.stopping import StopAfter
from gencallbacks._train.without_randomness import ValidationDrawsNothing, turn_dropout_off, with_fixed_draws
from gencallbacks._trunk.frozen import FrozenTrunk
from gencallbacks._workers.reductions import NotSent
from gencallbacks._workers.users_code import is_users_file

_Length = Literal["step", "epoch", "training"]


@dataclass(frozen=True, kw_only=True)
class Copies:
    """Everything that it takes to train the copy for a job: the learner, the plan and the data.

    `trunk` is the module's frozen part, if it has one. `is_deterministic` is set by `without_randomness`.
    """

    learner: Learner
    plan: Plan
    data: TrainingData
    trunk: FrozenTrunk = field(default_factory=FrozenTrunk)
    is_deterministic: bool = False
    # A dict, so that what `dataclasses.replace` makes from this object shares what has been fetched.
    _fetched: dict[str, PoolReader] = field(default_factory=dict)

    def fit(
        self,
        job: Job,
        *callbacks: Callback,
        log: CourseLog | None = None,
        idle_loader: bool = False,
        held: bool = False,
        **overrides: object,
    ) -> Fit:
        """Train the job's copy, with extra `callbacks`. `overrides` replace arguments of its Trainer.

        The `log` stands where the user has put the study's callback, and so sees what that saw of their fit.
        An `idle_loader` only tells the Trainer how long an epoch is, and so starts no workers. With `held`, examples
        that are the same on every fetch are read only once in this process.
        """
        seed, subset = self.seed_of(job), self.plan.subset(job)
        data = self.data.of_size(len(subset))
        data = replace(data, users=data.users.without_workers()) if idle_loader else data

        def prepare(module: LightningModule | None) -> None:
            self.randomness(module).seed(seed)
            if self.is_deterministic and module is not None:
                turn_dropout_off(module)

        arguments = {**self.learner.settings.scaled(data.ratio, data.batches), **overrides}
        if data.users.among is not None:
            # The other loaders are whole, and may be what decides the length of an epoch.
            arguments["limit_train_batches"] = math.ceil(data.ratio * (self.learner.source.batches or 1))
        callbacks += (ValidationDrawsNothing(),) if self.is_deterministic else ()
        order = self.plan.seed_of(job)
        pool = self.pool_reader().fixed(self.learner.device) if held else None

        def make_loader(users: object) -> object:
            if pool is None:
                return data.loader(subset, order, users)
            return held_loader(data.spec, pool, subset, data.draws, order)

        validation, in_our_place = self._held_validation() if held else None, [log] if log else []
        return self.learner.fit(
            make_loader, arguments, prepare, *callbacks, in_our_place=in_our_place, validation=validation
        )

    def _held_validation(self) -> DataLoader | None:
        """The validation loader without reading, if it is a single plain one whose examples can be held."""
        try:
            spec = read_loader(self.learner.validation)
        except SetupError:
            return None
        if spec.shuffle or not self.learner.validates:
            return None
        everything = np.arange(len(spec.indices))
        if "validation" not in self._fetched:
            self._fetched["validation"] = PoolReader(spec, everything, hold=not self.is_deterministic)
        held = self._fetched["validation"].fixed(self.learner.device)
        if held is None:
            return None
        loader = held_loader(spec, held, everything, spec.draws, 0)
        # Starting a loader draws one number from its generator, by default from that of dropout.
        loader.generator = self.learner.validation.generator
        return loader

    def seed_of(self, job: Job) -> int:
        """The seed of the random numbers that the job's step draws."""
        return self.plan.shared_seed if self.is_deterministic else self.plan.seed_of(job)

    def randomness(self, module: LightningModule | None) -> Randomness:
        """The generators that a copy may draw from."""
        return Randomness(self.data.spec.dataset, self.data.spec.options, self.learner.datamodule, module)

    def without_randomness(self) -> "Copies":
        """These copies without dropout, fresh augmentation or mixed precision, and with one stream for all steps."""
        learner, settings = copy.copy(self.learner), self.learner.settings
        precision = "32-true" if settings.precision.endswith("mixed") else settings.precision
        learner.settings, learner.own_precision = replace(settings, precision=precision), False
        data = replace(self.data, users=with_fixed_draws(self.data.users).without_workers())
        return Copies(learner=learner, plan=self.plan, data=data, trunk=self.trunk, is_deterministic=True)

    def pool_reader(self) -> PoolReader:
        """What reads the pool's training examples. There is one in each process."""
        if "pool" not in self._fetched:
            self._fetched["pool"] = PoolReader(
                self.data.spec, self.plan.pool_positions(), hold=not self.is_deterministic
            )
        return self._fetched["pool"]

    def forget(self) -> None:
        """Free the examples that are held, and the trunk's outputs."""
        self.trunk.outputs.clear()
        self._fetched.clear()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_fetched": {}}


@dataclass(frozen=True)
class TriedCopy:
    """A copy that has been trained for one step.

    Attributes:
        repeats: Whether the second try gave the very same weights and gradients.
        seconds: How long the second try took until its step.
    """

    fit: Fit
    repeats: bool
    seconds: float


def try_a_copy(copies: Copies) -> TriedCopy:
    """Train a copy for one step, twice.

    That also adds the weights of lazy layers to `learner.start`, and callbacks that fail to `learner.left_out`.

    Raises:
        SetupError: If the copy fails, even with a whole epoch.
    """
    learner = copies.learner
    dry_run = _shortest_attempt(copies)
    while (place := _failed_callback(dry_run, learner)) is not None:
        log.warning("A callback fails in a copy, which is tried without it.", exc_info=dry_run.failure)
        learner.left_out.append(place)
        dry_run = _shortest_attempt(copies)
    if isinstance(dry_run.failure, NotSent):
        raise dry_run.failure
    excused = dry_run.reached_train_end and not _is_denied(dry_run.failure)
    if dry_run.fit is None or (dry_run.failure is not None and not excused):
        cause = "it took no step" if dry_run.failure is None else describe(dry_run.failure)
        raise SetupError(
            f"A copy of {type(learner.template).__name__} failed in its first epoch ({cause}). "
            f"{_remedy(dry_run.failure)} `Study` and `runs=0` need no copies."
        ) from dry_run.failure
    if dry_run.failure is not None:
        log.warning("A hook failed at the end of a short dry run.", exc_info=dry_run.failure)
        # It may only miss what later epochs would have done, so this is no reason to refuse.
        cause = describe(dry_run.failure)
        warn(f"A hook failed at the end of a short dry run ({cause}), and the study may fail there too.")
    dry_run.fit.forget_training()
    began, again = time.perf_counter(), _attempt(copies, "step")
    seconds = max(again.stepped_at - began, 0)
    return TriedCopy(dry_run.fit, again.digest == dry_run.digest, seconds)


def _shortest_attempt(copies: Copies) -> "_DryRun":
    """One step, or else a whole epoch: a hook at its end may need more than one.

    A callback that fails at the end of that gets the whole training, since it is left out if it fails there too.
    """
    dry_run = _attempt(copies, "step")
    dry_run = dry_run if dry_run.failure is None else _attempt(copies, "epoch")
    in_doubt = dry_run.trained_an_epoch and _failed_callback(dry_run, copies.learner) is not None
    return _attempt(copies, "training") if in_doubt else dry_run


def _failed_callback(dry_run: "_DryRun", learner: Learner) -> int | None:
    """The place of the user's own callback in whose hook a dry run has failed, if it has."""
    if dry_run.failure is None:
        return None
    owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(dry_run.failure.__traceback__)]
    kinds = [type(owner).__qualname__ for owner in owners if isinstance(owner, classes("Callback"))]
    for place, callback in enumerate(learner.callbacks):
        if type(callback).__qualname__ in kinds and not is_lightnings(callback) and place not in learner.left_out:
            return place
    return None


def _remedy(failure: BaseException | None) -> str:
    """What to do about a copy's failure, by where it has arisen."""
    frames = [] if failure is None else traceback.extract_tb(failure.__traceback__)
    own = [
        frame for frame in frames if is_users_file(frame.filename) and "gencallbacks" not in Path(frame.filename).parts
    ]
    where = f"That was in `{own[-1].name}`, line {own[-1].lineno} of {Path(own[-1].filename).name}. " if own else ""
    return (
        f"{where}A copy has half of your data, and may not reach a server, run a program or change your files by "
        "compiled code. docs/reference/safety.md shows how to skip such code in copies."
    )


def _is_denied(failure: BaseException | None) -> bool:
    """Whether the sandbox has stopped a hook. Compiled code may pass on only the system's words for that."""
    return isinstance(failure, PermissionError | NotSent) or os.strerror(errno.EACCES) in str(failure)


def _attempt(copies: Copies, length: _Length) -> "_DryRun":
    """Train the first run's copy for so long. A failure is returned in the observer, not raised."""
    dry_run = _DryRun(copies.learner.start, length)
    shortened = length == "step" and copies.learner.settings.limit_val_batches
    shortcuts: dict[str, Any] = {"limit_val_batches": 2} if shortened else {}
    try:
        copies.fit(FIRST_RUN, dry_run, StopAfter(1 if length == "step" else None), **shortcuts)
    except SetupError:
        raise
    except NotSent as error:
        dry_run.failure = error
    except Exception as error:
        raise_if_out_of_memory(error)
        dry_run.failure = error
    return dry_run


class _DryRun(Callback):
    """Notes how a dry run goes, and adds to the initial weights those that did not exist when they were read.

    Attributes:
        fit: The copy, once it has taken a step.
        failure: The error that ended the dry run, if any.
        digest: Of the weights and gradients after the first step.
        stepped_at: When its last step began, by `time.perf_counter`.
        trained_an_epoch: Whether its one epoch has ended, whatever the hooks after it did.
        reached_train_end: Whether just one whole epoch was trained, so that any failure comes from a closing hook.
    """

    def __init__(self, start: State, length: _Length) -> None:
        self._start, self._length = start, length
        self.fit: Fit | None = None
        self.failure: BaseException | None = None
        self.digest, self.trained_an_epoch, self.reached_train_end = "", False, False
        self.stepped_at = 0.0

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._add_new_weights(pl_module)
        for part in pl_module.modules():
            if hasattr(part, "has_uninitialized_params"):
                # It runs after the lazy layer's own hook has made its weights, and before it has seen any data.
                part.register_forward_pre_hook(lambda *_: None if self.fit else self._add_new_weights(pl_module))

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *args: object, **kwargs: object
    ) -> None:
        self.stepped_at = time.perf_counter()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, *args: object, **kwargs: object
    ) -> None:
        if self.fit is None:
            live = tensors(pl_module)
            live |= {f"{name}.grad": t.grad.to_dense() for name, t in live.items() if t.is_leaf and t.grad is not None}
            self.digest = checksum({}, " ".join(checksum({name: as_array(tensor)}) for name, tensor in live.items()))
        self.fit = Fit(pl_module, trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.trained_an_epoch = self._length == "epoch"
        if self._length != "training":
            stop_now(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.reached_train_end = self._length == "epoch"

    def _add_new_weights(self, module: LightningModule) -> None:
        self._start.update({n: as_array(tensor) for n, tensor in tensors(module).items() if n not in self._start})
