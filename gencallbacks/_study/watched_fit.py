"""Follows the user's own fit from `setup` to its end, and then reports on the model that it has trained."""

import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pytorch_lightning import LightningModule, Trainer

from gencallbacks._compat.private import batches_done, datamodule_of, requeue_handlers
from gencallbacks._errors import first_line, log, warn
from gencallbacks._examples.heldout import HeldoutSource
from gencallbacks._examples.streams import rows_in
from gencallbacks._loaders.training_data import TrainingSource
from gencallbacks._measure.unvisited import UnvisitedBatches
from gencallbacks._scoring.kept_module import KeptModule, ScoringPlace
from gencallbacks._scoring.trainer_view import TrainerView
from gencallbacks._state.memory import free_device_memory, is_out_of_room
from gencallbacks._state.weights import State, changed, left_on_cpu, on_disk, state_on_disk, tensors
from gencallbacks._store.store import Store
from gencallbacks._study.checkpoint_selection import selected_weights, steering
from gencallbacks._study.error_log import ErrorLog
from gencallbacks._study.interrupts import Interrupts
from gencallbacks._study.options import Options
from gencallbacks._study.own_model import OwnModel, model_store
from gencallbacks._study.pipeline import report_on_model
from gencallbacks._study.ranks import Ranks
from gencallbacks._study.readable_settings import Scalar, readable_settings
from gencallbacks._train.settings import check_strategy
from gencallbacks._train.validation_watch import ValidationWatch
from gencallbacks._workers.heap import return_freed_memory
from gencallbacks._workers.worker import start_workers, stop_spare_workers


