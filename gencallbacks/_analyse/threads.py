"""Runs independent parts of the analysis at the same time. Much of their work is outside of Python's lock."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeVar

from joblib import Parallel, cpu_count, delayed
from threadpoolctl import ThreadpoolController

T = TypeVar("T")

# Threads pay between so many runs times pairs. With fewer, the arrays are so small that Python's lock is held for most
# of the time. With more, the parts take turns to save memory.
_FEWEST_SAMPLES, _MOST_SAMPLES = 2000, 1_000_000


def threads_for(samples: int) -> int:
    """The threads for so many runs times pairs: the process's cores, or `OMP_NUM_THREADS` if that is less."""
    if not _FEWEST_SAMPLES <= samples <= _MOST_SAMPLES:
        return 1
    return min(cpu_count(), max((library["num_threads"] for library in _openmp().info()), default=cpu_count()))


def run_all(parts: Sequence[Callable[[], T]], threads: int) -> list[T]:
    """The results of the parts. They begin in this order, so the longest should be the first."""
    # scikit-learn saves and restores the warning filters, which can leave the wrong ones if two threads do so.
    with warnings.catch_warnings():
        return Parallel(threads, backend="threading", batch_size=1)(delayed(_on_one_core)(part) for part in parts)


def _on_one_core(part: Callable[[], T]) -> T:
    # OpenMP gains little on scikit-learn's small trees, and is many times slower if another process wants a core.
    # The limit holds for this thread alone.
    with _openmp().limit(limits=1):
        return part()


@cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")
