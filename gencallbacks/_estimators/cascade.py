"""The cascade: the log odds that an example was trained on, from the outputs and then from one more layer at a time.

Each *stage* is a small network that corrects the log odds of the stage before. It is fitted on some examples and used
on the others, so every figure here is out of fold.
"""

from collections.abc import Iterable

import numpy as np
from scipy.special import expit

_FOLDS = 4
# One in so many of a fold's fitting examples decides which state of a stage is kept.
_SET_ASIDE = 5
_WIDTH, _BATCH = 32, 512
# A stage takes a step for so many of its rows, within these limits, and is judged so often on its way.
_ROWS_PER_STEP, _FEWEST_STEPS, _MOST_STEPS, _CHECKS = 100, 200, 400, 10
_RATE, _DECAY = 0.02, 0.1
_MOST_JUDGING_ROWS = 2**14
# Fewer leave some fold with nothing to fit on, or nothing to judge by.
_FEWEST_UNITS = 8


def cascade(
    outputs: np.ndarray, layers: Iterable[np.ndarray], member: np.ndarray, unit: np.ndarray, rng: np.random.Generator
) -> list[np.ndarray]:
    """The log odds [rows] of membership from the outputs alone, and then after each further layer's features.

    Members and others are weighted equally, however many there are.

    Args:
        outputs: Features [rows, k] of the outputs, which every stage sees.
        layers: The features [rows, k] of each layer, from the last layer back.
        member: Booleans [rows].
        unit: Numbers [rows] from 0. Rows of one unit stay in one fold.
    """
    if unit.max() + 1 < _FEWEST_UNITS:
        return [np.zeros(len(member)) for _ in (outputs, *layers)]
    place = rng.permutation(unit.max() + 1)[unit]
    fold, rows = place % _FOLDS, np.arange(len(member))
    fitting, judging = [], []
    for each in range(_FOLDS):
        rest = rows[fold != each]
        aside = np.unique(place[rest], return_inverse=True)[1] % _SET_ASIDE == 0
        fitting.append(rest[~aside])
        judging.append(rng.permutation(rest[aside])[:_MOST_JUDGING_ROWS])
    # Cut to one length, so that the folds' networks can be trained as one stack.
    judged = np.stack([each[: min(map(len, judging))] for each in judging])
    stage = _Stage(member, fitting, judged, rng)
    outputs = _standardised(outputs)
    odds = stage.corrected(np.zeros((_FOLDS, len(member)), dtype=np.float32), outputs)
    found = [odds[fold, rows]]
    for features in map(_standardised, layers):
        if features.any():
            odds = stage.corrected(odds, np.hstack([outputs, features]))
        found.append(odds[fold, rows])
    return found


