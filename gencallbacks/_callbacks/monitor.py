"""A callback that follows the gap, held-out loss minus training loss, through one training."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from pytorch_lightning import LightningModule, Trainer

from gencallbacks._analyse.model_report import outputs_and_bound
from gencallbacks._callbacks.history import History, KeepsHistory, is_new_fit, log_epoch_metrics
from gencallbacks._compat.private import datamodule_of
from gencallbacks._errors import SetupError, describe, log, warn
from gencallbacks._examples.from_loader import examples_of, overlap
from gencallbacks._examples.heldout import NO_HELDOUT, Heldout, HeldoutSource, some_of
from gencallbacks._loaders.spec import Indexed
from gencallbacks._loaders.training_data import TrainingSource
from gencallbacks._measure.model_record import OwnData, record_scores, without_padded_outputs
from gencallbacks._scoring.choose import choose_scorer
from gencallbacks._scoring.evaluated_weights import load_evaluated
from gencallbacks._scoring.kept_module import KeptModule, ScoringPlace
from gencallbacks._scoring.scorers import Scorer
from gencallbacks._scoring.trainer_view import TrainerView
from gencallbacks._state.memory import free_device_memory
from gencallbacks._state.weights import left_on_cpu
from gencallbacks._store.records import ModelRecord
from gencallbacks._study.options import check_callable, checked_loader
from gencallbacks._validation import whole_number
from gencallbacks._workers.worker import start_workers

_LISTS = ("epochs", "gaps", "train_losses", "heldout_losses")


@dataclass
class _Sides:
    """The two sides that are scored. They are read at their first use, in the place that scores them."""

    training: TrainingSource
    heldout: HeldoutSource
    unaugmented: Indexed | None
    loss_fn: Callable[..., object] | None
    most: int

    @cached_property
    def _read(self) -> tuple[OwnData, list[str]]:
        spec, heldout = self.training.to_score(self.heldout.dataset, self.unaugmented), Heldout(self.heldout, self.most)
        train, notes = examples_of(spec, self.unaugmented, self.heldout.dataset)
        if heldout.loader is None:
            raise SetupError(f"GapMonitor needs held-out data, and {NO_HELDOUT}")
        if heldout.examples is None:
            raise SetupError("GapMonitor cannot index the held-out data. Pass a plain DataLoader as `test_loader`.")
        overlaps = overlap(train, heldout.examples)
        return OwnData(some_of(train, self.most), len(train), heldout, train.is_random(), overlaps=overlaps), notes

    def check(self, kept: KeptModule) -> tuple[Scorer, list[str]]:
        """The way to score the module, and notes on the data."""
        data, notes = self._read
        with kept.evaluating() as evaluator:
            evaluator.keeps_batches_on = None
            return choose_scorer(evaluator, data.train, self.loss_fn, data.overlaps), notes

    def score(self, kept: KeptModule, scorer: Scorer) -> ModelRecord:
        data = self._read[0]
        with kept.evaluating() as evaluator:
            # What is free on the device now is what the user's next step needs.
            evaluator.keeps_batches_on, device = None, evaluator.device
            load_evaluated(evaluator, scorer, data.train)
            record = without_padded_outputs(record_scores(evaluator, scorer, data), scorer)
        if device.type != "cpu":
            del evaluator
            free_device_memory(device)
        return record


@dataclass(frozen=True)
class _Scoring:
    """What each measurement needs."""

    place: ScoringPlace
    sides: _Sides
    scorer: Scorer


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
            indexed, or the module cannot be scored.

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
        loss_fn: Callable[..., object] | None = None,
        unaugmented_dataset: Indexed | None = None,
        test_loader: object = None,
    ) -> None:
        self.every_n_epochs = whole_number("every_n_epochs", every_n_epochs, 1)
        self.max_examples = whole_number("max_examples", max_examples, 1)
        check_callable("loss_fn", loss_fn)
        self.loss_fn = loss_fn
        self.unaugmented_dataset = unaugmented_dataset
        self.test_loader = checked_loader("test_loader", test_loader)
        self._scoring: _Scoring | None = None
        self.epochs: list[int] = []
        self.gaps: list[float] = []
        self.train_losses: list[float] = []
        self.heldout_losses: list[float] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            start_workers()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if is_new_fit(trainer):
            self._load_history(None)
        heldout, device = HeldoutSource.of(trainer, self.test_loader), trainer.strategy.root_device
        training = TrainingSource.of(trainer)
        sides = _Sides(training, heldout, self.unaugmented_dataset, self.loss_fn, self.max_examples)
        data = (
            trainer.train_dataloader,
            datamodule_of(trainer),
            *heldout.loaders,
            self.unaugmented_dataset,
            self.loss_fn,
        )
        # The worker is given back: how much of a GPU the training needs is not known yet.
        with ScoringPlace.of(pl_module, device, data, sides) as place:
            scorer, notes = place.call(sides.check, _kept(place, trainer))
        start_workers()
        self._scoring = _Scoring(place, sides, scorer)
        for note in notes:
            warn(note)
        if self._missed_an_epoch(trainer, self.epochs):
            self._measure(trainer, pl_module, trainer.current_epoch, late=True)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_due(trainer, self.epochs):
            self._measure(trainer, pl_module, trainer.current_epoch + 1, late=False)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stop()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._stop()

    def _stop(self) -> None:
        scoring, self._scoring = self._scoring, None
        if scoring is not None:
            scoring.place.close()

    def _measure(self, trainer: Trainer, pl_module: LightningModule, epoch: int, *, late: bool) -> None:
        """Score both sides, add them to the history and log them. A failure ends the monitor, not the training."""
        scoring = self._scoring
        if scoring is None:
            return
        try:
            record = scoring.place.call(scoring.sides.score, _kept(scoring.place, trainer), scoring.scorer)
            scoring.place.make_room()
        except Exception as error:
            log.error("GapMonitor failed.", exc_info=True)
            warn(f"GapMonitor failed and stops here ({describe(error)}). Your training goes on.")
            self._stop()
            return
        if record.train_loss is None or record.heldout_loss is None:
            warn(f"GapMonitor has no gap for this epoch: {record.note}")
            train = heldout = float("nan")
        else:
            train, heldout = (float(side.mean(dtype=float)) for side in (record.train_loss, record.heldout_loss))
        if record.no_gap:
            warn(f"GapMonitor has no gap: {record.no_gap}")
            train = float("nan")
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

    def _history(self) -> History:
        return {name: list(getattr(self, name)) for name in _LISTS}

    def _load_history(self, history: History | None) -> None:
        for name in _LISTS:
            setattr(self, name, [] if history is None else list(history[name]))

    def __getstate__(self) -> Mapping[str, object]:
        return {**vars(self), "_scoring": None}


def _kept(place: ScoringPlace, trainer: Trainer) -> KeptModule:
    module, device = trainer.lightning_module, trainer.strategy.root_device
    return place.keep(module, TrainerView(trainer, module, device, left_on_cpu(module, device)), trainer)


def _information_metrics(record: ModelRecord, scorer: Scorer) -> dict[str, float]:
    """The information and its bound. A chart shows no status, so noise is logged as 0 and as the bound's upper end."""
    found = outputs_and_bound(record, scorer.loss_name, (0.0, 1.0) if scorer.classification else None)
    if found is None:
        return {}
    information, bound = found
    metrics = {"information": information.detected_value or 0.0}
    return metrics if bound.shown_value is None else {**metrics, "no_contraction": bound.shown_value}
