"""How long measuring will take, projected from a few timed passes and from the number of passes that it needs."""

import math
import statistics
import timeit
from collections.abc import Callable
from dataclasses import dataclass

import torch

from gencallbacks._examples.examples import Examples
from gencallbacks._measure.budget import WITNESSES, witnessed_checkpoints, witnessed_examples
from gencallbacks._measure.gradients import examples_for
from gencallbacks._scoring.eval_module import EvalModule
from gencallbacks._scoring.scorers import Scorer
from gencallbacks._store.records import Manifest

# In forward passes on two examples: one example's gradient, and what whitening adds to each batch in each layer.
_GRADIENT, _WHITENING = 4, 3
# In terms of a matrix product, what whitening costs each weight: for the factors, and again for each example.
_FACTORS, _ROWS = 3000, 5
_SHORT = 0.05


@dataclass(frozen=True, kw_only=True)
class MeasuringTime:
    """Seconds for each run, for each process that measures, and once for the study."""

    per_run: float = 0
    per_process: float = 0
    once: float = 0


@dataclass(frozen=True, kw_only=True)
class MeasuringSpeeds:
    """What the parts of measuring take on this machine, in seconds, and how large the model and the pool are.

    Attributes:
        call: A forward pass on next to nothing.
        example: Each further example in a pass.
        fetch: Reading one example.
        product: One term in a product of matrices.
        weights: The number of weights in the layers.
    """

    call: float
    example: float
    fetch: float
    product: float
    batch: int
    pool: int
    layers: int
    weights: int

    @classmethod
    def of(cls, evaluator: EvalModule, scorer: Scorer, pool: Examples, layers: int, weights: int) -> "MeasuringSpeeds":
        few, batch = scorer.alone(pool, 0), next(scorer.batches(evaluator, pool))
        call, whole = (
            _timed(lambda: scorer.scores_of(evaluator, few)),
            _timed(lambda: scorer.scores_of(evaluator, batch)),
        )
        matrix = torch.ones(256, 256, dtype=torch.float32, device=evaluator.device)
        workers = pool.fetcher.workers if pool.fetcher is not None else 0
        return cls(
            call=call,
            example=max(whole - call, 0) / batch.size,
            fetch=_timed(lambda: [pool.item(row) for row in range(16)]) / 16 / max(workers, 1),
            product=_timed(lambda: float((matrix @ matrix)[0, 0])) / len(matrix) ** 3,
            batch=batch.size,
            pool=len(pool),
            layers=layers,
            weights=weights,
        )

    def seconds(self, manifest: Manifest, outside: int) -> MeasuringTime:
        """The time of a study that has so many `outside` examples."""
        rows, points = self.pool / manifest.n / 2, len(manifest.checkpoints)
        scored = (
            self._passes(self.pool) + self._passes(outside) + points * self._passes(2 * manifest.curve_pairs * rows)
        )
        witnessed, times = witnessed_examples(manifest, outside) * rows, 1 + witnessed_checkpoints(manifest)
        calls = self._calls(witnessed) + 2 * times
        whitening = self.weights * (_FACTORS * times + _ROWS * witnessed) * self.product
        witnesses = WITNESSES * self._passes(witnessed) + _WHITENING * self.layers * calls * self.call + whitening
        gradients = min(examples_for(self.weights, manifest.lean), self.pool)
        return MeasuringTime(
            per_run=scored + witnesses,
            per_process=_GRADIENT * gradients * self.call + (self.pool + outside) * self.fetch,
            once=_GRADIENT * gradients * self.call + 16 * self.layers * self._passes(gradients / 4),
        )

    def _calls(self, examples: float) -> int:
        return math.ceil(examples / self.batch)

    def _passes(self, examples: float) -> float:
        return self._calls(examples) * self.call + examples * self.example


def _timed(function: Callable[[], object]) -> float:
    """The time of a call. The first one warms up, and a short one is repeated."""
    first = timeit.timeit(function, number=1)
    return statistics.median(timeit.repeat(function, number=1, repeat=5 if first < _SHORT else 1))