def _steps_for(rows: int) -> int:
    """The steps of a stage that is fitted on so many rows."""
    return min(max(rows // _ROWS_PER_STEP, _FEWEST_STEPS), _MOST_STEPS) // _CHECKS * _CHECKS


def _standardised(features: np.ndarray) -> np.ndarray:
    spread = features.std(axis=0, dtype=np.float64)
    centred = features - features.mean(axis=0, dtype=np.float64)
    return (centred / np.where(spread > 1e-6, spread, np.inf)).astype(np.float32)


class _Stage:
    """Fits one correction for each fold, on its `fitting` rows, and keeps the best state on its `judged` ones."""

    def __init__(
        self, member: np.ndarray, fitting: list[np.ndarray], judged: np.ndarray, rng: np.random.Generator
    ) -> None:
        self._member, self._fitting, self._judged, self._rng = member.astype(np.float32), fitting, judged, rng
        self._weight = np.where(member, 0.5 / member.mean(), 0.5 / (1 - member.mean())).astype(np.float32)

    def corrected(self, odds: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Each fold's log odds [folds, rows], with what the features add to them."""
        networks, folds = _Networks(features.shape[1] + 1, self._rng), np.arange(_FOLDS)[:, None]
        fewest = min(map(len, self._fitting))
        size, steps = min(_BATCH, fewest), _steps_for(fewest)
        batches = np.stack([self._rng.choice(rows, (steps, size)) for rows in self._fitting], axis=1)
        before = odds[folds, self._judged]
        judged = _inputs(before, features[self._judged])
        best, least = networks.weights.copy(), self._loss(before)
        for step, rows in enumerate(batches):
            offset = odds[folds, rows]
            guess = expit(offset + networks.forward(_inputs(offset, features[rows])))
            networks.step(self._weight[rows] * (guess - self._member[rows]) / size, _RATE * (1 - step / steps))
            if (step + 1) % (steps // _CHECKS) == 0:
                loss = self._loss(before + networks.forward(judged))
                best[loss < least], least = networks.weights[loss < least], np.minimum(loss, least)
        networks.weights[:] = best
        corrected = odds.copy()
        for start in range(0, odds.shape[1], _MOST_JUDGING_ROWS):
            part = slice(start, start + _MOST_JUDGING_ROWS)
            corrected[:, part] += networks.forward(_inputs(odds[:, part], features[None, part]))
        return corrected

    def _loss(self, odds: np.ndarray) -> np.ndarray:
        rows = self._judged
        return (self._weight[rows] * np.logaddexp(0, (1 - 2 * self._member[rows]) * odds)).mean(axis=1)


def _inputs(odds: np.ndarray, features: np.ndarray) -> np.ndarray:
    """[folds, rows, inputs]: the log odds so far, the features, and a 1 for the bias."""
    inputs = np.ones((*odds.shape, features.shape[-1] + 2), dtype=np.float32)
    inputs[..., 0], inputs[..., 1:-1] = odds / 2, features
    return inputs


class _Networks:
    """One network for each fold, with two hidden layers and an output that starts at 0. They train with AdamW.

    Attributes:
        weights: All of them, [folds, numbers]. The layers' matrices are views of it.
    """

    def __init__(self, inputs: int, rng: np.random.Generator) -> None:
        shapes = [(inputs + 1, _WIDTH), (_WIDTH, _WIDTH), (1, _WIDTH), (_WIDTH, 1), (1, 1)]
        ends = np.cumsum([rows * columns for rows, columns in shapes])
        self.weights, self._gradient, self._mean, self._square = np.zeros((4, _FOLDS, ends[-1]), dtype=np.float32)
        self._layers, self._gradients = (
            [part.reshape(_FOLDS, *shape) for part, shape in zip(np.split(flat, ends[:-1], 1), shapes, strict=True)]
            for flat in (self.weights, self._gradient)
        )
        for matrix, fan_in in zip(self._layers, (inputs, _WIDTH, _WIDTH), strict=False):
            matrix[:] = rng.uniform(-1, 1, matrix.shape) / np.sqrt(fan_in)
        self._steps = 0

    def forward(self, inputs: np.ndarray) -> np.ndarray:
        first, second, bias, last, last_bias = self._layers
        lower = np.tanh(inputs @ first)
        upper = np.tanh(lower @ second + bias)
        self._activations = inputs, lower, upper
        return (upper @ last + last_bias)[..., 0]

    def step(self, slope: np.ndarray, rate: float) -> None:
        """Learn from the loss's derivative [folds, rows] by the outputs of the last `forward`."""
        (inputs, lower, upper), (_, second, _, last, _) = self._activations, self._layers
        at_output = slope[..., None]
        at_upper = at_output * last.swapaxes(1, 2) * (1 - upper * upper)
        at_lower = at_upper @ second.swapaxes(1, 2) * (1 - lower * lower)
        ones = np.ones_like(at_output)
        pairs = (inputs, at_lower), (lower, at_upper), (ones, at_upper), (upper, at_output), (ones, at_output)
        for gradient, (before, after) in zip(self._gradients, pairs, strict=True):
            gradient[:] = before.swapaxes(1, 2) @ after
        self._steps += 1
        self._mean += 0.1 * (self._gradient - self._mean)
        self._square += 0.001 * (self._gradient**2 - self._square)
        spread = np.sqrt(self._square / (1 - 0.999**self._steps)) + 1e-8
        self.weights *= 1 - _DECAY * rate
        self.weights -= rate / (1 - 0.9**self._steps) * self._mean / spread
