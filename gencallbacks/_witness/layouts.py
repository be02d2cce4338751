"""Finds out which example each position of a site belongs to.

Activations may be [batch, time], [time, batch] or flattened, and a table of positions serves all examples at once.
Shapes cannot tell these apart. So the examples' scores are weighted, to see whose weight turns up in each position's
gradient.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from gencallbacks._witness.taps import Site, Taps

_TOLERANCE = 0.02


@dataclass(frozen=True)
class Layout:
    """The examples lie along `axis`: each in one stretch of it, or `interleaved` with the others.

    `positions` is how many one example had in the batch that showed this.
    """

    axis: int
    interleaved: bool = False
    positions: int = 1

    def fits(self, positions: Sequence[int], examples: int) -> bool:
        return positions[self.axis] % examples == 0 and all(positions)

    def by_example(self, values: torch.Tensor, examples: int) -> torch.Tensor:
        """One value per position, as [examples, positions of each]."""
        moved = values.movedim(self.axis, 0)
        if self.interleaved:
            moved = moved.unflatten(0, (-1, examples)).transpose(0, 1)
        return moved.reshape(examples, -1)


def find_layouts(taps: Taps, scores: Callable[[], torch.Tensor]) -> dict[Site, Layout | None]:
    """Each site of one batch, with None if its positions do not belong to one example each in a regular way."""
    plain, examples = _gradient_sizes(taps, scores, lambda score: score)
    # Powers of two scale a gradient without rounding it.
    weights = 2.0 ** (torch.randperm(examples, generator=torch.Generator().manual_seed(0), device="cpu") % 4)
    weighted, _ = _gradient_sizes(taps, scores, lambda score: score * weights.to(score))

    def explains(layout: Layout, before: torch.Tensor, after: torch.Tensor) -> bool:
        if before.shape != after.shape or not layout.fits(before.shape, examples):
            return False
        expected = layout.by_example(before, examples) * weights[:, None]
        return bool((layout.by_example(after, examples) - expected).abs().sum() <= _TOLERANCE * expected.sum())

    found: dict[Site, Layout | None] = {}
    for site, calls in plain.items():
        both = list(zip(calls, weighted.get(site, ()), strict=False))
        candidates = _candidates(site, max(calls[0].numel() // examples, 1))
        fitting = (layout for layout in candidates if all(explains(layout, *call) for call in both))
        found[site] = next(fitting, None)
    return found


def _candidates(site: Site, positions: int) -> Iterator[Layout]:
    for interleaved in (False, True):
        for axis in range(site.axes):
            yield Layout(axis, interleaved, positions)


def _gradient_sizes(
    taps: Taps, scores: Callable[[], torch.Tensor], weighted: Callable[[torch.Tensor], torch.Tensor]
) -> tuple[dict[Site, list[torch.Tensor]], int]:
    """For each call of each site, the gradient's length at every position. And the number of examples."""
    sizes: dict[Site, list[torch.Tensor]] = {}

    def listen(site: Site, given: torch.Tensor, gradient: torch.Tensor) -> None:
        sizes.setdefault(site, []).append(gradient.norm(dim=-1).nan_to_num(0, 0, 0).cpu())

    score = scores()
    taps.backward(weighted(score).sum(), listen)
    return sizes, len(score)
