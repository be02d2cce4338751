"""Follows each layer's weights through one training."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gencallbacks._errors import Refusal, warn, whole_number
from gencallbacks._record.layers import checked_patterns, find_layers
from gencallbacks._record.tracking import Tracking
from gencallbacks._record.trajectory import Trajectory

_MEMORY_BYTES = 2**31


class WeightTracker(Tracking):
    """Keeps snapshots of each layer's weights, and logs their norm, distance from the start and latest step.

    Snapshots are kept on the CPU. Beyond 2 GiB every other one is dropped, with a warning; logging goes on.

    Args:
        every_n_epochs: The number of epochs between snapshots.
        layers: Name patterns that choose the layers, or a dict from a name to the patterns that it groups.
    """

    def __init__(self, every_n_epochs: int = 1, layers: list[str] | dict[str, list[str]] | None = None) -> None:
        super().__init__(whole_number("every_n_epochs", every_n_epochs, 1))
        self._patterns = checked_patterns(layers)
        self._snapshots: dict[int, dict[str, np.ndarray]] = {}

    @property
    def epochs(self) -> list[int]:
        """The number of finished epochs at each snapshot. The first is the start."""
        return list(self._snapshots)

    @property
    def layers(self) -> list[str]:
        return list(next(iter(self._snapshots.values()), {}))

    def weights(self, layer: str) -> np.ndarray:
        """[snapshots, size]: the layer's trainable parameters, flattened and joined in the order of definition."""
        if layer not in self.layers:
            known = f"The layers are {', '.join(self.layers)}." if self.layers else "Nothing was trained yet."
            raise Refusal(f"There is no layer {layer!r}. {known}")
        return np.stack([snapshot[layer] for snapshot in self._snapshots.values()])

    def _groups(self, module: Any) -> Mapping[str, Sequence[str]]:
        self._snapshots = {}
        return {layer.name: layer.weights for layer in find_layers(module, self._patterns)}

    def _snapshot(self, trajectory: Trajectory, trainer: Any, module: Any, epoch: int) -> None:
        if not trajectory.groups:
            return
        super()._snapshot(trajectory, trainer, module, epoch)
        if self._trajectory is not trajectory:
            warn("The model's parameters changed their names or shapes, so WeightTracker stops here.")
            return
        self._keep(epoch, {name: now[0].numpy() for name, now in trajectory.latest.items()})
        if len(trajectory.epochs) > 1:
            figures = {
                f"generalization/{what}/{layer}": value
                for layer, rows in trajectory.norms.items()
                for what, value in zip(("norm", "distance", "step"), rows[-1][0].tolist(), strict=True)
            }
            module.log_dict(figures, sync_dist=trainer.world_size > 1)

    def _keep(self, epoch: int, snapshot: dict[str, np.ndarray]) -> None:
        size = sum(array.nbytes for array in snapshot.values())
        if len(self._snapshots) > 1 and (len(self._snapshots) + 1) * size > _MEMORY_BYTES:
            self._snapshots = dict(list(self._snapshots.items())[::2])
            warn("WeightTracker drops every other snapshot to save memory. Raise `every_n_epochs`, or choose `layers`.")
        self._snapshots[epoch] = snapshot
