"""Watches whether a fit acts on its validation: whether anything but metrics changes from there to the next step."""

from collections.abc import Iterator, Sized
from itertools import islice

import numpy as np
import torch
from pytorch_lightning import LightningModule, Trainer
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric

from gencallbacks._compat.namespaces import classes
from gencallbacks._compat.private import BOOKKEEPING, datamodule_of
from gencallbacks._state.attributes import homes_of, reachable
from gencallbacks._train.course import mean_rate, trained_weights

_PLAIN = (bool, int, float, str, np.generic)
_CONTAINERS = (list, dict, set)
_ELSEWHERE = (Metric, Dataset, DataLoader, torch.optim.Optimizer, *classes("loggers.Logger"))
_FIRST_ITEMS = 64
_SMALL = 10_000


class ValidationWatch:
    """Its methods follow the hooks of the user's fit. It only reads.

    Attributes:
        validations: How many the fit has had, without the sanity check.
        acted: Whether a weight, a learning rate or an attribute has changed during one, or in the hooks that followed.
        changed: Whether those were the "rates", or which "weights" train.
    """

    def __init__(self, trainer: Trainer, module: LightningModule) -> None:
        self._trainer, self._module = trainer, module
        self.validations, self.acted = 0, False
        self.changed: set[str] = set()
        self._before: str | None = None
        self._course_before: dict[str, float] = {}

    def validation_starts(self) -> None:
        if self._trainer.sanity_checking:
            return
        self.validations += 1
        self._course_before = self._course_before or self._course()
        if not self.acted and self._before is None:
            self._before = self._signature()

    def training_goes_on(self) -> None:
        """Call it before each step, and when the fit has ended."""
        if self._course_before:
            self.changed |= {kind for kind, now in self._course().items() if now != self._course_before[kind]}
        before, self._before, self._course_before = self._before, None, {}
        self.acted = self.acted or (before is not None and before != self._signature())

    def _course(self) -> dict[str, float]:
        return {"rates": mean_rate(self._trainer.optimizers), "weights": trained_weights(self._module)}

    def _signature(self) -> str:
        module, trainer = self._module, self._trainer
        values = [value for holder in reachable(module, without=_ELSEWHERE) for value in _summaries(holder)]
        for home in homes_of(type(module)):
            values += [_summary(value) for value in list(vars(home).values()) if type(value) in (*_PLAIN, *_CONTAINERS)]
        # Reading examples may fill a dataset's cache, so only its plain settings count.
        for holder in reachable(trainer.train_dataloader, datamodule_of(trainer)):
            if isinstance(holder, (Dataset, *classes("LightningDataModule"))) or callable(holder):
                values += [value for value in getattr(holder, "__dict__", {}).values() if isinstance(value, _PLAIN)]
        # As text, in which NaN equals NaN.
        return repr([mean_rate(trainer.optimizers), *values])


def _summaries(holder: object) -> Iterator[object]:
    """What an object holds directly, in short."""
    if isinstance(holder, list | tuple | dict):
        yield len(holder)
        yield from map(_summary, islice(holder.values() if isinstance(holder, dict) else holder, _FIRST_ITEMS))
    elif isinstance(getattr(holder, "__dict__", None), dict):
        attributes = vars(holder)
        yield from (_summary(v) for name, v in attributes.items() if name not in BOOKKEEPING and name != "training")


def _summary(value: object) -> object:
    if isinstance(value, torch.Tensor):
        is_dense = not is_lazy(value) and not value.is_meta and value.layout == torch.strided and not value.is_quantized
        return (value.requires_grad, value.detach().sum().item()) if is_dense else None
    if isinstance(value, np.ndarray):
        return hash(value.tobytes()) if value.size <= _SMALL else None
    if isinstance(value, _PLAIN):
        return value
    return len(value) if isinstance(value, Sized) and type(value).__module__ in ("builtins", "collections") else None