class WatchedFit:
    """One fit with `GeneralizationCallback(runs=0)`. It is made in `setup`, and its methods follow the hooks in order.

    Attributes:
        own: The user's model, once the fit has ended.
        start: Its initial weights.
        folder: Where the report goes, once that is known.
        trained_now: Whether the fit has trained at all. One that resumed from a finished fit's checkpoint has not.
        given_up: Whether there was no room for what must be kept during the fit, so that there will be no report.
        saved_weights: The file with the user's trained weights, once it is written.
        pending: Closing it cancels a report that waits for the user's last hooks.
    """

    def __init__(self, options: Options, trainer: Trainer, module: LightningModule) -> None:
        check_strategy(trainer)
        if options.out:
            # Not left to the later checks: a fit with nothing to train skips them, and would log its failure there.
            Store(options.out).check_format()
        self.options, self.trainer, self.module = options, trainer, module
        self.own: OwnModel | None = None
        self.start: State = {}
        self.folder: Path | None = None
        self.trained_now = self.given_up = False
        self.saved_weights: Path | None = None
        self.interrupts, self.errors, self.pending, self.ranks = Interrupts({}), ErrorLog(), ExitStack(), Ranks(trainer)
        self._device, self._halfway = trainer.strategy.root_device, UnvisitedBatches()
        self._settings: dict[str, Scalar] = {}
        self._on_cpu: list[str] = []
        self._batch_size, self._seen = 0, 0
        self._has_checkpoint, self._resumed = False, trainer.global_step > 0
        self._watch = ValidationWatch(trainer, module)
        with self._giving_up_without_room():
            start_workers(self._warm_workers())
            self.start = state_on_disk(module)

    def checkpoint_loads(self, checkpoint: Mapping[str, object]) -> None:
        """Note whether the fit resumes. A learning-rate finder loads a checkpoint too, but one from before any step."""
        if self.own is None and not self.trained_now and (checkpoint.get("global_step") or checkpoint.get("epoch")):
            self._has_checkpoint = self._resumed = True

    def fit_starts(self) -> None:
        """Read the initial weights and the settings, before a checkpoint or a schedule changes them."""
        if not self._has_checkpoint:
            # The module's own `setup` has run now, and DDP has given every rank the same weights.
            with self._giving_up_without_room():
                self.start = state_on_disk(self.module)
        self._settings = readable_settings(self.trainer, self.module)
        self.interrupts = Interrupts(requeue_handlers(self.trainer))

    def training_starts(self) -> None:
        """Raise `SetupError` now for whatever would fail after the training."""
        self._on_cpu = left_on_cpu(self.module, self._device)
        if not self.given_up:
            with self._giving_up_without_room():
                self._check()
        if not self.given_up:
            # The worker of the check has ended if it held a GPU.
            start_workers(self._warm_workers())
        self.given_up = not self.ranks.all_agree(not self.given_up)
        self.trained_now, self._halfway = True, UnvisitedBatches.of(self.trainer)

    def batch_starts(self, batch: object, index: int) -> None:
        """Keep what the shift check needs, and count the examples of a loader that has no length."""
        self._watch.training_goes_on()
        if self.trainer.is_global_zero and not self.given_up:
            self._halfway.batch_starts(self.trainer, batch, index)
            self._batch_size = self._batch_size or rows_in(batch)
            self._seen = max(self._seen, (index + 1) * self._batch_size * self.trainer.world_size)

    def batch_ends(self, outputs: object) -> None:
        """Only a study follows the fit's course."""

    def epoch_ends(self) -> None:
        """Only a study follows the fit's course."""

    def validation_starts(self) -> None:
        self._watch.validation_starts()

    def validation_ends(self) -> None:
        """Only a study follows the fit's course."""

    def fit_ends(self) -> bool:
        """Keep the trained model. Returns whether there is anything to report."""
        self._watch.training_goes_on()
        heldout = HeldoutSource.of(self.trainer, self.options.test_loader)
        self._place = self._new_place(heldout)
        self.own = self._trained(self._place.keep(self.module, self._view(), self.trainer), heldout)
        self.folder = model_store(self.options, self.trainer.default_root_dir, self.own.weights).path
        return True

    def hooks_end(self) -> None:
        """Take over what the user's last hooks have done to the weights, such as restoring the best ones."""
        assert self.own is not None
        kept, live = self.own.weights, tensors(self.module)
        if self.saved_weights is not None:
            self.save_weights()
        moved = changed(kept, self.module)
        if moved:
            self._hooks_have_changed_weights()
        kept.update(on_disk({n: live[n] for n in moved if kept[n].shape == live[n].shape}))

    def _hooks_have_changed_weights(self) -> None:
        """They may have restored the best ones by the validation."""
        assert self.own is not None
        self._watch.acted = self._watch.validations > 0
        self.own.steering = steering(self.trainer, self.own.heldout, self._watch, self._resumed)

    def save_weights(self) -> None:
        """Only a study is long enough to put the user's unsaved weights at risk."""

    def run(self) -> None:
        """Measure the model, and write and show its report. Under DDP that is rank 0's work."""
        assert self.own is not None
        assert self.folder is not None
        if self.trainer.is_global_zero:
            self._free_the_device()
            self.own.shipped = selected_weights(self.trainer, self.module, self.own.weights)
            with self._place:
                record, request = self._place.call(self.own.record_alone, self._settings)
            logged = self.trainer.loggers, self.trainer.global_step
            report_on_model(Store(self.folder), record, request, self.options, *logged)

    def report_so_far(self) -> None:
        """Only a study can be cut short between its runs."""

    def _warm_workers(self) -> int:
        """How many workers load torch before the training, and then wait."""
        return 1

    def _free_the_device(self) -> None:
        """A worker cannot use the memory that this process has freed but keeps, on a GPU or in main memory."""
        return_freed_memory()
        if self._device.type != "cpu":
            free_device_memory(self._device)

    def _check(self) -> None:
        model_store(self.options, self.trainer.default_root_dir, {}).check_for_model()
        heldout = HeldoutSource.of(self.trainer, self.options.test_loader)
        with self._new_place(heldout) as place:
            place.call(self._as_it_is(place.keep(self.module, self._view(), self.trainer), heldout).check)

    def _new_place(self, heldout: HeldoutSource) -> ScoringPlace:
        return ScoringPlace.of(self.module, self._device, self._users_objects(heldout))

    def _users_objects(self, heldout: HeldoutSource) -> tuple[object, ...]:
        return self.trainer.train_dataloader, datamodule_of(self.trainer), *heldout.loaders, *self.options.users_objects

    def _view(self) -> TrainerView:
        return TrainerView(self.trainer, self.module, self._device, self._on_cpu)

    def _as_it_is(self, kept: KeptModule, heldout: HeldoutSource) -> OwnModel:
        return OwnModel(options=self.options, kept=kept, source=TrainingSource.of(self.trainer), heldout=heldout)

    def _trained(self, kept: KeptModule, heldout: HeldoutSource) -> OwnModel:
        own = self._as_it_is(kept, heldout)
        own.start, own.weights, own.halfway = self.start, state_on_disk(self.module), self._halfway
        own.seen, own.trained = self._seen, batches_done(self.trainer) * self._batch_size
        own.steering = steering(self.trainer, heldout, self._watch, self._resumed)
        return own

    @contextmanager
    def _giving_up_without_room(self) -> Iterator[None]:
        """A lack of memory or disk space in the block ends the report, and not the user's fit."""
        try:
            yield
        except Exception as error:
            if not is_out_of_room(error):
                raise
            log.warning("There is no room for what a report needs.", exc_info=True)
            traceback.clear_frames(error.__traceback__)
            self.given_up = True
            stop_spare_workers()
            warn(f"There is no room for what a report needs ({first_line(error)}). Your training goes on without one.")
