"""How far groups of weights move during a training, and the weights themselves at some epochs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from gencallbacks._state.weights import as_array, as_real, on_disk, widened


@dataclass(frozen=True)
class Tracked:
    """What was followed of one training. It is empty if nothing was.

    Attributes:
        epochs: The number of finished epochs at each snapshot.
        norms: For each group, [snapshots, 3]; see `Trajectory`.
        snapshots: The weights at the checkpoints, by "<epoch>/<name>".
    """

    epochs: list[int] = field(default_factory=list)
    norms: dict[str, np.ndarray] = field(default_factory=dict)
    snapshots: dict[str, np.ndarray] = field(default_factory=dict)

    def with_shadows(self, shadows: Mapping[str, str]) -> "Tracked":
        """The same, with the path of each trained tensor's shadow under that tensor's name."""
        norms, kept = dict(self.norms), dict(self.snapshots)
        for trained, shadow in shadows.items():
            norms.pop(trained, None)
            if shadow in norms:
                norms[trained] = norms[shadow]
            for epoch in self.epochs:
                if kept.pop(f"{epoch}/{trained}", None) is not None and f"{epoch}/{shadow}" in kept:
                    kept[f"{epoch}/{trained}"] = kept[f"{epoch}/{shadow}"]
                elif f"{epoch}/{trained}" in self.snapshots:
                    # The shadow had not begun to move, so this checkpoint does not have it.
                    kept = {key: array for key, array in kept.items() if not key.startswith(f"{epoch}/")}
        return Tracked(self.epochs, norms, kept)


class Trajectory:
    """The path of the weights through one training, or through several at once, its *members*.

    Args:
        groups: The names of the tensors that are joined into one vector, by group.
        checkpoints: The epochs at which the weights themselves are kept.
        frozen: The tensors that need no gradient. They are left out of checkpoints for as long as they do not move.
        on_device: Whether the two copies of the weights that it needs stay on their device, which is faster.

    Attributes:
        epochs: The number of finished epochs at each snapshot.
        norms: For each group and snapshot, [members, 3]: the norm, the distance from the start, and the distance
            from the snapshot before.
        latest: Each group's weights at the last snapshot, [members, size].
    """

    def __init__(
        self,
        groups: Mapping[str, Sequence[str]],
        checkpoints: Collection[int] = (),
        frozen: Collection[str] = (),
        *,
        on_device: bool = False,
    ) -> None:
        self._checkpoints, self._frozen, self._on_device = checkpoints, frozen, on_device
        self.follow(groups)
        self.epochs: list[int] = []
        self.latest: dict[str, torch.Tensor] = {}
        self._start: dict[str, torch.Tensor] = {}
        self._unmoved: set[str] = set()
        self._kept: dict[str, np.ndarray] = {}

    def follow(self, groups: Mapping[str, Sequence[str]]) -> None:
        """Choose the groups, before the first snapshot."""
        self.groups = groups
        self.norms: dict[str, list[np.ndarray]] = {name: [] for name in groups}

    def resume(self, snapshots: Mapping[int, Mapping[str, np.ndarray]]) -> None:
        """Go on from one training's earlier snapshots, which hold each group's flat weights by epoch."""
        self.epochs = list(snapshots)
        self._start, self.latest = (
            {name: torch.from_numpy(array)[None] for name, array in snapshots[epoch].items()}
            for epoch in (self.epochs[0], self.epochs[-1])
        )

    def snapshot(self, epoch: int, live: Mapping[str, torch.Tensor]) -> None:
        """Record the weights after `epoch` epochs. Each of the `live` tensors is [members, ...]."""
        for name, parts in self.groups.items():
            reals = [widened(as_real(live[part]), None if self._on_device else "cpu") for part in parts]
            now = torch.cat([real.reshape(len(real), -1) for real in reals], 1)
            vectors = (now, now - self._start.setdefault(name, now), now - self.latest.get(name, now))
            self.norms[name].append(torch.stack([vector.norm(dim=1) for vector in vectors], dim=1).cpu().numpy())
            self.latest[name] = now
        unmoved = {name for name in self._frozen if name in self.norms and not self.norms[name][-1][:, 1].any()}
        # A checkpoint leaves out what is frozen. Once that moves, the final weights can no longer stand in for it.
        for name in self._unmoved - unmoved:
            start = as_array(self._start[name].reshape(as_real(live[name]).shape))
            self._kept.update({f"{past}/{name}": start for past in self.epochs if past in self._checkpoints})
        self._unmoved = unmoved
        if epoch in self._checkpoints:
            self._kept.update(on_disk({f"{epoch}/{n}": tensor for n, tensor in live.items() if n not in unmoved}))
        self.epochs.append(epoch)

    def end(self) -> None:
        """Free the two copies of the weights that only a further snapshot would need."""
        self._start, self.latest = {}, {}

    def recorded(self, member: int = 0) -> Tracked:
        norms = {name: np.array(rows, dtype=np.float32)[:, member] for name, rows in self.norms.items()}
        return Tracked(self.epochs, norms, {key: array[member, ...] for key, array in self._kept.items()})
