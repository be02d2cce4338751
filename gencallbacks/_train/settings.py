"""The settings of the user's Trainer that shape what it learns."""

import math
from dataclasses import asdict, dataclass, replace
from numbers import Integral
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.utilities.types import LRSchedulerConfig
from torch.optim.lr_scheduler import ReduceLROnPlateau

from gencallbacks._compat.namespaces import is_a
from gencallbacks._compat.private import validates_by_time
from gencallbacks._errors import SetupError


@dataclass(frozen=True)
class TrainerSettings:
    """The arguments of a Trainer that shape what it learns, under their own names.

    `val_check_interval` is None for a validation by time.
    """

    max_epochs: int | None
    min_epochs: int | None
    max_steps: int
    min_steps: int | None
    precision: str
    gradient_clip_val: float | None
    gradient_clip_algorithm: str | None
    accumulate_grad_batches: int
    val_check_interval: int | float | None
    check_val_every_n_epoch: int | None
    limit_val_batches: int | float
    limit_train_batches: int | float
    num_sanity_val_steps: int
    reload_dataloaders_every_n_epochs: int

    @classmethod
    def of(cls, trainer: Trainer) -> "TrainerSettings":
        """A Trainer's settings. Read them in `setup`, since callbacks such as weight averaging change them later."""
        algorithm, sanity = trainer.gradient_clip_algorithm, trainer.num_sanity_val_steps
        values = {name: getattr(trainer, name, None) for name in cls.__dataclass_fields__}
        values["gradient_clip_algorithm"] = getattr(algorithm, "value", algorithm)
        values["num_sanity_val_steps"] = -1 if math.isinf(sanity) else sanity
        if validates_by_time(trainer):
            values["val_check_interval"] = None
        return cls(**values)  # type: ignore[arg-type]

    def validating_every(self, batches: int) -> "TrainerSettings":
        """These settings with a validation after every so many batches in place of one by time. 0 means never."""
        if not batches:
            return replace(self, limit_val_batches=0)
        return replace(self, val_check_interval=batches, check_val_every_n_epoch=None)

    def scaled(self, ratio: float, batches: int | None) -> dict[str, object]:
        """The arguments for a copy's Trainer, whose epochs have `ratio` times as many steps as the user's.

        `batches` is the length of those epochs, or None if the loader comes from `loader_factory`.
        """

        def scale(count: object, by: float = ratio) -> Any:
            return math.ceil(round(int(count) * by, 6)) if isinstance(count, Integral) and int(count) > 0 else count

        interval = scale(self.val_check_interval)
        if isinstance(interval, int) and batches and self.check_val_every_n_epoch is not None:
            interval = min(interval, batches)
        limit = 1.0 if batches else scale(self.limit_train_batches)
        # An epoch's last batches make a step of the optimiser, however few they are.
        each = self.accumulate_grad_batches
        of_steps = math.ceil(batches / each) / math.ceil(round(batches / ratio) / each) if batches else ratio
        steps = {"max_steps": scale(self.max_steps, of_steps), "min_steps": scale(self.min_steps, of_steps)}
        return asdict(replace(self, **steps, val_check_interval=interval, limit_train_batches=limit))


def check_strategy(trainer: Trainer) -> None:
    """Raise `SetupError` for a strategy that shards the model. One device and DDP can be measured."""
    sharded = is_a(trainer.strategy, "strategies.DeepSpeedStrategy")
    if sharded or not is_a(trainer.strategy, "strategies.SingleDeviceStrategy", "strategies.DDPStrategy"):
        raise SetupError(
            f"{type(trainer.strategy).__name__} does not keep a whole model on each device, so it cannot be "
            'measured. Use one device, `strategy="ddp"` or `strategy="ddp_spawn"`.'
        )


def is_plateau(config: LRSchedulerConfig) -> bool:
    """Whether a learning-rate schedule reacts to a metric. Under manual optimisation Lightning's flag is not set."""
    return config.reduce_on_plateau or isinstance(config.scheduler, ReduceLROnPlateau)
