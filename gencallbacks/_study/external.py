"""Recording runs that the user launches. Their models need not be copyable, so they are probed in place."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, default_collate

from gencallbacks._compat.namespaces import local_environment, namespace_of
from gencallbacks._errors import SetupError, checked_eta, log
from gencallbacks._isolation.guard import lightning_silenced
from gencallbacks._isolation.isolate import Isolation
from gencallbacks._plan import REFERENCE, Design, Job, Plan
from gencallbacks._record.eval_module import EvalModule, evaluating
from gencallbacks._record.examples import Examples, examples_of, sample_digests
from gencallbacks._record.layers import Patterns
from gencallbacks._record.prober import Prober
from gencallbacks._record.recorder import describe_reference, record_run, trace_layers
from gencallbacks._record.scorers import Scorer
from gencallbacks._record.selftest import choose_scorer
from gencallbacks._store.identity import Digest
from gencallbacks._store.records import Record, Weights
from gencallbacks._store.store import Store, reference_digest
from gencallbacks._study.consistency import check_loader, check_settings, learner_identity, plain_settings
from gencallbacks._study.fingerprint import digest, with_settings
from gencallbacks._study.pictures import pictures_of, store_pictures
from gencallbacks._study.preflight import disk_needed, manifest_for, request_for
from gencallbacks._study.readable import learner_settings, plan_settings
from gencallbacks._train.copying import copy_module, remove_wandb_hooks
from gencallbacks._train.loaders import LoaderSpec
from gencallbacks._train.randomness import Randomness
from gencallbacks._train.settings import TrainerSettings, check_strategy
from gencallbacks._train.weights import State, load_state, state_of, tensors

_BATCH_SIZE = 32


@dataclass(kw_only=True)
class ExternalStudy:
    """What all runs of a `Study` share. `seen` is the Trainer of the latest run in this process."""

    store: Store
    design: Design
    plan: Plan
    dataset: Any
    unaugmented_dataset: Any
    loss_fn: Callable[[Any, Any], Any] | None
    loss_range: tuple[float, float] | None
    eta: float | tuple[float, ...] | None
    layers: Patterns
    seen: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "seen": None}

    def identity(self) -> dict[str, Digest]:
        """The parts of the fingerprint that are known without a model."""
        plan = self.plan
        return {
            "plan": digest(plan.size, plan.n, plan.twins, plan.repeats, plan.seed, self.design.identity()),
            "measurement": digest(self.loss_fn, self.layers),
        }

    def is_done(self, job: Job) -> bool:
        if not self.store.exists():
            return False
        reference = self.store.read(REFERENCE)
        if reference is not None and (job is REFERENCE or self.store.read(job, reference_digest(reference))):
            return True
        return self.store.read_waiting(job.name) is not None

    def pool(self, loader: Any) -> tuple[Examples, list[str]]:
        """The pool, collated as this loader collates."""
        batched = isinstance(loader, DataLoader) and loader.batch_sampler is not None
        spec = LoaderSpec(
            dataset=self.dataset,
            indices=self.plan.pool().ravel(),
            batch_size=getattr(loader, "batch_size", None) or _BATCH_SIZE,
            draws=self.plan.n,
            options={"collate_fn": loader.collate_fn if batched else default_collate},
        )
        return examples_of(spec, self.unaugmented_dataset)

    def probe_waiting(self, module: Any) -> None:
        if not self.store.exists() or not self.store.waiting():
            return
        if (reference := self.store.read(REFERENCE)) is None:
            raise SetupError("Run 0, the reference, is not finished, so nothing can be probed. Launch it first.")
        trainer = self.seen
        if trainer is None:
            with lightning_silenced():
                namespace = namespace_of(type(module))
                environment = local_environment(namespace)
                trainer = namespace.Trainer(devices=1, logger=False, enable_checkpointing=False, plugins=[environment])
        host = _Host(self, module, trainer)
        with host.isolated() as local:
            local.call(host.adopt, (self.store.read_start() or Weights()).state, reference.pool_digest)
            host.complete_waiting(local)


class _Host:
    """A user's module, in which the weights of any run of a `Study` can be measured."""

    def __init__(self, study: ExternalStudy, module: Any, trainer: Any) -> None:
        self.study, self._module, self._trainer = study, module, trainer
        self._found: tuple[Scorer, Examples, list[str]] | None = None
        self._start: State = {}
        self._prober: Prober | None = None

    def isolated(self) -> Isolation:
        study = self.study
        randomness = Randomness(study.dataset, study.unaugmented_dataset, self._trainer.train_dataloader, self._module)
        local = Isolation(self, study.dataset, study.loss_fn, around=randomness.preserved)
        local.check_dataset(study.dataset)
        return local

    def inspect(self, job: Job) -> tuple[Scorer, list[str], list[str], dict[str, int]]:
        """The scorer, the notes, the digests of the pool's first examples, and each layer's size."""
        check_loader(self._trainer.train_dataloader, self.study.dataset, self.study.plan.subset(job), job.name)
        with self._borrowed() as (model, scorer, pool):
            layers = trace_layers(model, scorer, pool, self.study.layers, [])
        digests, repeated = sample_digests(pool)
        sizes = {layer.name: sum(tensors(self._module)[name].numel() for name in layer.weights) for layer in layers}
        assert self._found is not None
        return scorer, [*self._found[2], *repeated, *scorer.notes], digests, sizes

    def adopt(self, start: State, pool_digest: str) -> None:
        """Prepare a module that need not have been in any run."""
        self._start = start
        if self.study.seen is None and self.study.pool(self._trainer.train_dataloader)[0].digest() != pool_digest:
            raise SetupError(
                "`finish` does not get the batches that the runs got: they had another dataset, or a `collate_fn`. "
                "In the second case launch any one run again, and its recorder probes those that wait."
            )

    def record(self, job: Job, scorer: Scorer, tracked: dict[str, Any], start: State) -> Record:
        self._found = scorer, *self.study.pool(self._trainer.train_dataloader)
        with self._borrowed() as (model, scorer, pool):
            record = replace(record_run(job, self.study.plan.coins(job), model, scorer, pool), **tracked)
            if job == REFERENCE:
                return describe_reference(record, model, scorer, pool, self.study.layers, start)
            return record

    def complete_waiting(self, local: Isolation) -> None:
        store = self.study.store
        if not store.waiting() or (reference := store.read(REFERENCE)) is None:
            return
        for name in store.waiting():
            with store.claim(name):
                if (record := store.read_waiting(name)) is not None:
                    job = Job(record.kind, record.run, record.number)  # type: ignore[arg-type]
                    store.write(job, local.call(self.probe, record, reference))
                    store.drop_waiting(name)
        store_pictures(store, partial(local.call, self.pictures))

    def probe(self, record: Record, reference: Record) -> Record:
        with self._borrowed() as (model, scorer, pool):
            self._prober = self._prober or Prober(reference, scorer, pool, self.study.store.manifest)
            return self._prober.complete(record, model)

    def pictures(self, rows: list[int]) -> State:
        return pictures_of(self.study.pool(self._trainer.train_dataloader)[0], rows)

    @contextmanager
    def _borrowed(self) -> Iterator[tuple[EvalModule, Scorer, Examples]]:
        """A model with a copy of the module, or failing that with the module itself, which is then restored."""
        try:
            module = remove_wandb_hooks(copy_module(self._module)[0])
        except Exception:
            log.debug("The module cannot be copied, so it is measured in place.", exc_info=True)
            module = self._module
        state = state_of(module)
        try:
            load_state(module, self._start)
            with evaluating(module, self._trainer) as model:
                if self._found is None:
                    pool, notes = self.study.pool(self._trainer.train_dataloader)
                    self._found = choose_scorer(model, pool, self.study.loss_fn), pool, notes
                yield model, *self._found[:2]
        finally:
            load_state(module, state)


