"""A bare training loop. Lightning sets the copy up as usual, and then this runs in place of its own loop."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from pytorch_lightning import LightningDataModule, LightningModule, Trainer
from pytorch_lightning.utilities.types import LRSchedulerConfig
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from gencallbacks._compat.namespaces import Callback, overrides
from gencallbacks._compat.private import replace_fit_loop
from gencallbacks._errors import EngineNotSupported
from gencallbacks._isolation.switches import replaced
from gencallbacks._plan import Job
from gencallbacks._train.copies import Copies
from gencallbacks._train.randomness import Randomness
from gencallbacks._train.stack import Stack
from gencallbacks._train.stubs import do_nothing
from gencallbacks._train.weights import as_one_member

_IDLE_HOOKS = ("on_test", "on_predict", "on_save_checkpoint", "on_load_checkpoint", "on_gpu")
_AFFECTS_TRAINING = (
    *("backward", "configure_gradient_clipping", "log", "log_dict", "lr_scheduler_step", "optimizer_step"),
    *("optimizer_zero_grad", "transfer_batch_to_device"),
)
_CONSTANT_ATTRIBUTES = (
    *("max_epochs", "max_steps", "estimated_stepping_batches", "logger", "loggers", "log_every_n_steps"),
    *("is_global_zero", "global_rank", "local_rank", "world_size"),
    *("training", "validating", "testing", "evaluating", "sanity_checking"),
)
# Gets the number of finished epochs, and the weights, each [members, ...].
EpochObserver = Callable[[int, Mapping[str, torch.Tensor]], None]


def check_loop_can_train(copies: Copies) -> None:
    """Raise `EngineNotSupported` if anything but the step and the optimiser shapes the training.

    The bare loop calls no hooks or callbacks. A trial covers only the first steps, so it could miss their effect.
    """
    learner = copies.learner
    settings, module, namespace = learner.settings, learner.template, learner.namespace
    hooks = _own_hooks(module, namespace.LightningModule)
    hooks += _own_hooks(learner.datamodule, namespace.LightningDataModule)
    obstacles = {
        f"copies need the callback {type(next(iter(learner.callbacks), None)).__name__}": learner.callbacks,
        "validation may shape the training": learner.validate,
        f"the training has its own `{next(iter(hooks), '')}`": hooks,
        "the optimisation is manual": not module.automatic_optimization,
        "gradients are accumulated": settings.accumulate_grad_batches != 1,
        f"the precision is {settings.precision}": settings.precision != "32-true",
        "the module has lazy layers": any(map(is_lazy, module.parameters())),
        "the loader comes from `loader_factory`": copies.data.factory,
    }
    for reason, applies in obstacles.items():
        if applies:
            raise EngineNotSupported(reason)


class Loop(Callback):
    """A callback that replaces Lightning's training loop by a bare one: step, backward, clip, optimiser, schedule.

    Args:
        copies: The learner, plan and data.
        jobs: The jobs to train. Each is one *member*; without `stacked` there must be just one.
        stacked: Train all members at once, in a `Stack`.
        channels_last: Hand out images in that memory format.
        steps: The most steps to take, or None for the whole training.
        on_step: Gets the share of the training that is done, after each step.
        on_epoch: Gets the weights before the training and after each epoch.

    Attributes:
        weights: The trained weights by name, each [members, ...].
    """

    def __init__(
        self,
        copies: Copies,
        jobs: Sequence[Job],
        stacked: bool,
        channels_last: bool,
        steps: int | None,
        on_step: Callable[[float], None],
        on_epoch: EpochObserver,
    ) -> None:
        self._copies, self._jobs, self._stacked, self._channels_last = copies, jobs, stacked, channels_last
        self._steps, self._on_step, self._on_epoch = steps, on_step, on_epoch
        self._data = copies.data.of_size(len(copies.plan.subset(jobs[0])))
        copies.learner.data_attributes.restore()
        self._dataset = copies.device_dataset()
        self.weights: Mapping[str, torch.Tensor] = {}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        replace_fit_loop(trainer, lambda: self._run(trainer, pl_module))

    def _run(self, trainer: Trainer, module: LightningModule) -> None:
        optimizer, schedules = _optimiser_of(trainer), trainer.lr_scheduler_configs
        step, seeds = _step_of(module), [self._copies.plan.seed_of(job) for job in self._jobs]
        stack = Stack(module, optimizer, step, seeds) if self._stacked else None
        self.weights = stack.weights() if stack else as_one_member(module)
        look_up = self._dataset.batches(module.device, self._stacked, self._channels_last)
        stub = _TrainerStub(trainer, self._data.spec.batches(self._data.draws))
        max_epochs = -1 if trainer.max_epochs is None else trainer.max_epochs
        epochs = itertools.count() if max_epochs == -1 else range(max_epochs)
        limit = min(math.inf if count is None or count == -1 else count for count in (self._steps, trainer.max_steps))
        total = min(limit or math.inf, stub.num_training_batches * max_epochs if max_epochs > 0 else math.inf)
        # One draw from a global generator would serve all members, where each plain fit makes its own.
        no_draws = Randomness(module).unused("the step draws random numbers") if stack else nullcontext()
        with _with_trainer_stub(module, stub), no_draws:
            self._on_epoch(0, self.weights)
            for epoch in epochs:
                stub.current_epoch = epoch
                for batch_idx, rows in enumerate(self._batches(epoch, seeds, module.device)):
                    if stub.global_step == limit:
                        break
                    loss = (stack.loss if stack else step)(look_up(rows), batch_idx)
                    optimizer.zero_grad()
                    loss.backward()
                    if stack:
                        stack.check_gradients()
                    _clip(trainer, optimizer, stack)
                    optimizer.step()
                    stub.global_step += 1
                    _advance(schedules, "step")
                    self._on_step(stub.global_step / total)
                _advance(schedules, "epoch")
                self.weights = self.weights if stack else as_one_member(module)
                self._on_epoch(epoch + 1, self.weights)
                if stub.global_step == limit:
                    break
        if self._copies.learner.data_attributes.changed():
            raise EngineNotSupported("the step changes the dataset")

    def _batches(self, epoch: int, seeds: list[int], device: torch.device) -> Sequence[torch.Tensor]:
        """The rows of each batch, [members, size], in the order that each member's own loader would draw."""
        data, orders = self._data, []
        for job, seed in zip(self._jobs, seeds, strict=True):
            subset = self._copies.plan.subset(job)
            orders.append(self._dataset.rows(subset)[data.spec.sampler(subset, data.draws, seed).order(epoch)])
        return torch.stack(orders).to(device).split(data.spec.batch_size, dim=1)[: data.spec.batches(data.draws)]


