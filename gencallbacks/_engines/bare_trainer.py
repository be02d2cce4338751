"""One Trainer's module and optimiser in the bare loop: a single copy, or a whole stack."""

import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from pytorch_lightning import LightningModule, Trainer
from torch.optim import Optimizer

from gencallbacks._compat.namespaces import overrides
from gencallbacks._compat.private import datamodule_of, skip_capture_check
from gencallbacks._engines.stack import Stack
from gencallbacks._engines.unread import Unread, metrics_unread
from gencallbacks._errors import EngineNotSupported, first_line, log
from gencallbacks._replaced import replaced
from gencallbacks._state.memory import is_out_of_memory
from gencallbacks._state.stubs import do_nothing
from gencallbacks._state.weights import as_one_member, lay_out_convolutions
from gencallbacks._train.hooks import IN_THE_STEP

_CONSTANT_ATTRIBUTES = (
    *("max_epochs", "max_steps", "estimated_stepping_batches", "logger", "loggers", "log_every_n_steps"),
    *("is_global_zero", "global_rank", "local_rank", "world_size", "accumulate_grad_batches", "precision"),
    *("training", "validating", "testing", "evaluating", "sanity_checking"),
)


@dataclass(frozen=True, kw_only=True)
class LoopOptions:
    """The choices in the bare loop that a trial decides.

    Attributes:
        channels_last: Whether convolutions use that layout. It is faster, but breaks `.view`.
        metrics: Whether torchmetrics are computed, for a step that acts on them.
        fused: Whether Adam is fused, which is faster and rounds in another way.
    """

    channels_last: bool = False
    metrics: bool = False
    fused: bool = True


class BareTrainer:
    """Takes steps as its Trainer would: step, backward, clip, optimiser, schedules. It works inside `running`.

    Args:
        batches: How many an epoch has.
        stack_seeds: The seeds of the members, if it is a stack.
    """

    def __init__(
        self,
        trainer: Trainer,
        module: LightningModule,
        batches: int,
        style: LoopOptions,
        stack_seeds: Sequence[int] | None,
    ) -> None:
        self._trainer, self.module, self._style = trainer, module, style
        if style.channels_last:
            lay_out_convolutions(module, torch.channels_last)
        self._optimizer, self.counters = _optimiser_of(trainer, style.fused), TrainerStub(trainer, batches)
        self._scaler = getattr(trainer.precision_plugin, "scaler", None)
        step = _step_of(trainer, module)
        self._stack = None if stack_seeds is None else Stack(module, self._optimizer, step, stack_seeds)
        self._loss = step if self._stack is None else self._stack.loss

    @contextmanager
    def running(self) -> Iterator[None]:
        """Give the module the stub as its Trainer, and turn off what only serves its logs."""
        module = self.module
        with ExitStack() as undo:
            undo.callback(setattr, module, "trainer", module.trainer)
            for name in ("log", "log_dict", "print"):
                undo.enter_context(replaced(module, name, do_nothing))
            undo.enter_context(nullcontext() if self._style.metrics else metrics_unread(module))
            module.trainer, known = self.counters, set(vars(self.counters))  # type: ignore[assignment]
            datamodule = datamodule_of(self._trainer)
            if datamodule is not None:
                undo.enter_context(replaced(datamodule, "trainer", self.counters))
            self._optimizer.zero_grad()
            yield
            added = set(vars(self.counters)) - known
            if added:
                raise EngineNotSupported(f"the step sets `trainer.{min(added)}`")

    def weights(self) -> Mapping[str, torch.Tensor]:
        """The weights by name, each [members, ...]."""
        return as_one_member(self.module) if self._stack is None else self._stack.weights()

    def step(self, batch: object, batch_idx: int) -> torch.Tensor:
        """Train on a batch, and return its loss."""
        batch = self._trainer.precision_plugin.convert_input(batch)
        if self._style.channels_last:
            batch = apply_to_collection(batch, torch.Tensor, _as_channels_last)
        loss = self._backward(batch, batch_idx)
        done = batch_idx + 1
        if done % self._trainer.accumulate_grad_batches == 0 or done == self.counters.num_training_batches:
            self._optimise()
        return loss

    def end_epoch(self) -> None:
        self._advance("epoch")
        self.counters.current_epoch += 1

    def _backward(self, batch: object, batch_idx: int) -> torch.Tensor:
        with _users_failure_rules_out():
            with self._trainer.precision_plugin.train_step_context():
                loss = self._loss(batch, batch_idx)
            count = self._trainer.accumulate_grad_batches
            if count > 1:
                loss = loss / count
            (loss if self._scaler is None else self._scaler.scale(loss)).backward()
        return loss

    def _optimise(self) -> None:
        if self._stack is not None:
            self._stack.check_gradients()
        if self._scaler is None:
            self._clip()
            self._optimizer.step()
        else:
            self._scaler.unscale_(self._optimizer)
            self._clip()
            self._scaler.step(self._optimizer)
            self._scaler.update()
        self._optimizer.zero_grad()
        self.counters.global_step += 1
        self._advance("step")

    def _clip(self) -> None:
        limit = self._trainer.gradient_clip_val
        if not limit:
            return
        weights = [weight for group in self._optimizer.param_groups for weight in group["params"]]
        if self._trainer.gradient_clip_algorithm == "value":
            torch.nn.utils.clip_grad_value_(weights, limit)
        elif self._stack is not None:
            self._stack.clip_norm(limit)
        else:
            torch.nn.utils.clip_grad_norm_(weights, limit)

    def _advance(self, interval: str) -> None:
        """Step the learning-rate schedules that have this interval, "step" or "epoch"."""
        for config in self._trainer.lr_scheduler_configs:
            if config.interval == interval:
                config.scheduler.step()  # type: ignore[call-arg]  # `_optimiser_of` has refused ReduceLROnPlateau


