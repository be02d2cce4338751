"""Panels as matplotlib figures, for papers and TensorBoard. It uses no pyplot, whose state is the user's."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gencallbacks._show.palette import GREY, point_colour, series_colour
from gencallbacks._show.panel import Panel, short
from gencallbacks._show.placement import (
    has_marker,
    is_in_left_half,
    row_height,
    row_places,
    with_interval,
    x_places,
    x_ticks,
)
from gencallbacks._terminal import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_DASHED: dict[str, Any] = {"color": "black", "ls": "--", "lw": 0.7, "zorder": 0}
_STYLE = {
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    # Journals ask for embedded TrueType fonts, and a layer's name is no formula.
    "pdf.fonttype": 42,
    "text.parse_math": False,
    "text.usetex": False,
}


def save_figures(panels: Iterable[Panel], folder: Path, kinds: Iterable[str] = ("png", "pdf")) -> list[Path]:
    """Save each panel once per file type in `kinds`, and return the files."""
    folder.mkdir(parents=True, exist_ok=True)
    files = []
    for panel in panels:
        with _drawn(panel) as figure:
            for kind in kinds:
                files.append(folder / f"{panel.key}.{kind}")
                figure.savefig(files[-1], dpi=200)
    return files


def pixels(panel: Panel) -> np.ndarray:
    """A panel as an RGB image [height, width, 3], with its title."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    with _drawn(panel) as figure:
        figure.suptitle(printable(panel.title), wrap=True)
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        return np.array(canvas.buffer_rgba())[..., :3]


@contextmanager
def _drawn(panel: Panel) -> Iterator["Figure"]:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows = {"rows": len(panel.rows) * row_height(panel), "map": len(panel.series)}.get(panel.kind)
    with rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(4.8, 3.0 if rows is None else 1.1 + 0.17 * rows), dpi=150, layout="constrained")
        {"rows": _rows, "curves": _curves, "map": _map, "bars": _bars}[panel.kind](figure.subplots(), panel)
        yield figure


def _rows(axes: "Axes", panel: Panel) -> None:
    labels, ends, places, shared = panel.rows, panel.value_range, row_places(panel), panel.shares_rows
    for point in panel.drawable(panel.points):
        quantity, value, y = point.quantity, point.quantity.shown_value or 0.0, places[point.series, point.x]
        colour = series_colour(panel, point.series) if shared else point_colour(panel, point)
        if quantity.status == "vacuous" and ends is not None:
            axes.plot(0.97 * ends[1], y, ">", color=GREY)
            axes.text(0.94 * ends[1], y, panel.show(value), ha="right", va="center")
            continue
        if quantity.low is not None and quantity.high is not None:
            span = [quantity.low if panel.fits(quantity.low) else value, quantity.high]
            axes.plot(span, [y, y], color=colour if shared else GREY)
        fill = "white" if quantity.is_noise else colour
        axes.plot(value, y, "<" if quantity.is_upper_limit else "o", color=colour, mfc=fill, ms=4.5)
        if quantity.null is not None and not panel.log:
            axes.plot(quantity.null, y, "x", color="#555555", ms=4)
    if panel.joined:
        _join(axes, panel)
    if shared:
        for name in panel.series:
            axes.plot([], [], "o", color=series_colour(panel, name), ms=4.5, label=printable(name))
        axes.figure.legend(loc="outside lower center", ncols=3)
    if panel.mark is not None:
        axes.axvline(panel.mark, **_DASHED)
    axes.set_yticks(range(len(labels)), list(map(printable, labels.values())))
    axes.set(ylim=(len(labels) - 0.5, -0.5), xlabel=printable(panel.unit))
    _scale(axes, "x", panel)


def _join(axes: "Axes", panel: Panel) -> None:
    """A line through each series of a chart of rows."""
    places = row_places(panel)
    for name, points in panel.series.items():
        drawn = panel.drawable(points)
        values, heights = [p.quantity.shown_value or 0.0 for p in drawn], [places[name, p.x] for p in drawn]
        axes.plot(values, heights, color=series_colour(panel, name), lw=1.2, zorder=1)


