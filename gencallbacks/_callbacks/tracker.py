"""A callback that follows each layer's weights through one training."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from pytorch_lightning import LightningModule, Trainer

from gencallbacks._callbacks.history import History, KeepsHistory, is_new_fit, log_epoch_metrics
from gencallbacks._errors import SetupError, warn
from gencallbacks._measure.layers import checked_patterns, find_layers
from gencallbacks._measure.tracking import TrajectoryCallback
from gencallbacks._measure.trajectory import Trajectory
from gencallbacks._state.weights import sizes_of
from gencallbacks._validation import whole_number

_MEMORY_BYTES = 2**31
_CHECKPOINT_BYTES = 2**26


class WeightTracker(TrajectoryCallback, KeepsHistory):
    """Keeps snapshots of each layer's weights, and logs their norm, distance from the start and latest step.

    Snapshots are kept on the CPU. Beyond 2 GiB every other one is dropped, with a warning; logging goes on.
    Checkpoints hold the first and the last snapshot, and others up to 64 MiB in all, so a fit that resumes goes on
    with its history. A fit from epoch 0 starts a new one.

    Args:
        every_n_epochs: The number of epochs between snapshots.
        layers: Name patterns that choose the layers, or a dict from a name to the patterns that it groups.

    Attributes:
        epochs: The number of finished epochs at each snapshot. The first is the start.
        layers: The names of the tracked layers, each of which `weights` takes.

    Raises:
        ValueError: If an argument is invalid. When the training starts: if a pattern in `layers` matches nothing.

    Example:
        >>> from pytorch_lightning import Trainer
        >>> from gencallbacks import data, models
        >>> tracker = WeightTracker()
        >>> Trainer(max_epochs=2, callbacks=[tracker], barebones=True).fit(models.Threshold(), data.ThresholdData())
        >>> tracker.epochs, tracker.layers, tracker.weights("w").shape
        ([0, 1, 2], ['w'], (3, 1))
    """

    def __init__(self, every_n_epochs: int = 1, layers: list[str] | dict[str, list[str]] | None = None) -> None:
        super().__init__(whole_number("every_n_epochs", every_n_epochs, 1))
        self._patterns = checked_patterns(layers)
        self._snapshots: dict[int, dict[str, np.ndarray]] = {}
        # The names of each layer's parameters, and their sizes, when the history began.
        self._layers: dict[str, list[str]] = {}
        self._sizes: dict[str, int] = {}
        self._warned_of_thinning = False

    @property
    def epochs(self) -> list[int]:
        """The number of finished epochs at each snapshot. The first is the start."""
        return list(self._snapshots)

    @property
    def layers(self) -> list[str]:
        """The names of the tracked layers."""
        return list(next(iter(self._snapshots.values()), {}))

    def weights(self, layer: str) -> np.ndarray:
        """A layer's snapshots, [snapshots, size]: its trainable parameters, flattened, in the order of definition.

        A complex number takes two places: its real part, and then its imaginary part.
        """
        if layer not in self.layers:
            known = f"The layers are {', '.join(self.layers)}." if self.layers else "Nothing was trained yet."
            raise SetupError(f"There is no layer {layer!r}. {known}")
        return np.stack([snapshot[layer] for snapshot in self._snapshots.values()])

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_due(trainer, self.epochs):
            super().on_train_epoch_end(trainer, pl_module)

    def _start(self, trainer: Trainer, module: LightningModule, waited: bool = False) -> None:
        """Go on from the history if it fits this model, and else begin a new one."""
        if is_new_fit(trainer):
            self._snapshots = {}
        missed = self._missed_an_epoch(trainer, self.epochs)
        if self._snapshots and self._sizes != _sizes(module, self._layers):
            warn("The model's parameters are not those of WeightTracker's history, so its history starts here.")
            self._snapshots = {}
        if not self._snapshots:
            super()._start(trainer, module, waited)
            return
        self._trajectory = Trajectory(self._layers)
        self._trajectory.resume(self._snapshots)
        if missed:
            self._snapshot(self._trajectory, trainer, module, trainer.current_epoch)

    def _groups(self, module: LightningModule) -> Mapping[str, Sequence[str]]:
        self._layers = {layer.name: list(layer.weights) for layer in find_layers(module, self._patterns)}
        self._sizes = _sizes(module, self._layers)
        return self._layers

    def _snapshot(self, trajectory: Trajectory, trainer: Trainer, module: LightningModule, epoch: int) -> None:
        if not trajectory.groups:
            return
        super()._snapshot(trajectory, trainer, module, epoch)
        if self._trajectory is not trajectory:
            warn("The model's parameters changed their names or shapes, so WeightTracker stops here.")
            return
        self._keep(epoch, {name: now[0].numpy() for name, now in trajectory.latest.items()})
        if len(trajectory.epochs) > 1:
            metrics = {
                f"generalization/{what}/{layer}": value
                for layer, rows in trajectory.norms.items()
                for what, value in zip(("norm", "distance", "step"), rows[-1][0].tolist(), strict=True)
            }
            log_epoch_metrics(trainer, metrics, late=epoch == trainer.current_epoch)

    def _keep(self, epoch: int, snapshot: dict[str, np.ndarray]) -> None:
        """Add a snapshot, after dropping every other one if memory requires it."""
        size = sum(array.nbytes for array in snapshot.values())
        if len(self._snapshots) > 1 and (len(self._snapshots) + 1) * size > _MEMORY_BYTES:
            self._snapshots = dict(list(self._snapshots.items())[::2])
            warn("WeightTracker drops every other snapshot to save memory. Raise `every_n_epochs`, or choose `layers`.")
        self._snapshots[epoch] = snapshot

    def _description(self) -> str:
        return f"WeightTracker(every_n_epochs={self.every_n_epochs}, layers={self._patterns})"

    def _history(self) -> History:
        snapshots = {
            epoch: {name: torch.from_numpy(array) for name, array in self._snapshots[epoch].items()}
            for epoch in self._epochs_to_save()
        }
        return {"layers": self._layers, "sizes": self._sizes, "snapshots": snapshots}

    def _epochs_to_save(self) -> list[int]:
        """The epochs whose snapshots fit into a checkpoint. The first and the last always count as fitting."""
        epochs = self.epochs
        size = sum(array.nbytes for array in self._snapshots[epochs[0]].values()) if epochs else 0
        while len(epochs) > 2 and len(epochs) * size > _CHECKPOINT_BYTES:
            epochs = [*epochs[:-1:2], epochs[-1]]
        if epochs != self.epochs and not self._warned_of_thinning:
            self._warned_of_thinning = True
            warn(
                "WeightTracker leaves snapshots out of checkpoints to keep them small, so a resumed fit has fewer. "
                "Raise `every_n_epochs`, or choose `layers`."
            )
        return epochs

    def _load_history(self, history: History | None) -> None:
        if history is None:
            self._snapshots = {}
            return
        saved = {
            epoch: {name: tensor.cpu().numpy() for name, tensor in snapshot.items()}
            for epoch, snapshot in history["snapshots"].items()
        }
        # A Tuner saves and loads a checkpoint of this very history, and memory has the snapshots that it left out.
        if saved and all(_equal(snapshot, self._snapshots.get(epoch, {})) for epoch, snapshot in saved.items()):
            saved = {epoch: snapshot for epoch, snapshot in self._snapshots.items() if epoch <= max(saved)}
        self._snapshots, self._layers, self._sizes = saved, history["layers"], history["sizes"]


def _sizes(module: LightningModule, layers: Mapping[str, Sequence[str]]) -> dict[str, int]:
    """The number of reals in each of the layers' tensors that the module has."""
    sizes = sizes_of(module)
    return {name: sizes[name] for names in layers.values() for name in names if name in sizes}


def _equal(first: Mapping[str, np.ndarray], second: Mapping[str, np.ndarray]) -> bool:
    return first.keys() == second.keys() and all(np.array_equal(first[k], second[k], equal_nan=True) for k in first)
