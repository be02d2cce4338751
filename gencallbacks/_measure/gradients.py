"""The gradients of some examples' scores by the weights.

At a run's trained weights they give K, the score's steepness. At the initial weights, which know no coin, they give the
directions along which the lower transport cost compares runs.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from gencallbacks._examples.examples import Examples
from gencallbacks._measure.gradient_check import check_slopes, random_direction
from gencallbacks._measure.layers import LayerSpec
from gencallbacks._plan import LARGE_MODEL
from gencallbacks._scoring.eval_module import EvalModule
from gencallbacks._scoring.scorers import Scorer
from gencallbacks._state.weights import Weights, as_real, load_state, real_array, tensors
from gencallbacks._store.arrays import Arrays
from gencallbacks._witness.autograd import NoGradient, differentiable, without_cudnn_for_recurrence

_PAIRS = 128
_FEWER_PAIRS = 24
# Pairs are given up to keep the gradients within the first, and beyond the second they are not kept.
_WANTED_FLOATS, _CACHED_FLOATS = 2**24, 2**26


def examples_for(weights: int, lean: bool) -> int:
    """How many examples get a gradient. Many would outweigh a short training, or the fine-tuning of a large model."""
    if lean and weights > LARGE_MODEL:
        return 0
    fitting = _WANTED_FLOATS // max(2 * weights, 1)
    return 2 * (_FEWER_PAIRS if lean else min(max(fitting, _FEWER_PAIRS), _PAIRS))


def gradient_norms(
    evaluator: EvalModule, scorer: Scorer, layers: Sequence[LayerSpec], examples: Examples
) -> np.ndarray:
    """[layers, examples]: the gradients' lengths at the weights that the evaluator holds."""
    return _norms_and_products(evaluator, scorer, layers, examples, {})[0]


def checked_gradient_norms(
    evaluator: EvalModule, scorer: Scorer, layers: Sequence[LayerSpec], examples: Examples, state: Arrays
) -> np.ndarray:
    """The same at the weights `state`. Raises `WrongGradient` unless the scores change as the gradients say."""
    weights = {name: torch.from_numpy(real_array(state[name])) for layer in layers for name in layer.weights}
    direction = random_direction(evaluator.module, weights)
    norms, slopes = _norms_and_products(evaluator, scorer, layers, examples, direction)
    by_layer = dict(zip(layers, slopes, strict=True))
    # A loss that draws random numbers gets other ones in another batch.
    scored = [scorer.alone(examples, row) for row in range(len(examples))] if scorer.random else examples
    check_slopes(by_layer, direction, evaluator.module, weights, lambda: scorer.score(evaluator, scored)["score"])
    return norms


class Projector:
    """Projects runs' weights on the gradients at the start. Those are kept if they are small, and else found again."""

    def __init__(self, layers: Sequence[LayerSpec], examples: Examples, start: Arrays) -> None:
        self.layers, self._examples, self._start = layers, examples, start
        # For each layer its weights' gradients [examples, numbers], and the layers' norms.
        self._kept: tuple[list[torch.Tensor], np.ndarray] | None = None

    def project(self, evaluator: EvalModule, scorer: Scorer, state: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """The gradients' lengths, and their products with the weights' change, both [layers, examples].

        The evaluator holds `state`, before and after.
        """
        names = [name for layer in self.layers for name in layer.weights]
        start = {name: array for name, array in self._start.items() if name in state}
        start = {name: array for name, array in start.items() if array.shape == state[name].shape}
        changes = {name: real_array(state[name] - start.get(name, state[name])) for name in names}
        moves = {name: torch.from_numpy(move).float() for name, move in changes.items()}
        if self._kept is None:
            load_state(evaluator.module, start)
            try:
                if len(self._examples) * sum(move.numel() for move in moves.values()) > _CACHED_FLOATS:
                    return _norms_and_products(evaluator, scorer, self.layers, self._examples, moves)
                self._kept = self._all_gradients(evaluator, scorer)
            finally:
                load_state(evaluator.module, state)
        gradients, norms = self._kept
        products = [rows @ _flat(layer, moves) for rows, layer in zip(gradients, self.layers, strict=True)]
        return norms, torch.stack(products).numpy()

    def _all_gradients(self, evaluator: EvalModule, scorer: Scorer) -> tuple[list[torch.Tensor], np.ndarray]:
        by_layer: list[torch.Tensor] = []
        for row, gradient in enumerate(_gradients(evaluator, scorer, self.layers, self._examples)):
            flats = [_flat(layer, gradient) for layer in self.layers]
            by_layer = by_layer or [flat.new_empty(len(self._examples), len(flat)) for flat in flats]
            for rows, flat in zip(by_layer, flats, strict=True):
                rows[row] = flat
        return by_layer, torch.stack([rows.norm(dim=1) for rows in by_layer]).numpy()


def _norms_and_products(
    evaluator: EvalModule, scorer: Scorer, layers: Sequence[LayerSpec], examples: Examples, direction: Weights
) -> tuple[np.ndarray, np.ndarray]:
    """Each example's gradient's length in each layer, and its product with a direction, both [layers, examples]."""
    live = tensors(evaluator.module)
    along = {name: tensor.to(live[name].device, torch.float32) for name, tensor in direction.items()}
    found = torch.zeros(2, len(layers), len(examples), dtype=torch.float32, device=evaluator.device)
    for column, gradient in enumerate(_gradients(evaluator, scorer, layers, examples)):
        for row, layer in enumerate(layers):
            for name in layer.weights:
                flat = gradient.pop(name).reshape(-1)
                found[0, row, column] += flat @ flat
                if along:
                    found[1, row, column] += flat @ along[name].reshape(-1)
    squares, products = found.cpu().numpy()
    return np.sqrt(squares), products


def _gradients(
    evaluator: EvalModule, scorer: Scorer, layers: Sequence[LayerSpec], examples: Examples
) -> Iterator[dict[str, torch.Tensor]]:
    """One example after another: its gradient by each of the layers' weights."""
    live = tensors(evaluator.module)
    weights = {name: live[name] for layer in layers for name in layer.weights}

    def gradient(row: int) -> dict[str, torch.Tensor]:
        with differentiable(weights.values()), without_cudnn_for_recurrence(evaluator.module):
            score = scorer.read(evaluator, scorer.alone(examples, row)).score[0]
            if not score.requires_grad:
                raise NoGradient
            parts = torch.autograd.grad(score, list(weights.values()), allow_unused=True, materialize_grads=True)
        return {name: as_real(part.detach().to_dense()).float() for name, part in zip(weights, parts, strict=True)}

    return map(gradient, range(len(examples)))


def _flat(layer: LayerSpec, weights: Weights) -> torch.Tensor:
    return torch.cat([weights[name].reshape(-1).cpu() for name in layer.weights])
