"""Projects how long the report on a study will take, from its last run being stored to the terminal."""

import timeit
from functools import cache

import numpy as np

from gencallbacks._analyse.threads import threads_for

# The costs, in calls of the kernel, were fitted to studies of 100 to 200,000 pairs, 4 to 64 runs and 2 to 20 layers.
_FIXED, _PER_CLASSIFIER = 930, 210
_PER_SAMPLE, _PER_PROBED_SAMPLE, _PER_CURVE_SAMPLE = 0.024, 0.020, 0.003
# At a checkpoint, the whole network costs as much as so many layers.
_NETWORK_IN_LAYERS = 4
# The share of the time that further threads do not shorten.
_SERIAL_SHARE = 0.55


def analysis_seconds(
    *, pairs: int, runs: int, layers: int, probe_pairs: int, checkpoints: int, curve_pairs: int
) -> float:
    """The seconds that analysing a study and writing and printing its report take on this machine.

    `checkpoints` counts those before the last epoch. Twins and repeats cost too little to matter.
    """
    probed, on_curve = min(probe_pairs, pairs), min(curve_pairs, pairs)
    # The curve's last point is the final analysis, unless it is on fewer pairs.
    points = checkpoints + (on_curve < pairs) if checkpoints else 0
    calls = (
        _FIXED
        + _PER_CLASSIFIER * (layers + points)
        + _PER_SAMPLE * runs * pairs
        + _PER_PROBED_SAMPLE * runs * probed * layers
        + _PER_CURVE_SAMPLE * runs * on_curve * points * (layers + _NETWORK_IN_LAYERS)
    )
    return calls * _kernel_seconds() * (_SERIAL_SHARE + (1 - _SERIAL_SHARE) / threads_for(runs * pairs))


@cache
def _kernel_seconds() -> float:
    """The time that it takes to sort samples into bins, as the classifiers do. Measured once, in about 4 ms."""
    values, edges = np.random.default_rng(0).random(8192), np.linspace(0, 1, 255)
    return float(np.median(timeit.repeat(lambda: np.searchsorted(edges, values), number=1, repeat=9)))
