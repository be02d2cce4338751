"""Follows the user's own fit from `setup` to its end, and then reports on its model and studies its learner."""

import io
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import torch
from pytorch_lightning import LightningModule, Trainer

from gencallbacks._compat.namespaces import is_a
from gencallbacks._compat.private import batches_done, callbacks_of, datamodule_of
from gencallbacks._engines.engine import Engine
from gencallbacks._engines.jobs import JobRunner
from gencallbacks._errors import SetupError, warn
from gencallbacks._isolation.isolate import Isolation
from gencallbacks._plan import PROBE_PAIRS
from gencallbacks._record.budget import budget_note, pairs_in_budget
from gencallbacks._store.files import write_atomically
from gencallbacks._store.records import Manifest, ModelRecord
from gencallbacks._study import fingerprint
from gencallbacks._study.copy_training import CopyTraining, check_engine
from gencallbacks._study.model_fit import ModelFit
from gencallbacks._study.options import Options
from gencallbacks._study.pictures import pictures_of, store_pictures
from gencallbacks._study.pipeline import Records, run_study, store_records
from gencallbacks._study.preflight import Prepared, prepare
from gencallbacks._study.publish import publish_own_model
from gencallbacks._study.replay import Replay
from gencallbacks._train.attributes import DataAttributes
from gencallbacks._train.copies import try_a_copy
from gencallbacks._train.copying import without_finalizer
from gencallbacks._train.learner import Learner
from gencallbacks._train.memory import give_back
from gencallbacks._train.randomness import Randomness
from gencallbacks._train.weights import changed, untouched


