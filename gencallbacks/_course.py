"""The course of a training: what it did in each epoch. Two trainings of one learner take the same course."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

# The columns of `Course.epochs`.
_EPOCH, _STEPS, _LOWEST_RATE, _HIGHEST_RATE, _TRAINED, _LOSS = range(6)
# Of the highest learning rate.
_RATE_TOLERANCE = 0.1
# For the losses of two fits: on a CPU, and beside a GPU, whose kernels add in any order.
_SAME_LOSS, _SIMILAR_LOSS = 1e-4, 0.1


@dataclass(frozen=True)
class Course:
    """It is empty for a fit that was not seen from its start.

    Attributes:
        epochs: For at most a few hundred evenly spaced epochs and the last: the epoch's number from 1, the steps so
            far, its lowest and highest learning rate, the number of weights that train, and its mean loss.
        first_loss: The loss of the first step, or 0 if there is none.
        on_cpu: Whether it ran on a CPU, where a training repeats itself.
    """

    epochs: list[list[float]] = field(default_factory=list)
    first_loss: float = 0.0
    on_cpu: bool = True

    @classmethod
    def of(cls, rows: Sequence[Sequence[float]]) -> "Course":
        """The inverse of `rows`."""
        return (
            cls([list(map(float, row)) for row in rows[1:]], float(rows[0][0]), bool(rows[0][1]))
            if len(rows)
            else cls()
        )

    def rows(self) -> list[list[float]]:
        """The form in which it is stored."""
        return [[self.first_loss, float(self.on_cpu), 0.0, 0.0, 0.0, 0.0], *self.epochs] if self.epochs else []

    @property
    def length(self) -> int:
        """Its number of epochs."""
        return int(self.epochs[-1][_EPOCH]) if self.epochs else 0

    @property
    def rate_changes_within_epochs(self) -> bool:
        return any(row[_LOWEST_RATE] != row[_HIGHEST_RATE] for row in self.epochs)

    def repeats(self, other: "Course") -> bool:
        """Whether this is the other fit over again, as far as their devices let a fit repeat."""
        ours, theirs = np.array(self.epochs), np.array(other.epochs)
        if (
            not self.epochs
            or ours.shape != theirs.shape
            or not np.allclose(ours[:, :_LOSS], theirs[:, :_LOSS], 1e-6, 0)
        ):
            return False
        losses = np.abs(theirs[:, _LOSS])
        allowed = _SAME_LOSS * losses if self.on_cpu and other.on_cpu else _SIMILAR_LOSS * (losses + 0.1 * losses.max())
        return bool((np.abs(ours[:, _LOSS] - theirs[:, _LOSS]) <= allowed).all())

    def differences(self, users: "Course") -> dict[str, str]:
        """How a copy's course differs from the user's: a sentence for each of "epochs", "rates" and "weights"."""
        found, theirs = {}, {row[_EPOCH]: row for row in users.epochs}
        # A limit in steps may end a copy just before or just after the end of an epoch.
        if abs(self.length - users.length) > 1 + users.length // 10 or self.length == 1 < users.length - 1:
            found["epochs"] = f"they train for {self.length} epoch(s), and your fit for {users.length}"
        margin = _RATE_TOLERANCE * max(row[_HIGHEST_RATE] for row in users.epochs)
        for ours in self.epochs:
            its = theirs.get(ours[_EPOCH])
            if its is None:
                continue
            when = f"in epoch {ours[_EPOCH]:.0f}"
            if ours[_LOWEST_RATE] > its[_HIGHEST_RATE] + margin or ours[_HIGHEST_RATE] < its[_LOWEST_RATE] - margin:
                rates = f"{ours[_HIGHEST_RATE]:.2g}, and yours {its[_HIGHEST_RATE]:.2g}"
                found.setdefault("rates", f"{when} their learning rate is {rates}")
            if ours[_TRAINED] != its[_TRAINED]:
                counts = f"{ours[_TRAINED]:,.0f} weights, and your fit {its[_TRAINED]:,.0f}"
                found.setdefault("weights", f"{when} they train {counts}")
        return found


def shared_differences(copies: Sequence[Course], users: Course) -> dict[str, str]:
    """The ways in which all copies differ from the user's fit alike, also by their first "loss".

    What differs from copy to copy depends on the data, as early stopping does, and is no sign of another learner.
    """
    copies = [copy for copy in copies if copy.epochs]
    if not copies or not users.epochs:
        return {}
    each = [copy.differences(users) for copy in copies]
    found = {kind: how for kind, how in each[0].items() if all(other.get(kind) == how for other in each)}
    first = [copy.first_loss for copy in copies]
    reach = 3 * (max(first) - min(first)) + 0.05 * abs(users.first_loss)
    if all(first) and users.first_loss and not min(first) - reach <= users.first_loss <= max(first) + reach:
        found["loss"] = f"their first loss is about {np.median(first):.3g}, and yours {users.first_loss:.3g}"
    return found
