"""The colours of all charts: Okabe and Ito's, which readers with colour blindness can tell apart."""

from gencallbacks._show.panel import Panel, Point

GREY = "#8a8f98"
_SERIES = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5c00")
_STATUS = {"violated": "#d55e00", "unproven": "#e69f00", "saturated": "#e69f00", "noise": GREY, "vacuous": GREY}


def series_colour(panel: Panel, name: str) -> str:
    if name in ("gap", "observed gap"):
        return "#111111"
    others = [each for each in dict.fromkeys(p.series for p in panel.points) if each not in ("gap", "observed gap")]
    return _SERIES[others.index(name) % len(_SERIES)]


def point_colour(panel: Panel, point: Point) -> str:
    return _STATUS.get(point.quantity.status) or series_colour(panel, point.series)
