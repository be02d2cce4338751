"""How far groups of weights move during one training."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import nn

from gencallbacks._train.weights import as_array, tensors


class Trajectory:
    """For each group and snapshot: the norm, the distance from the start, and the step since the last snapshot."""

    def __init__(self, groups: Mapping[str, Sequence[str]]) -> None:
        self.groups = groups
        self.epochs: list[int] = []
        self.norms: dict[str, list[tuple[float, float, float]]] = {name: [] for name in groups}
        self.latest: dict[str, np.ndarray] = {}
        self._start: dict[str, np.ndarray] = {}

    def snapshot(self, module: nn.Module, epoch: int) -> None:
        live = tensors(module)
        for name, members in self.groups.items():
            now = as_array(torch.cat([live[member].detach().reshape(-1) for member in members]))
            start = self._start.setdefault(name, now)
            with np.errstate(all="ignore"):
                self.norms[name].append((_norm(now), _norm(now - start), _norm(now - self.latest.get(name, now))))
            self.latest[name] = now
        self.epochs.append(epoch)


def _norm(vector: np.ndarray) -> float:
    # NumPy's BLAS would wake a second pool of threads, which then competes with torch's for the cores.
    return float(torch.from_numpy(vector).norm())
