"""Follows the user's own fit from `setup` to its end, and then reports on its model and studies its learner."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from pytorch_lightning import LightningModule, Trainer
from torch import nn

from gencallbacks._compat.namespaces import is_a
from gencallbacks._compat.private import batches_done, callbacks_of
from gencallbacks._engines.engine import Engine
from gencallbacks._engines.jobs import JobRunner
from gencallbacks._errors import SetupError, log, warn
from gencallbacks._isolation.isolation import Isolation, Snapshot
from gencallbacks._isolation.worker import OutOfTime
from gencallbacks._plan import PROBE_PAIRS
from gencallbacks._record.budget import budget_note, pairs_in_budget
from gencallbacks._record.holders import Holders
from gencallbacks._record.kept import KeptModule, ScoringPlace
from gencallbacks._store.arrays import checksum
from gencallbacks._store.files import replacing
from gencallbacks._store.records import Manifest, ModelRecord
from gencallbacks._store.store import Store
from gencallbacks._store.trained_model import WEIGHTS_FILE, store_for_model
from gencallbacks._study import fingerprint
from gencallbacks._study.copy_training import CopyTraining, check_engine
from gencallbacks._study.model_fit import ModelFit
from gencallbacks._study.options import Options
from gencallbacks._study.pictures import pictures_of, store_pictures
from gencallbacks._study.pipeline import Records, run_study, store_records
from gencallbacks._study.preflight import Planned, Prepared, plan_copies, prepare
from gencallbacks._study.publish import publish_own_model
from gencallbacks._study.replay import Replay
from gencallbacks._study.shipping import shipped_weights
from gencallbacks._train.copies import Copies, try_a_copy
from gencallbacks._train.learner import Learner
from gencallbacks._train.memory import is_out_of_room
from gencallbacks._train.settings import split_callbacks
from gencallbacks._train.weights import changed, on_disk, tensors

# However short `max_time` is, a check or a scoring gets the first. The user's training waits at most the second.
_LEAST_SECONDS, _SECONDS_BEFORE_TRAINING = 30, 300


class UserFit(ModelFit):
    """One fit whose learner is studied too.

    Attributes:
        study: The study, once it has been checked.
    """

    def __init__(self, options: Options, trainer: Trainer, module: LightningModule, notes: list[str]) -> None:
        super().__init__(options, trainer, module)
        self._notes, self._data = notes, Snapshot()
        self._copied, self._left_out = split_callbacks(trainer, module, options.copy_callbacks)
        with self._giving_up_without_room():
            factory, validate = options.model_factory, options.validate
            self._learner = Learner(trainer, module, factory, self._copied, self._data, validate=validate)
            self._identity = {"module": fingerprint.digest(module), "callbacks": fingerprint.digest(self._copied)}
        self._replay: Replay | None = None
        self._own_record: ModelRecord | None = None
        self._began, self._batches_before, self._seconds_per_batch = 0.0, 0, 0.0
        self._planned: Planned | None = None
        self._has_folder, self._trains_copies = False, trainer.is_global_zero
        self.study: Prepared | None = None

    def fit_starts(self) -> None:
        """Read the initial weights and the optimiser's settings, before a checkpoint or a schedule changes them."""
        super().fit_starts()
        if self.trainer.ckpt_path is not None and self.trainer.world_size > 1:
            self.start = self.trainer.strategy.broadcast(self.start)
        if not self.given_up:
            self._learner.start = self.start
            self._identity["optimiser"] = fingerprint.digest(fingerprint.optimiser_settings(self.trainer))
            self._replay = Replay(self.trainer, self.start) if self.options.replay else None

    def training_starts(self) -> None:
        """Check the study, and start timing the user's training."""
        if self._replay is not None:
            self._replay.watch_data(self.trainer)
        super().training_starts()
        self._join_rank_0()
        self._began, self._batches_before = time.perf_counter(), batches_done(self.trainer)

    def _join_rank_0(self) -> None:
        """Take its folder. A rank with another learner, as when a module holds its rank, then trains no copies."""
        if self.trainer.world_size == 1 or not self.ranks.all_agree(self.study is not None):
            return
        study = self.ensure_prepared()
        ours = study.spec.fingerprint
        theirs, self.folder = self.trainer.strategy.broadcast((ours, study.spec.store.path))
        if not self.ranks.all_agree(ours["data"] == theirs["data"]):
            raise SetupError("The ranks have different training sets. Seed the split, with `seed_everything`.")
        self.study = replace(study, spec=replace(study.spec, store=Store(self.folder)))
        self._trains_copies = ours == theirs

    def fit_ends(self) -> bool:
        """Keep the trained model. Returns whether there is a study to start, or a stored one to go on with."""
        if self.trained_now:
            batches = max(batches_done(self.trainer) - self._batches_before, 1)
            self._seconds_per_batch = (time.perf_counter() - self._began) / batches
        else:
            self.ensure_prepared()
            self._join_rank_0()
        wanted = self.trained_now or self.ensure_prepared().spec.store.exists()
        # Without the check, the folder is not known yet.
        if wanted and not self.options.defer and self.study is not None:
            self.save_weights()
        kept = KeptModule(self.module, self._view(), self._data, Holders.of(self.trainer))
        self.own = self._trained(kept, self._plan().outside.source)
        return wanted

    def save_weights(self) -> None:
        """Put the module's `state_dict` into the study's folder, unless it is there as it is now."""
        if self.study is None and not self._trains_copies:
            return
        self._take_folder()
        is_saved = (
            self.saved_weights is not None and self.own is not None and not changed(self.own.weights, self.module)
        )
        if self.trainer.is_global_zero and not is_saved:
            with replacing(path := self.ensure_prepared().spec.store.path / WEIGHTS_FILE) as file:
                torch.save(self.module.state_dict(), file)
            self.saved_weights = path

    def run(self) -> None:
        """Run the study. Under DDP every rank trains its share of the copies, and rank 0 does the rest."""
        if not self._trains_copies:
            return
        spec, trainer = self.ensure_prepared().spec, self.trainer
        notes = [*self._notes, *spec.notes]
        spec = replace(spec, notes=notes, epochs=int(trainer.current_epoch), stop_after=self._stopped_from_outside())
        spec = replace(spec, budget_pairs=self._pairs_in_budget(spec.manifest()))
        self._free_the_device()
        if trainer.is_global_zero:
            run_study(spec, self._train_and_record, trainer.loggers, trainer.global_step)
        else:
            spec.store.create(spec.manifest(), spec.fingerprint)
            store_records(spec.store, self._train_and_record())

    def ensure_prepared(self, most_seconds: float = math.inf) -> Prepared:
        """The study. The first call checks it, by trying a copy, and may raise `SetupError`."""
        if self.study is None:
            deadline = min(self._deadline(), time.monotonic() + most_seconds)
            self._free_the_device()
            study = prepare(self.options, self._plan(), self._identity, self._settings, self._left_out, deadline)
            with self._lightning_engine(study, study.spec.manifest()) as lightning:
                lightning.local.deadline = deadline
                check_engine(self.options, lightning)
            self.study, self.folder = study, study.spec.store.path
        return self.study

    def worker(self, *shared: object) -> Isolation:
        """A place that has the user's data, for a study that has been checked. See `Isolation` for `shared`."""
        return Isolation(self._data, self._device, *shared)

    def _plan(self) -> Planned:
        """The plan and the data, which the first call reads."""
        if self._planned is None:
            self._planned = plan_copies(self.options, self._learner, self._data)
        return self._planned

    def _deadline(self) -> float:
        """When to give up on a worker that begins to check or to score now."""
        return time.monotonic() + max(2 * (self.options.max_time or math.inf), _LEAST_SECONDS)

    def _take_folder(self) -> None:
        """Settle the folder, now that the trained model is known. Under DDP all ranks have the same parameters."""
        study = self.ensure_prepared()
        if not self._has_folder:
            live = tensors(self.module)
            model = checksum(on_disk({name: live[name] for name in live if isinstance(live[name], nn.Parameter)}))[:8]
            store = store_for_model(study.spec.store, model, may_move=self.options.out is None)
            self.study = replace(study, spec=replace(study.spec, store=store))
            self.folder, self._has_folder = store.path, True

    def _pairs_in_budget(self, manifest: Manifest) -> int | None:
        """The fewer pairs that a short training affords, unless the user has chosen `probe_pairs`."""
        study, data = self.ensure_prepared(), self.ensure_prepared().copies.data
        if self.options.probe_pairs != PROBE_PAIRS:
            return None
        trained = batches_done(self.trainer) * data.ratio * data.spec.batch_size
        rows = len(study.found.recorder.pool) / (2 * manifest.n)
        return pairs_in_budget(manifest, trained / rows, study.found.operations * rows)

    def _check(self) -> None:
        self._plan()
        try:
            self.ensure_prepared(_SECONDS_BEFORE_TRAINING)
        except Exception as error:
            if not (isinstance(error, OutOfTime) or is_out_of_room(error)):
                raise
            log.warning("A copy cannot be tried beside the user's fit, so that waits until it ends.", exc_info=True)

    def _train_and_record(self) -> Records:
        """Yield the records of the missing copies. Rank 0 also stores the user's own losses, notes and pictures."""
        study, batches, began = self.ensure_prepared(), batches_done(self.trainer), time.perf_counter()
        store, leader = study.spec.store, self.trainer.is_global_zero
        with self._lightning_engine(study, store.manifest) as lightning:
            local = lightning.local
            local.deadline = self._deadline()
            if leader and self._own_record is None:
                self._own_record = self._score_own_model(lightning)
            training = CopyTraining(study, lightning, batches, self._seconds_per_batch, began)
            if self._own_record is not None:
                store.write_model(self._own_record)
                if training.is_needed():
                    publish_own_model(store)
                local.deadline = self._deadline()
                self._add_notes(study, lightning)
            yield from training.records()
            if leader and store.read_pool() is not None:
                local.deadline = self._deadline()
                store_pictures(store, partial(local.call, pictures_of, study.found.recorder.pool))

    @contextmanager
    def _lightning_engine(self, study: Prepared, manifest: Manifest) -> Iterator[Engine]:
        """The engine of plain Lightning fits, whose worker on the user's device every other engine uses too."""
        recorder = study.found.recorder
        runner = JobRunner(study.copies, recorder, manifest)
        with self.worker(runner, study.copies, recorder, recorder.pool) as local:
            yield Engine(runner, local)

    def _stopped_from_outside(self) -> int | None:
        """The batches after which a timer or callback ended the fit, if copies would not end by the same rule."""
        stoppers = [callback for callback in callbacks_of(self.trainer) if is_a(callback, "callbacks.EarlyStopping")]
        stopped = self.trainer.should_stop and not any(stopper.stopped_epoch for stopper in stoppers)
        return batches_done(self.trainer) if stopped else None

    def _add_notes(self, study: Prepared, lightning: Engine) -> None:
        """Tell the report if witnesses are cut or copies stopped early, and what the replay shows."""
        store = study.spec.store
        if store.manifest.budget_pairs is not None:
            store.add_note(budget_note(store.manifest))
        if (batches := store.manifest.stop_after) is not None:
            store.add_note(f"The fit that began this study was stopped after {batches} batches, and so are copies.")
        if self._replay is not None:
            assert self.own is not None
            arguments = study.copies, self.own.weights, self._stopped_from_outside()
            matches, verdict = lightning.local.call(self._replay.check, *arguments)
            store.update_request(replay=matches)
            store.add_note(verdict)
            if matches is False:
                warn(verdict)

    def _score_own_model(self, lightning: Engine) -> ModelRecord:
        assert self.own is not None
        own, runner = self.own, lightning.runner
        own.shipped = shipped_weights(self.trainer, self.module, own.weights)
        stand_in = None if self.options.model_factory is None else partial(_trained_for_a_step, runner.copies)
        place = ScoringPlace(lightning.local, [self.module, *self._data.objects])
        return place.call(own.record, runner.recorder, runner.manifest, runner.copies.data.spec, stand_in)


def _trained_for_a_step(copies: Copies) -> LightningModule:
    """A module from `model_factory` that has all layers which a fit builds, and so can take the user's weights."""
    return try_a_copy(copies).fit.module
