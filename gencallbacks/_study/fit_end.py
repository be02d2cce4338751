"""Lets the study start when the user's fit has wholly ended. Lightning has no hook that late."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from pytorch_lightning import Trainer

from gencallbacks._compat.private import datamodule_of, last_call_of_fit
from gencallbacks._replaced import replaced


def after_the_fit(trainer: Trainer, action: Callable[[], object]) -> ExitStack:
    """Call `action` after every `on_fit_end` and `teardown` hook and the loggers' last writes. Closing cancels it.

    The one exception is the datamodule's `teardown`, which may close the data and so waits until after the action.
    """
    everything = ExitStack()
    postponed, hooks = everything.enter_context(ExitStack()), everything.enter_context(ExitStack())
    owner, name = last_call_of_fit(trainer)

    def last_call() -> None:
        with everything:
            hooks.close()
            getattr(owner, name)()
            action()

    hooks.enter_context(replaced(owner, name, last_call))
    datamodule = datamodule_of(trainer)
    if datamodule is not None:
        hooks.enter_context(replaced(datamodule, "teardown", partial(postponed.callback, datamodule.teardown)))
    return everything
