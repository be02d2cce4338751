"""Where a panel's rows, ticks and labels go, so that Plotly and matplotlib draw the same chart."""

import math
from collections.abc import Sequence

from gencallbacks._show.panel import Panel, Point, short

# A curve with more points has round ticks, and markers only where its status is not "ok".
_FEW_POINTS = 16
# As a share of a narrow chart's x axis.
_CHARACTER_WIDTH = 0.025


def row_places(panel: Panel) -> dict[tuple[str, float | str], float]:
    """The height of each point in a chart of rows, by series and row. Row i is at i, and its series lie around that."""
    rows, names = {name: index for index, name in enumerate(panel.rows)}, list(panel.series)
    step = 0.56 / len(names) if panel.shares_rows else 0.0
    offsets = {name: step * (index - (len(names) - 1) / 2) for index, name in enumerate(names)}
    return {(point.series, point.x): rows[point.x] + offsets[point.series] for point in panel.points}


def row_height(panel: Panel) -> float:
    """The room that a row needs, as a multiple of that of a row with one point."""
    return 0.4 + 0.5 * len(panel.series) if panel.shares_rows else 1.0


def x_places(panel: Panel) -> dict[float | str, float]:
    """The place of each x in a chart of curves. Names are spaced evenly, in their order."""
    xs = dict.fromkeys(point.x for point in panel.points)
    return {x: index if isinstance(x, str) else x for index, x in enumerate(xs)}


def x_ticks(panel: Panel) -> dict[float, str] | None:
    """Labels at the places of a chart of curves, as many as have room. None if round numbers serve better."""
    places = x_places(panel)
    if any(isinstance(x, str) for x in places):
        return {place: short(str(x)) for x, place in places.items()}
    if len(places) > _FEW_POINTS and not panel.log_x:
        return None
    ticks: dict[float, str] = {}
    ordered, free_below = sorted(places.values(), reverse=True), math.inf
    for place in ordered:
        label = f"{place:.0f}" if place == round(place) else f"{place:g}"
        share, half = _share(panel, place, ordered[-1], ordered[0]), _CHARACTER_WIDTH * (len(label) + 1) / 2
        if share + half <= free_below:
            ticks[place], free_below = label, share - half
    return dict(sorted(ticks.items()))


def is_in_left_half(panel: Panel, x: float) -> bool:
    """Whether a place on the x axis has more room for a label on its right."""
    places = [x, *x_places(panel).values()]
    return _share(panel, x, min(places), max(places)) < 0.5


def has_marker(point: Point, curve: Sequence[Point]) -> bool:
    return len(curve) <= _FEW_POINTS or point.quantity.status != "ok"


def with_interval(panel: Panel, curve: Sequence[Point]) -> list[Point]:
    """The points whose interval can be drawn. Several make a band, and one alone a bar."""
    return [point for point in curve if panel.fits(point.quantity.low) and point.quantity.high is not None]


def _share(panel: Panel, x: float, first: float, last: float) -> float:
    """How far `x` lies along the axis, from 0 at `first` to 1 at `last`."""
    if panel.log_x:
        x, first, last = map(math.log, (x, first, last))
    return (x - first) / (last - first) if last > first else 0.0
