"""Records the runs of a `Study`, which the user launches. Each is measured in its own module, or in a copy of that."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial

from pytorch_lightning import LightningModule, Trainer
from torch.nn.parameter import is_lazy

from gencallbacks._compat.private import datamodule_of
from gencallbacks._errors import SetupError, warn
from gencallbacks._examples.descriptions import check_descriptions, descriptions_of
from gencallbacks._examples.examples import Examples
from gencallbacks._examples.from_loader import examples_of, sample_digests
from gencallbacks._examples.heldout import NO_HELDOUT, HeldoutSource
from gencallbacks._loaders.spec import Indexed, LoaderSpec, collate_of
from gencallbacks._loaders.training_data import FALLBACK_BATCH_SIZE
from gencallbacks._measure.layers import sizes_of_layers
from gencallbacks._measure.outside import OutsideExamples
from gencallbacks._measure.recorder import Recorder
from gencallbacks._measure.trajectory import Tracked
from gencallbacks._plan import FIRST_RUN, Job, Plan
from gencallbacks._scoring.choose import choose_scorer
from gencallbacks._scoring.eval_module import EvalModule
from gencallbacks._scoring.finite import SECONDS_TO_FIND_NAN, check_finite
from gencallbacks._scoring.kept_module import KeptModule, ScoringPlace
from gencallbacks._scoring.loss_form import loss_form
from gencallbacks._scoring.scorers import Scorer
from gencallbacks._scoring.trainer_view import TrainerView
from gencallbacks._state.randomness import Randomness
from gencallbacks._state.weights import changed, left_on_cpu, state_of, uncompiled_name
from gencallbacks._store.arrays import Arrays
from gencallbacks._store.records import Manifest, Pictures, Pool, Record, SharedStart
from gencallbacks._store.store import Store
from gencallbacks._study.consistency import (
    check_loader,
    check_settings,
    code_of,
    comparable_attributes,
    differing_setting,
    learner_identity,
)
from gencallbacks._study.fingerprint import digest, of_measure
from gencallbacks._study.options import Options
from gencallbacks._study.own_model import check_metric_of
from gencallbacks._study.pictures import store_pictures
from gencallbacks._study.pipeline import plan_study
from gencallbacks._study.preflight import check_measure
from gencallbacks._study.readable_settings import Scalar, plan_settings, readable_settings
from gencallbacks._study.spec import StudySpec
from gencallbacks._train.settings import TrainerSettings, check_strategy
from gencallbacks._validation import checked_eta
from gencallbacks._workers.worker import start_workers


@dataclass
class ExternalStudy:
    """What all runs of a `Study` share."""

    options: Options
    store: Store
    plan: Plan
    dataset: Indexed
    notes: list[str]

    def identity(self) -> dict[str, str]:
        """The parts of the fingerprint that are known without a model."""
        plan, options = self.plan, self.options
        return {
            "plan": digest(
                plan.size, plan.n, plan.twins, plan.repeats, plan.seed, options.identity(), *plan.identity()
            ),
            "measurement": digest(options.loss_fn, options.layers, changeable_globals=False),
            **of_measure(options.measure, changeable_globals=False),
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
        """Refuse a module that differs from that of the stored runs in its weights' shapes, its code or a setting."""
        if not self.store.exists():
            return
        first = self.store.read_start() or SharedStart()
        start = first.state
        for name, weight in module.named_parameters():
            stored = start.get(uncompiled_name(name))
            if start and not is_lazy(weight) and (stored is None or stored.shape != weight.shape):
                raise SetupError(
                    f"This module has the weight {name} of the shape {tuple(weight.shape)}, and the runs in "
                    f"{self.store.path} have not. Use the same model, or another `out` for this one."
                )
        changing = {name for record in self.store.read_all()[1] for name in record.changed_settings}
        setting = differing_setting(first, comparable_attributes(module), len(self.plan.jobs()), changing)
        if setting or self.store.differences({"code": code_of(module)}):
            what = f"`{setting}`" if setting else "its code"
            raise SetupError(
                f"This module differs from that of the runs in {self.store.path} in {what}. "
                "Use another `out` for it. `gencallbacks report` still opens the stored runs."
            )


