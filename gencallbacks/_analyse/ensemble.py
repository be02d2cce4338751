"""The finished runs of a study, as arrays."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gencallbacks._store.records import Record, Request

_TAIL = 0.005


@dataclass(frozen=True)
class Ensemble:
    """Runs that converged, with their twins and repeats. The reference is in no estimate."""

    request: Request
    reference: Record
    runs: list[Record]
    twins: list[Record]
    repeats: list[Record]

    @property
    def n(self) -> int:
        return len(self.reference.coins)

    @property
    def layers(self) -> list[str]:
        return [layer["name"] for layer in self.reference.layers]

    def stack(self, field: str) -> np.ndarray | None:
        """A field of every run, [runs, ...], or None if the runs do not have it."""
        arrays = [getattr(run, field) for run in self.runs]
        return None if any(array is None for array in arrays) else np.stack(arrays).astype(np.float64)

    def probes(self) -> Iterator[np.ndarray]:
        """One layer's probes after another, each [runs, probed pairs, 2]."""
        probes = [run.probes for run in self.runs if run.probes is not None]
        for index in range(len(self.layers) if len(probes) == len(self.runs) else 0):
            yield np.array([each[index] for each in probes], dtype=np.float64)

    @cached_property
    def coins(self) -> np.ndarray:
        return np.stack([run.coins for run in self.runs])

    @cached_property
    def score(self) -> np.ndarray:
        return np.array([run.score for run in self.runs], dtype=np.float64)

    @cached_property
    def raw_loss(self) -> np.ndarray:
        return np.array([run.loss for run in self.runs], dtype=np.float64)

    @cached_property
    def loss_range(self) -> tuple[float, float] | None:
        return loss_range(self.request, self.reference)

    @cached_property
    def loss(self) -> np.ndarray:
        """The bounded loss, [runs, n, 2]."""
        return clip(self.raw_loss, self.loss_range)

    @cached_property
    def lipschitz_loss(self) -> np.ndarray:
        """The loss of the transport bounds. The 0-1 loss has no Lipschitz constant, so it is the ramp loss there."""
        return np.clip(1 - self.score, 0, 1) if self.request.classification else self.loss


def loss_range(request: Request, reference: Record | None) -> tuple[float, float] | None:
    """(low, high) of the bounded loss, or None if it is not known or has no width."""
    if request.classification:
        return 0.0, 1.0
    if request.loss_range is not None:
        return request.loss_range[0], request.loss_range[1]
    if reference is None or reference.loss is None or reference.diverged:
        return None
    low, high = np.quantile(reference.loss.astype(np.float64), [_TAIL, 1 - _TAIL])
    return (float(low), float(high)) if high > low else None


def clip(loss: np.ndarray, ends: tuple[float, float] | None) -> np.ndarray:
    return loss if ends is None else np.clip(loss, *ends)


def membership(coins: np.ndarray) -> np.ndarray:
    """Whether each run trained on each pool example, [runs, n, 2]."""
    return np.stack([coins == 0, coins == 1], axis=-1)
