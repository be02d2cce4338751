"""The settings of the user's Trainer that shape what it learns."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from numbers import Integral
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.utilities.types import LRSchedulerConfig
from torch.optim.lr_scheduler import ReduceLROnPlateau

from gencallbacks._compat.namespaces import Callback, is_a, overrides
from gencallbacks._compat.private import callbacks_of
from gencallbacks._errors import SetupError
from gencallbacks._train.bytecode import custom_methods, instructions, words

_AFFECTS_TRAINING = (
    "callbacks.BaseFinetuning", "callbacks.EarlyStopping", "callbacks.GradientAccumulationScheduler",
    "callbacks.LearningRateFinder", "callbacks.ModelPruning", "callbacks.StochasticWeightAveraging",
    "callbacks.WeightAveraging",
)  # fmt: skip
_PASSIVE_PACKAGES = ("gencallbacks", "lightning", "pytorch_lightning")


@dataclass(frozen=True)
class TrainerSettings:
    """The arguments of a Trainer that shape what it learns, under their own names."""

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

    @classmethod
    def of(cls, trainer: Trainer) -> "TrainerSettings":
        """A Trainer's settings. Read them in `setup`, since callbacks such as weight averaging change them later."""
        algorithm = trainer.gradient_clip_algorithm
        values = {name: getattr(trainer, name) for name in cls.__dataclass_fields__}
        return cls(**{**values, "gradient_clip_algorithm": getattr(algorithm, "value", algorithm)})

    def scaled(self, ratio: float, batches: int | None) -> dict[str, Any]:
        """The arguments for a copy's Trainer, whose epochs have `ratio` times as many steps as the user's.

        `batches` is the length of those epochs, or None if the loader comes from `loader_factory`.
        """

        def scale(count: Any) -> Any:
            return math.ceil(int(count) * ratio) if isinstance(count, Integral) and int(count) > 0 else count

        interval = scale(self.val_check_interval)
        if isinstance(interval, int) and batches and self.check_val_every_n_epoch is not None:
            interval = min(interval, batches)
        limit = 1.0 if batches else scale(self.limit_train_batches)
        steps = {"max_steps": scale(self.max_steps), "min_steps": scale(self.min_steps)}
        return asdict(replace(self, **steps, val_check_interval=interval, limit_train_batches=limit))


def check_strategy(trainer: Trainer) -> None:
    """Raise `SetupError` for a strategy that shards the model. One device and DDP can be measured."""
    sharded = is_a(trainer.strategy, "strategies.DeepSpeedStrategy")
    if sharded or not is_a(trainer.strategy, "strategies.SingleDeviceStrategy", "strategies.DDPStrategy"):
        raise SetupError(
            f"{type(trainer.strategy).__name__} does not keep a whole model on each device, so it cannot be "
            'measured. Use one device, `strategy="ddp"` or `strategy="ddp_spawn"`.'
        )


def split_callbacks(
    trainer: Trainer, module: LightningModule, wanted: Sequence[str]
) -> tuple[list[Callback], list[str]]:
    """The callbacks that copies get, and the names of the user's own ones that they do not.

    Copies get the `wanted` ones, those of Lightning's that shape the training, and `ModelCheckpoint` if the module
    reads from it, as one does that loads its best epoch.
    """
    names = [type(callback).__name__ for callback in callbacks_of(trainer)]
    if unknown := [name for name in wanted if name not in names]:
        raise SetupError(f"`copy_callbacks` names {unknown[0]}, but the Trainer's callbacks are {', '.join(names)}.")
    copied, left_out = [], []
    reads_checkpoints = _mentions(module, "checkpoint_callback", "checkpoint_callbacks")
    for callback, name in zip(callbacks_of(trainer), names, strict=True):
        package = type(callback).__module__.split(".")[0]
        writes = package == "gencallbacks" or is_a(callback, "callbacks.Checkpoint")
        if writes and name in wanted:
            raise SetupError(f"{name} in a copy would write over your own files. Take it out of `copy_callbacks`.")
        read_by_module = reads_checkpoints and is_a(callback, "callbacks.ModelCheckpoint")
        if name in wanted or is_a(callback, *_AFFECTS_TRAINING) or read_by_module:
            copied.append(callback)
        elif not writes and (package not in _PASSIVE_PACKAGES or is_a(callback, "callbacks.LambdaCallback")):
            left_out.append(name)
    return copied, left_out


def is_plateau(config: LRSchedulerConfig) -> bool:
    """Whether a learning-rate schedule reacts to a metric. Under manual optimisation Lightning's flag is not set."""
    return config.reduce_on_plateau or isinstance(config.scheduler, ReduceLROnPlateau)


def needs_validation(has_plateau: bool, module: LightningModule, callbacks: Sequence[Callback]) -> bool:
    """Whether validation may shape the training, so that copies must validate too.

    It may if a schedule or callback reacts to a metric, or if the module has a validation hook, stores something in
    `validation_step` or reads logged metrics. Only its code can show the last two. The answer enters the fingerprint.
    """
    hooks = [name for name in dir(LightningModule) if name.startswith("on_validation")]
    step = inspect.unwrap(type(module).validation_step)
    stores = inspect.isfunction(step) and (instructions(step, "STORE_ATTR", "STORE_SUBSCR") or "append" in words(step))
    return (
        has_plateau
        or not all(is_a(c, "callbacks.GradientAccumulationScheduler", "callbacks.BaseFinetuning") for c in callbacks)
        or any(overrides(module, name) for name in hooks)
        or bool(stores)
        or _mentions(module, "callback_metrics", "logged_metrics")
    )


def _mentions(module: LightningModule, *wanted: str) -> bool:
    """Whether the code of a module's custom methods contains one of these names."""
    return any(word in wanted for method in custom_methods(type(module)) for word in words(method))
