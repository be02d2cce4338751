"""Turns trained modules into records: first their own scores, then the measurements against the reference."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from gencallbacks._errors import SetupError, describe, log
from gencallbacks._plan import REFERENCE, Job, Plan
from gencallbacks._record import activations
from gencallbacks._record.eval_module import EvalModule
from gencallbacks._record.evaluated import Evaluated, doubles, load_evaluated
from gencallbacks._record.examples import Examples
from gencallbacks._record.file_paths import file_paths
from gencallbacks._record.finite import check_finite
from gencallbacks._record.heldout import Outside
from gencallbacks._record.layers import LayerSpec, Patterns, find_layers, order_of_use
from gencallbacks._record.measurements import Context, Model, measure_all, on_device
from gencallbacks._record.pool_arrays import path_arrays, reference_arrays, run_arrays
from gencallbacks._record.scorers import Scorer
from gencallbacks._record.selftest import self_test
from gencallbacks._store.arrays import Arrays, under
from gencallbacks._store.records import END, SCORING, Manifest, Record, Reference, WaitingRun
from gencallbacks._train.loaders import unwrap_subsets
from gencallbacks._train.memory import raise_if_out_of_memory
from gencallbacks._train.weights import changed, is_finite, load_state, sizes_of, state_of, uncompiled_name


@dataclass
class Recorder:
    """Measures the runs of one study. Each method works in `host`, a module in eval mode.

    Attributes:
        plan: The study's plan.
        scorer: Reads each example's score and loss from the module.
        pool: The examples that every run is scored on.
        patterns: The user's `layers`.
        outside: The user's held-out examples, on which runs are scored too.
        channels_last: Whether copies may be scored in that layout.
    """

    plan: Plan
    scorer: Scorer
    pool: Examples
    patterns: Patterns
    outside: Outside
    channels_last: bool = False
    _context: Context | None = field(default=None, init=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_context": None}

    def forget(self) -> None:
        """Free what is only kept to save time: batches, the reference's activations and its gradients."""
        self._context = None
        self.pool.forget_batches()
        self.outside.forget_batches()

    def layers(self, host: EvalModule, moved: list[str], evaluated: Evaluated) -> list[LayerSpec]:
        """The module's layers in the order of use. `moved` names the tensors that training has changed."""
        order = order_of_use(host.module, lambda: self.scorer.read(host, self.scorer.alone(self.pool, 0)))
        return find_layers(host.module, self.patterns, moved, order, doubles(host.module, evaluated, order))

    def layers_of(self, host: EvalModule, moved: list[str]) -> list[LayerSpec]:
        """The same for a module whose evaluated weights have not been put in place yet."""
        return self.layers(host, moved, load_evaluated(host, self.scorer, self.pool))

    def score(self, job: Job, host: EvalModule, tracked: dict[str, Any]) -> WaitingRun:
        """Record the trained copy that the host holds, as far as that needs no reference.

        `tracked` is its `Trajectory.recorded`, if it was followed. Twins and repeats need no scores.
        """
        tracked = load_evaluated(host, self.scorer, self.pool).tracked(tracked)
        return self._scored(job, host, tracked)[0]

    def _scored(self, job: Job, host: EvalModule, tracked: dict[str, Any]) -> tuple[WaitingRun, dict[str, np.ndarray]]:
        """The record of the weights that the host holds, and the scorer's results."""
        state, scores, final = state_of(host.module), {}, {}
        record = WaitingRun(job=job, coins=self.plan.coins(job), epochs=tracked.get("epochs", []))
        if (sound := is_finite(state, host.module)) and job.kind in ("reference", "run", "smaller"):
            scorer = self.scorer.fitted(host, self.pool)
            final = run_arrays(scores := scorer.score(host, self.pool), self.pool.sizes)
            final.update(self.outside.losses(host, scorer) if job != REFERENCE else {})
        if not sound or not np.isfinite(scores.get("score", 0)).all():
            return replace(record, diverged=True), {}
        final.update({f"trajectory/{name}": rows for name, rows in tracked.get("trajectory", {}).items()})
        return replace(record, final=final, state=state, snapshots=tracked.get("snapshots", {})), scores

    def reference(self, host: EvalModule, start: Arrays, notes: list[str], manifest: Manifest) -> Reference:
        """Record the trained reference, with what all runs share: the layers, the pool and the cells of its inputs."""
        evaluated = load_evaluated(host, self.scorer, self.pool)
        (own, scores), moved = self._scored(REFERENCE, host, {}), changed(start, host.module)
        dataset, source = unwrap_subsets(self.pool.dataset, self.pool.indices, lambda _: False)
        # The datamodules in `gencallbacks.data` say which of their source's examples they have drawn.
        source = getattr(dataset, "_drawn", np.arange(source.max() + 1))[source]
        indices = {"pool": self.pool.indices, "source": source}
        final = {**own.final, **reference_arrays(scores, indices, self.pool.sizes)}
        if "label" in scores:
            paths = file_paths(self.pool.dataset, self.pool.indices, scores["label"])
            final.update(path_arrays(paths, self.pool.sizes))
        if own.diverged:
            load_state(host.module, start)
            check_finite(host, self.scorer, self.pool)
            layers, chain_note = find_layers(host.module, self.patterns, moved), "the reference run diverged"
        else:
            notes = [*notes, *evaluated.notes, *self._tested_scorer(host).notes(host, self.pool)]
            layers = self.layers(host, moved, evaluated)
            chain_note = self._add_cells(final, host, layers, manifest.budget_pairs is not None)
        trained = [name for layer in layers for name in layer.weights if name in own.state]
        # What is frozen is the same in every run, so it need not be stored.
        kept = {*moved, *trained, *(uncompiled_name(name) for name, _ in host.module.named_buffers())}
        classes = getattr(dataset, "classes", None)
        return Reference(
            job=REFERENCE,
            coins=own.coins,
            diverged=own.diverged,
            final=final,
            state={name: array for name, array in own.state.items() if name in kept},
            layers=list(map(asdict, layers)),
            pool_digest=self.pool.digest(),
            classes=list(map(str, classes)) if isinstance(classes, list | tuple) else [],
            parameters=sum(size for name, size in sizes_of(host.module).items() if name in trained),
            chain_note=chain_note,
            notes=notes,
            scoring=SCORING,
        )

    def check_pool(self, digest: str) -> None:
        """Refuse a stored pool with this digest if it differs from ours beyond the part that the fingerprint covers."""
        if digest != self.pool.digest():
            raise SetupError("The stored runs were made on other data than this. Choose another `out` for this study.")

    def measure(self, run: WaitingRun, host: EvalModule, reference: Reference, manifest: Manifest) -> Record:
        """Take every measurement of `MEASUREMENTS` that applies to a run. This overwrites the host's weights."""
        if self._context is None or self._context.digest != reference.digest:
            self.check_pool(reference.pool_digest)
            load_state(host.module, reference.state)
            self._context = Context(reference, self.scorer.fitted(host, self.pool), self.pool, manifest, host.device)
        # The learning curve needs only the scores.
        context, models = self._context, [] if run.diverged or run.job.share != 1 else _models_of(run, host, manifest)
        found, failures = measure_all(models, host, context)
        final = {**_with_layers_trajectories(run.final, context.layers), **found.get(None, {})}
        by_epoch = {epoch: arrays for epoch, arrays in found.items() if epoch is not None}
        record = Record(job=run.job, coins=run.coins, diverged=run.diverged, epochs=run.epochs)
        return replace(record, reference=context.digest, final=final, by_epoch=by_epoch, failures=failures)

    def _tested_scorer(self, host: EvalModule) -> Scorer:
        """Untrained weights can hide a fault from the first test: a head of zeros gives every example one score."""
        try:
            return self_test(self.scorer.fitted(host, self.pool), host, self.pool)
        except SetupError as cause:
            message = f"The trained model has no loss per example: {cause}. Pass a `loss_fn` that has one."
            raise SetupError(message) from None

    def _add_cells(
        self, final: dict[str, np.ndarray], host: EvalModule, layers: list[LayerSpec], budgeted: bool
    ) -> str:
        """Add the clusters of the inputs to the reference's arrays, or return the reason that there are none."""
        try:
            final["cells"] = activations.Chain(
                host, self.scorer, layers, activations.examples_in(self.pool, budgeted)
            ).cells()
        except activations.NoChain as reason:
            return str(reason)
        except Exception as error:
            raise_if_out_of_memory(error)
            log.warning("The activations could not be read.", exc_info=True)
            return f"the activations could not be read ({describe(error)})"
        return ""


def _models_of(run: WaitingRun, host: EvalModule, manifest: Manifest) -> list[Model]:
    """The run as it ended, and at each checkpoint whose weights still fit the module."""
    final = on_device(run.state, host.device)
    models = [Model(run.job, None, final)]
    for epoch in manifest.checkpoints if run.job.kind != "repeat" else ():
        then = on_device(under(run.snapshots, f"{epoch}/"), host.device)
        if then and all(name in final and final[name].shape == tensor.shape for name, tensor in then.items()):
            models.append(Model(run.job, epoch, {**final, **then}))
    return (
        [*models, Model(run.job, END, final)] if manifest.checkpoints and manifest.curve_pairs < manifest.n else models
    )


def _with_layers_trajectories(final: Arrays, layers: list[LayerSpec]) -> dict[str, np.ndarray]:
    """A run's arrays, with the trajectories of single parameters combined into those of layers."""
    norms, found = under(final, "trajectory/"), {k: v for k, v in final.items() if not k.startswith("trajectory/")}
    for layer in layers:
        if all(name in norms for name in layer.weights):
            found[f"trajectory/{layer.name}"] = np.linalg.norm([norms[name] for name in layer.weights], axis=0)
    return found
