"""A chart as plain data, which the page, matplotlib and W&B each draw."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from gencallbacks._report.quantity import Bound, Quantity
from gencallbacks._show.text import Format, interval, number, percent, value_or_limit

_LABEL_LENGTH = 26


@dataclass(frozen=True)
class Point:
    """One quantity in a chart. `x` is a number, such as an epoch, or in a chart of rows the name of its row."""

    series: str
    x: float | str
    quantity: Quantity
    remark: str = ""


@dataclass(frozen=True, kw_only=True)
class Panel:
    """One chart, described without reference to any plotting library.

    Attributes:
        key: Its name in files and loggers.
        kind: "rows" has a row per x, "curves" a line per series, "map" a cell per series and x, "bars" a bar per x.
        title: The question that it answers.
        reading: How to read it.
        unit: The title of the value axis.
        points: What it shows.
        x_title: The title of the other axis.
        log: Whether the value axis is logarithmic.
        log_x: Whether the other axis is.
        mark: A value at which to draw a dashed line.
        mark_x: In a chart of curves, a place on the other axis at which to draw one, and its label.
        joined: In a chart of rows, whether a line joins the points, which then read as a curve.
        percent: Whether the values are shares that are shown as percentages. For bars, whether the places are.
        caption: What a figure on its own needs above it, such as the settings that it is for.
    """

    key: str
    kind: Literal["rows", "curves", "map", "bars"]
    title: str
    reading: str
    unit: str
    points: list[Point]
    x_title: str = "epoch"
    log: bool = False
    log_x: bool = False
    mark: float | None = None
    mark_x: tuple[float, str] | None = None
    joined: bool = False
    percent: bool = False
    caption: str = ""

    @property
    def show(self) -> Format:
        return percent if self.percent else number

    def summary(self, point: Point) -> str:
        """A point's numbers and status in one line, for a tooltip."""
        quantity = point.quantity
        value = value_or_limit(quantity, self.show) if quantity.is_upper_limit else self.show(quantity.value)
        null = "" if quantity.null is None else f"null {self.show(quantity.null)}"
        return ", ".join(filter(None, [value, interval(quantity, self.show), null, quantity.status, point.remark]))

    @property
    def series(self) -> dict[str, list[Point]]:
        """The points of each series."""
        names = dict.fromkeys(point.series for point in self.points)
        return {name: [point for point in self.points if point.series == name] for name in names}

    @property
    def value_range(self) -> tuple[float, float] | None:
        """The ends of the value axis, if vacuous bounds would otherwise flatten the rest."""
        quantities = [point.quantity for point in self.points]
        useful = [each.high or each.shown_value or 0 for each in quantities if each.status != "vacuous"]
        if len(useful) == len(quantities):
            return None
        end = 1.25 * max(useful, default=0) or 1.0
        return min(-0.03 * end, *(each.low or 0 for each in quantities)), end

    @property
    def shares_rows(self) -> bool:
        """Whether a row has points of several series, which then need a legend."""
        return len(self.points) > len(self.rows)

    def fits(self, value: float | None) -> bool:
        """Whether a value has a place on the value axis."""
        return value is not None and (value > 0 or not self.log)

    def drawable(self, points: Iterable[Point]) -> list[Point]:
        return [point for point in points if self.fits(point.quantity.shown_value)]

    @property
    def rows(self) -> dict[float | str, str]:
        """Each row's label, with its status if that is one for the whole row and is not "ok"."""
        labels = {}
        for name in dict.fromkeys(point.x for point in self.points):
            (status, *others) = {point.quantity.status for point in self.points if point.x == name}
            labels[name] = short(str(name)) + ("" if others or status == "ok" else f" ({status})")
        return labels


def short(name: str) -> str:
    """A name, cut from the left to fit a label."""
    return name if len(name) <= _LABEL_LENGTH else f"\N{HORIZONTAL ELLIPSIS}{name[1 - _LABEL_LENGTH :]}"


def limit_if_noise(quantity: Quantity) -> Quantity:
    """A quantity that is drawn as "at most `high`" if it is noise, as a bound is."""
    return Bound(**vars(quantity)) if quantity.is_noise and not quantity.is_upper_limit else quantity
