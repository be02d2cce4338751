"""Everything that can be checked before the user's training starts, so that a refusal costs them nothing."""

import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from gencallbacks._errors import Refusal, checked_eta, describe
from gencallbacks._plan import REFERENCE, Job, Plan
from gencallbacks._record.examples import Examples, examples_of
from gencallbacks._record.recorder import stored_size, trace_layers
from gencallbacks._record.sandbox import sandboxed
from gencallbacks._record.scorers import Scorer
from gencallbacks._record.selftest import choose_scorer
from gencallbacks._store.files import checksum
from gencallbacks._store.records import Manifest, Request
from gencallbacks._store.store import Store, study_name
from gencallbacks._study.fingerprint import digest
from gencallbacks._study.options import Options
from gencallbacks._train.data import TrainingData, read_training_loader, training_data
from gencallbacks._train.learner import Fit, Learner, StopAfter, seeding
from gencallbacks._train.namespaces import Callback, is_a
from gencallbacks._train.weights import as_array, changed, tensors

HASHED_EXAMPLES = 4096
_HEADER_BYTES = 8192


@dataclass(frozen=True, kw_only=True)
class Copies:
    """Trains the copy of any job of a plan."""

    learner: Learner
    plan: Plan
    data: TrainingData

    def fit(self, job: Job, *callbacks: Any, **overrides: Any) -> Fit:
        seed = self.plan.seed_of(job)
        prepare = seeding(seed, self.data.recipe.dataset, self.data.recipe.options, self.learner.parent.val_dataloaders)
        prepare()
        batches = None if self.data.factory else self.data.recipe.batches(self.data.draws)
        arguments = {**self.learner.settings.scaled(self.data.ratio, batches), **overrides}
        return self.learner.fit(self.data.loader(self.plan.subset(job), seed), arguments, prepare, *callbacks)


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """A study that is known to work. `spare` is a built copy, for a model that cannot be copied once trained."""

    copies: Copies
    store: Store
    fingerprint: dict[str, str]
    examples: Examples
    pool: Examples
    scorer: Scorer
    spare: Any
    notes: list[str]
    disk_bytes: int
    probe_seconds: float


def prepare(options: Options, learner: Learner, module: Any, identity: dict[str, str]) -> Prepared:
    """`identity` holds the parts of the fingerprint that had to be read earlier in the fit."""
    trainer = learner.parent
    recipe = read_training_loader(trainer, options.loader_factory, options.unaugmented_dataset)
    plan = options.design.plan(len(recipe.indices))
    data = training_data(recipe, options.loader_factory, module, plan.n, options.match == "steps")
    examples, notes = examples_of(recipe, options.unaugmented_dataset)
    pool = examples.take(plan.pool().ravel())
    copies = Copies(learner=learner, plan=plan, data=data)
    trial = _trial(copies)
    with sandboxed(trial.module, trial.trainer) as sandbox:
        scorer = choose_scorer(sandbox, pool, options.loss_fn)
        layers = trace_layers(sandbox, scorer, pool, options.layers, changed(learner.start, trial.module))
        batch = next(scorer.batches(pool))
        began = time.perf_counter()
        scorer.score(sandbox, [batch])
        pass_seconds = (time.perf_counter() - began) * len(pool) / batch.size
    if not any(is_a(callback, "callbacks.BaseFinetuning") for callback in learner.callbacks):
        checked_eta(options.eta, [layer.name for layer in layers])
    if scorer.classification and options.loss_range not in (None, (0.0, 1.0)):
        raise Refusal(
            "A classifier is measured by its 0-1 error, so `loss_range` has no use. Drop it, or add a `loss_fn`."
        )

    augmented = Examples(recipe.dataset, pool.indices, examples.collate, examples.batch_size).take(slice(32))
    draws = (recipe.batch_size, recipe.drop_last, recipe.shuffle, recipe.replacement, recipe.weights, recipe.draws)
    fingerprint = {
        "initial weights": checksum(learner.start)[:16],
        "data": digest(
            recipe.indices, pool.take(slice(HASHED_EXAMPLES)).digest(), _stable_digest(augmented), _hooks(trainer)
        ),
        **identity,
        "training": digest(learner.settings, learner.callbacks, draws, options.match, options.loader_factory),
        "measurement": digest(options.loss_fn, options.layers),
        "plan": digest(plan.n, plan.twins, plan.repeats, plan.seed),
    }
    store = Store(options.out or Path(trainer.default_root_dir) / "generalization" / study_name(fingerprint))
    sizes = [sum(tensors(trial.module)[name].numel() for name in layer.weights) for layer in layers]
    disk_bytes = disk_needed(plan, sizes)
    store.check(fingerprint, disk_bytes)
    trial.module.trainer = None
    trial.module.zero_grad()
    return Prepared(
        copies=copies,
        store=store,
        fingerprint=fingerprint,
        examples=examples,
        pool=pool,
        scorer=scorer,
        spare=trial.module,
        notes=[*notes, *data.notes, *_learner_notes(learner, module)],
        disk_bytes=disk_bytes,
        probe_seconds=pass_seconds * (len(layers) + 1),
    )


