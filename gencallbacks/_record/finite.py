"""Finds an example whose loss is NaN even before training. It would make every run look diverged."""

import math
import time

import numpy as np

from gencallbacks._errors import SetupError
from gencallbacks._record.eval_module import EvalModule
from gencallbacks._record.examples import Examples, chunks, leaves
from gencallbacks._record.scorers import Scorer

# A NaN that is not met in this time before training is named when the reference has been trained.
SECONDS_TO_FIND_NAN = 30


def check_finite(host: EvalModule, scorer: Scorer, pool: Examples, seconds: float = math.inf) -> None:
    """Raise `SetupError` for the first such example that is met in that time. The host holds the initial weights."""
    deadline = time.monotonic() + seconds
    for rows in chunks(range(len(pool)), 4 * pool.batch_size):
        part = pool.take(np.array(rows))
        finite = np.isfinite(scorer.score(host, part)["score"])
        for row in np.flatnonzero(~finite)[:1]:
            in_data = any(leaf.dtype.kind in "fc" and not np.isfinite(leaf).all() for leaf in leaves(part.item(row)))
            # If all are NaN and the data is not, it is the model that fails.
            if in_data or finite.any():
                cause = "holds NaN or infinity, and so has no loss" if in_data else "has a loss of NaN or infinity"
                raise SetupError(
                    f"The training example at index {part.indices[row]} {cause} even before training. Every run is "
                    "scored on it. Mend it or leave it out, and look for others like it."
                )
        if time.monotonic() > deadline:
            return
