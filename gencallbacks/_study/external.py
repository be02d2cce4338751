"""Records the runs of a `Study`, which the user launches. Each is measured in its own module, or in a copy of that."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from torch.nn.parameter import is_lazy

from gencallbacks._errors import SetupError, checked_eta, log, warn
from gencallbacks._isolation.isolate import Isolation
from gencallbacks._plan import FIRST_RUN, Job, Plan
from gencallbacks._record.choose import choose_scorer
from gencallbacks._record.eval_module import EvalModule, evaluating
from gencallbacks._record.examples import Examples
from gencallbacks._record.finite import SECONDS_TO_FIND_NAN, check_finite
from gencallbacks._record.heldout import NO_HELDOUT, Outside
from gencallbacks._record.holders import Holders, copy_to_score
from gencallbacks._record.layers import sizes_of_layers
from gencallbacks._record.loader_examples import examples_of, sample_digests
from gencallbacks._record.recorder import Recorder
from gencallbacks._record.scorers import Scorer
from gencallbacks._store.arrays import Arrays
from gencallbacks._store.records import Pool, Record, SharedStart
from gencallbacks._store.store import Store
from gencallbacks._study.consistency import check_loader, check_settings, comparable_attributes, learner_identity
from gencallbacks._study.fingerprint import digest
from gencallbacks._study.options import Options
from gencallbacks._study.pictures import pictures_of, store_pictures
from gencallbacks._study.pipeline import Records, plan_study, store_records
from gencallbacks._study.readable import Scalar, plan_settings, readable_settings
from gencallbacks._study.spec import StudySpec
from gencallbacks._train.loaders import LoaderSpec, collate_of
from gencallbacks._train.randomness import Randomness
from gencallbacks._train.settings import TrainerSettings, check_strategy
from gencallbacks._train.training_data import FALLBACK_BATCH_SIZE
from gencallbacks._train.weights import load_state, state_of, uncompiled_name


@dataclass
class ExternalStudy:
    """What all runs of a `Study` share."""

    options: Options
    store: Store
    plan: Plan
    dataset: Any

    def identity(self) -> dict[str, str]:
        """The parts of the fingerprint that are known without a model."""
        plan, options = self.plan, self.options
        return {
            "plan": digest(
                plan.size, plan.n, plan.twins, plan.repeats, plan.seed, options.identity(), *plan.identity()
            ),
            "measurement": digest(options.loss_fn, options.layers),
        }

    def is_done(self, job: Job) -> bool:
        """Whether the job has a sound record. Without the pool, which any run stores, the first one has none."""
        if not self.store.exists():
            return False
        pool = self.store.read_pool()
        return self.store.read(job.name, pool) is not None and (pool is not None or job != FIRST_RUN)

    def start(self) -> Arrays:
        """The initial weights that all runs share."""
        return (self.store.read_start() or SharedStart()).state

    def check_module(self, module: LightningModule) -> None:
        """Refuse a module that does not have the weights of the stored runs, by their names and shapes."""
        start = self.start() if self.store.exists() else {}
        for name, weight in module.named_parameters():
            stored = start.get(uncompiled_name(name))
            if start and not is_lazy(weight) and (stored is None or stored.shape != weight.shape):
                raise SetupError(
                    f"This module has the weight {name} of the shape {tuple(weight.shape)}, and the runs in "
                    f"{self.store.path} have not. Use the same model, or another `out` for this one."
                )


class ExternalRun:
    """One training of a `Study`. It is made in `setup`, and its methods follow the hooks in order."""

    def __init__(self, study: ExternalStudy, job: Job, trainer: Trainer, module: LightningModule) -> None:
        check_strategy(trainer)
        self._study, self._job, self._trainer, self._module = study, job, trainer, module
        self._identity = {**study.identity(), "training": digest(TrainerSettings.of(trainer))}
        self._number, self._attributes = study.plan.jobs().index(job), comparable_attributes(module)
        self._settings: dict[str, Scalar] = {}
        self._scorer: Scorer | None = None

    def fit_starts(self) -> None:
        """Read the learner's settings, and seed the run before its loader draws anything."""
        if any(map(is_lazy, self._module.parameters())):
            raise SetupError("Runs share their initial weights, and lazy layers have none yet. Run one batch first.")
        self._identity.update(learner_identity(self._trainer, self._module))
        self._settings = readable_settings(self._trainer, self._module)
        seed = self._study.plan.seed_of(self._job) + self._trainer.global_rank
        Randomness(self._study.dataset, self._module).seed(seed)

    def training_starts(self) -> None:
        """Join the study, and load its initial weights. The first run to get here gives its own."""
        store, resumed = self._join_study(), self._trainer.ckpt_path is not None
        with store.claim("start"):
            if (start := store.read_start()) is None:
                if resumed:
                    raise SetupError("A resumed fit has lost its initial weights, so it cannot begin a study.")
                store.write_start(start := SharedStart(state_of(self._module), self._number, self._attributes))
        check_settings(start, self._attributes, self._number)
        if not resumed:
            load_state(self._module, start.state)

    def record(self, tracked: dict[str, Any]) -> None:
        """Store this run, and the pool if no other run has. `tracked` is the run's trajectory."""
        store = self._study.store if self._scorer else self._join_study()
        measurer = _Measurer(self._study, self._module, self._trainer, self._scorer)
        with measurer.isolated() as local:
            store_records(store, measurer.records(local, self._job, tracked))
            store_pictures(store, partial(local.call, measurer.pictures))

    def _join_study(self) -> Store:
        """Check the run, choose its scorer, and start the study's folder or join it."""
        study, trainer, options = self._study, self._trainer, self._study.options
        measurer, batch_size = (
            _Measurer(study, self._module, trainer),
            getattr(trainer.train_dataloader, "batch_size", None),
        )
        with measurer.isolated() as local:
            scorer, notes, digests, layer_sizes = local.call(measurer.inspect, self._job)
            outside = local.call(measurer.describe_outside)
        checked_eta(options.eta, list(layer_sizes))
        if scorer.classification and options.loss_range not in (None, (0.0, 1.0)):
            warn("A classifier is measured by its 0-1 error, so `loss_range` is not used.")
            options = replace(options, loss_range=None)
        by_steps = trainer.max_steps * trainer.accumulate_grad_batches / trainer.num_training_batches
        spec = StudySpec(
            options=options,
            plan=study.plan,
            fingerprint={**self._identity, "data": digest(digests, batch_size)},
            store=study.store,
            loss=scorer.loss_name,
            classification=scorer.classification,
            settings={**self._settings, **plan_settings(study.plan, batch_size)},
            notes=notes,
            layer_sizes=layer_sizes,
            outside=outside,
            epochs=int(min((count for count in (trainer.max_epochs or 0, by_steps) if count > 0), default=0)),
        )
        spec.check()
        self._scorer = scorer
        return plan_study(spec)


