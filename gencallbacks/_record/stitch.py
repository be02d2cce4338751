"""Stitched scores: those of a model made of a run's first layers, a linear map, and the reference's later layers.

The map carries the run's activations into the reference's. It is fitted on both members of each pair and sees no coin,
so the scores depend on the run through its first layers alone.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from gencallbacks._estimators.ridge import ridge_map
from gencallbacks._groups import by_pair
from gencallbacks._record.eval_module import EvalModule
from gencallbacks._record.examples import Examples, in_order
from gencallbacks._record.layers import LayerSpec
from gencallbacks._record.relay import Arrival, Pass, Relay, in_lists
from gencallbacks._record.scorers import Scorer
from gencallbacks._record.seams import Seam, find_seams
from gencallbacks._store.obstacles import Obstacle
from gencallbacks._train.weights import Weights, as_array, load_state

FITTED_EXAMPLES = 2000
# A map is fitted on a sample of the positions in images or sequences: so many rows, or else so many numbers.
_FITTED_ROWS, _FITTED_NUMBERS = 2**14, 2**22
_RECORDED_BYTES = 2**26


class Stitcher:
    """Stitches runs to one reference. It keeps what they share: the seams, and the reference's activations at them.

    The host must hold the reference, here and in `scores`, and does so afterwards.

    Attributes:
        obstacles: For each layer, why nothing can be stitched after it.
        skippable: The layers, by index, before which a pass need not be run again.
    """

    def __init__(
        self, host: EvalModule, scorer: Scorer, layers: Sequence[LayerSpec], fitted: Examples, reference: Weights
    ) -> None:
        self._scorer, self._layers, self._reference = scorer, layers, reference
        with Relay(host, scorer, layers).installed() as relay:
            places = find_seams(relay, host, scorer, layers, fitted, reference)
            self._seams = {place: found for place, found in places.items() if isinstance(found, Seam)}
            self._batches = list(scorer.batches(host, fitted)) if self._seams else []
            self._targets = self._samples(relay)
        self.skippable = {place for place, seam in self._seams.items() if seam.skips}
        obstacles = [Obstacle.NONE if isinstance(found, Seam) else found for found in places.values()]
        self.obstacles = np.array([*obstacles, Obstacle.NONE], dtype=np.uint8)

    def scores(self, host: EvalModule, run: Weights, examples: Examples) -> np.ndarray:
        """[layers, pairs, 2]: the scores with the run's layers up to each one. A row is NaN if it has an obstacle.

        The last row needs no map. It has all of the run's layers, and those weights of the reference that are in none.
        """
        names = [name for layer in self._layers for name in layer.weights + layer.buffers]
        own = {name: run[name] for name in names if name in run and name in self._reference}
        reference = {name: self._reference[name] for name in own}
        scores, labelled, rows = [], [], []
        with Relay(host, self._scorer, self._layers).installed() as relay:
            load_state(host.module, own)
            maps = {
                place: [torch.as_tensor(part, device=host.device) for part in ridge_map(source, self._targets[place])]
                for place, source in self._samples(relay).items()
            }
            recorded = (relay.record(batch, bool(maps)) for batch in self._scorer.batches(host, examples))
            for passes in in_lists(recorded, _RECORDED_BYTES):
                load_state(host.module, reference)
                scores += [self._resumed(relay, each, maps) for each in passes]
                labelled += [each.labelled for each in passes]
                rows += [each.batch.rows for each in passes]
                load_state(host.module, own)
        load_state(host.module, reference)
        found, counted = (in_order([as_array(torch.cat(parts))], rows) for parts in (scores, labelled))
        return by_pair(found.T, counted, examples.sizes)

    def _resumed(self, relay: Relay, recorded: Pass, maps: dict[int, list[torch.Tensor]]) -> torch.Tensor:
        """[examples, layers]: the scores of a run's pass when the reference takes over after each layer."""
        scores = recorded.score.new_full((len(recorded.score), len(self._layers)), torch.nan)
        scores[:, -1] = recorded.score
        for place, seam in self._seams.items():
            tensor = seam.mapped(recorded.arrivals[place].tensor, *maps[place])
            scores[:, place - 1] = relay.resume(recorded, place, tensor, seam.skips)
        return scores

    def _samples(self, relay: Relay) -> dict[int, np.ndarray]:
        """The host's activations [rows, channels] at each seam, at the same positions for every model."""
        parts: dict[int, list[np.ndarray]] = {place: [] for place in self._seams}
        examples = sum(batch.size for batch in self._batches)
        for number, batch in enumerate(self._batches):
            arrivals = relay.record(batch).arrivals
            for place, seam in self._seams.items():
                rows = max(min(_FITTED_ROWS, _FITTED_NUMBERS // seam.channels), examples)
                count = math.ceil(rows * batch.size / examples)
                parts[place].append(_sample(arrivals[place], seam, count, np.random.default_rng([number, place])))
        return {place: np.concatenate(each) for place, each in parts.items()}


def _sample(arrival: Arrival, seam: Seam, count: int, rng: np.random.Generator) -> np.ndarray:
    """[at most count, channels]: the activations at random positions that are no padding."""
    values = seam.by_channel(arrival.tensor)
    shape, real = values.shape[:-1], arrival.real
    positions = np.flatnonzero(as_array(real)) if real is not None and real.shape == shape else np.arange(shape.numel())
    if count < len(positions):
        positions = rng.choice(positions, count, replace=False)
    return as_array(values[tuple(torch.as_tensor(index) for index in np.unravel_index(positions, shape))])
