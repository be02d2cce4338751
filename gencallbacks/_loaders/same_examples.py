"""Finds the examples of one loader in another, which may have a dataset object of its own for the same rows."""

from functools import cached_property

import numpy as np

from gencallbacks._loaders.spec import LoaderSpec, sources
from gencallbacks._state.randomness import Randomness
from gencallbacks._state.values import digest, labels_in

_COMPARED = 32


class ExampleFinder:
    """Looks for the examples of the `known` loader."""

    def __init__(self, known: LoaderSpec) -> None:
        self.known = known

    def __getstate__(self) -> dict[str, object]:
        return {"known": self.known}

    def keys(self, spec: LoaderSpec, *, needs_labels: bool) -> tuple[np.ndarray, np.ndarray] | None:
        """What identifies each example of this loader, and each of the known one. None if they share none.

        Augmented examples are known only by their places, which count if the labels agree, or if there are none and
        none are needed.
        """
        known = self.known
        ours, theirs = (sources(each.dataset, each.indices) for each in (spec, known))
        if np.isin(ours, theirs).any():
            return ours, theirs
        rows = np.unique(np.linspace(0, len(spec.indices) - 1, _COMPARED).astype(int))
        aligned = np.array_equal(spec.indices, known.indices)
        with Randomness(spec.dataset, known.dataset).preserved():
            if aligned and np.array_equal(_digests(spec, rows), _digests(known, rows)):
                return spec.indices, known.indices
            if np.isin(_digests(spec, rows), self._known_digests).any():
                return _digests(spec, np.arange(len(spec.indices))), self._known_digests
            labels = _labels(spec, rows)
            if aligned and labels == _labels(known, rows):
                return (spec.indices, known.indices) if len(set(labels)) > 1 or not needs_labels else None
        return None

    @cached_property
    def _known_digests(self) -> np.ndarray:
        return _digests(self.known, np.arange(len(self.known.indices)))


def _labels(spec: LoaderSpec, rows: np.ndarray) -> list[str]:
    return [str(labels_in(spec.fetch(row))) for row in rows[:, None]]


def _digests(spec: LoaderSpec, rows: np.ndarray) -> np.ndarray:
    return np.array([digest([spec.fetch(row)]) for row in rows[:, None]])
