"""Projects how long the report on a study will take, from its last run being stored to the terminal."""

import timeit
from functools import cache

import numpy as np

from gencallbacks._analyse.threads import threads_for
from gencallbacks._store.records import Manifest

# The costs, in calls of the kernel. A level of the cascade has a fixed number of steps, and a cost for each sample.
_FIXED, _PER_LEVEL = 930, 300
_PER_SAMPLE, _PER_WITNESSED_SAMPLE, _PER_PREDICTED_PAIR = 0.024, 0.016, 1.0
_PREDICTED_PAIRS = 2000
# The share of the time that further threads do not shorten.
_SERIAL_SHARE = 0.5


def analysis_seconds(manifest: Manifest, pairs: int, runs: int, layers: int, *, has_model: bool) -> float:
    """The seconds that analysing a study and writing and printing its report take on this machine.

    `pairs` counts rows, whatever the groups. Twins and repeats cost too little to matter.
    """
    probed, on_curve = min(manifest.witnessed_pairs, pairs), min(manifest.curve_pairs, pairs)
    points = len(manifest.checkpoints) + bool(manifest.checkpoints)
    levels_on_curve = points * (1 if manifest.lean else layers + 1)
    calls = (
        _FIXED
        + _PER_LEVEL * ((layers + 1) * (1 + has_model) + levels_on_curve)
        + _PER_SAMPLE * runs * pairs
        + _PER_WITNESSED_SAMPLE * runs * ((layers + 1) * probed + levels_on_curve * on_curve)
        + _PER_PREDICTED_PAIR * min(pairs, _PREDICTED_PAIRS)
    )
    return calls * _kernel_seconds() * (_SERIAL_SHARE + (1 - _SERIAL_SHARE) / threads_for(runs * pairs))


@cache
def _kernel_seconds() -> float:
    """The time that it takes to sort samples into bins. Measured once, in about 4 ms."""
    values, edges = np.random.default_rng(0).random(8192), np.linspace(0, 1, 255)
    return float(np.median(timeit.repeat(lambda: np.searchsorted(edges, values), number=1, repeat=9)))