def manifest_for(plan: Plan, fingerprint: dict[str, str], stop_after: int | None = None) -> Manifest:
    choices = {"size": plan.size, "n": plan.n, "twins": plan.twins, "repeats": plan.repeats, "seed": plan.seed}
    return Manifest(fingerprint=fingerprint, stop_after=stop_after, **choices)


def request_for(
    plan: Plan,
    scorer: Scorer,
    loss_range: tuple[float, float] | None,
    eta: float | tuple[float, ...] | None,
    notes: list[str],
) -> Request:
    return Request(
        runs=plan.runs,
        loss=scorer.loss_name,
        classification=scorer.classification,
        loss_range=None if loss_range is None else list(loss_range),
        eta=list(eta) if isinstance(eta, tuple) else eta,
        notes=notes,
    )


def disk_needed(plan: Plan, layer_sizes: list[int]) -> int:
    weights = 4 * sum(map(stored_size, layer_sizes)) + _HEADER_BYTES + plan.n
    scores = 2 * plan.n * (4 * len(layer_sizes) + 16) + 2048 * len(layer_sizes)
    return math.ceil(4 * sum(layer_sizes) + (len(plan.jobs()) - 1) * weights + (plan.runs + 1) * scores + 8 * plan.size)


def _trial(copies: Copies) -> Fit:
    """One step of a copy, which shows whether copies can train, and whether they need validation to."""
    learner = copies.learner
    plateau = any(
        isinstance(c.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau) for c in learner.parent.lr_scheduler_configs
    )
    watching = any(
        not is_a(c, "callbacks.GradientAccumulationScheduler", "callbacks.BaseFinetuning") for c in learner.callbacks
    )
    for validate in [True] if plateau or watching else [False, True]:
        learner.validate, built = validate, _Built(learner)
        try:
            return copies.fit(
                REFERENCE, built, StopAfter(1), limit_val_batches=2 if learner.settings.limit_val_batches else 0
            )
        except Exception as error:
            failure = error
    if built.trained is not None:
        # An epoch cut to one step can upset hooks at its end, which a whole epoch would not.
        return built.trained
    raise Refusal(
        f"A copy of {type(learner.template).__name__} failed in its first step ({describe(failure)}). If your own "
        "model trains on this data, pass `model_factory` to build copies, or `copy_callbacks` if it needs a callback."
    ) from failure


class _Built(Callback):
    """Adds to the shared initial weights those that did not exist when they were read, such as lazy layers'."""

    def __init__(self, learner: Learner) -> None:
        self._start = learner.start
        self.trained: Fit | None = None

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._add(pl_module)
        for part in pl_module.modules():
            if hasattr(part, "has_uninitialized_params"):
                # It runs after the layer's own hook has made its weights, and before the layer has seen any data.
                part.register_forward_pre_hook(lambda *_: self._add(pl_module) if self.trained is None else None)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        self.trained = Fit(pl_module, trainer)

    def _add(self, module: Any) -> None:
        self._start.update({name: as_array(t) for name, t in tensors(module).items() if name not in self._start})


def _stable_digest(examples: Examples) -> str:
    """What the augmentation does to some examples, unless that cannot be seeded."""
    first, second = (examples.take(slice(None)).digest() for _ in range(2))
    return first if first == second else ""


def _hooks(trainer: Any) -> list[Any]:
    """The datamodule's code that changes batches on their way to the device."""
    names = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
    return [getattr(type(trainer.datamodule), name, None) for name in names]


def _learner_notes(learner: Learner, module: Any) -> list[str]:
    trainer, notes = learner.parent, []
    if learner.left_out:
        notes.append(
            f"Copies train without {', '.join(learner.left_out)}. Name in `copy_callbacks` any that shapes training."
        )
    if trainer.ckpt_path is not None:
        notes.append(
            "Your fit resumed from a checkpoint. Copies start from the weights that the module had before that."
        )
    if trainer.reload_dataloaders_every_n_epochs:
        notes.append("Your Trainer reloads its data; copies keep the examples and the batch size of the first epoch.")
    if trainer.world_size > 1 and any(
        isinstance(part, torch.nn.modules.batchnorm._BatchNorm) for part in module.modules()
    ):
        notes.append("Copies train on one device, so BatchNorm sees the batches of all ranks together.")
    return notes
