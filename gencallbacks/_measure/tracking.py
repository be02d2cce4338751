"""The hooks that take snapshots of a training's weights."""

from collections.abc import Collection, Mapping, Sequence

from pytorch_lightning import LightningModule, Trainer
from torch import Tensor
from torch.nn.parameter import is_lazy

from gencallbacks._compat.namespaces import Callback
from gencallbacks._measure.trajectory import Tracked, Trajectory
from gencallbacks._state.weights import as_one_member, is_continuous, uncompiled_name


class TrajectoryCallback(Callback):
    """A callback that records a training's `Trajectory`, with a snapshot at the start and at the ends of epochs.

    It follows each parameter on its own, since a study knows its layers only when the training has ended. At the
    `checkpoints` epochs it keeps the weights themselves.
    """

    def __init__(self, every_n_epochs: int = 1, checkpoints: Collection[int] = ()) -> None:
        self.every_n_epochs, self._checkpoints = every_n_epochs, checkpoints
        self._trajectory: Trajectory | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trajectory = None
        self._start(trainer, pl_module)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        # Lazy layers exist only after the first forward pass.
        if self._trajectory is None:
            self._start(trainer, pl_module, waited=True)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._trajectory is not None and (trainer.current_epoch + 1) % self.every_n_epochs == 0:
            self._snapshot(self._trajectory, trainer, pl_module, trainer.current_epoch + 1)

    def _end(self) -> None:
        if self._trajectory is not None:
            self._trajectory.end()

    def _recorded(self) -> Tracked:
        return Tracked() if self._trajectory is None else self._trajectory.recorded()

    def _start(self, trainer: Trainer, module: LightningModule, waited: bool = False) -> None:
        """Take the first snapshot. With lazy layers, only once it has `waited` for a forward pass."""
        if waited or not any(map(is_lazy, module.parameters())):
            frozen = {uncompiled_name(name) for name, weight in module.named_parameters() if not weight.requires_grad}
            self._trajectory = Trajectory(self._groups(module), self._checkpoints, frozen)
            self._snapshot(self._trajectory, trainer, module, trainer.current_epoch)

    def _groups(self, module: LightningModule) -> Mapping[str, Sequence[str]]:
        """The names of the parameters that are followed together, by group."""
        named = [(uncompiled_name(name), parameter) for name, parameter in module.named_parameters()]
        return {name: [name] for name, parameter in named if is_continuous(parameter) and not is_lazy(parameter)}

    def _snapshot(self, trajectory: Trajectory, trainer: Trainer, module: LightningModule, epoch: int) -> None:
        try:
            trajectory.snapshot(epoch, as_one_member(module))
        except (KeyError, RuntimeError):
            # Pruning and growing rename or reshape parameters; from there on no distance means anything.
            self._trajectory = Trajectory({})
