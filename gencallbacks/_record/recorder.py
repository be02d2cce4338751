"""Turns a trained module into a record, as far as that needs no reference."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from gencallbacks._errors import SetupError, describe, log
from gencallbacks._plan import Job
from gencallbacks._record import activations
from gencallbacks._record.eval_module import EvalModule
from gencallbacks._record.examples import Examples
from gencallbacks._record.layers import LayerSpec, Patterns, find_layers, order_of_use
from gencallbacks._record.scorers import Scorer
from gencallbacks._record.selftest import self_test
from gencallbacks._store.records import Record
from gencallbacks._train.loaders import unwrap_subsets
from gencallbacks._train.weights import State, changed, is_finite, plain_name, state_of


def trace_layers(
    model: EvalModule, scorer: Scorer, examples: Examples, patterns: Patterns, moved: list[str]
) -> list[LayerSpec]:
    order = order_of_use(model.module, lambda: scorer.read(model, scorer.alone(examples, 0)))
    return find_layers(model.module, patterns, moved, order)


def record_run(job: Job, coins: np.ndarray, model: EvalModule, scorer: Scorer, pool: Examples) -> Record:
    """A run's own scores, and its full weights until it is probed. Twins and repeats need only the weights."""
    state = state_of(model.module)
    record = Record(**asdict(job), coins=coins)
    if not is_finite(state, model.module):
        return replace(record, diverged=True)
    if job.kind in ("twin", "repeat"):
        return replace(record, state=state)
    scores = {name: values.reshape(-1, 2) for name, values in scorer.score(model, scorer.batches(pool)).items()}
    if not np.isfinite(scores["score"]).all():
        return replace(record, diverged=True)
    labels = scores.get("label") if job.kind == "reference" else None
    return replace(
        record,
        state=state,
        score=scores["score"],
        loss=scores["loss"],
        predicted=scores.get("predicted"),
        labels=labels,
    )


def describe_reference(
    record: Record, model: EvalModule, scorer: Scorer, pool: Examples, patterns: Patterns, start: State
) -> Record:
    """Add what all runs share: the layers, the pool and the cells of its inputs."""
    record = replace(record, pool=pool.indices.reshape(-1, 2), pool_digest=pool.digest(), **_origin(pool))
    record = replace(record, trajectory={}, snapshots={})
    moved = changed(start, model.module)
    if record.diverged:
        layers = find_layers(model.module, patterns, moved)
        return replace(record, layers=list(map(asdict, layers)), chain_note="the reference run diverged")
    try:
        # Untrained weights can hide a fault: a head of zeros gives every example the same score.
        self_test(scorer, model, pool)
    except SetupError as cause:
        raise SetupError(
            f"The trained model has no loss per example: {cause}. Pass a `loss_fn` that has one."
        ) from None
    layers = trace_layers(model, scorer, pool, patterns, moved)
    # What is frozen is the same in every run, so it need not be stored.
    kept = {
        *moved,
        *(name for layer in layers for name in layer.weights),
        *(plain_name(n) for n, _ in model.module.named_buffers()),
    }
    record = replace(
        record, layers=list(map(asdict, layers)), state={n: a for n, a in record.state.items() if n in kept}
    )
    record = replace(record, parameters=sum(record.state[name].size for layer in layers for name in layer.weights))
    try:
        return replace(record, cells=activations.Chain(model, scorer, layers, pool.first(activations.EXAMPLES)).cells())
    except activations.NoChain as reason:
        return replace(record, chain_note=str(reason))
    except Exception as error:
        log.warning("The activations could not be read.", exc_info=True)
        return replace(record, chain_note=f"the activations could not be read ({describe(error)})")


def _origin(pool: Examples) -> dict[str, Any]:
    """Where the pool's examples are in the user's own dataset, and the names of its classes."""
    dataset, indices = unwrap_subsets(pool.dataset, pool.indices, lambda _: False)
    indices = getattr(dataset, "_drawn", np.arange(indices.max() + 1))[indices]
    names = getattr(dataset, "classes", None)
    return {
        "source": indices.reshape(-1, 2),
        "classes": list(map(str, names)) if isinstance(names, list | tuple) else [],
    }