class ExternalRun:
    """One training of a `Study`. It is made in `setup`, and its methods follow the hooks in order."""

    def __init__(self, study: ExternalStudy, job: Job, trainer: Trainer, module: LightningModule) -> None:
        check_strategy(trainer)
        self._study, self._job, self._trainer, self._module = study, job, trainer, module
        self._identity = {**study.identity(), "training": digest(asdict(TrainerSettings.of(trainer)))}
        self._number, self._attributes = study.plan.jobs().index(job), comparable_attributes(module)
        self._settings: dict[str, Scalar] = {}
        self._scorer: Scorer | None = None
        self._on_cpu: list[str] = []
        start_workers()

    def fit_starts(self) -> None:
        """Read the learner's settings, and seed the run before its loader draws anything."""
        if any(map(is_lazy, self._module.parameters())):
            raise SetupError("Runs share their initial weights, and lazy layers have none yet. Run one batch first.")
        self._identity.update(learner_identity(self._trainer, self._module))
        self._settings = readable_settings(self._trainer, self._module)
        seed = self._study.plan.seed_of(self._job) + self._trainer.global_rank
        Randomness(self._study.dataset, self._module).seed(seed)

    def training_starts(self) -> None:
        """Join the study, whose runs must all begin with the same weights. The first to get here stores its own."""
        store, resumed = self._join_study(), self._trainer.ckpt_path is not None
        with store.claim("start"):
            start = store.read_start()
            if start is None:
                if resumed:
                    raise SetupError("A resumed fit has lost its initial weights, so it cannot begin a study.")
                start = SharedStart(state_of(self._module), self._number, self._attributes)
                store.write_start(start)
        check_settings(start, self._attributes, self._number)
        differing = [] if resumed else changed(start.state, self._module)
        if differing:
            raise SetupError(
                f"This run begins with other weights than the study's first, such as {differing[0]}. All runs need the "
                "same: call `seed_everything` with one fixed seed before you build the model. The recorder then gives "
                "each run a seed of its own. For other pretrained weights, use another `out`."
            )

    def record(self, tracked: Tracked) -> None:
        """Store this run, and the pool if no other run has. `tracked` is the run's trajectory."""
        store = self._study.store if self._scorer else self._join_study()
        with self._measuring() as (place, measurer, kept):
            self._store_records(place, measurer, kept, tracked)
            store_pictures(store, partial(place.call, measurer.pictures) if place.call(measurer.has_pictures) else None)

    def _store_records(self, place: ScoringPlace, measurer: "_Measurer", kept: KeptModule, tracked: Tracked) -> None:
        """Store the pool and the record of the module as it is, unless they are there."""
        store, start = self._study.store, self._study.start()
        with store.claim("pool"):
            pool = store.read_pool()
            if pool is None:
                pool = place.call(measurer.describe_pool, kept, start, store.pool_digest())
                store.write(pool)
        with store.claim(self._job.name):
            if not self._study.is_done(self._job):
                record = place.call(measurer.record, kept, self._job, tracked, start, store.manifest, pool.digest)
                moved = [
                    name for name, value in comparable_attributes(self._module) if [name, value] not in self._attributes
                ]
                store.write(replace(record, changed_settings=moved))

    @contextmanager
    def _measuring(self) -> Iterator[tuple[ScoringPlace, "_Measurer", KeptModule]]:
        """The place in which the module is measured as it is now."""
        study, trainer, module = self._study, self._trainer, self._module
        heldout, loader, device = (
            HeldoutSource.of(trainer, None),
            trainer.train_dataloader,
            trainer.strategy.root_device,
        )
        batch_size = getattr(loader, "batch_size", None) or FALLBACK_BATCH_SIZE
        measurer = _Measurer(study, loader, batch_size, OutsideExamples(heldout), self._scorer)
        data = study.dataset, loader, datamodule_of(trainer), *heldout.loaders, *study.options.users_objects
        self._on_cpu = self._on_cpu or left_on_cpu(module, device)
        with ScoringPlace.of(module, device, data, measurer) as place:
            yield place, measurer, place.keep(module, TrainerView(trainer, module, device, self._on_cpu), trainer)

    def _join_study(self) -> Store:
        """Check the run, choose its scorer, and start the study's folder or join it."""
        study, trainer, options = self._study, self._trainer, self._study.options
        batch_size = getattr(trainer.train_dataloader, "batch_size", None)
        with self._measuring() as (place, measurer, kept):
            scorer, form, notes, digests, layer_sizes = place.call(measurer.inspect, kept, self._job)
            outside = place.call(measurer.describe_outside)
        start_workers()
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
            loss_form=form,
            notes=[*study.notes, *notes],
            layer_sizes=layer_sizes,
            outside=outside,
            epochs=int(min((count for count in (trainer.max_epochs or 0, by_steps) if count > 0), default=0)),
        )
        spec.check()
        self._scorer = scorer
        return plan_study(spec)


