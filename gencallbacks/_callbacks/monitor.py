"""A callback that follows the gap, held-out loss minus training loss, through one training."""

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import chain
from typing import Any

from pytorch_lightning import LightningModule, Trainer

from gencallbacks._analyse.own_model import outputs_and_bound
from gencallbacks._callbacks.history import KeepsHistory, is_new_fit, log_epoch_metrics
from gencallbacks._compat.private import datamodule_of
from gencallbacks._errors import SetupError, describe, log, warn, whole_number
from gencallbacks._isolation.isolate import Isolation
from gencallbacks._record.choose import choose_scorer
from gencallbacks._record.eval_module import EvalModule, evaluating
from gencallbacks._record.evaluated import load_evaluated
from gencallbacks._record.examples import Examples
from gencallbacks._record.heldout import NO_HELDOUT, Heldout, some_of
from gencallbacks._record.holders import copy_to_score
from gencallbacks._record.loader_examples import examples_of
from gencallbacks._record.own_model import OwnData, record_scores, without_padded_outputs
from gencallbacks._record.scorers import Scorer
from gencallbacks._store.records import ModelRecord
from gencallbacks._study.options import check_callable, checked_loader
from gencallbacks._train.randomness import Randomness
from gencallbacks._train.training_data import indexed_training_data

_LISTS = ("epochs", "gaps", "train_losses", "heldout_losses")


@dataclass(frozen=True)
class _Scoring:
    """What each measurement needs. `fork` is False if it cannot run in a forked child."""

    scorer: Scorer
    data: OwnData
    fork: bool


class GapMonitor(KeepsHistory):
    """Logs held-out loss minus training loss during one training, with both sides scored in eval mode.

    From the same scores it logs the information about the training set that they show, and a classifier's bound.

    The loss is the 0-1 error for a classifier, and otherwise the module's own loss, not clipped. The history is
    saved in checkpoints, so a fit that resumes goes on with it. A fit from epoch 0 starts a new one.

    Args:
        every_n_epochs: The number of epochs between measurements.
        max_examples: The most examples to score on each side. They are drawn once.
        loss_fn: `loss_fn(module, batch)` gives one loss per example. By default it is read from `training_step`.
        unaugmented_dataset: The training set, in the same order, without random transforms.
        test_loader: The held-out data. By default the validation loader.

    Attributes:
        epochs: The number of finished epochs at each measurement.
        gaps: Held-out loss minus training loss at each measurement. NaN where scoring failed.
        train_losses: The mean loss on training examples at each measurement.
        heldout_losses: The mean loss on held-out examples at each measurement.

    Raises:
        ValueError: If an argument is invalid. When the training starts: if there is no held-out data that can be
            indexed, or the module cannot be copied or scored.

    Example:
        >>> from pytorch_lightning import Trainer
        >>> from gencallbacks import data, models
        >>> examples = data.ThresholdData()
        >>> monitor = GapMonitor(max_examples=20, test_loader=examples.test_dataloader())
        >>> Trainer(max_epochs=2, callbacks=[monitor], barebones=True).fit(models.Threshold(), examples)
        >>> monitor.epochs, monitor.train_losses
        ([1, 2], [0.0, 0.0])
    """

    def __init__(
        self,
        every_n_epochs: int = 1,
        max_examples: int = 2000,
        *,
        loss_fn: Callable[..., Any] | None = None,
        unaugmented_dataset: Any = None,
        test_loader: Any = None,
    ) -> None:
        self.every_n_epochs = whole_number("every_n_epochs", every_n_epochs, 1)
        self.max_examples = whole_number("max_examples", max_examples, 1)
        check_callable("loss_fn", loss_fn)
        test_loader = checked_loader("test_loader", test_loader)
        self._loss_fn, self._unaugmented, self._test_loader = loss_fn, unaugmented_dataset, test_loader
        self._scoring: _Scoring | None = None
        self.epochs: list[int] = []
        self.gaps: list[float] = []
        self.train_losses: list[float] = []
        self.heldout_losses: list[float] = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if is_new_fit(trainer):
            self._load_history(None)
        with self._randomness(trainer).preserved():
            train, notes = examples_of(indexed_training_data(trainer, self._unaugmented), self._unaugmented)
            heldout = Heldout(trainer, self._test_loader, self.max_examples)
            if heldout.loader is None:
                raise SetupError(f"GapMonitor needs held-out data, and {NO_HELDOUT}")
            if heldout.examples is None:
                raise SetupError("GapMonitor cannot index the held-out data. Pass a plain DataLoader as `test_loader`.")
            data = OwnData(some_of(train, self.max_examples), len(train), heldout, augmented=train.is_random())
            train = data.train
            # Decoded here, once, since each measurement has a new child.
            deque(chain(train.batches(), heldout.examples.batches()), maxlen=0)
        with self._isolated(trainer, train, train.dataset, self._loss_fn) as local:
            local.check_dataset(train.dataset, int(train.indices[0]))
            scorer = local.call(_choose_scorer, trainer, train, self._loss_fn)
            self._scoring = _Scoring(scorer, data, local.fork)
        for note in notes:
            warn(note)
        if self._missed_an_epoch(trainer, self.epochs):
            self._measure(trainer, pl_module, trainer.current_epoch, late=True)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_due(trainer, self.epochs):
            self._measure(trainer, pl_module, trainer.current_epoch + 1, late=False)

    def _measure(self, trainer: Trainer, pl_module: LightningModule, epoch: int, *, late: bool) -> None:
        """Score both sides, add them to the history and log them. A failure ends the monitor, not the training."""
        if (scoring := self._scoring) is None:
            return
        try:
            with self._isolated(trainer, scoring, fork=scoring.fork) as local:
                record = local.call(_score, trainer, scoring)
        except Exception as error:
            log.error("GapMonitor failed.", exc_info=True)
            warn(f"GapMonitor failed and stops here ({describe(error)}). Your training goes on.")
            self._scoring = None
            return
        if record.train_loss is None or record.heldout_loss is None:
            warn(f"GapMonitor has no gap for this epoch: {record.note}")
            train = heldout = float("nan")
        else:
            train, heldout = (float(side.mean(dtype=float)) for side in (record.train_loss, record.heldout_loss))
        if epoch in self.epochs:
            # `max_steps` had cut this epoch short, and a resumed fit has finished it.
            self._load_history({name: values[:-1] for name, values in self._history().items()})
        self.epochs.append(epoch)
        self.gaps.append(heldout - train)
        self.train_losses.append(train)
        self.heldout_losses.append(heldout)
        metrics = {"gap": heldout - train, "train_loss": train, "heldout_loss": heldout}
        metrics.update(_information_metrics(record, scoring.scorer))
        log_epoch_metrics(trainer, {f"generalization/monitor/{k}": v for k, v in metrics.items()}, late=late)

    def _description(self) -> str:
        return f"GapMonitor(every_n_epochs={self.every_n_epochs}, max_examples={self.max_examples})"

    def _history(self) -> dict[str, Any]:
        return {name: list(getattr(self, name)) for name in _LISTS}

    def _load_history(self, history: dict[str, Any] | None) -> None:
        for name in _LISTS:
            setattr(self, name, [] if history is None else list(history[name]))

    def __getstate__(self) -> Mapping[str, Any]:
        return {**vars(self), "_scoring": None}

    def _isolated(self, trainer: Trainer, *shared: Any, fork: bool = True) -> Isolation:
        """A place to score in, from which the user's training cannot be changed."""
        return Isolation(trainer, *shared, around=self._randomness(trainer).preserved, fork=fork)

    def _randomness(self, trainer: Trainer) -> Randomness:
        """Every generator that scoring might draw from."""
        data = (trainer.train_dataloader, trainer.val_dataloaders, datamodule_of(trainer))
        return Randomness(*data, trainer.lightning_module, self._unaugmented, self._test_loader)