def _curves(axes: "Axes", panel: Panel) -> None:
    for name in panel.series:
        _curve(axes, panel, name)
    marked = (p for drawn in map(panel.drawable, panel.series.values()) for p in drawn if has_marker(p, drawn))
    statuses = sorted({point.quantity.status for point in marked} - {"ok"})
    if statuses:
        axes.plot([], [], "o", color=GREY, mfc="white", ms=4, label=" or ".join(statuses))
    if panel.log_x:
        axes.set_xscale("log")
    ticks = x_ticks(panel)
    if ticks:
        axes.set_xticks(list(ticks), list(map(printable, ticks.values())))
        axes.set_xticks([], minor=True)
    if panel.mark is not None:
        axes.axhline(panel.mark, **_DASHED)
    if panel.mark_x is not None:
        _mark_x(axes, panel, *panel.mark_x)
    axes.set(xlabel=printable(panel.x_title), ylabel=printable(panel.unit), title=printable(panel.caption))
    axes.figure.legend(loc="outside lower center", ncols=3 if max(map(len, panel.series)) < 18 else 2)
    _scale(axes, "y", panel)


def _curve(axes: "Axes", panel: Panel, name: str) -> None:
    points, colour, places = panel.drawable(panel.series[name]), series_colour(panel, name), x_places(panel)
    values = np.array([point.quantity.shown_value for point in points])
    style: dict[str, Any] = {"lw": 1.2} if len(points) > 1 else {"ls": "", "marker": "o", "ms": 4}
    axes.plot([places[point.x] for point in points], values, color=colour, label=printable(name), **style)
    banded = with_interval(panel, points)
    xs = [places[point.x] for point in banded]
    lows, highs = np.array([p.quantity.low for p in banded]), np.array([p.quantity.high for p in banded])
    if len(banded) == 1:
        axes.vlines(xs, lows, highs, color=colour, lw=1.2, zorder=1)
    else:
        axes.fill_between(xs, lows, highs, color=colour, alpha=0.15, lw=0)
    for point in (each for each in points if has_marker(each, points)):
        fill = colour if point.quantity.status == "ok" else "white"
        axes.plot(places[point.x], point.quantity.shown_value or 0.0, "o", color=colour, mfc=fill, ms=4)
        if point.quantity.null is not None and not panel.log:
            axes.plot(places[point.x], point.quantity.null, "x", color=colour, ms=4)


def _mark_x(axes: "Axes", panel: Panel, x: float, label: str) -> None:
    """A vertical line, with its label above the chart."""
    axes.axvline(x, **_DASHED)
    side = "left" if is_in_left_half(panel, x) else "right"
    axes.text(x, 1.01, printable(label), transform=axes.get_xaxis_transform(), ha=side, va="bottom")


def _map(axes: "Axes", panel: Panel) -> None:
    series, epochs = panel.series, sorted({point.x for point in panel.points})
    found = {(p.series, p.x): p.quantity.value for p in panel.points if not p.quantity.is_noise}
    cells = np.array([[found.get((name, epoch)) for epoch in epochs] for name in series], dtype=float)
    image = axes.imshow(cells, aspect="auto", cmap="viridis_r", vmin=0, vmax=None if found else 1)
    axes.figure.colorbar(image, label=panel.unit)
    axes.set_xticks(range(len(epochs)), list(map(str, epochs)))
    axes.set_yticks(range(len(series)), [printable(short(name)) for name in series])
    axes.set(facecolor="#e4e6ea", xlabel=panel.x_title)


def _bars(axes: "Axes", panel: Panel) -> None:
    xs = np.array([point.x for point in panel.points])
    width = 0.9 * (np.diff(xs).min() if len(xs) > 1 else 0.1)
    colour = series_colour(panel, panel.points[0].series)
    axes.bar(xs, [point.quantity.value or 0 for point in panel.points], width, color=colour)
    axes.set(xlabel=panel.x_title, ylabel=panel.unit)
    _scale(axes, "y", panel)


def _scale(axes: "Axes", name: str, panel: Panel) -> None:
    """Set the scale and the ends of the value axis, whose `name` is "x" or "y"."""
    from matplotlib.ticker import LogLocator

    if panel.log and panel.drawable(panel.points):
        axes.set(**{f"{name}scale": "log"})
        axis = getattr(axes, f"{name}axis")
        low, high = axis.get_view_interval()
        if high < 100 * low:
            # Powers of ten alone could leave so short an axis without a label.
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        # The default labels are formulas.
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
    elif panel.value_range:
        axes.set(**{f"{name}lim": panel.value_range})
    if panel.percent:
        shares = axes.xaxis if panel.kind == "bars" else getattr(axes, f"{name}axis")
        shares.set_major_formatter(lambda share, _: f"{100 * share:.4g}%")
