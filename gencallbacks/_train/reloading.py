"""Loaders that a fit builds anew. The pool is the last one's examples, and each earlier one is cut to match."""

import math
import zlib
from functools import cached_property
from typing import Any

import numpy as np

from gencallbacks._errors import SetupError
from gencallbacks._train.loaders import LoaderSpec, fetch, loader_on, read_any_loader, sources
from gencallbacks._train.randomness import Randomness
from gencallbacks._train.values import digest, labels_in

_COMPARED = 32


class Reloading:
    """Finds the examples of the `last` loader in those of any epoch."""

    def __init__(self, last: LoaderSpec) -> None:
        self._last = last

    def __getstate__(self) -> dict[str, Any]:
        return {"_last": self._last}

    def loader(self, users: Any, positions: np.ndarray, seed: int, equal_steps: bool) -> Any:
        """A copy's loader in place of the user's. `positions` are its examples among the last loader's."""
        spec, share = read_any_loader(users), len(positions) / len(self._last.indices)
        with Randomness(spec.dataset, self._last.dataset).preserved():
            ours, theirs = self._keys(spec)
        # An example that the last epoch does not have is in no pool. A copy gets its share of those too.
        coins = np.array([zlib.crc32(f"{seed} {key}".encode()) for key in ours.tolist()]) < share * 2**32
        kept = np.flatnonzero(np.isin(ours, theirs[positions]) | (~np.isin(ours, theirs) & coins))
        draws = spec.draws if equal_steps else math.ceil(spec.draws * len(kept) / len(ours))
        return loader_on(spec, kept, max(draws, spec.batch_size * spec.drop_last), seed)

    def _keys(self, spec: LoaderSpec) -> tuple[np.ndarray, np.ndarray]:
        """What identifies each example of this loader, and each of the last one."""
        last = self._last
        ours, theirs = (sources(each.dataset, each.indices) for each in (spec, last))
        if np.isin(ours, theirs).any():
            return ours, theirs
        rows = np.unique(np.linspace(0, len(spec.indices) - 1, _COMPARED).astype(int))
        aligned = np.array_equal(spec.indices, last.indices)
        if aligned and np.array_equal(_digests(spec, rows), _digests(last, rows)):
            return spec.indices, last.indices
        if np.isin(_digests(spec, rows), self._last_digests).any():
            return _digests(spec, np.arange(len(spec.indices))), self._last_digests
        if aligned and all(labels_in(_example(spec, row)) == labels_in(_example(last, row)) for row in rows):
            return spec.indices, last.indices
        raise SetupError(
            "Your Trainer reloads its data, and the examples of an earlier epoch cannot be found among those of the "
            "last. Build each epoch's data as a `Subset` of one dataset. If each has new examples, use `runs=0`."
        )

    @cached_property
    def _last_digests(self) -> np.ndarray:
        return _digests(self._last, np.arange(len(self._last.indices)))


def _example(spec: LoaderSpec, row: int) -> Any:
    return fetch(spec.dataset, [int(spec.indices[row])])


def _digests(spec: LoaderSpec, rows: np.ndarray) -> np.ndarray:
    return np.array([digest([_example(spec, row)]) for row in rows])
