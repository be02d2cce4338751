"""Everything that can be checked before the user's training starts, so that a refusal costs them nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from gencallbacks._compat.namespaces import is_a
from gencallbacks._compat.private import BatchNorm
from gencallbacks._errors import SetupError, checked_eta
from gencallbacks._isolation import network
from gencallbacks._isolation.isolation import Isolation, Snapshot
from gencallbacks._isolation.worker import WorkerDied
from gencallbacks._record.budget import operations_per_example
from gencallbacks._record.choose import choose_scorer
from gencallbacks._record.cost import Speeds
from gencallbacks._record.eval_module import BATCH_HOOKS, evaluating
from gencallbacks._record.examples import Examples
from gencallbacks._record.finite import SECONDS_TO_FIND_NAN, check_finite
from gencallbacks._record.heldout import Heldout, HeldoutSource, Outside
from gencallbacks._record.layers import sizes_of_layers
from gencallbacks._record.layout import takes_channels_last
from gencallbacks._record.loader_examples import as_loaded, examples_of, sample_digests
from gencallbacks._record.recorder import Recorder
from gencallbacks._store.arrays import checksum
from gencallbacks._store.identity import Fingerprint
from gencallbacks._store.store import Store
from gencallbacks._study import first_step
from gencallbacks._study.fingerprint import digest
from gencallbacks._study.options import Options
from gencallbacks._study.plugins import plugin_notes
from gencallbacks._study.readable import Scalar, plan_settings
from gencallbacks._study.spec import StudySpec, store_for
from gencallbacks._train.copies import Copies, try_a_copy
from gencallbacks._train.learner import Learner
from gencallbacks._train.randomness import Randomness
from gencallbacks._train.training_data import groups_of, read_training_loader, training_data
from gencallbacks._train.weights import State, changed, is_finite, load_state

_WITHHELD = {
    "network": "Your code sends something to a server. What copies send is dropped, and they get an empty answer.",
    "program": "Your code starts a program, which copies leave out. If it shapes training, they are another learner.",
}


@dataclass(frozen=True, kw_only=True)
class Findings:
    """What training a copy for one step, and scoring it, has shown.

    Attributes:
        lazy: The initial weights of lazy layers, which did not exist when the others were read.
        unfreezes: Whether a callback changes which layers train.
        validate: Whether copies need validation.
        first_step: The fingerprint's part with that step's loss.
        data_digests: Of the pool, of its augmentation and of the validation data, for the fingerprint.
        deterministic: Whether a training can be expected to repeat bit for bit.
        operations: The arithmetic in one example's forward pass.
        speeds: How fast the parts of measuring are.
        setup_seconds: The time that it takes to make a copy and its Trainer.
        outside_examples: How many examples each run is scored on besides the pool.
        outside: See `Outside.describe`.
    """

    lazy: State
    unfreezes: bool
    validate: bool
    first_step: str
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
class Planned:
    """The copies that a study will train, and its data, before any of the user's code has been tried."""

    copies: Copies
    outside: Outside
    data: Snapshot


@dataclass(frozen=True)
class Prepared:
    """A study that is known to work."""

    spec: StudySpec
    copies: Copies
    found: Findings


def plan_copies(options: Options, learner: Learner, snapshot: Snapshot) -> Planned:
    """Read the user's loaders, plan the study, and take the snapshot of the data. It may raise `SetupError`."""
    trainer = learner.parent
    with Randomness(trainer.train_dataloader, options.loader_factory).preserved():
        loader = read_training_loader(trainer, options.loader_factory, options.unaugmented_dataset)
    plan = options.plan(len(loader.indices), groups_of(loader, options.groups))
    size = len(plan.pool_positions()) // 2
    data = training_data(loader, options.loader_factory, trainer.lightning_module, size, options.match == "steps")
    heldout = HeldoutSource.of(trainer, options.test_loader)
    learner.training_starts((loader.dataset, loader.options), heldout.validation)
    loaded = trainer.train_dataloader, loader.dataset, loader.options["collate_fn"], learner.datamodule
    snapshot.take(*loaded, *learner.linked, *heldout.loaders, *options.users_objects)
    return Planned(Copies(learner=learner, plan=plan, data=data), Outside(heldout), snapshot)


