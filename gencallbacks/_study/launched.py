"""Recording runs that the user launches. Their models need not be copyable, so they are probed in place."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, default_collate

from gencallbacks._errors import Refusal, checked_eta
from gencallbacks._plan import REFERENCE, Design, Job, Plan
from gencallbacks._record.examples import Examples, examples_of, sample_digests
from gencallbacks._record.layers import Patterns
from gencallbacks._record.prober import Prober
from gencallbacks._record.recorder import describe_reference, record_run, trace_layers
from gencallbacks._record.sandbox import Sandbox, sandboxed
from gencallbacks._record.scorers import Scorer
from gencallbacks._record.selftest import choose_scorer
from gencallbacks._store.identity import Digest
from gencallbacks._store.records import Weights
from gencallbacks._store.store import Store, reference_digest
from gencallbacks._study.fingerprint import digest, with_settings
from gencallbacks._study.pictures import store_pictures
from gencallbacks._study.preflight import disk_needed, manifest_for, request_for
from gencallbacks._study.sameness import check_loader, check_settings, learner_identity, plain_settings
from gencallbacks._study.settings import learner_settings, plan_settings
from gencallbacks._train.copying import copy_module
from gencallbacks._train.loaders import Recipe
from gencallbacks._train.namespaces import local_environment, namespace_of
from gencallbacks._train.randomness import Randomness
from gencallbacks._train.settings import Settings, check_strategy
from gencallbacks._train.shield import isolated
from gencallbacks._train.weights import load_state, state_of, tensors

_BATCH_SIZE = 32


@dataclass(kw_only=True)
class Launched:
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
        recipe = Recipe(
            dataset=self.dataset,
            indices=self.plan.pool().ravel(),
            batch_size=getattr(loader, "batch_size", None) or _BATCH_SIZE,
            draws=self.plan.n,
            options={"collate_fn": loader.collate_fn if batched else default_collate},
        )
        return examples_of(recipe, self.unaugmented_dataset)

    @contextmanager
    def borrowed(self, module: Any, trainer: Any) -> Iterator[Sandbox]:
        """A sandbox with a copy of the module, or failing that with the module itself, which is then restored."""
        with Randomness(self.dataset, self.unaugmented_dataset, trainer.train_dataloader, module).preserved():
            with suppress(Exception):
                module = copy_module(module)[0]
            state = state_of(module)
            try:
                with sandboxed(module, trainer) as sandbox:
                    yield sandbox
            finally:
                load_state(module, state)

    def probe_waiting(self, module: Any) -> None:
        if not self.store.exists() or not self.store.waiting():
            return
        if self.store.read(REFERENCE) is None:
            raise Refusal("Run 0, the reference, is not finished, so nothing can be probed. Launch it first.")
        trainer = self.seen
        if trainer is None:
            with isolated():
                namespace = namespace_of(type(module))
                environment = local_environment(namespace)
                trainer = namespace.Trainer(devices=1, logger=False, enable_checkpointing=False, plugins=[environment])
        with self.borrowed(module, trainer) as sandbox:
            load_state(sandbox.module, (self.store.read_start() or Weights()).state)
            pool = self.pool(trainer.train_dataloader)[0]
            if self.seen is None and pool.digest() != getattr(self.store.read(REFERENCE), "pool_digest", None):
                raise Refusal(
                    "`finish` does not get the batches that the runs got: they had another dataset, or a `collate_fn`. "
                    "In the second case launch any one run again, and its recorder probes those that wait."
                )
            self.complete_waiting(sandbox, choose_scorer(sandbox, pool, self.loss_fn), pool)

    def complete_waiting(self, sandbox: Sandbox, scorer: Scorer, pool: Examples) -> None:
        if not self.store.waiting() or (reference := self.store.read(REFERENCE)) is None:
            return
        prober = Prober(reference, scorer, pool, self.store.manifest)
        for name in self.store.waiting():
            with self.store.claim(name):
                if (record := self.store.read_waiting(name)) is not None:
                    job = Job(record.kind, record.run, record.number)  # type: ignore[arg-type]
                    self.store.write(job, prober.complete(record, sandbox))
                    self.store.drop_waiting(name)
        store_pictures(self.store, pool)


class LaunchedRun:
    """One training of a `Study`. Each method belongs to one hook of the fit."""

    def __init__(self, study: Launched, job: Job, trainer: Any, module: Any) -> None:
        check_strategy(trainer)
        self._study, self._store, self._job, self._trainer, self._module = study, study.store, job, trainer, module
        self._identity = {**study.identity(), "training": digest(Settings.of(trainer))}
        self._number, self._settings = study.plan.jobs().index(job), plain_settings(module)
        self._readable: dict[str, Any] = {}
        self._ready: tuple[Scorer, Examples] | None = None

    def fit_starts(self) -> None:
        if any(map(is_lazy, self._module.parameters())):
            raise Refusal("Runs must share their initial weights, and lazy layers have none yet. Run one batch first.")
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
                    raise Refusal("A study cannot begin with a resumed fit: its initial weights are gone. Start anew.")
                self._store.write_start(start := Weights(state_of(self._module), self._number, self._settings))
        check_settings(start, self._settings, self._number)
        if not resumed:
            load_state(self._module, start.state)

    def record(self, tracked: dict[str, Any]) -> None:
        study, store, job = self._study, self._store, self._job
        scorer, pool = self._ready or self._prepare()
        with study.borrowed(self._module, self._trainer) as sandbox:
            with store.claim(job.name):
                if not study.is_done(job):
                    record = replace(record_run(job, study.plan.coins(job), sandbox, scorer, pool), **tracked)
                    if job is REFERENCE:
                        start = (store.read_start() or Weights()).state
                        store.write(job, describe_reference(record, sandbox, scorer, pool, study.layers, start))
                    else:
                        # Stored before looking for the reference, so that one of the two always sees the other.
                        store.write_waiting(job, record)
            study.complete_waiting(sandbox, scorer, pool)

    def _prepare(self) -> tuple[Scorer, Examples]:
        study, plan, loader = self._study, self._study.plan, self._trainer.train_dataloader
        check_loader(loader, study.dataset, plan.subset(self._job), self._job.name)
        with study.borrowed(self._module, self._trainer) as sandbox:
            pool, notes = study.pool(loader)
            scorer = choose_scorer(sandbox, pool, study.loss_fn)
            layers = trace_layers(sandbox, scorer, pool, study.layers, [])
            digests, repeated = sample_digests(pool)
        checked_eta(study.eta, [layer.name for layer in layers])
        fingerprint = {**self._identity, "data": digest(digests, getattr(loader, "batch_size", None))}
        sizes = [sum(tensors(self._module)[name].numel() for name in layer.weights) for layer in layers]
        self._store.check(fingerprint, disk_needed(study.design, plan, sizes))
        self._store.create(manifest_for(study.design, plan, fingerprint, _planned_epochs(self._trainer)), fingerprint)
        settings = {**self._readable, **plan_settings(plan, getattr(loader, "batch_size", None))}
        self._store.write_request(
            request_for(plan, scorer, study.loss_range, study.eta, [*notes, *repeated, *scorer.notes], settings)
        )
        study.seen, self._ready = self._trainer, (scorer, pool)
        return self._ready


def _planned_epochs(trainer: Any) -> int:
    by_steps = trainer.max_steps * trainer.accumulate_grad_batches / trainer.num_training_batches
    return int(min((count for count in (trainer.max_epochs or 0, by_steps) if count > 0), default=0))
