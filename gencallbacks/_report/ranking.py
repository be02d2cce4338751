"""Studies in the order of their held-out metric: what the analysis hands to the displays."""

from dataclasses import dataclass
from typing import Literal

from gencallbacks._report.quantity import Metric, Quantity

# Whose losses are ranked: the runs' on the pool's examples that they held out, or on the user's held-out data; the
# user's own models' on that data; or those that the reports give, where the runs are not there.
Basis = Literal["pool", "outside", "model", "report"]


@dataclass(frozen=True)
class Place:
    """One study in a ranking, or one point of a sweep.

    Attributes:
        name: What the displays call it.
        value: The metric by which it is ranked. None if it cannot be.
        heldout_loss: Its held-out loss, on the same examples.
        behind: How much worse its metric is than the first one's. It is "noise" if its interval includes 0, and
            "unproven" if it is clear of 0 but may have another cause than the setting.
        doubts: Those other causes, each as a sentence.
    """

    name: str
    value: float | None
    heldout_loss: float | None
    behind: Quantity
    doubts: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Ranking:
    """Studies by their held-out metric, the best first. Those that cannot be ranked come last.

    Attributes:
        places: The studies.
        basis: Whose losses they are.
        metric: What they are ranked by. It has no value, but may have that of a `constant` guess.
        notes: What else limits the ranking, in words.
    """

    places: list[Place]
    basis: Basis
    metric: Metric
    notes: list[str]

    @property
    def ranked(self) -> list[Place]:
        return [place for place in self.places if place.value is not None]

    @property
    def winner(self) -> Place | None:
        """The first, if all others that are ranked are clearly behind it."""
        others = self.ranked[1:]
        return self.places[0] if others and all(place.behind.status == "ok" for place in others) else None
