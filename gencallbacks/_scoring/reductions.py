"""Reads a loss that is built from means and sums over examples, constants, and a penalty on the weights."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import nn

from gencallbacks._examples.examples import Batch, Examples
from gencallbacks._scoring.capture import Call, LossCapture
from gencallbacks._scoring.eval_module import EvalModule
from gencallbacks._scoring.scorers import SUMMED, Scorer, Scores, against_the_step
from gencallbacks._scoring.steps import Step

# Two batches of different sizes, by which a sum is told from a mean.
_SMALL, _LARGE = (0, 1, 2), (3, 2, 4, 5, 0)
_TRIES = 4
_ROUNDING = 1e-5
_PENALTY = "Your loss has a term that depends on the weights alone, such as weight decay. That penalty is left out."


@dataclass(frozen=True)
class Reductions(Scorer):
    """Scores a step whose loss is a weighted sum of means or sums over examples, by what those reduce.

    On a batch of the training's size, the mean of these losses plus the penalty is the step's loss.

    Attributes:
        terms: Each mean's or sum's place among the captured calls, and its weight in an example's loss.
        constant: What the step adds to every example's loss.
        penalty: The rest of the step's loss, which depends on the weights and on no example.
        summed: Whether all terms are sums. The losses then add up to the step's, instead of averaging to it.
    """

    step: Step
    terms: tuple[tuple[int, float], ...]
    constant: float = 0.0
    penalty: float = 0.0
    summed: bool = False

    def read(self, evaluator: EvalModule, batch: Batch) -> Scores:
        capture = self.step.captured(evaluator, batch, self.terms[-1][0] + 1)
        calls, parts, labels = capture.calls, [], []
        for index, coefficient in self.terms:
            values = calls[index].per_example(batch.size)
            if values is None:
                raise self.step.varies()
            parts.append(coefficient * values)
            weights = calls[index].label_weights(batch.size)
            labels.append(torch.ones_like(values, dtype=torch.bool) if weights is None else weights > 0)
        labelled = torch.stack(labels).any(dim=0)
        loss = torch.stack(parts).sum(dim=0) + self.constant * labelled
        return Scores(-loss, loss, labelled, capture=capture)

    def fitted(self, evaluator: EvalModule, examples: Examples) -> "Reductions":
        found = read_reductions(evaluator, self.step, examples)
        return self if found is None else replace(found, padded=self.padded, random=self.random, compared=self.compared)

    def notes(self, evaluator: EvalModule, examples: Examples) -> list[str]:
        own = self.fitted(evaluator, examples)
        notes = [note for note, applies in ((SUMMED, own.summed), (_PENALTY, own.penalty)) if applies]
        compared = against_the_step(own, self.step, evaluator, examples, own.summed, own.penalty)
        return [*super().notes(evaluator, examples), *notes, *compared]


@dataclass(frozen=True)
class _Reading:
    """The step's loss on one batch, and its derivative by each captured mean or sum over that batch's examples."""

    loss: float
    slopes: dict[int, float]
    calls: list[Call]

    @classmethod
    def of(cls, evaluator: EvalModule, step: Step, batch: Batch) -> "_Reading":
        with torch.enable_grad():
            capture = LossCapture()
            loss = step.run(evaluator, batch, capture)
        if loss is None or not loss.requires_grad:
            return cls(math.nan, {}, [])
        calls = {i: call for i, call in enumerate(capture.calls) if call.result.ndim == 0 and call.result.requires_grad}
        slopes = torch.autograd.grad(loss, [call.result for call in calls.values()], allow_unused=True) if calls else ()
        found = {
            index: float(slope)
            for (index, call), slope in zip(calls.items(), slopes, strict=True)
            if slope is not None and call.per_example(batch.size) is not None
        }
        return cls(float(loss.detach()), found, capture.calls)

    def parts(self, indices: Sequence[int]) -> list[float]:
        """What each of these terms adds to the loss."""
        return [self.slopes.get(index, math.nan) * float(self.calls[index].result.detach()) for index in indices]

    def rest(self, indices: Sequence[int]) -> float:
        return self.loss - sum(self.parts(indices))

    def rounding(self, indices: Sequence[int]) -> float:
        return _ROUNDING * max(map(abs, [self.loss, *self.parts(indices)]))


def read_reductions(evaluator: EvalModule, step: Step, examples: Examples) -> Reductions | None:
    """The step as `Reductions`, or None if it is none. Its weights are read on two batches, which must agree."""
    # A few examples may have no label among them, and so no loss.
    for first in range(0, 6 * _TRIES, 6):
        batches = [examples.sample.batch(first + row for row in rows) for rows in (_SMALL, _LARGE)]
        small, large = (_Reading.of(evaluator, step, batch) for batch in batches)
        if not small.slopes or math.isfinite(small.loss + large.loss):
            break
    shared = [i for i in small.slopes if i in large.slopes and not _is_penalty(small.calls[i], large.calls[i])]
    if not shared or not abs(small.rest(shared) - large.rest(shared)) <= small.rounding(shared) + large.rounding(
        shared
    ):
        return None
    means, sums = {}, {}
    for index in shared:
        # The term's weight as if it were a mean, on each batch.
        sizes = (len(_SMALL), len(_LARGE)) if small.calls[index].is_sum else (1, 1)
        first_weight, second_weight = small.slopes[index] * sizes[0], large.slopes[index] * sizes[1]
        if first_weight == second_weight == 0:
            continue
        if math.isclose(first_weight, second_weight, rel_tol=1e-6):
            means[index] = first_weight
        elif math.isclose(first_weight / len(_SMALL), second_weight / len(_LARGE), rel_tol=1e-6):
            sums[index] = first_weight / len(_SMALL)
        else:
            return None
    if not means and not sums:
        return None
    constant, penalty = _constant_and_penalty(evaluator, step, batches[0], small, shared)
    size = examples.step_size
    if not means:
        return Reductions(step, tuple(sums.items()), constant / size, penalty, summed=True)
    terms = {**means, **{index: weight * size for index, weight in sums.items()}}
    return Reductions(step, tuple(sorted(terms.items())), constant, penalty)


def _is_penalty(first: Call, second: Call) -> bool:
    """Whether a term is the same on two batches of different sizes, as a weight penalty whose shape happens to fit."""
    return first.arguments["input"].shape == second.arguments["input"].shape and bool(first.result == second.result)


def _constant_and_penalty(
    evaluator: EvalModule, step: Step, batch: Batch, reading: _Reading, terms: Sequence[int]
) -> tuple[float, float]:
    """Split what the loss has beside its terms. The constant is the part that stays when the weights vanish."""
    rest, rounding = reading.rest(terms), reading.rounding(terms)
    if abs(rest) <= rounding:
        return 0.0, 0.0
    with _shrunk(evaluator.module):
        bare = _Reading.of(evaluator, step, batch)
    constant = bare.rest(terms) if bare.calls else math.nan
    if not math.isfinite(constant):
        return 0.0, rest
    rounding += bare.rounding(terms)
    if abs(constant - rest) <= rounding:
        return rest, 0.0
    return (0.0, rest) if abs(constant) <= rounding else (constant, rest - constant)


@contextmanager
def _shrunk(module: nn.Module) -> Iterator[None]:
    """Make the trainable weights nearly 0 for the length of the block. Exactly 0 would make normalising fail."""
    weights = [(weight, weight.data) for weight in module.parameters() if weight.requires_grad]
    try:
        for weight, data in weights:
            weight.data = data * 1e-8
        yield
    finally:
        for weight, data in weights:
            weight.data = data