class UserFit(ModelFit):
    """One fit whose learner is studied too.

    Attributes:
        study: The study, once it has been checked.
    """

    def __init__(self, options: Options, trainer: Trainer, module: LightningModule, notes: list[str]) -> None:
        super().__init__(options, trainer, module)
        self._notes = notes
        with Randomness().preserved():
            factory, callbacks = options.model_factory, options.copy_callbacks
            self._learner = Learner(trainer, module, factory, callbacks, validate=options.validate)
        self._learner.start = self.own.start
        self._identity = {"module": fingerprint.digest(self._learner.template)}
        without_finalizer(self._learner.template)
        self._replay: Replay | None = None
        self._own_record: ModelRecord | None = None
        self._began, self._batches_before, self._seconds_per_batch = 0.0, 0, 0.0
        self.study: Prepared | None = None

    def fit_starts(self) -> None:
        """Read the initial weights and the optimiser's settings, before a checkpoint or a schedule changes them."""
        super().fit_starts()
        self._learner.start = self.own.start
        if self.trainer.ckpt_path is not None and self.trainer.world_size > 1:
            self._learner.start = self.trainer.strategy.broadcast(self._learner.start)
        self._identity["optimiser"] = fingerprint.digest(fingerprint.optimiser_settings(self.trainer))
        self._replay = Replay(self._learner) if self.options.replay else None

    def training_starts(self) -> None:
        """Check the study, and start timing the user's training."""
        if self._replay is not None:
            self._replay.watch_data()
        super().training_starts()
        self._began, self._batches_before = time.perf_counter(), batches_done(self.trainer)

    def fit_ends(self) -> bool:
        """Keep the trained model. Returns whether there is a study to start, or a stored one to go on with."""
        if self.trained_now:
            batches = max(batches_done(self.trainer) - self._batches_before, 1)
            self._seconds_per_batch = (time.perf_counter() - self._began) / batches
        if (wanted := self.ensure_prepared().spec.store.exists() or self.trained_now) and not self.options.defer:
            self.save_weights()
        self._keep()
        return wanted

    def save_weights(self) -> None:
        """Put the module's `state_dict` into the study's folder, unless it is there as it is now."""
        if self.trainer.is_global_zero and (self.saved_weights is None or changed(self.own.weights, self.module)):
            torch.save(self.module.state_dict(), file := io.BytesIO())
            write_atomically(path := self.ensure_prepared().spec.store.path / "trained_model.pt", file.getvalue())
            self.saved_weights = path

    def run(self) -> None:
        """Run the study. Under DDP every rank trains its share of the copies, and rank 0 does the rest."""
        spec, trainer = self.ensure_prepared().spec, self.trainer
        notes = [*self._notes, *spec.notes]
        spec = replace(spec, notes=notes, epochs=int(trainer.current_epoch), stop_after=self._stopped_from_outside())
        spec = replace(spec, budget_pairs=self._pairs_in_budget(spec.manifest()))
        if trainer.is_global_zero:
            run_study(spec, self._train_and_record, trainer.loggers, trainer.global_step)
        else:
            spec.store.create(spec.manifest(), spec.fingerprint)
            store_records(spec.store, self._train_and_record())

    def ensure_prepared(self) -> Prepared:
        """The study. The first call checks it, by trying a copy, and may raise `SetupError`."""
        if self.study is None:
            study = prepare(self.options, self._learner, self._identity, self._settings, self._preserving_user_state)
            with self._lightning_engine(study, study.spec.manifest()) as lightning:
                check_engine(self.options, lightning)
            strategy, data = self.trainer.strategy, study.spec.fingerprint["data"]
            if self.trainer.world_size > 1 and not strategy.reduce_boolean_decision(strategy.broadcast(data) == data):
                raise SetupError("The ranks have different training sets. Seed the split, with `seed_everything`.")
            self.study, self.folder, self.own.start = study, study.spec.store.path, self._learner.start
        return self.study

    def _pairs_in_budget(self, manifest: Manifest) -> int | None:
        """The fewer pairs that a short training affords, unless the user has chosen `probe_pairs`."""
        study, data = self.ensure_prepared(), self.ensure_prepared().copies.data
        if self.options.probe_pairs != PROBE_PAIRS:
            return None
        trained = batches_done(self.trainer) * data.ratio * data.spec.batch_size
        rows = len(study.found.recorder.pool) / (2 * manifest.n)
        return pairs_in_budget(manifest, trained / rows, study.found.operations * rows)

    def _check(self) -> None:
        self.ensure_prepared()

    def _train_and_record(self) -> Records:
        """Yield the records of the missing copies. Rank 0 also stores the user's own losses, notes and pictures."""
        study, batches, began = self.ensure_prepared(), batches_done(self.trainer), time.perf_counter()
        store, leader = study.spec.store, self.trainer.is_global_zero
        with self._lightning_engine(study, store.manifest) as lightning:
            if leader and self._own_record is None:
                self._own_record = lightning.local.call(self._score_own_model)
            training = CopyTraining(study, lightning, batches, self._seconds_per_batch, began)
            if self._own_record is not None:
                store.write_model(self._own_record)
                if training.is_needed():
                    publish_own_model(store)
                self._add_notes(study, lightning.local)
            yield from training.records()
            if leader:
                store_pictures(store, partial(lightning.local.call, pictures_of, study.found.recorder.pool))

    @contextmanager
    def _lightning_engine(self, study: Prepared, manifest: Manifest) -> Iterator[Engine]:
        """The engine of plain Lightning fits, whose isolation on the user's device every other engine uses too."""
        recorder = study.found.recorder
        runner = JobRunner(study.copies, recorder, manifest)
        shared = (self, runner, recorder, recorder.pool, recorder.outside)
        with Isolation(*shared, around=self._preserving_user_state, fork=study.fork) as local:
            try:
                yield Engine(runner, local)
            finally:
                if self._learner.device.type == "cuda":
                    runner.forget()
                    give_back(self._learner.device)

    @contextmanager
    def _preserving_user_state(self) -> Iterator[None]:
        """Start from the data's initial attributes, and afterwards put back the user's, with their random state."""
        trainer, options = self.trainer, self.options
        loaders = (trainer.train_dataloader, trainer.val_dataloaders, options.test_loader)
        data = (*loaders, options.unaugmented_dataset, datamodule_of(trainer))
        with ExitStack() as stack, Randomness(*data, self.module, options.loss_fn).preserved(), untouched(self.module):
            stack.callback(DataAttributes(*data).put_back)
            self._learner.data_attributes.restore()
            yield

    def _stopped_from_outside(self) -> int | None:
        """The batches after which a timer or callback ended the fit, if copies would not end by the same rule."""
        stoppers = [callback for callback in callbacks_of(self.trainer) if is_a(callback, "callbacks.EarlyStopping")]
        stopped = self.trainer.should_stop and not any(stopper.stopped_epoch for stopper in stoppers)
        return batches_done(self.trainer) if stopped else None

    def _add_notes(self, study: Prepared, local: Isolation) -> None:
        """Tell the report if witnesses are cut or copies stopped early, and what the replay shows."""
        store = study.spec.store
        if store.manifest.budget_pairs is not None:
            store.add_note(budget_note(store.manifest))
        if (batches := store.manifest.stop_after) is not None:
            store.add_note(f"The fit that began this study was stopped after {batches} batches, and so are copies.")
        if self._replay is not None:
            matches, verdict = local.call(self._check_replay)
            store.update_request(replay=matches)
            store.add_note(verdict)
            if matches is False:
                warn(verdict)

    def _check_replay(self) -> tuple[bool | None, str]:
        assert self._replay is not None
        return self._replay.check(self.own.weights, self._stopped_from_outside())

    def _score_own_model(self) -> ModelRecord:
        study = self.ensure_prepared()
        return self.own.record(study.found.recorder, study.spec.store.manifest, study.copies.data.spec, self._stand_in)

    def _stand_in(self) -> LightningModule:
        """A module for the user's weights, where theirs cannot be copied."""
        return try_a_copy(self.ensure_prepared().copies).fit.module
