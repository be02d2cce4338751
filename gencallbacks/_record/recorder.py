"""Turns a trained module into a record: first what needs no reference, then the probes."""

from contextlib import suppress
from dataclasses import asdict, replace

import numpy as np

from gencallbacks._errors import Refusal, describe
from gencallbacks._estimators.sketch import sketch
from gencallbacks._plan import Job
from gencallbacks._record import chain, witness
from gencallbacks._record.examples import Examples
from gencallbacks._record.layers import LayerSpec, Patterns, find_layers, order_of_use
from gencallbacks._record.sandbox import Sandbox
from gencallbacks._record.scorers import Scorer
from gencallbacks._record.selftest import self_test
from gencallbacks._record.swap import swap
from gencallbacks._store.records import Record
from gencallbacks._store.store import reference_digest
from gencallbacks._train.weights import State, changed, is_finite, load_state, plain, state_of

_CHAIN_RUNS = 3
_EXACT_SIZE = 2**16
_SKETCH_WIDTH = 2**14


def stored_size(parameters: int) -> int:
    return parameters if parameters <= _EXACT_SIZE else _SKETCH_WIDTH


def trace_layers(
    sandbox: Sandbox, scorer: Scorer, examples: Examples, patterns: Patterns, moved: list[str]
) -> list[LayerSpec]:
    order = order_of_use(sandbox.module, lambda: scorer.read(sandbox, scorer.alone(examples, 0)))
    return find_layers(sandbox.module, patterns, moved, order)


def record_run(job: Job, coins: np.ndarray, sandbox: Sandbox, scorer: Scorer, pool: Examples) -> Record:
    """A run's own scores, and its full weights until it is probed. Twins and repeats need only the weights."""
    state = state_of(sandbox.module)
    record = Record(**asdict(job), coins=coins)
    if not is_finite(state, sandbox.module):
        return replace(record, diverged=True)
    if job.kind in ("twin", "repeat"):
        return replace(record, state=state)
    scores = {name: values.reshape(-1, 2) for name, values in scorer.score(sandbox, scorer.batches(pool)).items()}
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
    record: Record, sandbox: Sandbox, scorer: Scorer, pool: Examples, patterns: Patterns, start: State
) -> Record:
    """Add what all runs share: the layers, the pool and the cells of its inputs."""
    record = replace(record, pool=pool.indices.reshape(-1, 2), pool_digest=pool.digest(), trajectory={})
    moved = changed(start, sandbox.module)
    if record.diverged:
        layers = find_layers(sandbox.module, patterns, moved)
        return replace(record, layers=list(map(asdict, layers)), chain_note="the reference run diverged")
    try:
        # Untrained weights can hide a fault: a head of zeros gives every example the same score.
        self_test(scorer, sandbox, pool)
    except Refusal as cause:
        raise Refusal(f"The trained model has no loss per example: {cause}. Pass a `loss_fn` that has one.") from None
    layers = trace_layers(sandbox, scorer, pool, patterns, moved)
    # What is frozen is the same in every run, so it need not be stored.
    kept = {
        *moved,
        *(name for layer in layers for name in layer.weights),
        *(plain(n) for n, _ in sandbox.module.named_buffers()),
    }
    record = replace(
        record, layers=list(map(asdict, layers)), state={n: a for n, a in record.state.items() if n in kept}
    )
    try:
        return replace(record, cells=chain.Chain(sandbox, scorer, layers, pool.take(slice(chain.EXAMPLES))).cells())
    except chain.NoChain as reason:
        return replace(record, chain_note=str(reason))
    except Exception as error:
        return replace(record, chain_note=f"the activations could not be read ({describe(error)})")


class Prober:
    """Completes records against one reference."""

    def __init__(self, reference: Record, scorer: Scorer, pool: Examples) -> None:
        if reference.pool_digest != pool.digest():
            raise Refusal("The stored runs were made on other data than this. Choose another `out` for this study.")
        self.digest = reference_digest(reference)
        self._reference, self._scorer, self._pool = reference, scorer, pool
        self._layers = [LayerSpec.from_dict(layer) for layer in reference.layers]
        self._chain_examples = pool.take(slice(chain.EXAMPLES))
        self._witnesses = witness.Witnesses(scorer, self._layers, pool, reference.state)

    def complete(self, record: Record, sandbox: Sandbox) -> Record:
        """Probe a record's weights, and keep them per layer. This overwrites the weights in the sandbox."""
        state, record = record.state, replace(record, state={}, reference=self.digest)
        if record.diverged:
            return replace(record, trajectory={})
        record = replace(
            record,
            weights={layer.name: _kept_weights(layer, state) for layer in self._layers},
            trajectory=_by_layer(record.trajectory, self._layers),
        )
        if record.kind != "run" or self._reference.diverged or not self._layers:
            return record
        if record.run <= _CHAIN_RUNS and self._reference.cells is not None:
            load_state(sandbox.module, state)
            terms = chain.Chain(sandbox, self._scorer, self._layers, self._chain_examples).terms(
                self._reference.cells, record.run
            )
            record = replace(record, chain=terms)
        load_state(sandbox.module, self._reference.state)
        with suppress(witness.NoGradient):
            products, norms = self._witnesses.project(sandbox, state)
            record = replace(record, witness=products, gradient_norm=norms)
        swaps = [swap(sandbox, self._scorer, self._pool, layer, state, self._reference.state) for layer in self._layers]
        return replace(
            record,
            probes=np.stack([each["score"].reshape(-1, 2) for each in swaps]),
            swapped_loss=np.array([each["loss"].mean() for each in swaps]),
        )


def _kept_weights(layer: LayerSpec, state: State) -> np.ndarray:
    flat = np.concatenate([state[name].reshape(-1) for name in layer.weights])
    return flat if len(flat) <= _EXACT_SIZE else sketch(flat[None], _SKETCH_WIDTH)[0]


def _by_layer(trajectory: State, layers: list[LayerSpec]) -> State:
    """Norms of single parameters, combined into norms of layers."""
    tracked = [layer for layer in layers if all(name in trajectory for name in layer.weights)]
    return {layer.name: np.linalg.norm([trajectory[name] for name in layer.weights], axis=0) for layer in tracked}
