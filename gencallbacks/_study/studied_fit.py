"""Follows the user's own fit from `setup` to its end, and then reports on its model and studies its learner."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial

import torch
from pytorch_lightning import LightningModule, Trainer
from torch import nn

from gencallbacks._compat.namespaces import is_a
from gencallbacks._compat.private import batches_done, validates_by_time
from gencallbacks._course import Course
from gencallbacks._engines.backends import BARE_BACKENDS
from gencallbacks._engines.engine import Engine
from gencallbacks._engines.jobs import JobRunner
from gencallbacks._engines.workers import usable_cores
from gencallbacks._errors import SetupError, log
from gencallbacks._examples.descriptions import descriptions_of
from gencallbacks._measure.budget import Budget, budget_note, budget_of
from gencallbacks._plan import PROBE_PAIRS
from gencallbacks._scoring.averagers import WeightAveragers
from gencallbacks._scoring.kept_module import KeptModule, ScoringPlace
from gencallbacks._state.memory import is_out_of_room
from gencallbacks._state.weights import changed, on_disk, tensors
from gencallbacks._store.arrays import checksum
from gencallbacks._store.files import replacing
from gencallbacks._store.records import Manifest, ModelRecord
from gencallbacks._store.store import WEIGHTS_FILE, Store
from gencallbacks._store.trained_model import add_owner, store_for_model
from gencallbacks._study import fingerprint
from gencallbacks._study.checkpoint_selection import ran_out_of_time, selected_weights, stopped_early
from gencallbacks._study.copy_training import CopyTraining, check_engine
from gencallbacks._study.course_check import check_course, report_replay
from gencallbacks._study.matching import first_rates, why_as_many_steps
from gencallbacks._study.observer import FitObserver
from gencallbacks._study.options import Options
from gencallbacks._study.pictures import store_pictures
from gencallbacks._study.pipeline import report_before_the_runs, report_on_stored, run_study
from gencallbacks._study.preflight import CapturedFit, PreparedStudy, capture_fit, prepare, with_last_loaders
from gencallbacks._study.replay import ReplayResult
from gencallbacks._study.spec import StudySpec
from gencallbacks._study.watched_fit import WatchedFit
from gencallbacks._train.copies import Copies, try_a_copy
from gencallbacks._train.hooks import callbacks_for_copies, runs_users_code
from gencallbacks._train.learner import Learner
from gencallbacks._trunk.frozen import FrozenTrunk
from gencallbacks._workers.isolation import Isolation, Snapshot
from gencallbacks._workers.worker import OutOfTime, stop_spare_workers

# However short `max_time` is, a check or a scoring gets the first. The user's training waits at most the second.
_LEAST_SECONDS, _SECONDS_BEFORE_TRAINING = 30, 300
_RESUMED = "Your fit resumed from a checkpoint. Copies start from the weights that the module had before that."


class StudiedFit(WatchedFit):
    """One fit whose learner is studied too.

    Attributes:
        study: The study, once it has been checked.
    """

    def __init__(self, options: Options, trainer: Trainer, module: LightningModule, notes: list[str]) -> None:
        super().__init__(options, trainer, module)
        self._notes, self._data = notes, Snapshot()
        self._copied = callbacks_for_copies(trainer, module, options.copy_callbacks)
        with self._giving_up_without_room():
            factory, validate = options.model_factory, options.validate
            self._learner = Learner(trainer, module, factory, self._copied, self._data, validate=validate)
            self._identity = {
                "module": fingerprint.digest(module),
                "callbacks": fingerprint.digest(self._copied),
                "training": fingerprint.digest(trainer.precision_plugin, options.loader_factory),
                "measurement": fingerprint.digest(options.loss_fn, options.layers),
                **fingerprint.of_measure(options.measure),
            }
        self._observer = FitObserver(trainer, module, options.replay)
        self._own_record: ModelRecord | None = None
        self._captured: CapturedFit | None = None
        self._has_folder, self._trains_copies, self._is_under_way = False, trainer.is_global_zero, False
        self.study: PreparedStudy | None = None

    def fit_starts(self) -> None:
        """Read the initial weights and the optimiser's settings, before a checkpoint or a schedule changes them."""
        super().fit_starts()
        if self._has_checkpoint and self.trainer.world_size > 1:
            self.start = self.trainer.strategy.broadcast(self.start)
        if not self.given_up:
            self._learner.start = self.start
            self._identity["optimiser"] = fingerprint.digest(fingerprint.optimiser_settings(self.trainer))
        self._observer.fit_starts(self.start, self._resumed)

    def training_starts(self) -> None:
        """Check the study, and start timing the user's training."""
        self._observer.training_starts()
        super().training_starts()
        self._join_rank_0()
        self._observer.start_the_clock()

    def batch_starts(self, batch: object, index: int) -> None:
        super().batch_starts(batch, index)
        self._observer.batch_starts()

    def batch_ends(self, outputs: object) -> None:
        self._observer.batch_ends(outputs)

    def epoch_ends(self) -> None:
        self._observer.epoch_ends(bool(self.options.checkpoints) and self.trainer.is_global_zero and not self.given_up)

    def validation_starts(self) -> None:
        super().validation_starts()
        self._observer.validation_starts()

    def validation_ends(self) -> None:
        self._observer.validation_ends()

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
        self._watch.training_goes_on()
        self._learner.validation_acts = self._watch.acted
        self._observer.fit_ends()
        self._captured = with_last_loaders(self._capture(), self.options)
        if not self.trained_now:
            self.ensure_prepared()
            self._join_rank_0()
        wanted = self.trained_now or self.ensure_prepared().spec.store.exists()
        # Without the check, the folder is not known yet.
        if wanted and not self.options.defer and self.study is not None:
            self.save_weights()
        kept = KeptModule(self.module, self._view(), self._data, WeightAveragers.of(self.trainer))
        self.own = self._trained(kept, self._capture().heldout)
        self.own.midway = self._observer.midway()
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
            path = self.ensure_prepared().spec.store.path / WEIGHTS_FILE
            with replacing(path) as file:
                torch.save(self.module.state_dict(), file)
            self.saved_weights = path
            add_owner(Store(path.parent), self._digest_of_weights())

    def run(self) -> None:
        """Run the study. Under DDP every rank trains its share of the copies, and rank 0 does the rest."""
        if not self._trains_copies:
            return
        began = time.perf_counter()
        spec, trainer = self.ensure_prepared().spec, self.trainer
        notes = [*self._notes, *spec.notes, *([_RESUMED] if self._has_checkpoint else [])]
        spec = replace(spec, notes=notes, epochs=int(trainer.current_epoch), stop_after=self._stopped_from_outside())
        self._free_the_device()
        self._drop_a_trunk_that_moved()
        spec = self._with_steps(replace(spec, course=self._observer.course, validate_every=self._validated_every()))
        spec = replace(spec, budget=self._budget(spec.manifest()))
        if trainer.is_global_zero:
            run_study(spec, partial(self._train, began), trainer.loggers, trainer.global_step)
        else:
            spec.store.create(spec.manifest(), spec.fingerprint)
            self._train(began)

    def report_so_far(self) -> None:
        """Report on the runs that are stored, if the study was cut short between the user's model and its end."""
        if self.study is None or not self._is_under_way:
            return
        try:
            with self.worker() as local:
                local.deadline = time.monotonic() + _LEAST_SECONDS
                self._store_pictures(local)
        except Exception:
            log.warning("The examples could not be described.", exc_info=True)
        finally:
            stop_spare_workers()
        report_on_stored(self.study.spec.store, self.options, self.trainer.loggers, self.trainer.global_step)

    def ensure_prepared(self, most_seconds: float = math.inf) -> PreparedStudy:
        """The study. The first call checks it, by trying a copy, and may raise `SetupError`."""
        if self.study is None:
            deadline = min(self._deadline(), time.monotonic() + most_seconds)
            self._free_the_device()
            study = prepare(self.options, self._capture(), self._identity, self._settings, deadline)
            with self._lightning_engine(study, study.spec.manifest()) as lightning:
                lightning.local.deadline = deadline
                check_engine(self.options, lightning)
            self.study, self.folder = study, study.spec.store.path
        return self.study

    def worker(self, *shared: object) -> Isolation:
        """A place that has the user's data, for a study that has been checked. See `Isolation` for `shared`."""
        return Isolation(self._data, self._device, *shared)

    def foreseen_course(self, steps: int | None) -> Course | None:
        """The course that the fit is about to take in at most so many steps. None if it cannot be replayed."""
        replay = self._observer.replay
        if replay is None:
            return None
        self._observer.training_starts()
        with self.worker() as local:
            return local.call(replay.run, self._learner, {}, steps, False).course

    def _capture(self) -> CapturedFit:
        """The learner and its data, which the first call reads."""
        if self._captured is None:
            self._captured = capture_fit(self.options, self._learner, self._data)
        return self._captured

    def _deadline(self) -> float:
        """When to give up on a worker that begins to check or to score now."""
        return time.monotonic() + max(2 * (self.options.max_time or math.inf), _LEAST_SECONDS)

    def _take_folder(self) -> None:
        """Settle the folder, now that the trained model is known. Under DDP all ranks have the same parameters."""
        study = self.ensure_prepared()
        if not self._has_folder:
            store = store_for_model(
                study.spec.store, self._digest_of_weights(), self._observer.course, self.options.out is None
            )
            self.study = replace(study, spec=replace(study.spec, store=store))
            self.folder, self._has_folder = store.path, True

    def _digest_of_weights(self) -> str:
        live = tensors(self.module)
        return checksum(on_disk({name: live[name] for name in live if isinstance(live[name], nn.Parameter)}))[:8]

    def _validated_every(self) -> int | None:
        """The batches from one validation by time to the next, so that copies do not depend on the machine's speed."""
        if not validates_by_time(self.trainer):
            return None
        return self._watch.validations and max(self._observer.batches_seen // self._watch.validations, 1)

    def _with_steps(self, spec: StudySpec) -> StudySpec:
        """Settle how many steps copies take, and when they validate. A stored study stays as it began."""
        study, stored = self.ensure_prepared(), spec.store.manifest if spec.store.exists() else None
        every = spec.validate_every if stored is None else stored.validate_every
        if every is not None:
            self._learner.settings = self._learner.settings.validating_every(every)
        why, equal_steps = "", self.options.match == "steps"
        if self.options.match == "auto" and study.copies.data.ratio < 1 and (stored is None or stored.equal_steps):
            steps = batches_done(self.trainer)
            why = why_as_many_steps(self._observer.steps, steps, not self._resumed, self._first_rates)
        equal_steps = equal_steps or bool(why) if stored is None else stored.equal_steps
        self.study = replace(
            study, copies=replace(study.copies, data=replace(study.copies.data, equal_steps=equal_steps))
        )
        notes = [f"Copies take as many steps as your fit, and so see each example more often: {why}."] if why else []
        return replace(spec, equal_steps=equal_steps, notes=[*spec.notes, *notes])

    def _drop_a_trunk_that_moved(self) -> None:
        """Its first step showed it frozen, but the whole fit shows whether it stays so."""
        study, start = self.ensure_prepared(), self._learner.start
        if changed({name: start[name] for name in study.copies.trunk.names}, self.module):
            self.study = replace(study, copies=replace(study.copies, trunk=FrozenTrunk()))

    def _first_rates(self) -> list[float]:
        with self.worker() as local:
            local.deadline = self._deadline()
            return local.call(first_rates, self.ensure_prepared().copies)

    def _budget(self, manifest: Manifest) -> Budget:
        """What the runs' training pays for, unless the user has chosen `probe_pairs`."""
        study, data = self.ensure_prepared(), self.ensure_prepared().copies.data
        if self.options.probe_pairs != PROBE_PAIRS:
            return Budget()
        trained = batches_done(self.trainer) * data.ratio * data.spec.batch_size
        rows = len(study.found.recorder.pool) / (2 * manifest.n)
        return budget_of(manifest, trained / rows, study.found.operations * rows, self._device)

    def _warm_workers(self) -> int:
        """The training waits for the first. A second that loads meanwhile, on another core, costs no time."""
        may_share = self.options.engine in ("auto", "workers") and self.trainer.world_size == 1
        return min(self.options.workers or usable_cores(), 2) if may_share else 1

    def _check(self) -> None:
        self._capture()
        if self._learner.settings.reload_dataloaders_every_n_epochs:
            # The pool is drawn from the data of the last epoch.
            return
        try:
            self.ensure_prepared(_SECONDS_BEFORE_TRAINING)
        except Exception as error:
            if not (isinstance(error, OutOfTime) or is_out_of_room(error)):
                raise
            log.warning("A copy cannot be tried beside the user's fit, so that waits until it ends.", exc_info=True)

    def _train(self, began: float) -> None:
        """Train and store the missing copies. Rank 0 also stores the user's own losses, notes and pictures."""
        study = self.ensure_prepared()
        store, leader = study.spec.store, self.trainer.is_global_zero
        with ExitStack() as at_the_end, self._lightning_engine(study, store.manifest) as lightning:
            at_the_end.callback(stop_spare_workers)
            local, training = lightning.local, CopyTraining(study, lightning, self._observer.pace, began)
            training.start_workers()
            local.deadline = self._deadline()
            if leader and self._own_record is None:
                self._own_record = self._score_own_model(lightning)
            if self._own_record is not None:
                store.write_model(self._own_record)
                self._is_under_way = True
                if training.missing():
                    report_before_the_runs(store, self.options)
                self._add_notes(study.spec.store)
            training.train()
            if leader:
                local.deadline = self._deadline()
                self._check_the_copies(study, lightning)
                local.deadline = self._deadline()
                self._store_pictures(local)
            self._is_under_way = False

    def _store_pictures(self, local: Isolation) -> None:
        study = self.ensure_prepared()
        fetch = partial(local.call, descriptions_of, study.found.recorder.pool, self.options.describe)
        store_pictures(study.spec.store, fetch if study.found.has_descriptions else None)

    @contextmanager
    def _lightning_engine(self, study: PreparedStudy, manifest: Manifest) -> Iterator[Engine]:
        """The engine of plain Lightning fits, whose worker on the user's device every other engine uses too."""
        recorder = study.found.recorder
        runner = JobRunner(study.copies, recorder, manifest)
        with self.worker(runner, study.copies, recorder, recorder.pool) as local:
            yield Engine(runner, local)

    def _stopped_from_outside(self) -> int | None:
        """The batches after which the fit was stopped, if that was by nothing that would stop a copy too."""
        trainer = self.trainer
        has_own_code = runs_users_code(self.module, self._learner.datamodule, self._copied)
        is_theirs_too = stopped_early(trainer) or (has_own_code and not self._learner.left_out)
        stopped = trainer.should_stop and (ran_out_of_time(trainer) or not is_theirs_too)
        return batches_done(trainer) if stopped else None

    def _add_notes(self, store: Store) -> None:
        """Tell the report if witnesses are cut, or copies stopped early."""
        if store.manifest.budget_pairs is not None:
            store.add_note(budget_note(store.manifest))
        batches = store.manifest.stop_after
        if batches is not None:
            store.add_note(f"The fit that began this study was stopped after {batches} batches, and so are copies.")

    def _check_the_copies(self, study: PreparedStudy, lightning: Engine) -> None:
        """Compare their course with the user's. A replay settles a doubt, and is also made if the user asks for one."""
        assert self.own is not None
        store, learner, replay, final = study.spec.store, self._learner, self._observer.replay, self.own.weights
        is_bare = store.read_request().engine.endswith(tuple(kind.name for kind in BARE_BACKENDS))

        @cache
        def replayed(steps: int | None) -> ReplayResult:
            assert replay is not None
            return lightning.local.call(replay.run, learner, final, steps or self._stopped_from_outside(), is_bare)

        try:
            check_course(store, None if replay is None else replayed, self._depending_on_data(store.manifest))
            if self.options.replay:
                report_replay(store, None if replay is None else replayed(None))
        except OutOfTime:
            log.warning("The replay did not end in time.", exc_info=True)

    def _depending_on_data(self, manifest: Manifest) -> set[str]:
        """The parts of the course in which the fit has reacted to its data, or that the user lets differ."""
        if manifest.equal_steps or self.options.match == "epochs":
            return {"epochs", "rates", "weights"}
        finds_rate = any(is_a(each, "callbacks.LearningRateFinder") for each in self._copied)
        reacts = {"epochs": self.trainer.should_stop, "rates": self._learner.has_plateau or finds_rate}
        return {kind for kind, does in reacts.items() if does} | self._watch.changed

    def _score_own_model(self, lightning: Engine) -> ModelRecord:
        assert self.own is not None
        own, runner = self.own, lightning.runner
        own.shipped = selected_weights(self.trainer, self.module, own.weights)
        stand_in = None if self.options.model_factory is None else partial(_trained_for_a_step, runner.copies)
        place = ScoringPlace(lightning.local, [self.module, *self._data.objects])
        return place.call(own.record, runner, stand_in)


def _trained_for_a_step(copies: Copies) -> LightningModule:
    """A module from `model_factory` that has all layers which a fit builds, and so can take the user's weights."""
    return try_a_copy(copies).fit.module
