"""Checks gradients against finite differences.

Autograd can be wrong without raising: reentrant checkpointing and `detach` give zeros, and a hook or a custom backward
pass may give anything. So each layer is nudged along one random direction, to see how the scores really change.
"""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import nn

from gencallbacks._measure.layers import LayerSpec
from gencallbacks._state.weights import Weights, is_continuous, load_state, tensors

# As shares of each tensor's typical size, to both sides.
_STEPS = (1e-2, -1e-2, 1e-3, -1e-3)
_TOLERANCE = 0.1
# How far rounding may move a score, in units of its last place.
_ROUNDING = 8


class WrongGradient(Exception):
    """Autograd's gradient is not that of the score."""


def random_direction(module: nn.Module, weights: Weights) -> dict[str, torch.Tensor]:
    """For each of these weights of the module, Gaussian noise of its own typical size. It is the same every time.

    An embedding's padding row is left out: it has no gradient on purpose, and so is the same in all runs.
    """
    tables = [part for part in module.modules() if isinstance(part, nn.Embedding | nn.EmbeddingBag)]
    padding = {id(table.weight): table.padding_idx for table in tables if table.padding_idx is not None}
    generator, live, direction = torch.Generator().manual_seed(0), tensors(module), {}
    for name, weight in weights.items():
        size = float(weight.float().square().mean().sqrt()) or 1.0
        direction[name] = size * torch.randn(weight.shape, generator=generator, device="cpu")
        if id(live[name]) in padding:
            direction[name][padding[id(live[name])]] = 0
    return direction


def check_slopes(
    slopes: Mapping[LayerSpec, np.ndarray],
    direction: Weights,
    module: nn.Module,
    weights: Weights,
    scores: Callable[[], np.ndarray],
) -> None:
    """Raise `WrongGradient` unless the scores change along the direction as the gradients say.

    Args:
        slopes: For each layer, each example's gradient times the direction.
        direction: What `random_direction` gave.
        module: The model. It holds `weights`, before and after.
        weights: The point at which the gradients were taken.
        scores: Gives the examples' scores under the module's present weights.
    """
    centre = scores().astype(np.float64)
    last_place = max((torch.finfo(p.dtype).eps for p in module.parameters() if is_continuous(p)), default=0.0)
    last_place = max(last_place, torch.finfo(torch.float32).eps)
    rounding = _ROUNDING * last_place * (np.abs(centre) + np.median(np.abs(centre))) / max(_STEPS)
    for layer, claimed in slopes.items():
        measured = []
        try:
            for step in _STEPS:
                load_state(module, {name: weights[name] + step * direction[name] for name in layer.weights})
                measured.append((scores() - centre) / step)
        finally:
            load_state(module, {name: weights[name] for name in layer.weights})
        if contradicts(np.array(measured), claimed, rounding):
            raise WrongGradient(
                f"autograd's gradient for {layer.name} is not how the score changes with that layer, as happens "
                "with reentrant checkpointing, `detach`, gradient hooks or a custom backward pass"
            )


def contradicts(measured: np.ndarray, claimed: np.ndarray, rounding: np.ndarray | float = 0.0) -> bool:
    """Whether the slopes measured with several steps, [steps, examples], rule out the claimed ones, [examples].

    Kinks, curvature and noise make an example's measurements differ from each other. Their spread is therefore
    allowed for, and only slopes that agree with each other can count against a gradient.

    >>> contradicts(np.array([[2.01], [1.99]]), claimed=np.array([0.0]))
    True
    >>> at_a_kink = np.array([[2.0], [0.0]])
    >>> contradicts(at_a_kink, claimed=np.array([0.0]))
    False
    >>> coarsely_rounded = np.array([[0.0, 4.0], [0.0, 0.0]])
    >>> contradicts(coarsely_rounded, claimed=np.array([1.0, 2.0]))
    False
    """
    finite = np.isfinite(measured).all(axis=0) & np.isfinite(claimed)
    measured, claimed = np.where(finite, measured, 0.0), np.where(finite, claimed, 0.0)
    low, high = measured.min(axis=0), measured.max(axis=0)
    nearest = claimed.clip(low, high)
    # A model may compute in fewer bits than its weights have, and then a score can stay exactly where it was. The other
    # examples show how large a change may hide in that.
    spread = np.where((measured == 0).any(axis=0), np.fmax(high - low, np.mean(high - low)), high - low)
    miss = np.fmax(np.abs(claimed - nearest) - spread - rounding, 0)
    return bool(np.linalg.norm(miss) > _TOLERANCE * max(np.linalg.norm(claimed), np.linalg.norm(nearest)))
