"""Panels as matplotlib figures, for papers and TensorBoard. It uses no pyplot, whose state is the user's."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from gencallbacks._show.palette import GREY, point_colour, series_colour
from gencallbacks._show.panels import Panel, Point, short
from gencallbacks._show.text import number, printable

_MOST_MARKERS = 16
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
    folder.mkdir(parents=True, exist_ok=True)
    files = []
    for panel in panels:
        with _drawn(panel) as figure:
            for kind in kinds:
                files.append(folder / f"{panel.key}.{kind}")
                figure.savefig(files[-1], dpi=200)
    return files


def pixels(panel: Panel) -> np.ndarray:
    """[height, width, 3], with the title."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    with _drawn(panel) as figure:
        figure.suptitle(panel.title)
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        return np.array(canvas.buffer_rgba())[..., :3]


@contextmanager
def _drawn(panel: Panel) -> Iterator[Any]:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows = {"rows": len(panel.rows), "map": len(panel.series)}.get(panel.kind)
    with rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(4.8, 3.0 if rows is None else 1.1 + 0.17 * rows), dpi=150, layout="constrained")
        {"rows": _rows, "curves": _curves, "map": _map, "bars": _bars}[panel.kind](figure.subplots(), panel)
        yield figure


def _rows(axes: Any, panel: Panel) -> None:
    labels, limit = panel.rows, panel.limit
    place, several = {name: index for index, name in enumerate(labels)}, len(panel.points) > len(labels)
    for point in _drawable(panel, panel.points):
        figure, y = point.figure, place[point.x]
        colour = series_colour(panel, point.series) if several else point_colour(panel, point)
        if figure.status == "vacuous" and limit is not None:
            axes.plot(0.97 * limit, y, ">", color=GREY)
            axes.text(0.94 * limit, y, number(figure.value), ha="right", va="center")
            continue
        if figure.low is not None:
            axes.plot([point.shown if panel.log and figure.low <= 0 else figure.low, figure.high], [y, y], color=GREY)
        fill = "white" if figure.status == "noise" else colour
        axes.plot(point.shown, y, "<" if point.is_limit else "o", color=colour, mfc=fill, ms=4.5)
        if figure.null is not None and not panel.log:
            axes.plot(figure.null, y, "x", color="#555555", ms=4)
    if several:
        for name in panel.series:
            axes.plot([], [], "o", color=series_colour(panel, name), ms=4.5, label=name)
        axes.figure.legend(loc="outside upper right", ncols=2)
    if panel.mark is not None:
        axes.axvline(panel.mark, color="black", ls="--", lw=0.7, zorder=0)
    axes.set_yticks(list(place.values()), list(map(printable, labels.values())))
    axes.set(ylim=(len(labels) - 0.5, -0.5), xlabel=printable(panel.unit))
    _scale(axes, "x", panel)


def _curves(axes: Any, panel: Panel) -> None:
    for name, points in panel.series.items():
        points, colour = _drawable(panel, points), series_colour(panel, name)
        axes.plot([p.x for p in points], [p.shown for p in points], color=colour, lw=1.2, label=printable(name))
        banded = [p for p in points if p.figure.low is not None and not (panel.log and p.figure.low <= 0)]
        ends = [point.figure.low for point in banded], [point.figure.high for point in banded]
        axes.fill_between([point.x for point in banded], *ends, color=colour, alpha=0.15, lw=0)
        for point in points if len(points) <= _MOST_MARKERS else ():
            axes.plot(
                point.x, point.shown, "o", color=colour, mfc=colour if point.figure.status == "ok" else "white", ms=4
            )
            if point.figure.null is not None and not panel.log:
                axes.plot(point.x, point.figure.null, "x", color=colour, ms=4)
    if panel.log_x:
        axes.set_xscale("log")
    ticks = list(dict.fromkeys(point.x for point in panel.points))
    if len(ticks) <= _MOST_MARKERS:
        axes.set_xticks(ticks, [printable(short(x)) if isinstance(x, str) else f"{x:g}" for x in ticks])
        axes.set_xticks([], minor=True)
    elif panel.log_x:
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    axes.set(xlabel=printable(panel.x_title), ylabel=printable(panel.unit))
    axes.figure.legend(loc="outside lower center", ncols=3 if max(map(len, panel.series)) < 18 else 2)
    _scale(axes, "y", panel)


def _map(axes: Any, panel: Panel) -> None:
    series, epochs = panel.series, sorted({point.x for point in panel.points})
    found = {(p.series, p.x): p.figure.value for p in panel.points if p.figure.status != "noise"}
    cells = np.array([[found.get((name, epoch)) for epoch in epochs] for name in series], dtype=float)
    image = axes.imshow(cells, aspect="auto", cmap="viridis_r", vmin=0, vmax=None if found else 1)
    axes.figure.colorbar(image, label=panel.unit)
    axes.set_xticks(range(len(epochs)), list(map(str, epochs)))
    axes.set_yticks(range(len(series)), [printable(short(name)) for name in series])
    axes.set(facecolor="#e4e6ea", xlabel=panel.x_title)


def _bars(axes: Any, panel: Panel) -> None:
    xs = np.array([point.x for point in panel.points])
    width = 0.9 * (np.diff(xs).min() if len(xs) > 1 else 0.1)
    axes.bar(xs, [point.figure.value for point in panel.points], width, color=series_colour(panel, "examples"))
    axes.set(xlabel=panel.x_title, ylabel=panel.unit)
    _scale(axes, "y", panel)


def _scale(axes: Any, name: str, panel: Panel) -> None:
    if panel.log and _drawable(panel, panel.points):
        axes.set(**{f"{name}scale": "log"})
        # The default labels are formulas.
        axis = getattr(axes, f"{name}axis")
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
    elif (limit := panel.limit) is not None:
        axes.set(**{f"{name}lim": (min(-0.03 * limit, *(p.figure.low or 0 for p in panel.points)), limit)})


def _drawable(panel: Panel, points: list[Point]) -> list[Point]:
    return [point for point in points if point.shown is not None and not (panel.log and point.shown <= 0)]
