"""How long measuring will take, projected from a few timed passes and from the number of passes that it needs."""

import math
import statistics
import timeit
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from gencallbacks._estimators.knn import distances, ross_distance_terms
from gencallbacks._record import activations
from gencallbacks._record.budget import probe_passes
from gencallbacks._record.eval_module import EvalModule
from gencallbacks._record.examples import Examples
from gencallbacks._record.gradients import examples_for
from gencallbacks._record.layers import LayerSpec
from gencallbacks._record.measurements import ACTIVATION_RUNS
from gencallbacks._record.scorers import Scorer
from gencallbacks._store.records import Manifest

# In the time of one number of a distance matrix's sum: clustering one number into the cells, and sketching one.
_CLUSTERING, _SKETCHING = 24_000, 300
# In forward passes on two examples: one example's gradient, and finding one layer's seam.
_GRADIENT, _SEAM = 4, 12
_SHORT = 0.02


@dataclass(frozen=True, kw_only=True)
class MeasuringTime:
    """Seconds for each run, for each process that measures, and once for the study.

    They hold where scoring one batch takes `batch` seconds.
    """

    per_run: float = 0
    per_process: float = 0
    once: float = 0
    batch: float = 0


@dataclass(frozen=True, kw_only=True)
class Speeds:
    """What the parts of measuring take on this machine, in seconds, and how large the model and the pool are.

    Attributes:
        call: A forward pass on next to nothing.
        example: Each further example in a pass.
        fetch: Reading one example.
        product: One term in the distance between two examples.
        neighbour: One pair of examples in the search for neighbours.
        widths: How many numbers per example there are at each place where activations are read.
    """

    call: float
    example: float
    fetch: float
    product: float
    neighbour: float
    batch: int
    pool: int
    layers: int
    gradients: int
    widths: Sequence[int]

    @classmethod
    def of(cls, host: EvalModule, scorer: Scorer, pool: Examples, layers: Sequence[LayerSpec], size: int) -> "Speeds":
        """`size` is the number of weights in the layers."""
        few, batch, widths = scorer.alone(pool, 0), next(scorer.batches(host, pool)), []
        call, whole = _timed(lambda: scorer.scores_of(host, few)), seconds_to_score(host, scorer, pool)
        with suppress(Exception):
            widths = activations.Chain(host, scorer, layers, activations.examples_in(pool, True)).widths()
        rng = np.random.default_rng(0)
        points, cells = rng.normal(size=(256, 1024)), rng.integers(16, size=256)
        near = distances(points)
        workers = pool.fetcher.workers if pool.fetcher is not None else 0
        return cls(
            call=call,
            example=max(whole - call, 0) / batch.size,
            fetch=_timed(lambda: [pool.item(row) for row in range(16)]) / 16 / max(workers, 1),
            product=_timed(lambda: distances(points)) / (near.size * points.shape[1]),
            neighbour=_timed(lambda: ross_distance_terms(cells, near, k=3, rng=rng)) / near.size,
            batch=batch.size,
            pool=len(pool),
            layers=len(layers),
            gradients=examples_for(size),
            widths=widths,
        )

    def seconds(self, manifest: Manifest, outside: int) -> MeasuringTime:
        """The time of a study that has so many `outside` examples."""
        rows, pairs = self.pool / manifest.n / 2, manifest.budget_pairs or manifest.probe_pairs
        activated = min(2 * manifest.n, activations.examples_for(manifest.budget_pairs is not None))
        curve, points = 2 * manifest.curve_pairs, len(manifest.checkpoints)
        scored = self._passes(self.pool) + self._passes(outside) + points * self._passes(curve * rows)
        # A probe that skips layers still pays for the call.
        calls = self.layers * (2 * self._calls(2 * pairs * rows) + points * self._calls(min(2 * pairs, curve) * rows))
        probed = probe_passes(manifest, self.layers, pairs) * rows * self.example + calls * self.call
        checked = (4 * self.layers + 1) * self._passes(self.gradients)
        shared = checked + self.call * (_GRADIENT * self.gradients + _SEAM * self.layers) + self._passes(2 * activated)
        chains = ACTIVATION_RUNS * self._chain(activated) + (points + bool(points)) * self._chain(curve)
        cells = activated * min(next(iter(self.widths), 0), activations.WIDTH) * _CLUSTERING * self.product
        return MeasuringTime(
            per_run=scored + probed + self._passes(activated) + _GRADIENT * self.call,
            per_process=shared + (self.pool + outside) * self.fetch,
            batch=self._passes(self.batch),
            once=chains + cells + self._passes(self.pool),
        )

    def _calls(self, examples: float) -> int:
        return math.ceil(examples / self.batch)

    def _passes(self, examples: float) -> float:
        return self._calls(examples) * self.call + examples * self.example

    def _chain(self, examples: int) -> float:
        sketched = sum(width for width in self.widths if width > activations.WIDTH) * examples * _SKETCHING
        products = examples**2 * sum(min(width, activations.WIDTH) for width in self.widths) + sketched
        return self._passes(examples) + products * self.product + len(self.widths) * examples**2 * self.neighbour


def seconds_to_score(host: EvalModule, scorer: Scorer, pool: Examples) -> float:
    """The time of the pool's first batch."""
    batch = next(scorer.batches(host, pool))
    return _timed(lambda: scorer.scores_of(host, batch))


def _timed(function: Callable[[], object]) -> float:
    """The time of a call. The first one warms up, and a short one is repeated."""
    first = timeit.timeit(function, number=1)
    return statistics.median(timeit.repeat(function, number=1, repeat=5 if first < _SHORT else 1))