class ExternalRun:
    """One training of a `Study`. Each method belongs to one hook of the fit."""

    def __init__(self, study: ExternalStudy, job: Job, trainer: Any, module: Any) -> None:
        check_strategy(trainer)
        self._study, self._store, self._job, self._trainer, self._module = study, study.store, job, trainer, module
        self._identity = {**study.identity(), "training": digest(TrainerSettings.of(trainer))}
        self._number, self._settings = study.plan.jobs().index(job), plain_settings(module)
        self._readable: dict[str, Any] = {}
        self._scorer: Scorer | None = None

    def fit_starts(self) -> None:
        if any(map(is_lazy, self._module.parameters())):
            raise SetupError(
                "Runs must share their initial weights, and lazy layers have none yet. Run one batch first."
            )
        self._identity.update(learner_identity(self._trainer, self._module))
        self._readable = learner_settings(self._trainer, self._module)
        self._identity["module"] = with_settings(self._identity["module"], self._module, self._readable)
        # Before `on_train_start`, by which time the loader has drawn its first seeds.
        seed = self._study.plan.seed_of(self._job) + self._trainer.global_rank
        Randomness(self._study.dataset, self._module).seed(seed)

    def training_starts(self) -> None:
        self._prepare()
        resumed = self._trainer.ckpt_path is not None
        with self._store.claim("start"):
            if (start := self._store.read_start()) is None:
                if resumed:
                    raise SetupError(
                        "A study cannot begin with a resumed fit: its initial weights are gone. Start anew."
                    )
                self._store.write_start(start := Weights(state_of(self._module), self._number, self._settings))
        check_settings(start, self._settings, self._number)
        if not resumed:
            load_state(self._module, start.state)

    def record(self, tracked: dict[str, Any]) -> None:
        study, store, job = self._study, self._store, self._job
        scorer, host = self._scorer or self._prepare(), _Host(study, self._module, self._trainer)
        with host.isolated() as local:
            with store.claim(job.name):
                if not study.is_done(job):
                    start = (store.read_start() or Weights()).state if job == REFERENCE else {}
                    record = local.call(host.record, job, scorer, tracked, start)
                    # Stored before looking for the reference, so that one of the two always sees the other.
                    (store.write if job == REFERENCE else store.write_waiting)(job, record)
            host.complete_waiting(local)

    def _prepare(self) -> Scorer:
        study, plan, loader = self._study, self._study.plan, self._trainer.train_dataloader
        host = _Host(study, self._module, self._trainer)
        with host.isolated() as local:
            scorer, notes, digests, sizes = local.call(host.inspect, self._job)
        checked_eta(study.eta, list(sizes))
        fingerprint = {**self._identity, "data": digest(digests, getattr(loader, "batch_size", None))}
        self._store.check(fingerprint, disk_needed(study.design, plan, list(sizes.values())))
        self._store.create(manifest_for(study.design, plan, fingerprint, _planned_epochs(self._trainer)), fingerprint)
        settings = {**self._readable, **plan_settings(plan, getattr(loader, "batch_size", None))}
        self._store.write_request(request_for(plan, scorer, study.loss_range, study.eta, notes, settings))
        study.seen, self._scorer = self._trainer, scorer
        return scorer


def _planned_epochs(trainer: Any) -> int:
    by_steps = trainer.max_steps * trainer.accumulate_grad_batches / trainer.num_training_batches
    return int(min((count for count in (trainer.max_epochs or 0, by_steps) if count > 0), default=0))
