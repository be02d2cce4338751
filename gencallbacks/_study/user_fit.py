"""One fit of the user's, from `setup` to the report."""

import io
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from gencallbacks._compat.namespaces import is_a
from gencallbacks._engines.engine import Engine
from gencallbacks._engines.jobs import JobRunner
from gencallbacks._errors import SetupError, log, warn
from gencallbacks._isolation.isolate import Isolation
from gencallbacks._record.eval_module import evaluating
from gencallbacks._record.model_gap import Heldout, record_model, some_of
from gencallbacks._store.files import write_atomically
from gencallbacks._store.records import Manifest, ModelRecord, Request
from gencallbacks._store.store import Store
from gencallbacks._study import fingerprint
from gencallbacks._study.copy_training import CopyTraining, FitCost, check_engine
from gencallbacks._study.error_log import ErrorLog
from gencallbacks._study.interrupts import Interrupts
from gencallbacks._study.options import Options
from gencallbacks._study.pictures import pictures_of, store_pictures
from gencallbacks._study.preflight import Prepared, manifest_for, prepare, request_for
from gencallbacks._study.publish import publish
from gencallbacks._study.readable import learner_settings, plan_settings
from gencallbacks._study.replay import Replay
from gencallbacks._train.attributes import DataAttributes
from gencallbacks._train.copies import try_a_copy
from gencallbacks._train.copying import copy_module, remove_wandb_hooks
from gencallbacks._train.learner import Learner
from gencallbacks._train.randomness import Randomness
from gencallbacks._train.settings import check_strategy
from gencallbacks._train.stubs import do_nothing
from gencallbacks._train.weights import State, changed, load_state, state_of, untouched

WEIGHTS_FILE = "trained_model.pt"