class _TrainerStub:
    """What a step sees as `self.trainer` in the bare loop.

    It counts epochs and steps, and passes on what is constant during a fit. Any other attribute of the real Trainer
    would be out of date, so reading one raises `EngineNotSupported`.
    """

    def __init__(self, trainer: Trainer, batches: int) -> None:
        self._real, self.current_epoch, self.global_step = trainer, 0, 0
        self.num_training_batches = batches

    def __getattr__(self, name: str) -> Any:
        if name not in _CONSTANT_ATTRIBUTES:
            raise EngineNotSupported(f"the step reads `trainer.{name}`")
        return getattr(self._real, name)


@contextmanager
def _with_trainer_stub(module: LightningModule, stub: _TrainerStub) -> Iterator[None]:
    """Give a module the stub as its Trainer, and turn its logging off, for the length of the block."""
    with ExitStack() as undo:
        undo.callback(setattr, module, "trainer", module.trainer)
        for name in ("log", "log_dict", "print"):
            undo.enter_context(replaced(module, name, do_nothing))
        module.trainer, known = stub, set(vars(stub))  # type: ignore[assignment]
        yield
        if added := set(vars(stub)) - known:
            raise EngineNotSupported(f"the step sets `trainer.{min(added)}`")


def _own_hooks(owner: LightningModule | LightningDataModule | None, base: type) -> list[str]:
    """The training hooks of `base` that a module or datamodule overrides. The bare loop would not call them."""
    hooks = [n for n in dir(base) if n in _AFFECTS_TRAINING or (n.startswith("on_") and not n.startswith(_IDLE_HOOKS))]
    return [name for name in hooks if owner is not None and (name in vars(owner) or overrides(owner, name))]


def _optimiser_of(trainer: Trainer) -> Optimizer:
    """The Trainer's one optimiser, if it and its schedules work without Lightning. Adam is made fused, for speed."""
    (optimizer,) = trainer.optimizers
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if not type(optimizer).__module__.startswith("torch.optim") or closure is None or closure.default is not None:
        raise EngineNotSupported(f"{type(optimizer).__name__} may need Lightning's closure")
    if any(config.frequency != 1 or config.reduce_on_plateau for config in trainer.lr_scheduler_configs):
        raise EngineNotSupported("a schedule has a `frequency` or reacts to a metric")
    for group in optimizer.param_groups if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) else ():
        dense = all(weight.is_floating_point() and weight.is_contiguous() for weight in group["params"])
        if dense and group["fused"] is None and group["foreach"] is None:
            group["fused"] = True
    return optimizer


def _step_of(module: LightningModule) -> Callable[[Any, int], torch.Tensor]:
    """The module's `training_step` as a function from a batch and its index to the loss."""
    arguments = min(len(inspect.signature(module.training_step).parameters), 2)

    def step(batch: Any, batch_idx: int) -> torch.Tensor:
        output = module.training_step(*(batch, batch_idx)[:arguments])
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if not isinstance(loss, torch.Tensor):
            raise EngineNotSupported("a step returns no loss")
        return loss

    return step


def _clip(trainer: Trainer, optimizer: Optimizer, stack: Stack | None) -> None:
    """Clip the gradients as the Trainer would."""
    if not (limit := trainer.gradient_clip_val):
        return
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    if trainer.gradient_clip_algorithm == "value":
        torch.nn.utils.clip_grad_value_(weights, limit)
    elif stack:
        stack.clip_norm(limit)
    else:
        torch.nn.utils.clip_grad_norm_(weights, limit)


def _advance(schedules: list[LRSchedulerConfig], interval: str) -> None:
    """Step the learning-rate schedules that have this interval, "step" or "epoch"."""
    for config in schedules:
        if config.interval == interval:
            config.scheduler.step()  # type: ignore[call-arg]  # `_optimiser_of` has refused ReduceLROnPlateau
