"""Lets autograd work on a module that is in eval mode, and may be frozen."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from gencallbacks._state.weights import is_continuous


class NoGradient(Exception):
    """The score does not depend smoothly on the weights."""


@contextmanager
def differentiable(weights: Iterable[torch.Tensor]) -> Iterator[None]:
    """Within the block autograd is on, and these weights take a gradient even if they are frozen."""
    frozen = [weight for weight in weights if not weight.requires_grad]
    if not all(is_continuous(weight) and weight.is_leaf for weight in frozen):
        raise NoGradient
    try:
        for weight in frozen:
            weight.requires_grad_(True)
        with torch.enable_grad():
            yield
    finally:
        for weight in frozen:
            weight.requires_grad_(False)


@contextmanager
def without_cudnn_for_recurrence(module: torch.nn.Module) -> Iterator[None]:
    """cuDNN cannot differentiate a recurrent layer in eval mode. `cudnn.flags` raises under newer TF32 settings."""
    enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = enabled and not any(isinstance(part, torch.nn.RNNBase) for part in module.modules())
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled
