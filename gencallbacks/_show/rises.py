"""Where the information in the first layers rises."""

from collections.abc import Sequence
from dataclasses import dataclass

from gencallbacks._report import Layer

# A second rise is named if it is at least this share of the first.
_WORTH_NAMING = 1 / 3


@dataclass(frozen=True)
class Rise:
    """A stretch of layers over which the estimate rises by `nats`, and by more than the intervals allow."""

    layers: range
    nats: float
    where: str


def is_stitched(layers: Sequence[Layer]) -> bool:
    """Whether the information is known up to some layer before the last, so that there is a curve to show."""
    return any(layer.cumulative_information.value is not None for layer in layers[:-1])


def steps(layers: Sequence[Layer]) -> list[float]:
    """By how much each layer's estimate exceeds the last one before it. Noise counts as 0."""
    found, before = [], 0.0
    for quantity in (layer.cumulative_information for layer in layers):
        now = before if quantity.value is None else quantity.detected_value or 0.0
        found.append(now - before)
        before = now
    return found


def largest_rises(layers: Sequence[Layer]) -> list[Rise]:
    """The steepest clear rise, and another if that is comparable, in the layers' order."""
    rises = [rise for index in range(len(layers)) if (rise := _rise_to(layers, index))] if is_stitched(layers) else []
    if not rises:
        return []
    first, *others = sorted(rises, key=lambda rise: -rise.nats / len(rise.layers))
    apart = [rise for rise in others if set(rise.layers).isdisjoint(first.layers)]
    second = [rise for rise in apart if rise.nats >= _WORTH_NAMING * first.nats][:1]
    return sorted([first, *second], key=lambda rise: rise.layers.start)


def _rise_to(layers: Sequence[Layer], last: int) -> Rise | None:
    """The shortest stretch that ends at this layer and whose two ends have intervals that do not overlap."""
    end = layers[last].cumulative_information
    if not end.is_clearly_positive or end.low is None or end.value is None:
        return None
    before = [layer.cumulative_information for layer in layers[:last]]
    first = max(
        (index + 1 for index, each in enumerate(before) if each.high is not None and each.high < end.low), default=0
    )
    if first == 0 and last == len(layers) - 1:
        return None
    nats = end.value - ((before[first - 1].detected_value or 0) if first else 0)
    name = layers[last].name
    return Rise(range(first, last + 1), nats, f"in {name}" if first == last else f"from {layers[first].name} to {name}")
