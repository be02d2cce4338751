"""Completes a run's record against the reference: its probes, witnesses and activations, at the end and before."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from gencallbacks._errors import SetupError
from gencallbacks._estimators.norms import log_spectral_product
from gencallbacks._estimators.sketch import sketch
from gencallbacks._plan import MIN_RUNS
from gencallbacks._record import activations, gradients
from gencallbacks._record.eval_module import EvalModule
from gencallbacks._record.examples import Examples
from gencallbacks._record.layers import LayerSpec
from gencallbacks._record.scorers import Scorer
from gencallbacks._record.swap import swap
from gencallbacks._store.records import Manifest, Record
from gencallbacks._store.store import reference_digest
from gencallbacks._train.weights import State, load_state

_CHAIN_RUNS = 3
_EXACT_SIZE = 2**16
_SKETCH_WIDTH = 2**14


def stored_size(parameters: int) -> int:
    return parameters if parameters <= _EXACT_SIZE else _SKETCH_WIDTH


class Prober:
    """The trained reference hosts the probes of every epoch, so that one instrument measures a whole curve."""

    def __init__(self, reference: Record, scorer: Scorer, pool: Examples, manifest: Manifest) -> None:
        if reference.pool_digest != pool.digest():
            raise SetupError("The stored runs were made on other data than this. Choose another `out` for this study.")
        self.digest = reference_digest(reference)
        self._reference, self._scorer, self._manifest = reference, scorer, manifest
        self._layers = [LayerSpec.from_dict(layer) for layer in reference.layers]
        self._probed, self._curve = pool.first(2 * manifest.probe_pairs), pool.first(2 * manifest.curve_pairs)
        self._chained = pool.first(activations.EXAMPLES)
        self._witnesses = gradients.Witnesses(scorer, self._layers, pool, reference.state)

    def complete(self, record: Record, model: EvalModule) -> Record:
        """Probe a record's weights, and keep them per layer. This overwrites the weights in the model."""
        state, snapshots = record.state, record.snapshots
        record = replace(record, state={}, snapshots={}, reference=self.digest)
        if record.diverged:
            return replace(record, trajectory={})
        record = replace(record, weights=self._kept(state), trajectory=_by_layer(record.trajectory, self._layers))
        moments = {}
        for epoch in self._manifest.checkpoints if record.kind != "repeat" else ():
            prefix = f"{epoch}/"
            own = {key.removeprefix(prefix): array for key, array in snapshots.items() if key.startswith(prefix)}
            if own and all(name in state and state[name].shape == array.shape for name, array in own.items()):
                moments[prefix] = {**state, **own}
        found, *witnessed = self._witness(record, [state, *moments.values()], model)
        earlier: State = {}
        for (prefix, then), known in zip(moments.items(), witnessed, strict=True):
            measured = {**known, **self._moment(record, then, model)}
            earlier.update({prefix + name: array for name, array in measured.items()})
        if record.kind != "run":
            return replace(record, earlier=earlier)
        if self._manifest.checkpoints and record.run == 1 and self._manifest.curve_pairs < self._manifest.n:
            earlier.update({f"end/{name}": terms for name, terms in self._chain(state, model, self._curve, 1).items()})
        found.update(self._chain(state, model, self._chained, record.run) if record.run <= _CHAIN_RUNS else {})
        found.update(self._probe(state, model, self._probed))
        if record.run <= MIN_RUNS:
            found["spectral"] = log_spectral_product([state[name] for layer in self._layers for name in layer.weights])
        return replace(record, earlier=earlier, **found)  # type: ignore[arg-type]

    def _moment(self, record: Record, state: State, model: EvalModule) -> State:
        """The same measurements as at the end, on fewer pairs. Weights are kept only to be compared with a twin's."""
        found = {}
        if record.kind == "twin" or record.run <= self._manifest.twins:
            found.update({f"weights/{name}": array for name, array in self._kept(state).items()})
        if record.kind == "run":
            load_state(model.module, state)
            scores = self._scorer.score(model, self._scorer.batches(self._curve))
            found.update({name: scores[name].reshape(-1, 2) for name in ("score", "loss")})
            found.update(self._chain(state, model, self._curve, 1) if record.run == 1 else {})
            found.update(self._probe(state, model, self._curve))
        return found

    def _chain(self, state: State, model: EvalModule, examples: Examples, seed: int) -> State:
        if self._reference.cells is None:
            return {}
        load_state(model.module, state)
        links = activations.Chain(model, self._scorer, self._layers, examples)
        return {"chain": links.terms(self._reference.cells[: len(examples)], seed)}

    def _probe(self, state: State, model: EvalModule, examples: Examples) -> State:
        if self._reference.diverged or not self._layers:
            return {}
        load_state(model.module, self._reference.state)
        swaps = [swap(model, self._scorer, examples, layer, state, self._reference.state) for layer in self._layers]
        return {
            "probes": np.stack([each["score"].reshape(-1, 2) for each in swaps]),
            "swapped_loss": np.array([each["loss"].mean() for each in swaps]),
        }

    def _witness(self, record: Record, states: list[State], model: EvalModule) -> list[State]:
        """All of a run's states in one pass, since reading or computing the gradients is what takes the time."""
        if record.kind == "run" and not self._reference.diverged and self._layers:
            load_state(model.module, self._reference.state)
            with suppress(gradients.NoGradient):
                return self._witnesses.project(model, states)
        return [{} for _ in states]

    def _kept(self, state: State) -> State:
        flats = {layer.name: np.concatenate([state[n].reshape(-1) for n in layer.weights]) for layer in self._layers}
        return {
            n: flat if len(flat) <= _EXACT_SIZE else sketch(flat[None], _SKETCH_WIDTH)[0] for n, flat in flats.items()
        }


def _by_layer(trajectory: State, layers: list[LayerSpec]) -> State:
    """Norms of single parameters, combined into norms of layers."""
    tracked = [layer for layer in layers if all(name in trajectory for name in layer.weights)]
    return {layer.name: np.linalg.norm([trajectory[name] for name in layer.weights], axis=0) for layer in tracked}
