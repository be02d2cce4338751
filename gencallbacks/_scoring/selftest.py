"""Trusts a scorer only if an example's score depends on nothing but that example."""

from dataclasses import replace

import numpy as np

from gencallbacks._compat.private import BatchNorm
from gencallbacks._errors import SetupError
from gencallbacks._examples.alignment import close
from gencallbacks._examples.examples import Examples
from gencallbacks._scoring.eval_module import EvalModule
from gencallbacks._scoring.scorers import OneByOne, Scorer
from gencallbacks._state.values import shapes
from gencallbacks._state.weights import changed, state_of

# Two batches of different sizes that share examples 0 and 2, in other places and beside other examples.
_FIRST, _SECOND = (0, 1, 2), (3, 2, 4, 5, 0)
# The examples of both, and then with some again: other company for each example, but the same padding.
_ALL = (0, 1, 2, 3, 4, 5)
_REPEATED = (*_ALL, 1, 1, 3)
_OTHER_COMPANY = (0, 3, 4)
_SEARCHED = 256


class RandomLoss(SetupError):
    """A loss draws random numbers, where one that does not is wanted."""


def self_test(scorer: Scorer, evaluator: EvalModule, examples: Examples, may_draw: bool = True) -> Scorer:
    """Return the scorer, marked as `padded` or `random` if it is, or raise `SetupError` if it is unsound.

    An example must get the same score twice, and in another batch, and scoring must not train the model.
    """
    sample = _of_several_shapes(examples.sample)

    def read(rows: tuple[int, ...], seed: int) -> np.ndarray:
        one_by_one = isinstance(scorer, OneByOne)
        batches = [scorer.alone(sample, row) for row in rows] if one_by_one else [sample.batch(rows)]
        sample.randomness.seed(seed)
        return np.concatenate([scorer.scores_of(evaluator, replace(batch, draw=seed)) for batch in batches])

    def among(some: np.ndarray, others: np.ndarray) -> bool:
        """Whether each score is one of the others. A `collate_fn` may put them in any order."""
        return bool(close(others[None], some[:, None], evaluator.tolerance).any(axis=1).all())

    # An embedding with `max_norm` shortens the rows that it reads, once.
    read(_ALL, 0)
    before = state_of(evaluator.module)
    first, again, second = read(_FIRST, 0), read(_FIRST, 1), read(_SECOND, 2)
    moved = changed(before, evaluator.module)
    if moved:
        parameters = {name for name, _ in evaluator.module.named_parameters()}
        if parameters & set(moved) or not agree(first, again, evaluator):
            raise SetupError(f"computing the loss changes {moved[0]}")
    if not agree(first, again, evaluator):
        if not may_draw:
            raise RandomLoss("it draws random numbers")
        if not agree(first, read(_FIRST, 0), evaluator):
            raise SetupError("the same example gets another loss each time, from randomness that cannot be seeded")
        # In the same place of a batch of the same shape, an example gets the same draws.
        others = _OTHER_COMPANY if sample.is_stacked else (0, 2, 1)
        if among(first[:1], read(others, 0)[: 1 if sample.is_stacked else None]):
            return replace(scorer, random=True)
    elif sample.is_stacked or isinstance(scorer, OneByOne):
        if agree(first[[0, 2]], second[[4, 1]], evaluator):
            return scorer
    else:
        together, alone = read(_ALL, 2), np.array([read((row, row), 2)[0] for row in _ALL])
        if among(alone, together) and among(together, alone):
            return scorer
        if len(sample.by_shape(_ALL)) > 1 and among(read(_REPEATED, 2), together):
            return replace(scorer, padded=True)
    raise SetupError(f"an example's loss depends on the other examples in its batch, {_likely_cause(evaluator)}")


def agree(first: np.ndarray, second: np.ndarray, evaluator: EvalModule) -> bool:
    """Whether two sets of scores are equal up to the rounding of the model's device."""
    return bool(close(first, second, evaluator.tolerance).all())


def _of_several_shapes(examples: Examples) -> Examples:
    """The examples, with one of another shape among the first if there is any, so that the test meets padding."""
    if examples.is_stacked:
        return examples
    first, rows = shapes(examples.item(0)), range(min(len(examples), _SEARCHED))
    other = next((row for row in rows if shapes(examples.item(row)) != first), 0)
    return examples if other in _ALL else examples.take(np.array([*_ALL[:-1], other]))


def _likely_cause(evaluator: EvalModule) -> str:
    for name, part in evaluator.module.named_modules():
        if isinstance(part, BatchNorm) and (part.training or part.running_mean is None):
            return f"since {name} normalises by the batch's own statistics even in eval mode"
    return "as it does with a contrastive or ranking loss, or with statistics taken across the batch"
