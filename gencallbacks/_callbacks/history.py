"""Carries a callback's history through checkpoints."""

from abc import ABC, abstractmethod
from typing import Any

from pytorch_lightning import LightningModule, Trainer

from gencallbacks._compat.namespaces import Callback
from gencallbacks._compat.private import callbacks_of
from gencallbacks._errors import warn

History = dict[str, Any]

_ENTRY = "gencallbacks"


class KeepsHistory(Callback, ABC):
    """A callback that measures at the ends of epochs, and goes on from its history when a fit resumes.

    It has no `state_dict`: Lightning would refuse two equal callbacks, and warn a Trainer that has none.
    """

    every_n_epochs: int
    # The epoch that was under way when the loaded history was saved, counted from 1, and the steps until then.
    _open_epoch: int | None = None
    _saved_step: int | None = None

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault(_ENTRY, {})[self._key(trainer)] = self._history()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        history = checkpoint.get(_ENTRY, {}).get(self._key(trainer))
        if history is None and _ENTRY in checkpoint:
            warn(f"The checkpoint has no history of a {self._description()}, so its history starts here.")
        self._open_epoch = None if history is None else checkpoint["epoch"] + 1
        self._saved_step = checkpoint["global_step"]
        self._load_history(history)

    @abstractmethod
    def _description(self) -> str:
        """The class, and the arguments that must be equal for a history to go on."""

    @abstractmethod
    def _history(self) -> History:
        """The history, as plain values and tensors that `torch.load(weights_only=True)` takes."""

    @abstractmethod
    def _load_history(self, history: History | None) -> None:
        """Replace the history. None empties it."""

    def _key(self, trainer: Trainer) -> str:
        """This callback's entry in a checkpoint: its description, and its place among the callbacks that share it."""
        keepers = [callback for callback in callbacks_of(trainer) if isinstance(callback, KeepsHistory)]
        equal = [keeper for keeper in keepers if keeper._description() == self._description()]
        return f"{self._description()} {[*equal, self].index(self)}"

    def _is_due(self, trainer: Trainer, recorded: list[int]) -> bool:
        """Whether to measure the epoch that is ending. With `max_steps`, a resumed fit ends its last epoch again."""
        epoch = trainer.current_epoch + 1
        return epoch % self.every_n_epochs == 0 and not (epoch in recorded and trainer.global_step == self._saved_step)

    def _missed_an_epoch(self, trainer: Trainer, recorded: list[int]) -> bool:
        """Whether the epoch that just ended is still to be measured. Ask once, when the training starts.

        From a checkpoint of an epoch's last batch, Lightning goes to the next epoch without `on_train_epoch_end`.
        """
        epoch, self._open_epoch = self._open_epoch, None
        return epoch == trainer.current_epoch and epoch % self.every_n_epochs == 0 and epoch not in recorded


def is_new_fit(trainer: Trainer) -> bool:
    """Whether the Trainer has trained nothing yet, here or before the checkpoint that it resumes."""
    return trainer.current_epoch == 0 and trainer.global_step == 0


def log_epoch_metrics(trainer: Trainer, metrics: dict[str, float], *, late: bool) -> None:
    """Log an epoch's metrics through the module.

    `late` ones belong to an epoch that has already ended. They go straight to the loggers, or they would count for the
    next.
    """
    if not late:
        trainer.lightning_module.log_dict(metrics, sync_dist=trainer.world_size > 1)
        return
    for logger in trainer.loggers:
        logger.log_metrics({**metrics, "epoch": trainer.current_epoch - 1}, max(trainer.global_step - 1, 0))
