"""Finds a module's frozen trunk, and checks that looking its outputs up changes no score."""

from collections.abc import Collection
from itertools import takewhile

import torch

from gencallbacks._errors import log
from gencallbacks._record.eval_module import EvalModule
from gencallbacks._record.examples import Examples
from gencallbacks._record.layers import FirstUse
from gencallbacks._record.scorers import Scorer
from gencallbacks._record.selftest import agree
from gencallbacks._store.arrays import Arrays
from gencallbacks._train.memory import raise_if_out_of_memory
from gencallbacks._train.trunk import FrozenTrunk
from gencallbacks._train.weights import tensors

# More than are computed at once.
_COMPARED = 24


def find_trunk(
    host: EvalModule, scorer: Scorer, examples: Examples, moved: Collection[str], start: Arrays
) -> FrozenTrunk:
    """The trunk of a module whose first step has `moved` these tensors from their `start`. It may be empty."""
    with torch.enable_grad(), FirstUse(host.module) as seen:
        scorer.read(host, scorer.alone(examples, 0))
    changing = {*moved, *seen.trained}
    first = list(takewhile(lambda name: name not in changing, seen.used))
    # A part's tensors that no forward pass reads, such as BatchNorm's counter, must not keep it out.
    unused = [name for name in tensors(host.module) if name not in seen.used and name not in changing]
    trunk = FrozenTrunk(frozenset(start.keys() & {*first, *unused}))
    if not first:
        return FrozenTrunk()
    try:
        batch = next(scorer.batches(host, examples.sample.take(slice(_COMPARED))))
        expected = scorer.scores_of(host, batch)
        with trunk.reused(host.module, start, training=False):
            computed, looked_up = (scorer.scores_of(host, batch) for _ in range(2))
        if (
            trunk.nbytes
            and not trunk.has_effects
            and agree(expected, computed, host)
            and agree(expected, looked_up, host)
        ):
            return trunk
    except Exception as error:
        raise_if_out_of_memory(error)
        log.debug("The frozen trunk cannot be looked up.", exc_info=True)
    return FrozenTrunk()
