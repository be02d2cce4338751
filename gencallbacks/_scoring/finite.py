"""Finds an example whose loss is NaN even before training. It would make every run look diverged."""

import math
import time

import numpy as np

from gencallbacks._errors import SetupError
from gencallbacks._examples.examples import Examples
from gencallbacks._scoring.eval_module import EvalModule
from gencallbacks._scoring.scorers import Scorer
from gencallbacks._state.values import leaves

# A NaN that is not met in this time before training is named when the first run has been trained.
SECONDS_TO_FIND_NAN = 30


def check_finite(evaluator: EvalModule, scorer: Scorer, pool: Examples, seconds: float = math.inf) -> None:
    """Raise `SetupError` for the first such example that is met in that time. The weights are the initial ones."""
    deadline, suspect, any_finite = time.monotonic() + seconds, None, False
    for batch in scorer.batches(evaluator, pool):
        finite = np.isfinite(scorer.scores_of(evaluator, batch))
        any_finite |= bool(finite.any())
        if suspect is None and not finite.all():
            suspect = int(np.array(batch.rows)[~finite][0])
            if any(leaf.dtype.kind in "fc" and not np.isfinite(leaf).all() for leaf in leaves(pool.item(suspect))):
                raise _refusal(pool, suspect, "holds NaN or infinity, and so has no loss")
        # If all are NaN and the data is not, it is the model that fails.
        if suspect is not None and any_finite:
            raise _refusal(pool, suspect, "has a loss of NaN or infinity")
        if time.monotonic() > deadline:
            return


def _refusal(pool: Examples, row: int, cause: str) -> SetupError:
    return SetupError(
        f"The training example at index {pool.indices[row]} {cause} even before training. Every run is scored on it. "
        "Mend it or leave it out, and look for others like it."
    )