@dataclass
class _Measurer:
    """Measures the module of one run."""

    study: ExternalStudy
    module: LightningModule
    trainer: Trainer
    scorer: Scorer | None = None
    _recorder: Recorder | None = None

    def isolated(self) -> Isolation:
        """The isolation in which every method that runs the user's code must be called."""
        dataset, options = self.study.dataset, self.study.options
        randomness = Randomness(dataset, options.unaugmented_dataset, self.trainer.train_dataloader, self.module)
        local = Isolation(self, dataset, options.loss_fn, around=randomness.preserved)
        local.check_dataset(dataset)
        return local

    def records(self, local: Isolation, job: Job, tracked: dict[str, Any]) -> Records:
        """Yield the pool and the record of the module as it is, unless they are stored."""
        store = self.study.store
        with store.claim("pool"):
            if (pool := store.read_pool()) is None:
                yield (pool := local.call(self._describe_pool, store.pool_digest()))
        with store.claim(job.name):
            if not self.study.is_done(job):
                yield local.call(self._record, job, tracked, pool.digest)

    def inspect(self, job: Job) -> tuple[Scorer, list[str], list[str], dict[str, int]]:
        """Check the run's data. Gives the scorer, the notes, the pool's digests and each layer's size."""
        check_loader(self.trainer.train_dataloader, self.study.dataset, self.study.plan.subset(job), job.name)
        with self._evaluating() as (host, recorder):
            check_finite(host, recorder.scorer, recorder.pool, SECONDS_TO_FIND_NAN * (job == FIRST_RUN))
            digests, repeated = sample_digests(recorder.pool)
            sizes = sizes_of_layers(host.module, recorder.layers_of(host, []))
            return (
                recorder.scorer,
                [*self._pool[1], *repeated, *recorder.scorer.notes(host, recorder.pool)],
                digests,
                sizes,
            )

    def describe_outside(self) -> tuple[str, str]:
        digest, reason = self._outside.describe()
        return digest, "the runs' Trainers have no validation loader." if reason == NO_HELDOUT else reason

    def _describe_pool(self, stored_digest: str | None) -> Pool:
        with self._evaluating() as (host, recorder):
            if stored_digest is not None:
                recorder.check_pool(stored_digest)
            return recorder.describe_pool(host, self.study.start())

    def _record(self, job: Job, tracked: dict[str, Any], pool_digest: str) -> Record:
        with self._evaluating() as (host, recorder):
            recorder.check_pool(pool_digest)
            return recorder.record(job, host, tracked, self.study.start(), self.study.store.manifest)

    def pictures(self, rows: list[int]) -> Arrays:
        return pictures_of(self._pool[0], rows)

    @cached_property
    def _pool(self) -> tuple[Examples, list[str]]:
        """The pool, collated as the run's loader collates, and notes on it."""
        study, loader = self.study, self.trainer.train_dataloader
        spec = LoaderSpec(
            dataset=study.dataset,
            indices=study.plan.pool_positions(),
            batch_size=getattr(loader, "batch_size", None) or FALLBACK_BATCH_SIZE,
            draws=study.plan.n,
            options={"collate_fn": collate_of(loader)},
        )
        examples, notes = examples_of(spec, study.options.unaugmented_dataset)
        return replace(examples, sizes=study.plan.pool_sizes()), notes

    @cached_property
    def _outside(self) -> Outside:
        return Outside(self.trainer, None)

    @contextmanager
    def _evaluating(self) -> Iterator[tuple[EvalModule, Recorder]]:
        """A copy of the module in eval mode, or failing that the module itself, which is then restored."""
        module, holders, options = self.module, Holders(), self.study.options
        try:
            module, holders = copy_to_score(module, self.trainer)
        except Exception:
            log.debug("The module cannot be copied, so it is measured in place.", exc_info=True)
        state = state_of(module)
        try:
            with evaluating(module, self.trainer, holders) as host:
                self.scorer = self.scorer or choose_scorer(host, self._pool[0], options.loss_fn)
                self._recorder = self._recorder or Recorder(
                    self.study.plan, self.scorer, self._pool[0], options.layers, self._outside
                )
                yield host, self._recorder
        finally:
            load_state(module, state)
