"""The witnesses of all layers, in two passes: one over enough examples for the second moments, and one over all.

No coin is seen, and every set of examples is treated alike.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointError

from gencallbacks._state.memory import free_if_large
from gencallbacks._state.weights import as_array, is_continuous, tensors
from gencallbacks._witness.autograd import NoGradient, differentiable, without_cudnn_for_recurrence
from gencallbacks._witness.fallback import UntappedWeight, derivative, is_matrix
from gencallbacks._witness.layouts import find_layouts
from gencallbacks._witness.taps import Site, Taps
from gencallbacks._witness.whitened import WhitenedSite

# The second moments of a layer with many positions are taken from a sample of about so many.
_POSITIONS = 2**14
_FEWEST_OBSERVED = 512
# A batch of one example shows no layout, so the largest of the first few is taken.
_SEARCHED_BATCHES = 16


class Forward(NamedTuple):
    """A batch of `size` examples. `scores` runs the module on it, and gives each example's score.

    `span` has the shares of its set of examples that come before its start and its end. The first pass takes exactly
    the same share of each set: an example that is in the moments has smaller witnesses.
    """

    size: int
    scores: Callable[[], torch.Tensor]
    span: tuple[float, float] = (0, 0)


def witnesses(
    module: nn.Module,
    start: Mapping[str, np.ndarray],
    layers: Mapping[str, Sequence[str]],
    batches: Callable[[], Iterable[Forward]],
    examples: int,
    *,
    write_only: bool = False,
) -> dict[str, np.ndarray]:
    """For each layer, its write, leverage and response, [examples, 3], in the order in which the batches list them.

    Args:
        module: The trained model, in eval mode. It is left as it is.
        start: Its weights before the training. One that is missing, or has another shape, counts as 0.
        layers: The names of each layer's weights. A layer's witnesses are the sums of those of its weights.
        batches: Gives the same batches each time.
        examples: How many examples they have.
        write_only: Give only the first column.

    Raises:
        NoGradient: If the scores have no gradient.
    """
    live = tensors(module)
    layer_of = {name: layer for layer, names in layers.items() for name in names if is_continuous(live[name])}
    weights = {name: live[name] for name in layer_of}
    began = {name: torch.from_numpy(start[name]) for name in weights.keys() & start.keys()}
    began = {name: tensor for name, tensor in began.items() if tensor.shape == weights[name].shape}
    with without_cudnn_for_recurrence(module):
        with differentiable(weights.values()):
            passes = _Passes(weights, layer_of, batches)
            passes.observe(examples)
            found = passes.tapped_witnesses(began, list(layers), write_only)
        for layer, write in passes.untapped_writes(began, examples).items():
            found[layer][:, 0] += write
    return {layer: np.nan_to_num(values) for layer, values in found.items()}


class _Passes:
    """The passes over the examples, and what the first leaves for the others."""

    def __init__(
        self, weights: Mapping[str, torch.Tensor], layer_of: Mapping[str, str], batches: Callable[[], Iterable[Forward]]
    ) -> None:
        self._taps, self._layer_of, self._batches = Taps(weights), layer_of, batches
        largest = max(islice(batches(), _SEARCHED_BATCHES), key=lambda forward: forward.size)
        try:
            layouts = find_layouts(self._taps, partial(self._tapped_scores, largest))
        except CheckpointError:
            # Gradient checkpointing repeats the forward pass outside of the taps, and must find the same operations.
            self._taps = Taps(weights, opens_attention=False)
            layouts = find_layouts(self._taps, partial(self._tapped_scores, largest))
        self._sites = {site: WhitenedSite.of(site, layout) for site, layout in layouts.items() if layout is not None}
        tapped = {site.weight.name for site in self._sites}
        matrices = {name for name, weight in weights.items() if name not in tapped and is_matrix(weight)}
        # Each layer that falls back costs two more passes, which a norm or a bias beside a matrix is not worth.
        covered = {layer_of[name] for name in tapped | matrices}
        self._untapped = {
            name: UntappedWeight(weight)
            for name, weight in weights.items()
            if name in matrices or layer_of[name] not in covered
        }

    def observe(self, examples: int) -> None:
        """The first pass."""
        untapped = list(self._untapped.values())
        needed = math.inf if untapped else max((each.examples_needed() for each in self._sites.values()), default=0)
        observed = min(max(needed, _FEWEST_OBSERVED), examples)
        generator, most = torch.Generator().manual_seed(0), math.ceil(_POSITIONS / observed)

        def listen(size: int, site: Site, given: torch.Tensor, gradient: torch.Tensor) -> None:
            if self._is_usable(site, gradient, size):
                self._sites[site].observe(given, gradient, size, most, generator)

        for forward in self._batches():
            (first, last), share = forward.span, observed / examples
            if first >= share and observed < examples:
                continue
            score = self._tapped_scores(forward)
            signs = 2 * torch.randint(2, score.shape, generator=generator, device="cpu").to(score) - 1
            if last > share and observed < examples:
                # An example without a gradient counts as padding.
                signs[round(len(signs) * (share - first) / (last - first)) :] = 0
            total, listener = (signs * score).sum(), partial(listen, len(score))
            gradients = self._taps.backward(total, listener, [each.weight for each in untapped])
            for each, gradient in zip(untapped, gradients, strict=True):
                if gradient is not None:
                    each.observe(gradient)

    def tapped_witnesses(
        self, start: Mapping[str, torch.Tensor], layers: list[str], write_only: bool
    ) -> dict[str, np.ndarray]:
        """The second pass."""
        for whitened in self._sites.values():
            whitened.finish(start, write_only)
            # Whitening leaves holes in the heap, which add up over the layers.
            free_if_large(whitened.site.weight.whole.nbytes)
        places, parts = {name: layers.index(layer) for name, layer in self._layer_of.items()}, []

        def listen(sums: torch.Tensor, site: Site, given: torch.Tensor, gradient: torch.Tensor) -> None:
            if self._is_usable(site, gradient, sums.shape[1]):
                found = self._sites[site].witnesses(given, gradient, sums.shape[1], write_only)
                sums[places[site.weight.name]] += found.to(sums.device)

        for forward in self._batches():
            score = self._tapped_scores(forward)
            parts.append(score.new_zeros((len(layers), len(score), 1 if write_only else 3), dtype=torch.float32))
            if self._sites:
                self._taps.backward(score.sum(), partial(listen, parts[-1]))
        self._sites.clear()
        return dict(zip(layers, as_array(torch.cat(parts, dim=1)), strict=True))

    def untapped_writes(self, start: Mapping[str, torch.Tensor], examples: int) -> dict[str, np.ndarray]:
        """Two more passes for each layer that has weights which are not tapped."""
        found = {}
        for layer in dict.fromkeys(self._layer_of[name] for name in self._untapped):
            names = [name for name in self._untapped if self._layer_of[name] == layer]
            own = {name: self._untapped.pop(name) for name in names}
            directions = {each.weight: each.direction(start.get(name), examples) for name, each in own.items()}
            if any(direction.any() for direction in directions.values()):
                found[layer] = as_array(derivative(directions, self._plain_scores))
        return found

    def _is_usable(self, site: Site, gradient: torch.Tensor, examples: int) -> bool:
        return site in self._sites and self._sites[site].layout.fits(gradient.shape[:-1], examples)

    def _tapped_scores(self, forward: Forward) -> torch.Tensor:
        with self._taps:
            score = forward.scores()
        if not score.requires_grad:
            raise NoGradient
        return score

    def _plain_scores(self) -> torch.Tensor:
        with torch.no_grad():
            return torch.cat([forward.scores().detach() for forward in self._batches()])