@dataclass
class _Measurer:
    """Measures the module of one run. Its methods run the user's code, so call them through a `ScoringPlace`."""

    study: ExternalStudy
    loader: object
    batch_size: int
    outside: OutsideExamples
    scorer: Scorer | None = None
    _recorder: Recorder | None = None

    def inspect(self, kept: KeptModule, job: Job) -> tuple[Scorer, str, list[str], list[str], dict[str, int]]:
        """Check the run's data. Gives the scorer, the loss's form, notes, the pool's digests and the layers' sizes."""
        check_loader(self.loader, self.study.dataset, self.study.plan.subset(job), job.name)
        with self._evaluating(kept) as (evaluator, recorder):
            check_finite(evaluator, recorder.scorer, recorder.pool, SECONDS_TO_FIND_NAN * (job == FIRST_RUN))
            scorer, pool = recorder.scorer, recorder.pool
            check_metric_of(self.study.options, evaluator, scorer, pool)
            check_measure(self.study.options, evaluator, pool, self.study.plan)
            self.has_pictures()
            sizes, notes = (
                sizes_of_layers(evaluator.module, recorder.layers_of(evaluator, [])),
                scorer.notes(evaluator, pool),
            )
            return scorer, loss_form(evaluator, scorer, pool), [*self._pool[1], *notes], sample_digests(pool), sizes

    def describe_outside(self) -> tuple[str, str]:
        _ = self._pool
        digest, reason = self.outside.describe()
        return digest, "the runs' Trainers have no validation loader." if reason == NO_HELDOUT else reason

    def describe_pool(self, kept: KeptModule, start: Arrays, stored_digest: str | None) -> Pool:
        with self._evaluating(kept) as (evaluator, recorder):
            if stored_digest is not None:
                recorder.check_pool(stored_digest)
            return recorder.describe_pool(evaluator, start)

    def record(
        self, kept: KeptModule, job: Job, tracked: Tracked, start: Arrays, manifest: Manifest, pool_digest: str
    ) -> Record:
        with self._evaluating(kept) as (evaluator, recorder):
            recorder.check_pool(pool_digest)
            return recorder.record(job, evaluator, tracked, start, manifest)

    def has_pictures(self) -> bool:
        return check_descriptions(self._pool[0], self.study.options.describe)

    def pictures(self, shown: list[int], listed: list[int]) -> Pictures:
        return descriptions_of(self._pool[0], self.study.options.describe, shown, listed)

    @cached_property
    def _pool(self) -> tuple[Examples, list[str]]:
        """The pool, collated as the run's loader collates, and notes on it."""
        study, loader = self.study, self.loader
        spec = LoaderSpec(
            dataset=study.dataset,
            indices=study.plan.pool_positions(),
            batch_size=self.batch_size,
            draws=study.plan.n,
            options={"collate_fn": collate_of(loader)},
        )
        examples, notes = examples_of(spec, study.options.unaugmented_dataset, self.outside.source.dataset)
        self.outside.compare_with(examples)
        return replace(examples, sizes=study.plan.pool_sizes()), notes

    @contextmanager
    def _evaluating(self, kept: KeptModule) -> Iterator[tuple[EvalModule, Recorder]]:
        plan, options = self.study.plan, self.study.options
        with kept.evaluating() as evaluator:
            self.scorer = self.scorer or choose_scorer(evaluator, self._pool[0], options.loss_fn)
            self._recorder = self._recorder or Recorder(
                plan, self.scorer, self._pool[0], options.layers, self.outside, measure=options.measure
            )
            yield evaluator, self._recorder
