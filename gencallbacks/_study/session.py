"""One fit of the user's, from `setup` to the report."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from gencallbacks._errors import Refusal, warn
from gencallbacks._record.model_gap import Heldout, record_model, some_of
from gencallbacks._record.sandbox import sandboxed
from gencallbacks._store.records import Request
from gencallbacks._store.store import Store
from gencallbacks._study import fingerprint
from gencallbacks._study.options import Options
from gencallbacks._study.pictures import store_pictures
from gencallbacks._study.preflight import Prepared, manifest_for, prepare, request_for
from gencallbacks._study.publish import publish
from gencallbacks._study.replay import Replay
from gencallbacks._study.settings import learner_settings, plan_settings
from gencallbacks._study.training import Cost, Training, check_engine
from gencallbacks._train.copying import copy_module
from gencallbacks._train.learner import Learner
from gencallbacks._train.namespaces import is_a
from gencallbacks._train.randomness import Randomness
from gencallbacks._train.settings import check_strategy
from gencallbacks._train.shared import Dials
from gencallbacks._train.shield import do_nothing
from gencallbacks._train.weights import load_state, state_of, untouched


class Session:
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
        self._seconds_per_batch = 0.0
        self._began: tuple[float, int] | None = None
        self.study: Prepared | None = None
        self.notes: list[str] = []

    @property
    def ended(self) -> bool:
        return self._trained is not None

    @property
    def trained_now(self) -> bool:
        """False for a fit that resumed from the checkpoint of a finished one."""
        return self._began is not None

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

    def training_starts(self) -> None:
        if self._replay is not None:
            self._replay.watch_data()
        self._prepare()
        self._began = time.perf_counter(), self.trainer.fit_loop.total_batch_idx

    def fit_ends(self) -> None:
        if self._began is not None:
            batches = max(self.trainer.fit_loop.total_batch_idx - self._began[1], 1)
            self._seconds_per_batch = (time.perf_counter() - self._began[0]) / batches
        study = self.study or self._prepare()
        try:
            self._trained = copy_module(self.module)[0]
        except Exception:
            load_state(study.spare, state_of(self.module))
            self._trained = study.spare

    def run(self) -> None:
        study = self.study or self._prepare()
        store, plan, leader = study.store, study.copies.plan, self.trainer.is_global_zero
        with self._harmless():
            self._learner.dials.restore()
            epochs = int(self.trainer.current_epoch)
            store.create(
                manifest_for(self.options.design, plan, study.fingerprint, epochs, self._stopped_from_outside()),
                study.fingerprint,
            )
            batches = self.trainer.fit_loop.total_batch_idx + 1
            training = Training(self.options, study, self.trainer, Cost(batches, self._seconds_per_batch * batches))
            engine, note = _engine_so_far(store)
            if not leader:
                training.run(engine, do_nothing)
                return
            store.write_request(replace(self._request(study), engine=engine, engine_note=note))
            self._record_own_model(study)

            def remember(name: str, why: str) -> None:
                if name != engine:
                    store.write_request(replace(store.read_request(), engine=name, engine_note=why))

            limit_note = training.run(engine, remember)
            request = store.read_request()
            store.write_request(replace(request, notes=list(dict.fromkeys([*request.notes, *limit_note]))))
            store_pictures(store, study.pool)
            publish(store, self.trainer.loggers, self.trainer.global_step)

    def _prepare(self) -> Prepared:
        with self._harmless():
            self.study = study = prepare(self.options, self._learner, self.module, self._identity)
            manifest = manifest_for(self.options.design, study.copies.plan, study.fingerprint, 1000)
            check_engine(self.options, study, manifest, self.trainer)
        if self.trainer.world_size > 1:
            leaders = self.trainer.strategy.broadcast(self.study.fingerprint["data"])
            if not self.trainer.strategy.reduce_boolean_decision(leaders == self.study.fingerprint["data"]):
                raise Refusal("The ranks have different training sets. Seed the split, with `seed_everything`.")
        return self.study

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        trainer, options = self.trainer, self.options
        owners = (trainer.train_dataloader, trainer.val_dataloaders, options.unaugmented_dataset, options.test_loader)
        dials = Dials(*owners, trainer.datamodule)
        try:
            with (
                Randomness(*owners, trainer.datamodule, self.module, options.loss_fn).preserved(),
                untouched(self.module),
            ):
                yield
        finally:
            dials.restore()

    def _stopped_from_outside(self) -> int | None:
        """The batches after which a timer or callback ended the fit, if copies would not end by the same rule."""
        stoppers = [callback for callback in self.trainer.callbacks if is_a(callback, "callbacks.EarlyStopping")]
        if self.trainer.should_stop and not any(stopper.stopped_epoch for stopper in stoppers):
            return int(self.trainer.fit_loop.total_batch_idx) + 1
        return None

    def _request(self, study: Prepared) -> Request:
        options, notes, replayed = self.options, [*self.notes, *study.notes], None
        if (stop_after := study.store.manifest.stop_after) is not None:
            notes.append(f"The fit that began this study was stopped after {stop_after} batches, and so are copies.")
        if self._replay is not None:
            replayed, verdict = self._replay.check(state_of(self._trained), self._stopped_from_outside())
            notes.append(verdict)
            if replayed is False:
                warn(verdict)
        settings = {**self._settings, **plan_settings(study.copies.plan, study.copies.data.recipe.batch_size)}
        request = request_for(study.copies.plan, study.scorer, options.loss_range, options.eta, notes, settings)
        return replace(request, replay=replayed, vc_dimension=options.vc_dimension)

    def _record_own_model(self, study: Prepared) -> None:
        heldout = Heldout(self.trainer, self.options.test_loader)
        with sandboxed(self._trained, self.trainer) as sandbox:
            study.store.write_model(record_model(sandbox, study.scorer, some_of(study.examples, None), heldout))


def _engine_so_far(store: Store) -> tuple[str, str]:
    try:
        request = store.read_request()
    except Refusal:
        return "", ""
    return request.engine, request.engine_note