def _choose_scorer(trainer: Trainer, train: Examples, loss_fn: Callable[..., Any] | None) -> Scorer:
    with _evaluating_copy(trainer) as host:
        return choose_scorer(host, train, loss_fn)


def _score(trainer: Trainer, scoring: _Scoring) -> ModelRecord:
    with _evaluating_copy(trainer) as host:
        load_evaluated(host, scoring.scorer, scoring.data.train)
        return without_padded_outputs(record_scores(host, scoring.scorer, scoring.data), scoring.scorer)


def _information_metrics(record: ModelRecord, scorer: Scorer) -> dict[str, float]:
    """The information and its bound. A chart shows no status, so noise is logged as 0 and as the bound's upper end."""
    found = outputs_and_bound(record, scorer.loss_name, (0.0, 1.0) if scorer.classification else None)
    if found is None:
        return {}
    information, bound = found
    metrics = {"information": information.detected_value or 0.0}
    return metrics if bound.shown_value is None else {**metrics, "no_contraction": bound.shown_value}


def _evaluating_copy(trainer: Trainer) -> AbstractContextManager[EvalModule]:
    """A context with a copy of the training module, ready to be scored.

    The module itself is never called, since even in eval mode a step may update metrics or counters.
    """
    module = trainer.lightning_module
    try:
        copied, holders = copy_to_score(module, trainer)
        return evaluating(copied, trainer, holders)
    except Exception as error:
        raise SetupError(
            f"GapMonitor scores a copy, and {type(module).__name__} cannot be copied ({describe(error)}). "
            "Leave that attribute out in the module's `__getstate__`."
        ) from error
