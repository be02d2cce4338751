"""The probe of one layer: the reference's scores with that layer taken from a run.

They depend on the run through this layer alone. What comes before the layer is the same for every run, so it is
computed once.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import nn

from gencallbacks._compat.private import BatchNorm
from gencallbacks._record.eval_module import EvalModule
from gencallbacks._record.examples import Batch, Examples, in_order
from gencallbacks._record.layers import LayerSpec
from gencallbacks._record.relay import Pass, Relay, in_lists
from gencallbacks._record.scorers import OneByOne, Scorer
from gencallbacks._train.weights import Weights, as_array, load_state, uncompiled_name

_FIELDS = ("score", "loss", "labelled")


class Prober:
    """Probes runs in one reference, on some examples. The host must hold the reference, and does so afterwards.

    Args:
        skippable: The layers, by index, before which nothing need be run again. See `Seam.skips`.
        kept_bytes: How much of the reference's activations may be kept from one run to the next.
        statistics: The examples on which BatchNorm's statistics are measured. By default the first batch.
    """

    def __init__(
        self,
        scorer: Scorer,
        layers: Sequence[LayerSpec],
        examples: Examples,
        reference: Weights,
        skippable: Collection[int],
        kept_bytes: int,
        statistics: Examples | None = None,
    ) -> None:
        self._scorer, self._layers, self._examples, self._reference = scorer, layers, examples, reference
        self._skippable, self._kept_bytes, self._statistics = skippable, kept_bytes, statistics or examples
        self._norms: list[str] = []
        self._passes: list[Pass] = []
        self._training_pass: tuple[Pass, Weights] | None = None

    def probes(self, host: EvalModule, runs: Sequence[Weights]) -> list[list[dict[str, np.ndarray]]]:
        """For each run and layer, each example's `score`, `loss` and `labelled`."""
        # Statistics that fit the reference's own layer do not fit another run's, and would wreck the model.
        norms = {} if isinstance(self._scorer, OneByOne) else _trained_norms(host.module, runs, self._reference)
        if list(norms) != self._norms:
            self._norms, self._passes, self._training_pass = list(norms), [], None
        installed = Relay(host, self._scorer, self._layers).installed() if self._skippable else nullcontext()
        try:
            with installed as relay, torch.no_grad():
                base = {**self._reference, **self._measured_statistics(host, relay, norms)}
                places = range(len(self._layers))
                swaps = [(place, self._swap(host, relay, norms, base, place, run)) for run in runs for place in places]
                found = self._scores(host, relay, base, swaps)
        finally:
            load_state(host.module, self._reference)
        return [found[start : start + len(places)] for start in range(0, len(found), len(places))]

    def _measured_statistics(self, host: EvalModule, relay: Relay | None, norms: dict[str, BatchNorm]) -> Weights:
        """Give the host the reference's statistics on the first batch. All runs share that, so it tells no coin."""
        if not norms:
            return {}
        if self._training_pass is None:
            with _measuring(norms):
                recorded = _recorded(relay, next(self._scorer.batches(host, self._statistics)))
            self._training_pass = recorded, _statistics_of(norms)
        load_state(host.module, self._training_pass[1])
        return self._training_pass[1]

    def _swap(
        self,
        host: EvalModule,
        relay: Relay | None,
        norms: dict[str, BatchNorm],
        base: Weights,
        place: int,
        run: Weights,
    ) -> Weights:
        """What differs from `base` in one probe: the run's layer, and the statistics that go with it."""
        layer = self._layers[place]
        own = {name: run[name] for name in layer.weights + layer.buffers if name in run and name in base}
        if self._training_pass is not None:
            load_state(host.module, own)
            with _measuring(norms):
                self._read(host, relay, self._training_pass[0], place)
            own.update(_statistics_of(norms))
            load_state(host.module, {name: base[name] for name in own})
        return own

    def _scores(
        self, host: EvalModule, relay: Relay | None, base: Weights, swaps: list[tuple[int, Weights]]
    ) -> list[dict[str, np.ndarray]]:
        found: list[list[list[torch.Tensor]]] = [[] for _ in swaps]
        rows = []
        recorded = (_recorded(relay, batch) for batch in self._scorer.batches(host, self._examples))
        for passes in [self._passes] if self._passes else in_lists(recorded, self._kept_bytes):
            rows += [each.batch.rows or () for each in passes]
            whole = len({row for each in passes for row in each.batch.rows or ()}) == len(self._examples)
            self._passes = passes if whole else []
            for parts, (place, own) in zip(found, swaps, strict=True):
                load_state(host.module, own)
                parts += [self._read(host, relay, each, place) for each in passes]
                load_state(host.module, {name: base[name] for name in own})
        columns = (zip(_FIELDS, zip(*parts, strict=True), strict=True) for parts in found)
        return [{name: in_order([as_array(torch.cat(values))], rows) for name, values in each} for each in columns]

    def _read(self, host: EvalModule, relay: Relay | None, recorded: Pass, place: int) -> list[torch.Tensor]:
        if relay is None:
            scores = self._scorer.read(host, recorded.batch)
        else:
            scores = relay.replay(recorded, place if place in self._skippable else None)
        return [getattr(scores, name).detach().clone() for name in _FIELDS]


def _recorded(relay: Relay | None, batch: Batch) -> Pass:
    return Pass(batch) if relay is None else relay.record(batch, outputs=True)


def _trained_norms(module: nn.Module, runs: Sequence[Weights], reference: Weights) -> dict[str, BatchNorm]:
    """The BatchNorm layers whose statistics follow the data, as opposed to frozen ones."""
    norms = {uncompiled_name(path): part for path, part in module.named_modules() if isinstance(part, BatchNorm)}

    def moved(mean: str) -> bool:
        return any(mean in run and (run[mean] != reference[mean]).any() for run in runs)

    return {path: norm for path, norm in norms.items() if moved(f"{path}.running_mean")}


def _statistics_of(norms: dict[str, BatchNorm]) -> dict[str, torch.Tensor]:
    return {f"{path}.{name}": each.clone() for path, norm in norms.items() for name, each in norm.named_buffers()}


@contextmanager
def _measuring(norms: dict[str, BatchNorm]) -> Iterator[None]:
    """A forward pass in this block sets the running statistics to those of its batch."""
    momenta = [norm.momentum for norm in norms.values()]
    try:
        for norm in norms.values():
            norm.train().momentum = 1.0
        yield
    finally:
        for norm, momentum in zip(norms.values(), momenta, strict=True):
            norm.eval().momentum = momentum