class TrainerStub:
    """What a step sees as `self.trainer` in the bare loop.

    It counts epochs and steps, and passes on what is constant during a fit. Any other attribute of the real Trainer
    would be out of date, so reading one raises `EngineNotSupported`.
    """

    def __init__(self, trainer: Trainer, batches: int) -> None:
        self._real, self.num_training_batches, self.current_epoch, self.global_step = trainer, batches, 0, 0

    def __getattr__(self, name: str) -> object:
        if name not in _CONSTANT_ATTRIBUTES:
            raise EngineNotSupported(f"the step reads `trainer.{name}`")
        return getattr(self._real, name)


@contextmanager
def _users_failure_rules_out() -> Iterator[None]:
    """A step that fails here and works in a plain fit does something that vmap or a layout does not allow.

    torch says so with a RuntimeError. Any other error that arises in this package is a fault of ours, and goes on.
    """
    try:
        yield
    except EngineNotSupported:
        raise
    except Exception as error:
        where = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
        is_ours = where.is_relative_to(Path(__file__).parents[1]) and not isinstance(error, RuntimeError)
        if is_ours or is_out_of_memory(error):
            raise
        log.debug("The step fails in the bare loop.", exc_info=True)
        raise EngineNotSupported(f"the step fails there ({first_line(error)})") from error


def _optimiser_of(trainer: Trainer, fused: bool) -> Optimizer:
    """The Trainer's one optimiser, if it and its schedules work without Lightning."""
    if len(trainer.optimizers) != 1:
        raise EngineNotSupported("the module has no optimiser")
    (optimizer,) = trainer.optimizers
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if not type(optimizer).__module__.startswith("torch.optim") or closure is None or closure.default is not None:
        raise EngineNotSupported(f"{type(optimizer).__name__} may need Lightning's closure")
    if any(config.frequency != 1 or config.reduce_on_plateau for config in trainer.lr_scheduler_configs):
        raise EngineNotSupported("a schedule has a `frequency` or reacts to a metric")
    if fused and type(optimizer) in (torch.optim.Adam, torch.optim.AdamW):
        for group in optimizer.param_groups:
            if all(map(_can_be_fused, group["params"])) and group["fused"] is None and group["foreach"] is None:
                group["fused"] = True
    skip_capture_check(optimizer)
    return optimizer


def _can_be_fused(weight: torch.Tensor) -> bool:
    """In half precision, fusing would round less than a plain fit does."""
    dense = weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last)
    return dense and weight.dtype in (torch.float32, torch.float64) and weight.device.type in ("cpu", "cuda")


def _step_of(trainer: Trainer, module: LightningModule) -> Callable[[object, int], torch.Tensor]:
    """The module's `training_step` as a function from a batch and its index to the loss."""
    arguments = min(len(inspect.signature(module.training_step).parameters), 2)
    owner = next((each for each in (datamodule_of(trainer), module) if overrides(each, IN_THE_STEP)), None)
    device = module.device.type

    def step(batch: object, batch_idx: int) -> torch.Tensor:
        if owner is not None:
            with torch.autocast(device, enabled=False):
                batch = getattr(owner, IN_THE_STEP)(batch, 0)
        output = module.training_step(*(batch, batch_idx)[:arguments])
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if isinstance(loss, Unread):
            loss.refuse()
        if not isinstance(loss, torch.Tensor):
            raise EngineNotSupported("a step returns no loss")
        return loss

    return step


def _as_channels_last(tensor: torch.Tensor) -> torch.Tensor:
    images = tensor.ndim == 4 and tensor.is_floating_point()
    return tensor.contiguous(memory_format=torch.channels_last) if images else tensor
