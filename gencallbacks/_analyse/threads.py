"""Runs independent parts of the analysis at the same time. Much of their work is outside of Python's lock."""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from joblib import cpu_count
from threadpoolctl import ThreadpoolController

# Threads pay between so many runs times pairs. With fewer, the arrays are so small that Python's lock is held for most
# of the time. With more, the parts take turns to save memory.
_FEWEST_SAMPLES, _MOST_SAMPLES = 2000, 1_000_000


def threads_for(samples: int) -> int:
    """The threads for so many runs times pairs: the process's cores, or `OMP_NUM_THREADS` if that is less."""
    if not _FEWEST_SAMPLES <= samples <= _MOST_SAMPLES:
        return 1
    return min(cpu_count(), max((library["num_threads"] for library in _openmp().info()), default=cpu_count()))


def run_all(parts: Sequence[Callable[[], object]], threads: int) -> list[Any]:
    """The results of the parts. The first runs in this thread, where Ctrl-C reaches it, so it should be the longest."""
    if threads == 1:
        return list(map(_on_one_core, parts))
    # scikit-learn saves and restores the warning filters, which can leave the wrong ones if two threads do so.
    with warnings.catch_warnings():
        pool = ThreadPoolExecutor(threads - 1)
        try:
            others = [pool.submit(_on_one_core, part) for part in parts[1:]]
            found = {0: _on_one_core(parts[0])}
            for place, future in enumerate(others, 1):
                if future.cancel():
                    found[place] = _on_one_core(parts[place])
            return [found[place] if place in found else others[place - 1].result() for place in range(len(parts))]
        finally:
            pool.shutdown(cancel_futures=True)


def _on_one_core(part: Callable[[], object]) -> Any:
    # OpenMP gains little on scikit-learn's small trees, and is many times slower if another process wants a core.
    # The limit holds for this thread alone.
    with _openmp().limit(limits=1):
        return part()


@cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")
