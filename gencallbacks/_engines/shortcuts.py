"""Makes a copy faster without changing what it computes, in a Lightning fit as in the bare loop."""

from contextlib import ExitStack

import torch
from pytorch_lightning import LightningModule, Trainer

from gencallbacks._compat.namespaces import Callback
from gencallbacks._errors import EngineNotSupported
from gencallbacks._state.weights import lay_out_convolutions
from gencallbacks._train.copies import Copies


def can_hold_data(copies: Copies) -> bool:
    """Whether a copy's examples are the same on every fetch, and no code but its steps could change that."""
    learner = copies.learner
    if learner.has_own_hooks or learner.validation_acts or not copies.data.is_plain:
        return False
    reader = copies.pool_reader()
    return reader.can_hold and not reader.random


class Shortcuts(Callback):
    """A callback for one fit. Use it in a `with` block, which gives the module its own trunk back.

    Args:
        channels_last: Whether convolutions get that layout.
        trunk: Whether the frozen trunk's outputs are looked up.
        held: Whether the copy's examples are read only once. A step that changes the dataset then ends the fit.
    """

    def __init__(self, copies: Copies, *, channels_last: bool = False, trunk: bool = False, held: bool = False) -> None:
        self._copies, self._channels_last, self._trunk, self._held = copies, channels_last, trunk, held
        self._undo = ExitStack()

    def __enter__(self) -> "Shortcuts":
        return self

    def __exit__(self, *error: object) -> None:
        self._undo.close()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._channels_last:
            lay_out_convolutions(pl_module, torch.channels_last)
        if self._trunk:
            self._undo.enter_context(self._copies.trunk.reused(pl_module, self._copies.learner.start, training=True))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._held and self._copies.learner.data_attributes.changed():
            raise EngineNotSupported("the step changes the dataset")
