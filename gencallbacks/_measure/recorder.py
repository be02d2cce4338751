"""Turns trained modules into records: first their scores, and then each entry of `MEASUREMENTS`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from gencallbacks._errors import SetupError
from gencallbacks._examples.class_names import class_names
from gencallbacks._examples.examples import Examples
from gencallbacks._examples.file_paths import file_paths
from gencallbacks._measure.budget import witnessed_checkpoints
from gencallbacks._measure.layers import LayerSpec, Patterns, find_layers, sizes_of_layers
from gencallbacks._measure.measurements import MeasuredModel, MeasurementContext, measure_all
from gencallbacks._measure.outside import OutsideExamples
from gencallbacks._measure.trajectory import Tracked
from gencallbacks._plan import FIRST_RUN, Job, Plan
from gencallbacks._scoring.eval_module import EvalModule
from gencallbacks._scoring.evaluated_weights import EvaluatedWeights, doubles, load_evaluated
from gencallbacks._scoring.finite import check_finite
from gencallbacks._scoring.first_use import order_of_use
from gencallbacks._scoring.scorers import Scorer
from gencallbacks._scoring.selftest import self_test
from gencallbacks._state.weights import changed, is_finite, load_fitting, real_array, state_of, uncompiled_name
from gencallbacks._store.arrays import Arrays, under
from gencallbacks._store.pool_arrays import path_arrays, pool_columns, run_arrays
from gencallbacks._store.records import END, Manifest, Pool, Record


@dataclass
class Recorder:
    """Measures the runs of one study. Each method works in `evaluator`, a module in eval mode.

    Attributes:
        plan: The study's plan.
        scorer: Reads each example's score and loss from the module.
        pool: The examples that every run is scored on.
        patterns: The user's `layers`.
        outside: The user's held-out examples, on which runs are scored too.
        channels_last: Whether copies may be scored in that layout.
        audits: Whether the runs help to audit the user's own model.
        measure: The user's own measurement of each run.
    """

    plan: Plan
    scorer: Scorer
    pool: Examples
    patterns: Patterns
    outside: OutsideExamples
    channels_last: bool = False
    audits: bool = False
    measure: Callable[..., object] | None = None
    _context: MeasurementContext | None = field(default=None, init=False)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_context": None}

    def forget(self) -> None:
        """Free what is only kept to save time: batches, and the gradients at the start."""
        self._context = None
        self.pool.forget_batches()
        self.outside.forget_batches()

    def layers(self, evaluator: EvalModule, moved: list[str], evaluated: EvaluatedWeights) -> list[LayerSpec]:
        """The module's layers in the order of use. `moved` names the tensors that training has changed."""
        order = order_of_use(evaluator.module, lambda: self.scorer.read(evaluator, self.scorer.alone(self.pool, 0)))
        return find_layers(evaluator.module, self.patterns, moved, order, doubles(evaluator.module, evaluated, order))

    def layers_of(self, evaluator: EvalModule, moved: list[str]) -> list[LayerSpec]:
        """The same for a module whose evaluated weights have not been put in place yet."""
        return self.layers(evaluator, moved, load_evaluated(evaluator, self.scorer, self.pool))

    def audited(self, manifest: Manifest) -> Examples | None:
        """The held-out examples of the audit. None if the runs help with none."""
        return self.outside.audited(manifest.witnessed_pairs) if self.audits else None

    def record(self, job: Job, evaluator: EvalModule, tracked: Tracked, start: Arrays, manifest: Manifest) -> Record:
        """The record of the trained copy that the evaluator holds. This overwrites the evaluator's weights.

        `start` has its initial weights.
        """
        evaluated = load_evaluated(evaluator, self.scorer, self.pool)
        # Weights that are put in place for a validation were not followed.
        tracked = Tracked() if evaluated.in_place else tracked.with_shadows(evaluated.shadows)
        state = state_of(evaluator.module)
        record = Record(job=job, coins=self.plan.coins(job), pool_digest=self.pool.digest(), epochs=tracked.epochs)
        if not is_finite(evaluator.module):
            return self._diverged(record, evaluator, start)
        scorer, scores, final = self.scorer.fitted(evaluator, self.pool), {}, {}
        # Twins and repeats need no scores.
        if job.kind in ("run", "smaller"):
            scores = scorer.score(evaluator, self.pool, scorer.with_predictions(len(self.pool)))
            if not np.isfinite(scores["score"]).all():
                return self._diverged(record, evaluator, start)
            final = {**run_arrays(scores, self.pool.sizes), **self.outside.losses(evaluator, scorer)}
        # The learning curve needs nothing else.
        if job.share != 1:
            return replace(record, final=final)
        if job == FIRST_RUN:
            record = replace(
                record, notes=[*evaluated.notes, *self._tested(scorer, evaluator).notes(evaluator, self.pool)]
            )
        moved = changed(start, evaluator.module)
        layers = self.layers(evaluator, moved, evaluated)
        parameters = sum(sizes_of_layers(evaluator.module, layers).values())
        outside = list(under(final, "outside/").values())
        scores_outside = bool(outside and np.isfinite(outside).all())
        model = MeasuredModel(job, None, state, layers, scorer, parameters, scores_outside, "probabilities" in scores)
        if self._context is None:
            self._context = MeasurementContext(
                self.plan, manifest, self.pool, start, self.audited(manifest), self.measure
            )
        found, failures = measure_all(_at_checkpoints(model, tracked.snapshots, manifest), evaluator, self._context)
        buffers = {uncompiled_name(name) for name, _ in evaluator.module.named_buffers()} & state.keys()
        return replace(
            record,
            layers=[layer.name for layer in layers],
            parameters=parameters,
            outside_layers=sorted({*moved, *buffers}.difference(*(layer.weights for layer in layers))),
            final={**final, **_trajectories(tracked.norms, layers), **found.get(None, {})},
            by_epoch={epoch: arrays for epoch, arrays in found.items() if epoch is not None},
            failures=failures,
        )

    def describe_pool(self, evaluator: EvalModule, start: Arrays) -> Pool:
        """What all runs share. The labels are read as the step gives them to its loss, under the initial weights."""
        pool = self.pool
        load_fitting(evaluator.module, start)
        scores = self.scorer.score(evaluator, pool)
        columns = pool_columns(scores, {"pool": pool.indices, "source": pool.source_indices()}, pool.sizes)
        if "label" in scores:
            columns.update(path_arrays(file_paths(pool.dataset, pool.indices, scores["label"]), pool.sizes))
        names = class_names(evaluator.module, pool, self.scorer.classes)
        return Pool(signature=self.plan.signature(), columns=columns, digest=pool.digest(), classes=names)

    def check_pool(self, digest: str) -> None:
        """Refuse a stored pool with this digest if it differs from ours beyond the part that the fingerprint covers."""
        if digest != self.pool.digest():
            raise SetupError("The stored runs were made on other data than this. Choose another `out` for this study.")

    def _diverged(self, record: Record, evaluator: EvalModule, start: Arrays) -> Record:
        """The record of a training that ended in NaN. The first run raises `SetupError` if an example is the cause."""
        if record.job == FIRST_RUN:
            load_fitting(evaluator.module, start)
            check_finite(evaluator, self.scorer, self.pool)
        return replace(record, diverged=True)

    def _tested(self, scorer: Scorer, evaluator: EvalModule) -> Scorer:
        """Untrained weights can hide a fault from the first test: a head of zeros gives every example one score."""
        try:
            return self_test(scorer, evaluator, self.pool)
        except SetupError as cause:
            message = f"The trained model has no loss per example: {cause}. Pass a `loss_fn` that has one."
            raise SetupError(message) from None


def _at_checkpoints(final: MeasuredModel, snapshots: Arrays, manifest: Manifest) -> list[MeasuredModel]:
    """The model as it ended, and at each checkpoint whose weights still fit the module."""
    models = [final]
    if witnessed_checkpoints(manifest) > len(manifest.checkpoints) and final.job.kind == "run":
        models.append(replace(final, epoch=END))
    if final.job.kind != "repeat":
        for epoch in manifest.checkpoints:
            then = under(snapshots, f"{epoch}/")
            if then and all(_fits(then[name], final.weights.get(name)) for name in then):
                models.append(replace(final, epoch=epoch, weights={**final.weights, **then}))
    return models


def _fits(array: np.ndarray, other: np.ndarray | None) -> bool:
    return other is not None and real_array(array).shape == real_array(other).shape


def _trajectories(norms: Arrays, layers: list[LayerSpec]) -> dict[str, np.ndarray]:
    """The trajectories of single parameters, combined into those of layers."""
    return {
        f"trajectory/{layer.name}": np.linalg.norm([norms[name] for name in layer.weights], axis=0)
        for layer in layers
        if all(name in norms for name in layer.weights)
    }
