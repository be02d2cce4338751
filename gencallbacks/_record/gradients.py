"""The gradients of some examples' scores at the reference.

They give K, the score's steepness, and the direction along which the lower transport cost compares runs.
"""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager

import numpy as np
import torch

from gencallbacks._record.eval_module import EvalModule
from gencallbacks._record.examples import Examples
from gencallbacks._record.gradient_check import WrongGradient, check_slopes, random_direction
from gencallbacks._record.layers import LayerSpec
from gencallbacks._record.scorers import Scorer
from gencallbacks._train.weights import State, Weights, as_real, is_continuous, tensors

_PAIRS = 128
_PAIRS_OF_LARGE_MODELS = 24
_LARGE = 2**21
_CACHED_FLOATS = 2**26


class NoGradient(Exception):
    """The score does not depend smoothly on the weights."""


def examples_for(weights: int) -> int:
    """How many examples get a gradient. Each costs a large model one per run, which would outweigh a fine-tuning."""
    return 2 * (_PAIRS_OF_LARGE_MODELS if weights > _LARGE else _PAIRS)


class Gradients:
    """Projects runs' weights on the gradients, which are kept if they fit in memory and computed again if not."""

    def __init__(self, scorer: Scorer, layers: Sequence[LayerSpec], pool: Examples, reference: Weights) -> None:
        self._scorer, self._layers, self._reference = scorer, layers, reference
        size = sum(reference[name].numel() for layer in layers for name in layer.weights if name in reference)
        self._examples = pool.one_per_group().take(slice(examples_for(size)))
        self._cache: list[tuple[torch.Tensor, torch.Tensor]] | None = None
        self._checked, self._fault = False, ""

    def project(self, host: EvalModule, states: Sequence[Weights]) -> list[State]:
        """For each state, "witness", each gradient times its weights, and "gradient_norm", both [layers, pairs, 2].

        The model must hold the reference's weights. They are subtracted from the run's, to keep precision. The
        first call checks the gradients. If they fail, it and all later ones raise `WrongGradient`.
        """
        if self._fault:
            raise WrongGradient(self._fault)
        moves = [[torch.stack([self._move(layer, state) for state in states])] for layer in self._layers]
        direction = None if self._checked else random_direction(self._layers, self._reference)
        if direction is not None:
            # It shares the runs' pass over the gradients. In their matrix it would change how their products round.
            moves = [[*own, _flat(layer, direction)[None]] for own, layer in zip(moves, self._layers, strict=True)]
        norms, *products = self._products(host, moves)
        if direction is not None:
            self._check(host, direction, products.pop())
        return [
            {"witness": each, "gradient_norm": norms} if np.isfinite([each, norms]).all() else {} for each in products
        ]

    def norm_of_first(self, host: EvalModule) -> float:
        """The length of the first example's gradient, at whatever weights the model holds."""
        with closing(self._gradients(host)) as gradients:
            return float(torch.stack([part.norm() for part in next(gradients)]).norm())

    def _move(self, layer: LayerSpec, state: Weights) -> torch.Tensor:
        return _flat(layer, state) - _flat(layer, self._reference)

    def _check(self, host: EvalModule, direction: Weights, slopes: np.ndarray) -> None:
        def scores() -> np.ndarray:
            return self._scorer.score(host, self._examples)["score"]

        by_layer = {layer: rows.reshape(-1) for layer, rows in zip(self._layers, slopes, strict=True)}
        try:
            check_slopes(by_layer, direction, host.module, self._reference, scores)
        except WrongGradient as fault:
            self._fault, self._cache = str(fault), None
            raise
        self._checked = True

    def _products(self, host: EvalModule, moves: list[list[torch.Tensor]]) -> np.ndarray:
        """[1 + rows, layers, pairs, 2]: the gradients' norms, then their products with each layer's matrices' rows."""
        moves = [[move.to(host.device, torch.float32) for move in own] for own in moves]
        if self._cache is None and len(self._examples) * sum(own[0].shape[1] for own in moves) <= _CACHED_FLOATS:
            self._cache = [_with_norms(torch.stack(rows)) for rows in zip(*self._gradients(host), strict=True)]
        # Either all examples at once, or one after another. A block has each layer's gradients and their norms.
        blocks = [self._cache] if self._cache else ([_with_norms(g[None]) for g in e] for e in self._gradients(host))
        parts = []
        for block in blocks:
            layers = [
                torch.cat([norms[None], *(move @ rows.T for move in own)])
                for (rows, norms), own in zip(block, moves, strict=True)
            ]
            parts.append(torch.stack(layers, dim=1))
        return torch.cat(parts, dim=2).unflatten(2, (-1, 2)).cpu().numpy()

    def _gradients(self, host: EvalModule) -> Generator[list[torch.Tensor], None, None]:
        """One example after another: its flat gradient for each layer."""
        live = tensors(host.module)
        weights = [live[name] for layer in self._layers for name in layer.weights]
        with _differentiable(weights):
            for row in range(len(self._examples)):
                with torch.enable_grad(), _without_cudnn():
                    score = self._scorer.read(host, self._scorer.alone(self._examples, row)).score[0]
                    if not score.requires_grad:
                        raise NoGradient
                    parts = iter(torch.autograd.grad(score, weights, allow_unused=True, materialize_grads=True))
                yield [
                    torch.cat([as_real(next(parts).detach().to_dense()).reshape(-1).float() for _ in layer.weights])
                    for layer in self._layers
                ]


def _flat(layer: LayerSpec, weights: Weights) -> torch.Tensor:
    return torch.cat([weights[name].reshape(-1) for name in layer.weights])


def _with_norms(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return rows, rows.norm(dim=1)


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """cuDNN cannot differentiate a recurrent layer in eval mode. `cudnn.flags` raises under newer TF32 settings."""
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


@contextmanager
def _differentiable(weights: list[torch.Tensor]) -> Iterator[None]:
    """Let frozen weights take a gradient for the length of the block."""
    frozen = [weight for weight in weights if not weight.requires_grad]
    if not all(is_continuous(weight) and weight.is_leaf for weight in frozen):
        raise NoGradient
    try:
        for weight in frozen:
            weight.requires_grad_(True)
        yield
    finally:
        for weight in frozen:
            weight.requires_grad_(False)
