"""The three witnesses of one site.

At each position, a is the input with a 1 appended for the bias, and d is the gradient of the example's score at the
output. A and C are their damped second moments over all examples, and e = (W - W at the start) A^-1 a. Then

    write = sum d' C^-1 e        leverage = sum (a' A^-1 a)(d' C^-1 d)        response = sum e' C^-1 e

Training on an example adds multiples of its d a' to W, and `write` measures how much of that W holds. Without the
whitening, what all examples have in common would drown it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
import torch.nn.functional as F

from gencallbacks._witness.layouts import Layout
from gencallbacks._witness.moments import GRADIENT_DAMPING, INPUT_DAMPING, Moment, whitened_change
from gencallbacks._witness.products import Dense, Positions
from gencallbacks._witness.taps import Site

# `write` sums over all positions. The other two cost far more, and take those with the largest gradients.
_STEEPEST_POSITIONS = 2
# A moment is known well enough from so many rows for each coordinate of a block. One example gives only a few that
# are independent.
_ROWS_PER_COORDINATE, _INDEPENDENT_POSITIONS = 8, 16
_TABLE_DAMPING = 0.003


class WhitenedSite(ABC):
    """One site. `observe` all batches, `finish`, and then ask for the `witnesses` of each batch."""

    def __init__(self, site: Site, layout: Layout, groups: int, outputs: int) -> None:
        self.site, self.layout, self._groups = site, layout, groups
        self._gradients = Moment(groups, outputs // groups, site.weight.whole.device)
        self._rows = torch.zeros((), dtype=torch.float32, device=site.weight.whole.device)
        # C^-1 (W - W at the start) A^-1, as a weight and a bias.
        self._direction: tuple[torch.Tensor, torch.Tensor | None]

    @staticmethod
    def of(site: Site, layout: Layout) -> "WhitenedSite":
        return _WhitenedDense(site, layout, site.product) if isinstance(site.product, Dense) else _Table(site, layout)

    def observe(
        self, given: torch.Tensor, gradient: torch.Tensor, examples: int, most: int, generator: torch.Generator
    ) -> None:
        """Add at most so many random positions of each example to the moments. Padding has no gradient, and is not."""
        live = gradient.norm(dim=-1) > 0
        priority = live * (1 + torch.rand(live.shape, generator=generator, device="cpu").to(live.device))
        positions = self._highest(priority, examples, most)
        self._gradients.add(self._grouped(gradient[positions]))
        self._rows += live[positions].sum()
        self._observe_inputs(given, live, positions)

    def finish(self, start: Mapping[str, torch.Tensor], write_only: bool) -> None:
        """`start` has the initial weights. With `write_only`, the moments are freed."""
        self._gradients.finish(float(self._rows), GRADIENT_DAMPING)
        self._direction = self._whitened_change(start)
        if write_only:
            self._forget_moments()

    def witnesses(self, given: torch.Tensor, gradient: torch.Tensor, examples: int, write_only: bool) -> torch.Tensor:
        """[examples, 3], or [examples, 1] with `write_only`."""
        product = self.site.product
        echo = product.channels_last(product.apply(given, *self._direction))
        write = self.layout.by_example((echo * gradient).sum(dim=-1), examples).sum(dim=1)
        if write_only:
            return write[:, None]
        sizes = gradient.norm(dim=-1)
        positions = self._highest(sizes, examples, _STEEPEST_POSITIONS)
        unusual = self._gradients.inverse_square(self._grouped(gradient[positions]))
        leverage = (self._input_leverage(given, positions) * unusual).sum(dim=1)
        response = self._gradients.square(self._grouped(echo[positions])).sum(dim=1) * (sizes[positions] > 0)
        return torch.stack([write, leverage.view(examples, -1).sum(dim=1), response.view(examples, -1).sum(dim=1)], 1)

    @abstractmethod
    def examples_needed(self) -> float:
        """How many examples the moments need. More would hardly change them."""

    @abstractmethod
    def _observe_inputs(self, given: torch.Tensor, live: torch.Tensor, positions: Positions) -> None: ...

    @abstractmethod
    def _whitened_change(self, start: Mapping[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor | None]: ...

    @abstractmethod
    def _input_leverage(self, given: torch.Tensor, positions: Positions) -> torch.Tensor:
        """a' A^-1 a, [positions, groups]."""

    def _forget_moments(self) -> None:
        del self._gradients

    def _grouped(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.reshape(len(rows), self._groups, -1)

    def _highest(self, priority: torch.Tensor, examples: int, most: int) -> Positions:
        """Each example's positions of the highest priority, example after example."""
        flat = torch.arange(priority.numel(), device=priority.device).view(priority.shape)
        flat, priorities = (self.layout.by_example(values, examples) for values in (flat, priority))
        if most < flat.shape[1]:
            flat = flat.gather(1, priorities.topk(most, dim=1, sorted=False).indices)
        flat, shape = flat.reshape(-1), priority.shape
        return tuple(flat // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))


class _WhitenedDense(WhitenedSite):
    """A linear map or a convolution. Each group of a convolution has its own moments."""

    def __init__(self, site: Site, layout: Layout, product: Dense) -> None:
        super().__init__(site, layout, product.groups, site.weight.size[0])
        self._product, self._width = product, math.prod(site.weight.size[1:])
        self._inputs = Moment(product.groups, self._width + (site.bias is not None), site.weight.whole.device)

    def examples_needed(self) -> float:
        rows = _ROWS_PER_COORDINATE * max(self._inputs.side, self._gradients.side)
        return rows / min(self.layout.positions, _INDEPENDENT_POSITIONS)

    def _observe_inputs(self, given: torch.Tensor, live: torch.Tensor, positions: Positions) -> None:
        self._inputs.add(self._rows_at(given, positions) * live[positions][:, None, None])

    def _whitened_change(self, start: Mapping[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor | None]:
        self._inputs.finish(float(self._rows), INPUT_DAMPING)
        views = [view for view in (self.site.weight, self.site.bias) if view is not None]
        change = torch.cat([view.change(start.get(view.name)).reshape(view.size[0], -1) for view in views], dim=1)
        change = whitened_change(change.unflatten(0, (self._groups, -1)), self._gradients, self._inputs).flatten(0, 1)
        weight = change[:, : self._width].reshape(self.site.weight.size).contiguous()
        return weight, None if self.site.bias is None else change[:, -1].clone()

    def _input_leverage(self, given: torch.Tensor, positions: Positions) -> torch.Tensor:
        return self._inputs.inverse_square(self._rows_at(given, positions))

    def _forget_moments(self) -> None:
        super()._forget_moments()
        del self._inputs

    def _rows_at(self, given: torch.Tensor, positions: Positions) -> torch.Tensor:
        rows = self._product.inputs(given, positions)
        return rows if self.site.bias is None else F.pad(rows, (0, 1), value=1.0)


class _Table(WhitenedSite):
    """An embedding. Its inputs are one-hot, so A is diagonal: the tokens' frequencies, counted at every position."""

    def __init__(self, site: Site, layout: Layout) -> None:
        super().__init__(site, layout, 1, site.weight.size[1])
        self._frequency = torch.zeros(site.weight.size[0], dtype=torch.float32, device=site.weight.whole.device)

    def examples_needed(self) -> float:
        """All of them, since the rare rows tell most."""
        return math.inf

    def _observe_inputs(self, given: torch.Tensor, live: torch.Tensor, positions: Positions) -> None:
        self._frequency.index_add_(0, given.reshape(-1), live.reshape(-1).float())

    def _whitened_change(self, start: Mapping[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor | None]:
        self._frequency /= self._frequency.sum().clamp(min=1)
        self._frequency += _TABLE_DAMPING / len(self._frequency)
        change = self.site.weight.change(start.get(self.site.weight.name)).div_(self._frequency[:, None])
        return self._gradients.solve(change[:, None])[:, 0].contiguous(), None

    def _input_leverage(self, given: torch.Tensor, positions: Positions) -> torch.Tensor:
        return 1 / self._frequency[given[positions]][:, None]
