"""Lets the study start when the user's fit has wholly ended. Lightning has no hook that late."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from gencallbacks._isolation.switches import replaced


def after_the_fit(trainer: Any, action: Callable[[], Any]) -> ExitStack:
    """Call `action` after every `on_fit_end` and `teardown` hook and the loggers' last writes. Closing cancels it.

    The one exception is the datamodule's `teardown`, which may close the data and so waits until after the action.
    """
    hooks, postponed = ExitStack(), ExitStack()
    describe = trainer.profiler.describe

    def last_call() -> None:
        with postponed:
            hooks.close()
            describe()
            action()

    # Printing the profiler's summary is the last thing that a fit does.
    hooks.enter_context(replaced(trainer.profiler, "describe", last_call))
    if trainer.datamodule is not None:
        teardown = trainer.datamodule.teardown
        hooks.enter_context(replaced(trainer.datamodule, "teardown", lambda **k: postponed.callback(teardown, **k)))
    cancel = ExitStack()
    cancel.push(postponed)
    cancel.push(hooks)
    return cancel
