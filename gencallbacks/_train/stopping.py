"""Ends a copy's training early."""

from collections.abc import Callable

from pytorch_lightning import Trainer

from gencallbacks._compat.namespaces import Callback
from gencallbacks._compat.private import (
    batches_done,
    stop_now,
)
from gencallbacks._state.stubs import do_nothing


class StopAfter(Callback):
    """Ends a training after some steps, without changing the length that its schedules were built for.

    With None it ends nothing. `on_step` is called after each step.
    """

    def __init__(self, steps: int | None, on_step: Callable[[], None] = do_nothing) -> None:
        self._steps, self._on_step = steps, on_step

    def on_train_batch_end(self, trainer: Trainer, *args: object, **kwargs: object) -> None:
        self._on_step()
        if self._steps is not None and batches_done(trainer) >= self._steps:
            stop_now(trainer)