def prepare(
    options: Options,
    planned: Planned,
    identity: Fingerprint,
    settings: Mapping[str, Scalar],
    left_out: Sequence[str],
    deadline: float,
) -> Prepared:
    """Try a copy and describe the study, or raise `SetupError`.

    Args:
        identity: The parts of the fingerprint that had to be read earlier in the fit.
        settings: The learner's readable settings, which were read then too.
        left_out: The names of the user's own callbacks that copies do not get.
        deadline: See `Isolation`.
    """
    with Isolation(planned.data, planned.copies.learner.device) as local:
        local.deadline = deadline
        try:
            found = local.call(_try_and_score, options, planned.copies, planned.outside)
        except WorkerDied as error:
            if error.was_killed:
                raise
            raise SetupError(
                f"A copy crashed in its first steps: {error}. Compiled code that may not write its file can do that. "
                "docs/safety.md shows how to skip it in copies. `Study` needs no copies."
            ) from error
        prepared = _described(options, planned.copies, found, identity, settings, left_out)
        if prepared.spec.store.exists() and (stored := prepared.spec.store.pool_digest()) is not None:
            local.call(found.recorder.check_pool, stored)
    return prepared


def _described(
    options: Options,
    copies: Copies,
    found: Findings,
    identity: Fingerprint,
    settings: Mapping[str, Scalar],
    left_out: Sequence[str],
) -> Prepared:
    learner, data, loader = copies.learner, copies.data, copies.data.spec
    trainer, datamodule = learner.parent, learner.datamodule
    learner.start.update(found.lazy)
    learner.validate = found.validate
    copies = replace(copies, plan=(plan := replace(copies.plan, rerun=not found.deterministic)))
    if not found.unfreezes:
        checked_eta(options.eta, list(found.layer_sizes))
    draws = (loader.batch_size, loader.drop_last, loader.shuffle, loader.replacement, loader.weights, loader.draws)
    hooks = [getattr(type(datamodule), name, None) for name in BATCH_HOOKS]
    fingerprint: Fingerprint = {
        "initial weights": checksum(learner.start)[:16],
        "data": digest(loader.indices, *found.data_digests, hooks),
        first_step.PART: found.first_step,
        **identity,
        "training": digest(learner.settings, draws, options.match, options.loader_factory),
        "measurement": digest(options.loss_fn, options.layers),
        "plan": digest(plan.n, plan.twins, plan.repeats, plan.seed, options.identity(), *plan.identity()),
    }
    own = store_for(options, fingerprint, trainer.default_root_dir)
    if options.out or not own.exists():
        beside = (Store(file.parent) for file in sorted(own.path.parent.glob("*/manifest.json")))
        fingerprint = first_step.as_stored(fingerprint, [own] if options.out else beside)
    spec = StudySpec(
        options=options,
        plan=plan,
        fingerprint=fingerprint,
        store=store_for(options, fingerprint, trainer.default_root_dir),
        loss=found.recorder.scorer.loss_name,
        classification=found.recorder.scorer.classification,
        settings={**settings, **plan_settings(plan, loader.batch_size)},
        notes=[*found.notes, *data.notes, *_learner_notes(learner, ", ".join(left_out))],
        layer_sizes=found.layer_sizes,
        outside=found.outside,
    )
    spec.check()
    return Prepared(spec, copies, found)


def _try_and_score(options: Options, copies: Copies, outside: Outside) -> Findings:
    """Train a copy for a step, find its loss per example and its layers, and read the data."""
    learner, loader, plan = copies.learner, copies.data.spec, copies.plan
    examples, notes = examples_of(loader, options.unaugmented_dataset)
    pool = examples.pool_of(plan)
    known = set(learner.start)
    tried = try_a_copy(copies)
    with evaluating(tried.fit.module, tried.fit.trainer, on_cpu=learner.on_cpu) as host:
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
    validation = Heldout(outside.source.of_validation(), 1024).examples if learner.validate else None
    return Findings(
        lazy={name: array for name, array in learner.start.items() if name not in known},
        unfreezes=any(is_a(callback, "callbacks.BaseFinetuning") for callback in learner.callbacks),
        validate=bool(learner.validate),
        first_step=first_step.first_step(learner.device, tried.loss, tried.steady_loss),
        recorder=recorder,
        layer_sizes=layer_sizes,
        data_digests=(digests, _stable_digest(augmented), _stable_digest(validation)),
        # An accelerator's kernels may add in any order, which one step need not show.
        deterministic=tried.repeats and (learner.device.type == "cpu" or torch.get_deterministic_debug_mode() == 2),
        operations=operations,
        speeds=speeds,
        setup_seconds=tried.seconds,
        outside_examples=len(outside),
        notes=[*notes, *repeated, *(_WITHHELD[each] for each in sorted(network.withheld))],
        outside=outside.describe(),
    )


def _stable_digest(examples: Examples | None) -> str:
    """The digest of examples that may be augmented. Empty if there are none, or their randomness cannot be seeded."""
    digests = {"" if examples is None else examples.take(slice(None)).digest() for _ in range(2)}
    return digests.pop() if len(digests) == 1 else ""


def _learner_notes(learner: Learner, left_out: str) -> list[str]:
    """The ways in which copies train differently from the user's own fit."""
    trainer = learner.parent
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
