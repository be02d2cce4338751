"""Everything that can be checked before the user's training starts, so that a refusal costs them nothing."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from gencallbacks._compat.namespaces import is_a
from gencallbacks._compat.private import BatchNorm, datamodule_of
from gencallbacks._errors import checked_eta
from gencallbacks._isolation.isolate import Isolation
from gencallbacks._record.budget import operations_per_example
from gencallbacks._record.choose import choose_scorer
from gencallbacks._record.cost import Speeds
from gencallbacks._record.eval_module import BATCH_HOOKS, evaluating
from gencallbacks._record.examples import Examples
from gencallbacks._record.finite import SECONDS_TO_FIND_NAN, check_finite
from gencallbacks._record.heldout import Heldout, Outside
from gencallbacks._record.layers import sizes_of_layers
from gencallbacks._record.layout import takes_channels_last
from gencallbacks._record.loader_examples import as_loaded, examples_of, sample_digests
from gencallbacks._record.recorder import Recorder
from gencallbacks._store.arrays import checksum
from gencallbacks._store.identity import Fingerprint
from gencallbacks._study.fingerprint import digest
from gencallbacks._study.options import Options
from gencallbacks._study.plugins import plugin_notes
from gencallbacks._study.readable import Scalar, plan_settings
from gencallbacks._study.spec import StudySpec, store_for
from gencallbacks._train.attributes import DataAttributes
from gencallbacks._train.copies import Copies, try_a_copy
from gencallbacks._train.learner import Learner
from gencallbacks._train.training_data import groups_of, read_training_loader, training_data
from gencallbacks._train.weights import State, changed, is_finite, load_state


@dataclass(frozen=True, kw_only=True)
class Findings:
    """What training a copy for one step, and scoring it, has shown.

    Attributes:
        start: The initial weights, now with those of lazy layers.
        validate: Whether copies need validation.
        first_loss: The step's loss, rounded, for the fingerprint.
        examples: The user's whole training set, fit for scoring.
        data_digests: Of the pool, of its augmentation and of the validation data, for the fingerprint.
        deterministic: Whether a training can be expected to repeat bit for bit.
        operations: The arithmetic in one example's forward pass.
        speeds: How fast the parts of measuring are.
        setup_seconds: The time that it takes to make a copy and its Trainer.
        outside_examples: How many examples each run is scored on besides the pool.
        outside: See `Outside.describe`.
    """

    start: State
    validate: bool
    first_loss: str
    examples: Examples
    recorder: Recorder
    layer_sizes: dict[str, int]
    data_digests: tuple[list[str], str, str]
    deterministic: bool
    operations: float
    speeds: Speeds
    setup_seconds: float
    outside_examples: int
    notes: list[str]
    outside: tuple[str, str]


@dataclass(frozen=True)
class Prepared:
    """A study that is known to work. `fork` is False if its copies cannot run in a forked child."""

    spec: StudySpec
    copies: Copies
    found: Findings
    fork: bool


def prepare(
    options: Options,
    learner: Learner,
    identity: Fingerprint,
    settings: Mapping[str, Scalar],
    preserving: Callable[[], AbstractContextManager[Any]],
) -> Prepared:
    """Plan the study and try a copy, or raise `SetupError`.

    Args:
        identity: The parts of the fingerprint that had to be read earlier in the fit.
        settings: The learner's readable settings, which were read then too.
        preserving: Gives a context that puts back the user's state after their code has run.
    """
    trainer, datamodule = learner.parent, datamodule_of(learner.parent)
    with preserving() if options.loader_factory else nullcontext():
        loader = read_training_loader(trainer, options.loader_factory, options.unaugmented_dataset)
    plan = options.plan(len(loader.indices), groups_of(loader, options.groups))
    size = len(plan.pool_positions()) // 2
    data = training_data(loader, options.loader_factory, trainer.lightning_module, size, options.match == "steps")
    copies, outside = Copies(learner=learner, plan=plan, data=data), Outside(trainer, options.test_loader)
    learner.data_attributes = DataAttributes(loader.dataset, loader.options, datamodule)
    theirs = (loader.dataset, loader.options["collate_fn"], options.unaugmented_dataset, options.loss_fn)
    with Isolation(options, copies, outside, *theirs, around=preserving) as local:
        local.check_dataset(loader.dataset, int(loader.indices[0]))
        found = local.call(_try_and_score, options, copies, outside)
    learner.start, learner.validate = found.start, found.validate
    copies = replace(copies, plan=(plan := replace(plan, rerun=not found.deterministic)))
    if not any(is_a(callback, "callbacks.BaseFinetuning") for callback in learner.callbacks):
        checked_eta(options.eta, list(found.layer_sizes))
    draws = (loader.batch_size, loader.drop_last, loader.shuffle, loader.replacement, loader.weights, loader.draws)
    hooks = [getattr(type(datamodule), name, None) for name in BATCH_HOOKS]
    fingerprint = {
        "initial weights": checksum(learner.start)[:16],
        "data": digest(loader.indices, *found.data_digests, hooks),
        "first step": digest(found.first_loss),
        **identity,
        "training": digest(learner.settings, learner.callbacks, draws, options.match, options.loader_factory),
        "measurement": digest(options.loss_fn, options.layers),
        "plan": digest(plan.n, plan.twins, plan.repeats, plan.seed, options.identity(), *plan.identity()),
    }
    spec = StudySpec(
        options=options,
        plan=plan,
        fingerprint=fingerprint,
        store=store_for(options, fingerprint, trainer.default_root_dir),
        loss=found.recorder.scorer.loss_name,
        classification=found.recorder.scorer.classification,
        settings={**settings, **plan_settings(plan, loader.batch_size)},
        notes=[*found.notes, *data.notes, *_learner_notes(learner)],
        layer_sizes=found.layer_sizes,
        outside=found.outside,
    )
    spec.check()
    if spec.store.exists() and (stored := spec.store.pool_digest()) is not None:
        with Isolation(found.recorder, around=preserving, fork=local.fork) as again:
            again.call(found.recorder.check_pool, stored)
    return Prepared(spec, copies, found, local.fork)


def _try_and_score(options: Options, copies: Copies, outside: Outside) -> Findings:
    """Train a copy for a step, find its loss per example and its layers, and read the data."""
    learner, loader, plan = copies.learner, copies.data.spec, copies.plan
    examples, notes = examples_of(loader, options.unaugmented_dataset)
    pool = examples.pool_of(plan)
    tried = try_a_copy(copies)
    with evaluating(tried.fit.module, tried.fit.trainer) as host:
        moved = changed(learner.start, host.module)
        load_state(host.module, {} if is_finite(host.module) else learner.start)
        scorer = choose_scorer(host, pool, options.loss_fn)
        layout, audits = takes_channels_last(host, scorer, pool), pool.sizes is None
        recorder = Recorder(plan, scorer, pool, options.layers, outside, layout, audits)
        layers = recorder.layers_of(host, moved)
        layer_sizes = sizes_of_layers(host.module, layers)
        speeds = Speeds.of(host, scorer, pool, len(layers), sum(layer_sizes.values()))
        operations = operations_per_example(host, scorer, pool)
        notes += scorer.notes(host, pool)
        load_state(host.module, learner.start)
        check_finite(host, scorer, pool, SECONDS_TO_FIND_NAN)
    digests, repeated = sample_digests(pool)
    augmented = replace(as_loaded(loader), indices=pool.indices[:32])
    validation = Heldout(learner.parent, None, 1024).examples if learner.validate else None
    return Findings(
        start=learner.start,
        validate=bool(learner.validate),
        first_loss=tried.loss,
        examples=examples,
        recorder=recorder,
        layer_sizes=layer_sizes,
        data_digests=(digests, _stable_digest(augmented), _stable_digest(validation)),
        # An accelerator's kernels may add in any order, which one step need not show.
        deterministic=tried.repeats and (learner.device.type == "cpu" or torch.are_deterministic_algorithms_enabled()),
        operations=operations,
        speeds=speeds,
        setup_seconds=tried.seconds,
        outside_examples=len(outside),
        notes=[*notes, *repeated],
        outside=outside.describe(),
    )


def _stable_digest(examples: Examples | None) -> str:
    """The digest of examples that may be augmented. Empty if there are none, or their randomness cannot be seeded."""
    digests = {"" if examples is None else examples.take(slice(None)).digest() for _ in range(2)}
    return digests.pop() if len(digests) == 1 else ""


def _learner_notes(learner: Learner) -> list[str]:
    """The ways in which copies train differently from the user's own fit."""
    trainer, left_out = learner.parent, ", ".join(learner.left_out)
    has_batch_norm = any(isinstance(part, BatchNorm) for part in trainer.lightning_module.modules())
    notes = plugin_notes(learner)
    if left_out:
        notes.append(f"Copies train without {left_out}. Name in `copy_callbacks` any that shapes training.")
    if trainer.ckpt_path is not None:
        notes.append(
            "Your fit resumed from a checkpoint. Copies start from the weights that the module had before that."
        )
    if trainer.reload_dataloaders_every_n_epochs:  # type: ignore[attr-defined]
        notes.append("Your Trainer reloads its data; copies keep the examples and the batch size of the first epoch.")
    if trainer.world_size > 1 and has_batch_norm:
        notes.append("Copies train on one device, so BatchNorm sees the batches of all ranks together.")
    return notes
