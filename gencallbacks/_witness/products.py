"""The ways in which a forward pass multiplies by a weight: as a matrix, as a convolution, or as a table of rows.

Each is e = W a at many *positions*: once for each example of a dense layer, and at each pixel or token otherwise.
Outputs and their gradients have the channels last here, [*positions, outputs].
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

# For each axis of the positions, an index.
Positions = tuple[torch.Tensor, ...]


@dataclass(frozen=True)
class Product(ABC):
    """An operation that is linear in its weight."""

    @abstractmethod
    def apply(self, given: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """Its output for the input `given`."""

    def channels_last(self, output: torch.Tensor) -> torch.Tensor:
        return output


@dataclass(frozen=True)
class Lookup(Product):
    """An embedding. Its input a is one-hot, and is given as the index of the 1."""

    def apply(self, given: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return F.embedding(given, weight)


@dataclass(frozen=True)
class Dense(Product):
    """A matrix [outputs, inputs] times the last axis of the input."""

    groups: int = 1

    def apply(self, given: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return F.linear(given.float(), weight, bias)

    def inputs(self, given: torch.Tensor, positions: Positions) -> torch.Tensor:
        """What the weight multiplies at these positions, [positions, groups, inputs]."""
        return given[positions].float()[:, None]


@dataclass(frozen=True, kw_only=True)
class Convolution(Dense):
    """A convolution in one to three dimensions. At each position it multiplies a patch."""

    function: Callable[..., torch.Tensor]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...] | str
    dilation: tuple[int, ...]

    def apply(self, given: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return self.function(given.float(), weight, bias, self.stride, self.padding, self.dilation, self.groups)

    def channels_last(self, output: torch.Tensor) -> torch.Tensor:
        return output.movedim(1, -1)

    def inputs(self, given: torch.Tensor, positions: Positions) -> torch.Tensor:
        spans = [(size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilation, strict=True)]
        patches = F.pad(given, self._margins(spans))
        # These are views, so only the patches that are asked for take memory.
        for axis, span in enumerate(spans):
            patches = patches.unfold(2 + axis, span, self.stride[axis])[..., :: self.dilation[axis]]
        chosen = patches.movedim(1, 1 + len(spans))[positions]
        return chosen.float().reshape(len(chosen), self.groups, -1)

    def _margins(self, spans: list[int]) -> list[int]:
        """The padding as `F.pad` takes it: before and after, from the last axis to the first."""
        if isinstance(self.padding, str):
            totals = [span - 1 if self.padding == "same" else 0 for span in spans]
        else:
            totals = [2 * margin for margin in self.padding]
        return [margin for total in reversed(totals) for margin in (total // 2, total - total // 2)]


@dataclass(frozen=True, kw_only=True)
class TransposedConvolution(Dense):
    """A transposed convolution without groups. Its weight is given as [outputs, inputs, *kernel]."""

    function: Callable[..., torch.Tensor]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    output_padding: tuple[int, ...]
    dilation: tuple[int, ...]

    def apply(self, given: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        settings = (self.stride, self.padding, self.output_padding, 1, self.dilation)
        return self.function(given.float(), weight.transpose(0, 1), bias, *settings)

    def channels_last(self, output: torch.Tensor) -> torch.Tensor:
        return output.movedim(1, -1)

    def inputs(self, given: torch.Tensor, positions: Positions) -> torch.Tensor:
        examples, *places = positions
        offsets = torch.ones(self.kernel, device=given.device).nonzero().T
        sources, reached = [], torch.ones((), dtype=torch.bool, device=given.device)
        for axis, place in enumerate(places):
            # Input i reaches the output at i * stride - padding + offset * dilation.
            spread = place[:, None] + self.padding[axis] - offsets[axis] * self.dilation[axis]
            source = (spread // self.stride[axis]).clamp(0, given.shape[2 + axis] - 1)
            reached = reached & (source * self.stride[axis] == spread)
            sources.append(source)
        patches = given.movedim(1, -1)[(examples[:, None], *sources)].float() * reached[..., None]
        return patches.mT.flatten(1)[:, None]
