"""Everything that can be checked before the user's training starts, so that a refusal costs them nothing."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from gencallbacks._compat.namespaces import is_a
from gencallbacks._errors import SetupError, checked_eta
from gencallbacks._isolation.isolate import Isolation
from gencallbacks._plan import Design, Plan
from gencallbacks._record.eval_module import evaluating
from gencallbacks._record.examples import Examples, examples_of, sample_digests
from gencallbacks._record.model_gap import Heldout
from gencallbacks._record.prober import stored_size
from gencallbacks._record.recorder import trace_layers
from gencallbacks._record.scorers import Scorer
from gencallbacks._record.selftest import choose_scorer
from gencallbacks._store.files import checksum
from gencallbacks._store.identity import VERSION, Digest, Fingerprint, values_of
from gencallbacks._store.records import Manifest, Request
from gencallbacks._store.store import Store
from gencallbacks._study.fingerprint import digest
from gencallbacks._study.options import Options
from gencallbacks._train.attributes import DataAttributes
from gencallbacks._train.copies import Copies, try_a_copy
from gencallbacks._train.learner import Learner
from gencallbacks._train.training_data import read_training_loader, training_data
from gencallbacks._train.weights import State, changed, tensors

_HEADER_BYTES = 8192
_PAGE_BYTES = 5_500_000
# In report.json and examples.csv.
_BYTES_PER_PAIR = 800


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """A study that is known to work. `fork` is False if its copies cannot run in a forked child."""

    copies: Copies
    store: Store
    fingerprint: Fingerprint
    examples: Examples
    pool: Examples
    scorer: Scorer
    fork: bool
    notes: list[str]
    disk_bytes: int
    probe_seconds: float


@dataclass(frozen=True, kw_only=True)
class _Findings:
    """What trying a copy has shown."""

    start: State
    validate: bool
    first_loss: str
    examples: Examples
    scorer: Scorer
    layer_sizes: dict[str, int]
    data_digests: tuple[list[str], str, str]
    pass_seconds: float
    notes: list[str]


def prepare(
    options: Options, learner: Learner, identity: Fingerprint, preserving: Callable[[], AbstractContextManager[Any]]
) -> Prepared:
    """`identity` holds the parts of the fingerprint that had to be read earlier in the fit."""
    trainer = learner.parent
    module = trainer.lightning_module
    with preserving() if options.loader_factory else nullcontext():
        spec = read_training_loader(trainer, options.loader_factory, options.unaugmented_dataset)
    plan = options.design.plan(len(spec.indices))
    data = training_data(spec, options.loader_factory, module, plan.n, options.match == "steps")
    copies = Copies(learner=learner, plan=plan, data=data)
    learner.data_attributes = DataAttributes(spec.dataset, spec.options, trainer.datamodule)
    theirs = (spec.dataset, spec.options["collate_fn"], options.unaugmented_dataset, options.loss_fn)
    with Isolation(options, copies, *theirs, around=preserving) as local:
        local.check_dataset(spec.dataset, int(spec.indices[0]))
        found = local.call(_try, options, copies)
    learner.start, learner.validate = found.start, found.validate
    if not any(is_a(callback, "callbacks.BaseFinetuning") for callback in learner.callbacks):
        checked_eta(options.eta, list(found.layer_sizes))
    if found.scorer.classification and options.loss_range not in (None, (0.0, 1.0)):
        raise SetupError(
            "A classifier is measured by its 0-1 error, so `loss_range` has no use. Drop it, or add a `loss_fn`."
        )
    draws = (spec.batch_size, spec.drop_last, spec.shuffle, spec.replacement, spec.weights, spec.draws)
    fingerprint = {
        "initial weights": Digest.of_values(checksum(learner.start)[:16]),
        "data": digest(spec.indices, *found.data_digests, _hooks(trainer)),
        "first step": digest(found.first_loss),
        **identity,
        "training": digest(learner.settings, learner.callbacks, draws, options.match, options.loader_factory),
        "measurement": digest(options.loss_fn, options.layers),
        "plan": digest(plan.n, plan.twins, plan.repeats, plan.seed, options.design.identity()),
    }
    root = Path(trainer.default_root_dir) / "generalization"
    store = Store(options.out) if options.out else Store.under(root, fingerprint)
    disk_bytes = disk_needed(options.design, plan, list(found.layer_sizes.values())) + learner.weight_bytes
    store.check(fingerprint, disk_bytes)
    return Prepared(
        copies=copies,
        store=store,
        fingerprint=fingerprint,
        examples=found.examples,
        pool=found.examples.take(plan.pool().ravel()),
        scorer=found.scorer,
        fork=local.fork,
        notes=[*found.notes, *found.scorer.notes, *data.notes, *_learner_notes(learner, module)],
        disk_bytes=disk_bytes,
        probe_seconds=found.pass_seconds * (len(found.layer_sizes) * min(options.design.probe_pairs / plan.n, 1) + 1),
    )


def _try(options: Options, copies: Copies) -> _Findings:
    """Train a copy for a step, find its loss per example and its layers, and read the data."""
    learner, spec = copies.learner, copies.data.spec
    examples, notes = examples_of(spec, options.unaugmented_dataset)
    pool = examples.take(copies.plan.pool().ravel())
    trial, first_loss = try_a_copy(copies)
    with evaluating(trial.module, trial.trainer) as model:
        scorer = choose_scorer(model, pool, options.loss_fn)
        layers = trace_layers(model, scorer, pool, options.layers, changed(learner.start, trial.module))
        batch = next(scorer.batches(pool))
        began = time.perf_counter()
        scorer.score(model, [batch])
        pass_seconds = (time.perf_counter() - began) * len(pool) / batch.size
    digests, repeated = sample_digests(pool)
    augmented = Examples(spec.dataset, pool.indices[:32], spec.options["collate_fn"], examples.batch_size)
    validation = Heldout(learner.parent, None, 1024).examples if learner.validate else None
    live = tensors(trial.module)
    return _Findings(
        start=learner.start,
        validate=learner.validate,
        first_loss=first_loss,
        examples=examples,
        scorer=scorer,
        layer_sizes={layer.name: sum(live[name].numel() for name in layer.weights) for layer in layers},
        data_digests=(digests, _stable_digest(augmented), _stable_digest(validation)),
        pass_seconds=pass_seconds,
        notes=[*notes, *repeated],
    )


def manifest_for(
    design: Design, plan: Plan, fingerprint: Fingerprint, epochs: int, stop_after: int | None = None
) -> Manifest:
    """`epochs` is how long a training is expected to be."""
    probed = min(int(design.probe_pairs), plan.n)
    return Manifest(
        fingerprint=values_of(fingerprint),
        fingerprint_version=VERSION,
        size=plan.size,
        n=plan.n,
        twins=plan.twins,
        repeats=plan.repeats,
        seed=plan.seed,
        stop_after=stop_after,
        probe_pairs=probed,
        curve_pairs=min(Manifest.curve_pairs, probed),
        checkpoints=design.epochs(epochs),
    )


def request_for(
    plan: Plan,
    scorer: Scorer,
    loss_range: tuple[float, float] | None,
    eta: float | tuple[float, ...] | None,
    notes: list[str],
    settings: dict[str, Any],
) -> Request:
    return Request(
        runs=plan.runs,
        loss=scorer.loss_name,
        classification=scorer.classification,
        loss_range=None if loss_range is None else list(loss_range),
        eta=list(eta) if isinstance(eta, tuple) else eta,
        notes=notes,
        settings=settings,
    )


def disk_needed(design: Design, plan: Plan, layer_sizes: list[int]) -> int:
    layers, moments = len(layer_sizes), len(design.epochs(1000))
    weights = 4 * sum(map(stored_size, layer_sizes)) + _HEADER_BYTES + plan.n
    scores = 32 * plan.n + layers * (8 * min(plan.n, design.probe_pairs) + 2048)
    curves = moments * (8 * min(plan.n, Manifest.curve_pairs) * (layers + 2) + 2048 * layers)
    runs = (len(plan.jobs()) - 1 + 2 * plan.twins * moments) * weights + (plan.runs + 1) * (scores + curves)
    return math.ceil(4 * sum(layer_sizes) + runs + 8 * plan.size + _PAGE_BYTES + _BYTES_PER_PAIR * plan.n)


def _stable_digest(examples: Examples | None) -> str:
    """Of examples that may be augmented, unless that cannot be seeded."""
    if examples is None:
        return ""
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
