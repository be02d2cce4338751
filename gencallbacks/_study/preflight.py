"""Everything that can be checked before the user's training starts, so that a refusal costs them nothing."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace

import torch

from gencallbacks._compat.namespaces import is_a
from gencallbacks._compat.private import BatchNorm
from gencallbacks._errors import SetupError, describe
from gencallbacks._examples.descriptions import check_descriptions
from gencallbacks._examples.examples import Examples
from gencallbacks._examples.from_loader import as_loaded, examples_of, overlap, sample_digests, with_repeats_together
from gencallbacks._examples.heldout import Heldout, HeldoutSource
from gencallbacks._loaders.reloading import ReloadedLoaders
from gencallbacks._loaders.training_data import TrainingData, TrainingSource, groups_of
from gencallbacks._measure.budget import operations_per_example
from gencallbacks._measure.cost import MeasuringSpeeds
from gencallbacks._measure.layers import sizes_of_layers
from gencallbacks._measure.outside import OutsideExamples
from gencallbacks._measure.recorder import Recorder
from gencallbacks._measure.users_measure import measure_module
from gencallbacks._plan import FIRST_RUN, Plan
from gencallbacks._scoring.channels_last import takes_channels_last
from gencallbacks._scoring.choose import choose_scorer
from gencallbacks._scoring.eval_module import BATCH_HOOKS, EvalModule, evaluating
from gencallbacks._scoring.find_trunk import find_trunk
from gencallbacks._scoring.finite import SECONDS_TO_FIND_NAN, check_finite
from gencallbacks._scoring.loss_form import loss_form
from gencallbacks._state.memory import raise_if_out_of_memory
from gencallbacks._state.weights import State, changed, is_finite, load_state
from gencallbacks._store.arrays import checksum
from gencallbacks._store.identity import Fingerprint
from gencallbacks._study.fingerprint import digest
from gencallbacks._study.options import Options
from gencallbacks._study.own_model import check_metric_of
from gencallbacks._study.readable_settings import Scalar, plan_settings, sampler_setting
from gencallbacks._study.spec import StudySpec, store_for
from gencallbacks._study.strategies import strategy_notes, strategy_parts
from gencallbacks._train.copies import Copies, try_a_copy
from gencallbacks._train.learner import Learner
from gencallbacks._trunk.frozen import FrozenTrunk
from gencallbacks._validation import checked_eta
from gencallbacks._workers import network
from gencallbacks._workers.isolation import Isolation, Snapshot
from gencallbacks._workers.worker import WorkerDied

_WITHHELD = {
    "network": "Your code sends something to a server. What copies send is dropped, and they get an empty answer.",
    "program": "Your code starts a program, which copies leave out.",
}


@dataclass(frozen=True, kw_only=True)
class PreflightFindings:
    """What reading the data, training a copy for one step, and scoring it have shown.

    Attributes:
        lazy: The initial weights of lazy layers, which did not exist when the others were read.
        left_out: The callbacks that fail in a copy, by their places.
        may_unfreeze: Whether a callback may change which layers train.
        augmented: Whether the loader gives other values on each fetch.
        data_digests: Of the pool, of its augmentation and of the validation data, for the fingerprint.
        operations: The arithmetic in one example's forward pass.
        speeds: How fast the parts of measuring are.
        setup_seconds: The time that it takes to make a copy and its Trainer.
        outside_examples: How many examples each run is scored on besides the pool.
        outside: See `OutsideExamples.describe`.
        has_descriptions: Whether the examples have pictures or texts.
    """

    plan: Plan
    data: TrainingData
    lazy: State
    left_out: dict[int, str]
    may_unfreeze: bool
    recorder: Recorder
    trunk: FrozenTrunk
    loss_form: str
    layer_sizes: dict[str, int]
    augmented: bool
    data_digests: tuple[list[str], str, str]
    operations: float
    speeds: MeasuringSpeeds
    setup_seconds: float
    outside_examples: int
    notes: list[str]
    outside: tuple[str, str]
    has_descriptions: bool


@dataclass(frozen=True)
class CapturedFit:
    """The learner and its data, before any of the user's code has been tried.

    Attributes:
        source: The training data that the pool is drawn from. If the fit reloads its data, that is the last.
    """

    learner: Learner
    source: TrainingSource
    heldout: HeldoutSource
    data: Snapshot


@dataclass(frozen=True)
class PreparedStudy:
    """A study that is known to work."""

    spec: StudySpec
    copies: Copies
    found: PreflightFindings


def capture_fit(options: Options, learner: Learner, snapshot: Snapshot) -> CapturedFit:
    """Take the snapshot of the data, as the training starts."""
    source, heldout = TrainingSource.of(learner.parent), HeldoutSource.of(learner.parent, options.test_loader)
    learner.training_starts(source, heldout.validation)
    snapshot.take(source.loader, learner.datamodule, *learner.linked, *heldout.loaders, *options.users_objects)
    return CapturedFit(learner, source, heldout, snapshot)


def with_last_loaders(planned: CapturedFit, options: Options) -> CapturedFit:
    """The same with the loaders on which the fit has ended."""
    trainer = planned.learner.parent
    source, heldout = TrainingSource.of(trainer), HeldoutSource.of(trainer, options.test_loader)
    if source.loader is planned.source.loader:
        return planned
    planned.data.take(source.loader, *heldout.loaders)
    return replace(planned, source=source, heldout=heldout)


def prepare(
    options: Options, planned: CapturedFit, identity: Fingerprint, settings: Mapping[str, Scalar], deadline: float
) -> PreparedStudy:
    """Try a copy and describe the study, or raise `SetupError`.

    Args:
        identity: The parts of the fingerprint that had to be read earlier in the fit.
        settings: The learner's readable settings, which were read then too.
        deadline: See `Isolation`.
    """
    with Isolation(planned.data, planned.learner.device) as local:
        local.deadline = deadline
        try:
            found = local.call(_try_and_score, options, planned.learner, planned.source, planned.heldout)
        except WorkerDied as error:
            if error.was_killed:
                raise
            raise SetupError(
                f"A copy crashed in its first steps: {error}. Compiled code that may not write its file can do that. "
                "docs/reference/safety.md shows how to skip it in copies. `Study` needs no copies."
            ) from error
        prepared = _described(options, planned.learner, found, identity, settings)
        stored = prepared.spec.store.pool_digest() if prepared.spec.store.exists() else None
        if stored is not None:
            local.call(found.recorder.check_pool, stored)
    return prepared


def _described(
    options: Options, learner: Learner, found: PreflightFindings, identity: Fingerprint, settings: Mapping[str, Scalar]
) -> PreparedStudy:
    plan, loader, trainer = found.plan, found.data.users, learner.parent
    learner.start.update(found.lazy)
    learner.left_out = list(found.left_out)
    if not found.may_unfreeze:
        checked_eta(options.eta, list(found.layer_sizes))
    draws = (loader.batch_size, loader.drop_last, loader.shuffle, loader.replacement, loader.weights, loader.draws)
    hooks = [getattr(type(learner.datamodule), name, None) for name in BATCH_HOOKS]
    fingerprint: Fingerprint = {
        "initial weights": checksum(learner.start)[:16],
        "data": digest(loader.indices, *found.data_digests, hooks),
        **identity,
        "training": digest(identity["training"], asdict(learner.settings), draws, options.match, options.validate),
        "plan": digest(plan.n, plan.twins, plan.repeats, plan.seed, options.identity(), *plan.identity()),
    }
    lacking = [*(f"your callback {name}" for name in found.left_out.values()), *strategy_parts(trainer)]
    spec = StudySpec(
        options=options,
        plan=plan,
        fingerprint=fingerprint,
        store=store_for(options, fingerprint, trainer.default_root_dir),
        loss=found.recorder.scorer.loss_name,
        classification=found.recorder.scorer.classification,
        loss_form=found.loss_form,
        left_out=" and ".join(lacking),
        settings={**settings, **sampler_setting(trainer.train_dataloader), **plan_settings(plan, loader.batch_size)},
        notes=[*found.notes, *found.data.notes(), *strategy_notes(trainer)],
        layer_sizes=found.layer_sizes,
        outside=found.outside,
    )
    spec.check()
    return PreparedStudy(spec, Copies(learner=learner, plan=plan, data=found.data, trunk=found.trunk), found)


def read_data(
    options: Options, learner: Learner, source: TrainingSource, heldout: HeldoutSource
) -> tuple[Copies, Examples, list[str]]:
    """The copies of the study, the examples to score, and notes on those."""
    factory, plain = options.loader_factory, options.unaugmented_dataset
    loader = source.to_resample(heldout.dataset, factory, plain)
    examples, notes = examples_of(loader, plain, heldout.dataset)
    groups, repeats = with_repeats_together(examples, groups_of(loader, options.groups))
    plan = options.plan(len(loader.indices), groups, found=bool(repeats))
    data = TrainingData(
        users=loader,
        size=len(plan.pool_positions()) // 2,
        equal_steps=options.match == "steps",
        factory=factory,
        reloading=None if source.loader is learner.source.loader else ReloadedLoaders(loader),
        needs_two=loader.batch_size > 1 and any(isinstance(part, BatchNorm) for part in learner.template.modules()),
    )
    return Copies(learner=learner, plan=plan, data=data), examples, [*notes, *repeats]


def _try_and_score(
    options: Options, learner: Learner, source: TrainingSource, heldout: HeldoutSource
) -> PreflightFindings:
    """Read the data, train a copy for a step, and find its loss per example and its layers."""
    copies, examples, notes = read_data(options, learner, source, heldout)
    plan, outside, known = copies.plan, OutsideExamples(heldout), set(learner.start)
    pool = examples.pool_of(plan)
    outside.compare_with(examples)
    validation = Heldout(heldout.of_validation(), 1024).examples if learner.validates else None
    tried = try_a_copy(copies)
    # An accelerator's kernels may add in any order, which one step need not show.
    deterministic = tried.repeats and (learner.device.type == "cpu" or torch.get_deterministic_debug_mode() == 2)
    with evaluating(tried.fit.module, tried.fit.trainer, on_cpu=learner.on_cpu) as evaluator:
        moved = changed(learner.start, evaluator.module)
        load_state(evaluator.module, {} if is_finite(evaluator.module) else learner.start)
        scorer = choose_scorer(
            evaluator, pool, options.loss_fn, validation is not None and overlap(examples, validation)
        )
        layout, audits = takes_channels_last(evaluator, scorer, pool), pool.sizes is None
        recorder = Recorder(plan, scorer, pool, options.layers, outside, layout, audits, options.measure)
        layers = recorder.layers_of(evaluator, moved)
        layer_sizes = sizes_of_layers(evaluator.module, layers)
        trunk = find_trunk(evaluator, scorer, pool, moved, learner.start)
        with trunk.reused(evaluator.module, learner.start, training=False):
            speeds = MeasuringSpeeds.of(evaluator, scorer, pool, len(layers), sum(layer_sizes.values()))
        operations, form = operations_per_example(evaluator, scorer, pool), loss_form(evaluator, scorer, pool)
        notes += scorer.notes(evaluator, pool)
        check_metric_of(options, evaluator, scorer, pool)
        check_measure(options, evaluator, pool, plan)
        load_state(evaluator.module, learner.start)
        check_finite(evaluator, scorer, pool, SECONDS_TO_FIND_NAN)
    augmented = replace(as_loaded(copies.data.users), indices=pool.indices[:32])
    return PreflightFindings(
        plan=replace(plan, rerun=not deterministic),
        data=copies.data,
        lazy={name: array for name, array in learner.start.items() if name not in known},
        left_out={place: type(learner.callbacks[place]).__name__ for place in learner.left_out},
        may_unfreeze=not all(
            is_a(each, "callbacks.EarlyStopping", "callbacks.Checkpoint") for each in learner.callbacks
        ),
        recorder=recorder,
        trunk=trunk,
        loss_form=form,
        layer_sizes=layer_sizes,
        augmented=augmented.is_random(),
        data_digests=(sample_digests(pool), _stable_digest(augmented), _stable_digest(validation)),
        operations=operations,
        speeds=speeds,
        setup_seconds=tried.seconds,
        outside_examples=len(outside),
        notes=[*notes, *(_WITHHELD[each] for each in sorted(network.withheld))],
        outside=outside.describe(),
        has_descriptions=check_descriptions(pool, options.describe),
    )


def check_measure(options: Options, evaluator: EvalModule, pool: Examples, plan: Plan) -> None:
    """Raise `SetupError` if the user's `measure` fails, as it then would after every run."""
    if options.measure is None:
        return
    try:
        measure_module(options.measure, evaluator, pool, plan, FIRST_RUN)
    except Exception as error:
        raise_if_out_of_memory(error)
        raise SetupError(f"`measure` cannot be used: {describe(error)}") from error


def _stable_digest(examples: Examples | None) -> str:
    """The digest of examples that may be augmented. Empty if there are none, or their randomness cannot be seeded."""
    digests = {"" if examples is None else examples.take(slice(None)).digest() for _ in range(2)}
    return digests.pop() if len(digests) == 1 else ""
