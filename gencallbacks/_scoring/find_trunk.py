"""Finds a module's frozen trunk, and checks that looking its outputs up changes no score."""

from collections.abc import Collection
from itertools import takewhile

import torch

from gencallbacks._errors import log
from gencallbacks._examples.examples import Examples
from gencallbacks._scoring.eval_module import EvalModule
from gencallbacks._scoring.first_use import FirstUse
from gencallbacks._scoring.scorers import Scorer
from gencallbacks._scoring.selftest import agree
from gencallbacks._state.memory import raise_if_out_of_memory
from gencallbacks._state.weights import tensors
from gencallbacks._store.arrays import Arrays
from gencallbacks._trunk.frozen import FrozenTrunk

# More than are computed at once.
_COMPARED = 24


def find_trunk(
    evaluator: EvalModule, scorer: Scorer, examples: Examples, moved: Collection[str], start: Arrays
) -> FrozenTrunk:
    """The trunk of a module whose first step has `moved` these tensors from their `start`. It may be empty."""
    with torch.enable_grad(), FirstUse(evaluator.module) as seen:
        scorer.read(evaluator, scorer.alone(examples, 0))
    changing = {*moved, *seen.trained}
    first = list(takewhile(lambda name: name not in changing, seen.used))
    # A part's tensors that no forward pass reads, such as BatchNorm's counter, must not keep it out.
    unused = [name for name in tensors(evaluator.module) if name not in seen.used and name not in changing]
    trunk = FrozenTrunk(frozenset(start.keys() & {*first, *unused}))
    if not first:
        return FrozenTrunk()
    try:
        batch = next(scorer.batches(evaluator, examples.sample.take(slice(_COMPARED))))
        expected = scorer.scores_of(evaluator, batch)
        with trunk.reused(evaluator.module, start, training=False):
            computed, looked_up = (scorer.scores_of(evaluator, batch) for _ in range(2))
        if (
            trunk.nbytes
            and not trunk.has_effects
            and agree(expected, computed, evaluator)
            and agree(expected, looked_up, evaluator)
        ):
            return trunk
    except Exception as error:
        raise_if_out_of_memory(error)
        log.debug("The frozen trunk cannot be looked up.", exc_info=True)
    return FrozenTrunk()
