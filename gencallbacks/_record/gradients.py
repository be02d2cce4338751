"""The gradients of some examples' scores at the reference.

They give K, the score's steepness, and the direction along which the lower transport cost compares runs.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from gencallbacks._record.eval_module import EvalModule
from gencallbacks._record.examples import Examples
from gencallbacks._record.layers import LayerSpec
from gencallbacks._record.scorers import Scorer
from gencallbacks._train.weights import State, tensors

Weights = Mapping[str, torch.Tensor]

_PAIRS = 128
_PAIRS_OF_LARGE_MODELS = 24
_LARGE = 2**21
_CACHED_FLOATS = 2**26


class NoGradient(Exception):
    """The score does not depend smoothly on the weights."""


class Gradients:
    """Projects runs' weights on the gradients, which are kept if they fit in memory and computed again if not."""

    def __init__(self, scorer: Scorer, layers: Sequence[LayerSpec], pool: Examples, reference: Weights) -> None:
        self._scorer, self._layers, self._reference = scorer, layers, reference
        # Each example costs a large model a whole gradient per run, which would outweigh a short fine-tuning.
        large = sum(reference[name].numel() for layer in layers for name in layer.weights if name in reference) > _LARGE
        self._examples = pool.take(slice(2 * (_PAIRS_OF_LARGE_MODELS if large else _PAIRS)))
        self._cache: list[tuple[torch.Tensor, torch.Tensor]] | None = None

    def project(self, host: EvalModule, states: Sequence[Weights]) -> list[State]:
        """For each state, "witness", each gradient times its weights, and "gradient_norm", both [layers, pairs, 2].

        The model must hold the reference's weights. They are subtracted from the run's, to keep precision.
        """
        moves = [torch.stack([self._move(layer, state) for state in states]) for layer in self._layers]
        moves = [move.to(host.device, torch.float32) for move in moves]
        if self._cache is None and len(self._examples) * sum(move.shape[1] for move in moves) <= _CACHED_FLOATS:
            self._cache = [_with_norms(torch.stack(rows)) for rows in zip(*self._gradients(host), strict=True)]
        # Either all examples at once, or one after another. A block has each layer's gradients and their norms.
        blocks = [self._cache] if self._cache else ([_with_norms(g[None]) for g in e] for e in self._gradients(host))
        parts = []
        for block in blocks:
            layers = [torch.cat([norms[None], move @ rows.T]) for (rows, norms), move in zip(block, moves, strict=True)]
            parts.append(torch.stack(layers, dim=1))
        norms, *products = torch.cat(parts, dim=2).cpu().numpy().reshape(1 + len(states), len(moves), -1, 2)
        return [
            {"witness": each, "gradient_norm": norms} if np.isfinite([each, norms]).all() else {} for each in products
        ]

    def _move(self, layer: LayerSpec, state: Weights) -> torch.Tensor:
        return torch.cat([(state[name] - self._reference[name]).reshape(-1) for name in layer.weights])

    def _gradients(self, host: EvalModule) -> Iterator[list[torch.Tensor]]:
        """One example after another: its flat gradient for each layer."""
        live = tensors(host.module)
        weights = [live[name] for layer in self._layers for name in layer.weights]
        with _differentiable(weights):
            for row in range(len(self._examples)):
                # cuDNN cannot differentiate a recurrent layer in eval mode.
                with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):
                    score = self._scorer.read(host, self._scorer.alone(self._examples, row)).score[0]
                    if not score.requires_grad:
                        raise NoGradient
                    parts = iter(torch.autograd.grad(score, weights, allow_unused=True, materialize_grads=True))
                yield [
                    torch.cat([next(parts).detach().to_dense().reshape(-1).float() for _ in layer.weights])
                    for layer in self._layers
                ]


def _with_norms(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return rows, rows.norm(dim=1)


@contextmanager
def _differentiable(weights: list[torch.Tensor]) -> Iterator[None]:
    """Let frozen weights take a gradient for the length of the block."""
    frozen = [weight for weight in weights if not weight.requires_grad]
    if not all(weight.is_floating_point() and weight.is_leaf for weight in frozen):
        raise NoGradient
    try:
        for weight in frozen:
            weight.requires_grad_(True)
        yield
    finally:
        for weight in frozen:
            weight.requires_grad_(False)
