"""A bare training loop. Lightning sets the copy up as usual, and then this runs in place of its own loop."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from gencallbacks._compat.namespaces import Callback
from gencallbacks._errors import EngineNotSupported
from gencallbacks._isolation.switches import replaced
from gencallbacks._plan import Job
from gencallbacks._train.copies import Copies
from gencallbacks._train.randomness import Randomness
from gencallbacks._train.stack import Stack
from gencallbacks._train.stubs import do_nothing
from gencallbacks._train.weights import tensors

_IDLE_HOOKS = ("on_test", "on_predict", "on_save_checkpoint", "on_load_checkpoint")
_AFFECTS_TRAINING = (
    *("backward", "configure_gradient_clipping", "log", "log_dict", "lr_scheduler_step", "optimizer_step"),
    *("optimizer_zero_grad", "transfer_batch_to_device"),
)
_FIXED = (
    *("max_epochs", "max_steps", "estimated_stepping_batches", "logger", "loggers", "log_every_n_steps"),
    *("is_global_zero", "global_rank", "local_rank", "world_size"),
    *("training", "validating", "testing", "evaluating", "sanity_checking"),
)
# Gets the number of finished epochs, and the weights, each [members, ...].
EpochObserver = Callable[[int, Mapping[str, torch.Tensor]], None]


def check_plain(copies: Copies) -> None:
    """Raise `EngineNotSupported` if anything but the step and the optimiser shapes the training. A trial sees only its start."""
    learner = copies.learner
    settings, module, namespace = learner.settings, learner.template, learner.namespace
    hooks = [
        *_own_hooks(module, namespace.LightningModule),
        *_own_hooks(learner.datamodule, namespace.LightningDataModule),
    ]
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
    """Trains the first job's copy itself, or with `stacked` all jobs at once. `weights` then holds the result."""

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
        copies.learner.data_attributes.restore()
        self._table = copies.table()
        self.weights: Mapping[str, torch.Tensor] = {}

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        trainer.fit_loop.run = lambda: self._run(trainer, pl_module)

    def _run(self, trainer: Any, module: Any) -> None:
        optimizer, schedules = _optimiser_of(trainer), trainer.lr_scheduler_configs
        step, seeds = _step_of(module), [self._copies.plan.seed_of(job) for job in self._jobs]
        stack = Stack(module, optimizer, step, seeds) if self._stacked else None
        self.weights = stack.weights() if stack else {n: t.detach()[None] for n, t in tensors(module).items()}
        look_up, clock = (
            self._table.batches(module.device, self._stacked, self._channels_last),
            _TrainerStub(trainer, self._copies),
        )
        limit = min((count for count in (self._steps, trainer.max_steps) if count not in (None, -1)), default=None)
        total = min(
            limit or math.inf, clock.num_training_batches * trainer.max_epochs if trainer.max_epochs > 0 else math.inf
        )
        # One draw from a global generator would serve all members, where each plain fit makes its own.
        guard = Randomness(module).unused("the step draws random numbers") if stack else nullcontext()
        with _with_trainer_stub(module, clock), guard:
            self._on_epoch(0, self.weights)
            for clock.current_epoch in itertools.count() if trainer.max_epochs == -1 else range(trainer.max_epochs):
                for batch_idx, rows in enumerate(self._batches(clock.current_epoch, seeds, module.device)):
                    if clock.global_step == limit:
                        break
                    loss = (stack.loss if stack else step)(look_up(rows), batch_idx)
                    optimizer.zero_grad()
                    loss.backward()
                    if stack:
                        stack.check_gradients()
                    _clip(trainer, optimizer, stack)
                    optimizer.step()
                    clock.global_step += 1
                    _advance(schedules, "step")
                    self._on_step(clock.global_step / total)
                _advance(schedules, "epoch")
                if not stack:
                    self.weights = {name: tensor.detach()[None] for name, tensor in tensors(module).items()}
                self._on_epoch(clock.current_epoch + 1, self.weights)
                if clock.global_step == limit:
                    break
        if self._copies.learner.data_attributes.changed():
            raise EngineNotSupported("the step changes the dataset")

    def _batches(self, epoch: int, seeds: list[int], device: torch.device) -> Sequence[torch.Tensor]:
        """The rows of each batch, [members, size], in the order that each member's own loader would draw."""
        data, orders = self._copies.data, []
        for job, seed in zip(self._jobs, seeds, strict=True):
            subset = self._copies.plan.subset(job)
            orders.append(self._table.rows(subset)[data.spec.sampler(subset, data.draws, seed).order(epoch)])
        return torch.stack(orders).to(device).split(data.spec.batch_size, dim=1)[: data.spec.batches(data.draws)]


class _TrainerStub:
    """Stands in for the Trainer. It answers only what it can answer truly."""

    def __init__(self, trainer: Any, copies: Copies) -> None:
        self._real, self.current_epoch, self.global_step = trainer, 0, 0
        self.num_training_batches = copies.data.spec.batches(copies.data.draws)

    def __getattr__(self, name: str) -> Any:
        if name not in _FIXED:
            raise EngineNotSupported(f"the step reads `trainer.{name}`")
        return getattr(self._real, name)


@contextmanager
def _with_trainer_stub(module: Any, clock: _TrainerStub) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(setattr, module, "trainer", module.trainer)
        for name in ("log", "log_dict", "print"):
            stack.enter_context(replaced(module, name, do_nothing))
        module.trainer, known = clock, set(vars(clock))
        yield
        if added := set(vars(clock)) - known:
            raise EngineNotSupported(f"the step sets `trainer.{min(added)}`")


def _own_hooks(owner: Any, base: type) -> list[str]:
    hooks = [n for n in dir(base) if n in _AFFECTS_TRAINING or (n.startswith("on_") and not n.startswith(_IDLE_HOOKS))]
    if owner is None:
        return []
    return [name for name in hooks if name in vars(owner) or getattr(type(owner), name) is not getattr(base, name)]


def _optimiser_of(trainer: Any) -> Any:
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


def _step_of(module: Any) -> Callable[[Any, int], torch.Tensor]:
    arguments = min(len(inspect.signature(module.training_step).parameters), 2)

    def step(batch: Any, batch_idx: int) -> torch.Tensor:
        output = module.training_step(*(batch, batch_idx)[:arguments])
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if not isinstance(loss, torch.Tensor):
            raise EngineNotSupported("a step returns no loss")
        return loss

    return step


def _clip(trainer: Any, optimizer: Any, stack: Stack | None) -> None:
    if not (limit := trainer.gradient_clip_val):
        return
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    if trainer.gradient_clip_algorithm == "value":
        torch.nn.utils.clip_grad_value_(weights, limit)
    elif stack:
        stack.clip_norm(limit)
    else:
        torch.nn.utils.clip_grad_norm_(weights, limit)


def _advance(schedules: list[Any], interval: str) -> None:
    for config in schedules:
        if config.interval == interval:
            config.scheduler.step()
