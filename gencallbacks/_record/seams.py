"""Finds the places at which a run's first layers can be stitched to the reference's later ones.

What the user's step does between the layers cannot be read, so each place is tried: weights on one side of it are
changed, and what must not depend on them has to stay as it is.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from gencallbacks._errors import log
from gencallbacks._record.alignment import close
from gencallbacks._record.eval_module import EvalModule
from gencallbacks._record.examples import Examples
from gencallbacks._record.layers import LayerSpec
from gencallbacks._record.relay import Relay
from gencallbacks._record.scorers import OneByOne, Scorer
from gencallbacks._store.obstacles import MOST_CHANNELS, Obstacle
from gencallbacks._train.memory import raise_if_out_of_memory
from gencallbacks._train.weights import Weights, as_array, load_state

_TRIED_ROWS = range(8), range(8, 13)


@dataclass(frozen=True)
class Seam:
    """A place that is fit for a stitch.

    Attributes:
        channels: The size of the axis that the linear map mixes. It treats all positions on other axes alike.
        first: Whether that axis is the one after the batch's, as in a convolution, or else the last. A convolution's
            output that has been flattened keeps its channels.
        skips: Whether the layers before it need not be run again. They must if they leave something in an attribute.
    """

    channels: int
    first: bool
    skips: bool

    def by_channel(self, tensor: Tensor) -> Tensor:
        """A tensor that enters here as [..., channels]."""
        if tensor.ndim < 2:
            return tensor.reshape(-1, 1)
        if self.first and tensor.ndim == 2:
            tensor = tensor.reshape(len(tensor), self.channels, -1)
        return tensor.movedim(1, -1) if self.first else tensor

    def mapped(self, tensor: Tensor, matrix: Tensor, offset: Tensor) -> Tensor:
        """The tensor with a linear map applied to its channels."""
        result = nn.functional.linear(self.by_channel(tensor), matrix.to(tensor).T, offset.to(tensor))
        return (result.movedim(-1, 1) if self.first else result).reshape(tensor.shape)


def find_seams(
    relay: Relay, host: EvalModule, scorer: Scorer, layers: Sequence[LayerSpec], pool: Examples, reference: Weights
) -> dict[int, Seam | Obstacle]:
    """For the input of each layer but the first, its seam or why it is none. The host must hold the reference."""
    trial, found = _Trial(relay, host, scorer, layers, pool, reference), {}
    for place in range(1, len(layers)):
        try:
            found[place] = trial.seam(place)
        except Exception as error:
            raise_if_out_of_memory(error)
            log.debug("The step fails with another input to %s.", layers[place].name, exc_info=True)
            found[place] = Obstacle.STEP_FAILS
    return found


class _Trial:
    """Tries places on a few examples."""

    def __init__(
        self,
        relay: Relay,
        host: EvalModule,
        scorer: Scorer,
        layers: Sequence[LayerSpec],
        pool: Examples,
        reference: Weights,
    ) -> None:
        self._relay, self._host, self._layers, self._reference = relay, host, layers, reference
        self._batch, self._another = (
            scorer.alone(pool, rows[0]) if isinstance(scorer, OneByOne) else pool.sample.batch(rows)
            for rows in _TRIED_ROWS
        )
        self._own, self._other_weights = relay.record(self._batch), _disturbed(reference, layers)
        with self._with_other(layers):
            self._other = relay.record(self._batch, outputs=True)

    def seam(self, place: int) -> Seam | Obstacle:
        if place not in self._own.arrivals:
            return Obstacle.NO_INPUT
        tensor = self._own.arrivals[place].tensor
        with self._with_other(self._layers[place:], buffers=True):
            again = self._relay.record(self._batch).arrivals[place].tensor
        if not torch.allclose(again, tensor, rtol=1e-5, atol=1e-6, equal_nan=True):
            return Obstacle.USES_LATER_WEIGHTS
        if not (skips := self._can_skip(place)):
            with self._with_other(self._layers[:place]):
                if not self._gives_own_scores(place, skip=False):
                    return Obstacle.BYPASSED
        channels, first = _channels(tensor, *self._relay.parts[place - 1 : place + 1])
        return Obstacle.TOO_WIDE if channels > MOST_CHANNELS else Seam(channels, first, skips)

    def _can_skip(self, place: int) -> bool:
        """Whether the later layers need nothing but the place, when the earlier ones return another model's outputs."""
        # A module that is skipped keeps the attributes that it set for the last batch.
        self._relay.record(self._another)
        try:
            return self._gives_own_scores(place, skip=True)
        except Exception as error:
            raise_if_out_of_memory(error)
            return False

    def _gives_own_scores(self, place: int, skip: bool) -> bool:
        """Whether the reference's activations at the place are enough to bring the reference's scores back."""
        scores = self._relay.resume(self._other, place, self._own.arrivals[place].tensor, skip)
        return bool(close(as_array(self._own.score), as_array(scores), self._host.tolerance).all())

    @contextmanager
    def _with_other(self, layers: Sequence[LayerSpec], buffers: bool = False) -> Iterator[None]:
        names = [name for layer in layers for name in layer.weights + (layer.buffers if buffers else ())]
        other = {name: self._other_weights[name] for name in names if name in self._other_weights}
        load_state(self._host.module, other)
        try:
            yield
        finally:
            load_state(self._host.module, {name: self._reference[name] for name in other})


def _disturbed(reference: Weights, layers: Sequence[LayerSpec]) -> Mapping[str, Tensor]:
    """The layers' real tensors with other values. None changes its sign, which a variance or a scale may need."""
    generator, found = torch.Generator().manual_seed(0), {}
    for name in (name for layer in layers for name in layer.weights + layer.buffers if name in reference):
        if (tensor := reference[name]).is_floating_point():
            noise = torch.rand(tensor.shape, generator=generator).to(tensor)
            found[name] = torch.where(tensor == 0, 0.1 * noise, tensor * (0.25 + 0.75 * noise))
    return found


def _channels(tensor: Tensor, before: Sequence[nn.Module], after: Sequence[nn.Module]) -> tuple[int, bool]:
    """`Seam.channels` and `Seam.first` for a tensor between two layers with these parts."""
    if tensor.ndim < 2:
        return 1, False
    if tensor.ndim > 2:
        first = _has_channels_first(tensor, after)
        return tensor.shape[1 if first else -1], first
    sized = [part for part in before if hasattr(part, "out_channels") or hasattr(part, "out_features")]
    channels = getattr(sized[-1], "out_channels", None) if sized else None
    flattened = isinstance(channels, int) and channels > 0 and tensor.shape[1] % channels == 0
    return (cast(int, channels), True) if flattened else (tensor.shape[1], False)


def _has_channels_first(tensor: Tensor, parts: Sequence[nn.Module]) -> bool:
    """Whether a layer's input has its channels on axis 1, going by the first of its parts whose width fits an axis."""
    for part in parts:
        if any(
            getattr(part, size, None) == tensor.shape[1] for size in ("in_channels", "num_features", "num_channels")
        ):
            return True
        if any(getattr(part, size, None) == tensor.shape[-1] for size in ("in_features", "embed_dim", "input_size")):
            return False
    return tensor.ndim > 3
