"""Records the `Course` of a training. Losses stay on their GPU until it ends, so that no step waits."""

import math
from collections.abc import Iterable, Mapping

import torch
from pytorch_lightning import LightningModule, Trainer
from torch import nn
from torch.nn.parameter import is_lazy

from gencallbacks._compat.namespaces import Callback
from gencallbacks._course import Course

_Number = float | torch.Tensor

_MOST_EPOCHS = 256
# The losses and learning rates of so many first steps are kept one by one.
FIRST_STEPS = 1000


class CourseLog(Callback):
    """A callback, whose `step` and `end_epoch` the bare loop calls itself.

    Attributes:
        rates: The mean learning rate of the optimisers' groups in each of the first steps.
    """

    def __init__(self) -> None:
        self.rates: list[float] = []
        self._losses: list[_Number] = []
        self._rows: list[list[_Number]] = []
        self._last: list[_Number] = []
        self._epochs, self._steps, self._every, self._on_cpu = 0, 0, 1, True
        self._rate = 0.0
        self._sum: _Number = 0.0
        self._in_epoch, self._lowest, self._highest = 0, math.inf, -math.inf

    def on_train_batch_start(self, trainer: Trainer, *args: object, **kwargs: object) -> None:
        # Lightning steps the schedules before a batch's last hook.
        self._rate = mean_rate(trainer.optimizers)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, *args: object, **kwargs: object
    ) -> None:
        self.step(self._rate, outputs.get("loss") if isinstance(outputs, Mapping) else outputs)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.end_epoch(pl_module)

    def step(self, rate: float, loss: object) -> None:
        """Note a step. Its loss may be None."""
        value = loss.detach().float().sum() if isinstance(loss, torch.Tensor) else 0.0
        if isinstance(value, torch.Tensor) and value.device.type == "cpu":
            # Small tensors that outlive their step break up the heap, which slows every later step.
            value = value.item()
        if self._steps < FIRST_STEPS:
            self.rates.append(rate)
            self._losses.append(value)
        self._steps, self._in_epoch, self._sum = self._steps + 1, self._in_epoch + 1, self._sum + value
        self._lowest, self._highest = min(self._lowest, rate), max(self._highest, rate)

    def end_epoch(self, module: nn.Module) -> None:
        self._epochs += 1
        if not self._in_epoch:
            return
        trained = trained_weights(module)
        self._on_cpu = all(weight.device.type == "cpu" for weight in module.parameters())
        self._last = [self._epochs, self._steps, self._lowest, self._highest, trained, self._sum / self._in_epoch]
        if len(self._rows) == _MOST_EPOCHS:
            self._rows, self._every = self._rows[::2], 2 * self._every
        if (self._epochs - 1) % self._every == 0:
            self._rows.append(self._last)
        self._sum, self._in_epoch, self._lowest, self._highest = 0.0, 0, math.inf, -math.inf

    def course(self) -> Course:
        rows = [*self._rows, self._last] if self._rows and self._rows[-1] is not self._last else self._rows
        return Course([_finite(row) for row in rows], _finite(self._losses[:1] or [0])[0], self._on_cpu)

    def losses(self) -> list[float]:
        """Those of the first steps."""
        return _finite(self._losses)


def mean_rate(optimizers: Iterable[torch.optim.Optimizer]) -> float:
    """The mean learning rate of the optimisers' groups."""
    rates = [float(group.get("lr") or 0) for optimizer in optimizers for group in optimizer.param_groups]
    return sum(rates) / max(len(rates), 1)


def trained_weights(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters() if weight.requires_grad and not is_lazy(weight))


def _finite(values: Iterable[_Number]) -> list[float]:
    return (
        torch.tensor([float(value) for value in values], dtype=torch.float64, device="cpu").nan_to_num(0, 0, 0).tolist()
    )
