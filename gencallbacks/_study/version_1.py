"""The class whose bytecode is part of every fingerprint of version 1. Its methods are never called.

Any change to it, even to a docstring or an annotation, stops the studies of that version from resuming.
"""

import math
from dataclasses import asdict, dataclass, replace
from numbers import Integral
from typing import Any


@dataclass(frozen=True)
class Settings:
    """Arguments of a Trainer, by their own names."""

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
    def of(cls, trainer: Any) -> "Settings":
        """Read in `setup`, since callbacks such as weight averaging change them later."""
        algorithm = trainer.gradient_clip_algorithm
        values = {name: getattr(trainer, name) for name in cls.__dataclass_fields__}
        return cls(**{**values, "gradient_clip_algorithm": getattr(algorithm, "value", algorithm)})

    def scaled(self, ratio: float, batches: int | None) -> dict[str, Any]:
        """The arguments for epochs of `ratio` times the steps. `batches` is their length, if our loader sets it."""

        def scale(count: Any) -> Any:
            return math.ceil(int(count) * ratio) if isinstance(count, Integral) and int(count) > 0 else count

        interval = scale(self.val_check_interval)
        if isinstance(interval, int) and batches and self.check_val_every_n_epoch is not None:
            interval = min(interval, batches)
        limit = 1.0 if batches else scale(self.limit_train_batches)
        steps = {"max_steps": scale(self.max_steps), "min_steps": scale(self.min_steps)}
        return asdict(replace(self, **steps, val_check_interval=interval, limit_train_batches=limit))
