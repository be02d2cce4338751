"""`write` for weights that are in no tapped product, such as those of an LSTM. It needs nothing but their gradients.

The gradient G of a batch's scores, summed with random signs, has the second moments of the single examples' gradients.
These whiten the weight's change into a direction, and `write` is the derivative of an example's score along it.
"""

from collections.abc import Callable, Mapping

import torch

from gencallbacks._state.weights import as_real
from gencallbacks._witness.moments import GRADIENT_DAMPING, INPUT_DAMPING, Moment, whitened_change

# As a share of the weights' length.
_STEP = 1e-3


class UntappedWeight:
    """One such weight. A matrix is whitened from both sides, and anything else number by number."""

    def __init__(self, weight: torch.Tensor) -> None:
        self.weight = weight
        self._sides: list[Moment] = []
        if is_matrix(weight):
            self._sides = [Moment(1, width, weight.device) for width in weight.flatten(1).shape]
        else:
            self._squares = torch.zeros_like(as_real(weight), dtype=torch.float32)

    def observe(self, gradient: torch.Tensor) -> None:
        gradient = as_real(gradient.to_dense()).float()
        if not self._sides:
            self._squares += gradient.square().nan_to_num(0, 0, 0)
            return
        outputs, inputs = self._sides
        outputs.add(gradient.flatten(1).T[:, None])
        inputs.add(gradient.flatten(1)[:, None])

    def direction(self, start: torch.Tensor | None, examples: int) -> torch.Tensor:
        """Its whitened change since `start`, once the gradients of so many examples have been observed."""
        change = as_real(self.weight.detach()).to(torch.float32, copy=True)
        if start is not None:
            change -= as_real(start).to(change)
        if not self._sides:
            squares = self._squares / examples
            return (change / (squares + GRADIENT_DAMPING * squares.mean())).nan_to_num(0, 0, 0)
        outputs, inputs = self._sides
        outputs.finish(examples, GRADIENT_DAMPING)
        inputs.finish(examples, INPUT_DAMPING)
        return outputs.diagonal.sum() * whitened_change(change.flatten(1)[None], outputs, inputs).reshape(change.shape)


def is_matrix(weight: torch.Tensor) -> bool:
    return weight.is_floating_point() and weight.ndim > 1 and 1 < len(weight) < weight.numel()


def derivative(directions: Mapping[torch.Tensor, torch.Tensor], scores: Callable[[], torch.Tensor]) -> torch.Tensor:
    """How fast each of the scores changes as some weights move in these directions, by central differences.

    Forward-mode autograd would be exact, but torch lacks it for recurrent layers.
    """
    live = [as_real(weight.detach()) for weight in directions]
    kept = [weight.clone() for weight in live]
    length, speed = (
        float(torch.stack([t.float().norm() for t in each]).norm()) for each in (kept, directions.values())
    )
    step, found = _STEP * (length or 1) / speed, []
    try:
        for sign in (1, -1):
            for weight, own, direction in zip(live, kept, directions.values(), strict=True):
                weight.copy_(own + sign * step * direction)
            found.append(scores())
    finally:
        for weight, own in zip(live, kept, strict=True):
            weight.copy_(own)
    return (found[0] - found[1]) / (2 * step)