class UserFit:
    """Each method belongs to one hook of the fit, in this order; `run` may come at any time after the last."""

    def __init__(self, options: Options, trainer: Any, module: Any) -> None:
        check_strategy(trainer)
        self.options, self.trainer, self.module = options, trainer, module
        with Randomness().preserved():
            self._learner = Learner(trainer, module, options.model_factory, options.copy_callbacks)
        self._learner.start = state_of(module)
        self._identity = {"module": fingerprint.digest(self._learner.template)}
        self._replay: Replay | None = None
        self._settings: dict[str, Any] = {}
        self._trained: Any = None
        self._final: State | None = None
        self._seconds_per_batch = 0.0
        self._began: tuple[float, int] | None = None
        self.study: Prepared | None = None
        self.notes: list[str] = []
        self.interrupts, self.errors, self.pending = Interrupts(), ErrorLog(), ExitStack()
        self.saved_weights: Path | None = None

    @property
    def ended(self) -> bool:
        return self._final is not None

    @property
    def trained_now(self) -> bool:
        """False for a fit that resumed from the checkpoint of a finished one."""
        return self._began is not None

    @property
    def has_work(self) -> bool:
        """Whether there is a study to start or to go on with."""
        return self.study is not None and (self.trained_now or self.study.store.exists())

    def fit_starts(self) -> None:
        if self.trainer.ckpt_path is None:
            # The module's own `setup` has run now, and DDP has given every rank the same weights.
            self._learner.start = state_of(self.module)
        elif self.trainer.world_size > 1:
            self._learner.start = self.trainer.strategy.broadcast(self._learner.start)
        self._identity["optimiser"] = fingerprint.digest(fingerprint.optimiser_settings(self.trainer))
        self._settings = learner_settings(self.trainer, self.module)
        self._identity["module"] = fingerprint.with_settings(self._identity["module"], self.module, self._settings)
        self._replay = Replay(self._learner) if self.options.replay else None
        self.interrupts = Interrupts.of(self.trainer)

    def training_starts(self) -> None:
        if self._replay is not None:
            self._replay.watch_data()
        self._prepare()
        self._began = time.perf_counter(), self.trainer.fit_loop.total_batch_idx

    def fit_ends(self) -> None:
        if self._began is not None:
            batches = max(self.trainer.fit_loop.total_batch_idx - self._began[1], 1)
            self._seconds_per_batch = (time.perf_counter() - self._began[0]) / batches
        if self.study is None:
            self._prepare()
        try:
            self._trained = remove_wandb_hooks(copy_module(self.module)[0])
        except Exception:
            log.debug("The trained module cannot be copied, so a new one gets its weights.", exc_info=True)
        self._final = state_of(self.module)

    def save_weights(self) -> None:
        """Put the module's `state_dict` into the study's folder, unless it is there as it is now."""
        assert self.study is not None
        assert self._final is not None
        if self.trainer.is_global_zero and (self.saved_weights is None or changed(self._final, self.module)):
            torch.save(self.module.state_dict(), file := io.BytesIO())
            write_atomically(self.study.store.path / WEIGHTS_FILE, file.getvalue())
            self.saved_weights = self.study.store.path / WEIGHTS_FILE

    def run(self) -> None:
        study = self.study or self._prepare()
        store, plan, leader = study.store, study.copies.plan, self.trainer.is_global_zero
        epochs, batches = int(self.trainer.current_epoch), self.trainer.fit_loop.total_batch_idx + 1
        manifest = manifest_for(self.options.design, plan, study.fingerprint, epochs, self._stopped_from_outside())
        store.create(manifest, study.fingerprint)
        with self._isolated(study, store.manifest) as (jobs, local):
            training = CopyTraining(
                self.options, study, jobs, local, FitCost(batches, self._seconds_per_batch * batches)
            )
            earlier, note = _engine_so_far(store)
            if leader:
                store.write_request(replace(self._request(study, local), engine=earlier, engine_note=note))
                store.write_model(local.call(self._score_own_model))

            def remember(engine: Engine) -> None:
                if engine.name != earlier:
                    store.write_request(replace(store.read_request(), engine=engine.name, engine_note=engine.note))

            with closing(training.records(earlier, remember if leader else do_nothing)) as records:  # type: ignore[type-var]
                for job, record in records:
                    store.write(job, record)
            if not leader:
                return
            request = store.read_request()
            store.write_request(replace(request, notes=list(dict.fromkeys([*request.notes, *training.notes]))))
            store_pictures(store, partial(local.call, pictures_of, study.pool))
        publish(store, self.trainer.loggers, self.trainer.global_step)

    def _prepare(self) -> Prepared:
        self.study = study = prepare(self.options, self._learner, self._identity, self._preserving_user_state)
        manifest = manifest_for(self.options.design, study.copies.plan, study.fingerprint, 1000)
        with self._isolated(study, manifest) as (jobs, local):
            check_engine(self.options, jobs, local)
        if self.trainer.world_size > 1:
            leaders = self.trainer.strategy.broadcast(self.study.fingerprint["data"])
            if not self.trainer.strategy.reduce_boolean_decision(leaders == self.study.fingerprint["data"]):
                raise SetupError("The ranks have different training sets. Seed the split, with `seed_everything`.")
        return self.study

    @contextmanager
    def _isolated(self, study: Prepared, manifest: Manifest) -> Iterator[tuple[JobRunner, Isolation]]:
        patterns = self.options.layers
        jobs = JobRunner(
            copies=study.copies, scorer=study.scorer, pool=study.pool, patterns=patterns, manifest=manifest
        )
        shared = (self, jobs, study.pool)
        with Isolation(*shared, around=self._preserving_user_state, fork=study.fork) as local:
            yield jobs, local

    @contextmanager
    def _preserving_user_state(self) -> Iterator[None]:
        """Start from the data's initial attributes, and afterwards put back the user's, with their random state."""
        trainer, options = self.trainer, self.options
        owners = (trainer.train_dataloader, trainer.val_dataloaders, options.unaugmented_dataset, options.test_loader)
        data_attributes = DataAttributes(*owners, trainer.datamodule)
        try:
            with (
                Randomness(*owners, trainer.datamodule, self.module, options.loss_fn).preserved(),
                untouched(self.module),
            ):
                self._learner.data_attributes.restore()
                yield
        finally:
            data_attributes.restore()

    def _stopped_from_outside(self) -> int | None:
        """The batches after which a timer or callback ended the fit, if copies would not end by the same rule."""
        stoppers = [callback for callback in self.trainer.callbacks if is_a(callback, "callbacks.EarlyStopping")]
        if self.trainer.should_stop and not any(stopper.stopped_epoch for stopper in stoppers):
            return int(self.trainer.fit_loop.total_batch_idx) + 1
        return None

    def _request(self, study: Prepared, local: Isolation) -> Request:
        options, notes, replayed = self.options, [*self.notes, *study.notes], None
        if (stop_after := study.store.manifest.stop_after) is not None:
            notes.append(f"The fit that began this study was stopped after {stop_after} batches, and so are copies.")
        if self._replay is not None:
            replayed, verdict = local.call(self._check_replay)
            notes.append(verdict)
            if replayed is False:
                warn(verdict)
        settings = {**self._settings, **plan_settings(study.copies.plan, study.copies.data.spec.batch_size)}
        request = request_for(study.copies.plan, study.scorer, options.loss_range, options.eta, notes, settings)
        return replace(request, replay=replayed, vc_dimension=options.vc_dimension)

    def _check_replay(self) -> tuple[bool | None, str]:
        assert self._replay is not None
        return self._replay.check(self._final or {}, self._stopped_from_outside())

    def _score_own_model(self) -> ModelRecord:
        study = self.study
        assert study is not None
        if (module := self._trained) is None:
            module = try_a_copy(study.copies)[0].module
            load_state(module, self._final or {})
        with evaluating(module, self.trainer) as model:
            heldout = Heldout(self.trainer, self.options.test_loader)
            return record_model(model, study.scorer, some_of(study.examples, None), heldout)


def _engine_so_far(store: Store) -> tuple[str, str]:
    try:
        request = store.read_request()
    except SetupError:
        return "", ""
    return request.engine, request.engine_note
