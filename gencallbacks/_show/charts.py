"""Panels as Plotly figures, in its JSON form. Plotly reads markup in text, so every name is escaped."""

import html
import math
import textwrap
from collections.abc import Sequence
from typing import Any

from gencallbacks._report.quantity import Quantity
from gencallbacks._show.palette import GREY, point_colour, series_colour
from gencallbacks._show.panel import Panel, Point, short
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

Spec = dict[str, Any]
_ERROR_BARS = {"type": "data", "symmetric": False, "width": 0, "color": GREY, "thickness": 1.5}
_DASHED = {"type": "line", "line": {"dash": "dash", "width": 1, "color": "#111"}}
# The toolbar stands upright in a margin of its own, where it covers nothing at any width.
_TOOLBAR = {"orientation": "v", "remove": ["zoom", "pan", "select", "lasso", "zoomin", "zoomout", "autoscale"]}
_MARGIN = {"l": 10, "r": 36, "t": 10, "b": 10}
_COLOUR_BAR_WIDTH = 72
_PERCENT = {"tickformat": ".2~%"}
# The letters of a title or a legend that fit across a narrow chart, and the height of a line of them.
_LETTERS, _LINE_HEIGHT = 48, 20
_LEGEND_SYMBOL_LETTERS = 7
_LEGEND = {"orientation": "h", "x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom", "traceorder": "normal"}


def chart(panel: Panel) -> Spec:
    traces, layout = {"rows": _rows, "curves": _curves, "map": _map, "bars": _bars}[panel.kind](panel)
    for axis in ("xaxis", "yaxis"):
        layout[axis] = {"automargin": True, "gridcolor": "#eceef1", "zeroline": False, **layout[axis]}
    shared = {
        "height": 320,
        "margin": dict(_MARGIN),
        "font": {"family": "system-ui, sans-serif", "size": 12},
        "legend": _LEGEND,
        "modebar": _TOOLBAR,
        "hovermode": "closest",
    }
    return {"data": traces, "layout": {**shared, **layout}}


def titled_chart(panel: Panel) -> Spec:
    """The chart with what the page prints above it: its title, and how to read it as a tooltip."""
    spec, title = chart(panel), _lines(panel.title)
    layout = spec["layout"]
    corner = {"xref": "container", "x": 0, "yref": "container", "y": 1, "yanchor": "top", "pad": {"l": 8, "t": 18}}
    layout["title"] = {"text": "<br>".join(title), "font": {"size": 14}, **corner}
    # Plotly's own `automargin` pushes a title of several lines out of the chart.
    layout["margin"]["t"] += 12 + _LINE_HEIGHT * (len(title) + _legend_lines(panel, spec))
    layout["height"] += 12 + _LINE_HEIGHT * len(title)
    if panel.reading:
        hint: Spec = {"text": "<b>?</b>", "hovertext": "<br>".join(_lines(panel.reading.replace("`", '"')))}
        below_toolbar = {"xref": "paper", "x": 1, "xshift": layout["margin"]["r"] - 8, "yref": "paper", "y": 0}
        hint.update(below_toolbar, xanchor="right", yanchor="top", showarrow=False)
        layout["annotations"] = [*layout.get("annotations", []), hint]
    return spec


def _legend_lines(panel: Panel, spec: Spec) -> int:
    """The lines of text that a narrow chart's legend takes."""
    names = [html.unescape(trace["name"]) for trace in spec["data"] if trace.get("showlegend")]
    room = _LETTERS - (max(map(len, panel.rows.values()), default=0) if panel.kind == "rows" else 0)
    columns = room // (max(map(len, names), default=0) + _LEGEND_SYMBOL_LETTERS)
    return math.ceil(len(names) / max(columns, 1))


def _rows(panel: Panel) -> tuple[list[Spec], Spec]:
    labels, places, shared, traces = panel.rows, row_places(panel), panel.shares_rows, []

    def heights(points: list[Point]) -> list[float]:
        return [places[point.series, point.x] for point in points]

    for name, points in panel.series.items():
        drawn = [point for point in panel.drawable(points) if point.quantity.status != "vacuous"]
        trace = _markers(panel, drawn, [point.quantity.shown_value for point in drawn], heights(drawn))
        bars = {**_ERROR_BARS, **_margins(panel, drawn)}
        if panel.joined:
            trace.update(mode="lines+markers", line={"width": 1.5, "color": series_colour(panel, name)})
        if shared:
            trace["marker"]["color"] = bars["color"] = series_colour(panel, name)
        traces.append({**trace, "name": _text(name), "showlegend": shared, "error_x": bars})
    ends = panel.value_range
    if ends:
        beyond = [point for point in panel.points if point.quantity.status == "vacuous"]
        trace = _markers(panel, beyond, [0.97 * ends[1]] * len(beyond), heights(beyond))
        trace["marker"]["symbol"] = "triangle-right"
        values = [f"{panel.show(point.quantity.value)} " for point in beyond]
        traces.append({**trace, "mode": "markers+text", "text": values, "textposition": "middle left"})
    nulls = [] if panel.log else [point for point in panel.points if point.quantity.null is not None]
    traces.append(_nulls([point.quantity.null for point in nulls], heights(nulls)))
    ticks = {"tickvals": list(range(len(labels))), "ticktext": [f"{_text(label)} " for label in labels.values()]}
    return traces, {
        "height": _height(len(labels), row_height(panel)) + (25 if shared else 0),
        "xaxis": _value_axis(panel),
        "yaxis": {**ticks, "range": [len(labels) - 0.5, -0.5], "fixedrange": True},
        "shapes": [] if panel.mark is None else [_vertical(panel.mark)],
    }


def _curves(panel: Panel) -> tuple[list[Spec], Spec]:
    places = x_places(panel)
    traces = [trace for name in panel.series for trace in _curve(panel, name, places)]
    nulls = [] if panel.log else [point for point in panel.points if point.quantity.null is not None]
    traces.append(_nulls([places[point.x] for point in nulls], [point.quantity.null for point in nulls]))
    axis: Spec = {"title": {"text": _text(panel.x_title)}, "type": "log" if panel.log_x else "linear"}
    ticks = x_ticks(panel)
    if ticks:
        axis.update(tickvals=list(ticks), ticktext=list(map(_text, ticks.values())))
    layout: Spec = {"xaxis": axis, "yaxis": _value_axis(panel), "shapes": []}
    if panel.mark is not None:
        layout["shapes"].append({**_DASHED, "xref": "paper", "x0": 0, "x1": 1, "y0": panel.mark, "y1": panel.mark})
    if panel.mark_x is not None:
        layout["shapes"].append(_vertical(panel.mark_x[0]))
        layout["annotations"] = [_label(panel, *panel.mark_x)]
    return traces, layout


def _curve(panel: Panel, name: str, places: dict[float | str, float]) -> list[Spec]:
    """One series as two traces: its interval, and its line."""
    points, colour = panel.drawable(panel.series[name]), series_colour(panel, name)
    banded = with_interval(panel, points)
    xs, group = [places[point.x] for point in banded], {"legendgroup": _text(name), "mode": "lines"}
    edge = [point.quantity.high for point in banded] + [point.quantity.low for point in reversed(banded)]
    band: Spec = {"x": xs + xs[::-1], "y": edge, "hoverinfo": "skip", "showlegend": False}
    if len(banded) == 1:
        band.update(line={"width": 1.5, "color": colour})
    else:
        band.update(line={"width": 0}, fill="toself", fillcolor=colour, opacity=0.14)
    line = _markers(panel, points, [places[p.x] for p in points], [p.quantity.shown_value for p in points])
    symbols = ["circle" if point.quantity.status == "ok" else "circle-open" for point in points]
    line["marker"].update(color=colour, size=8, symbol=symbols, opacity=[int(has_marker(p, points)) for p in points])
    named = {"name": _text(name), "showlegend": True, "line": {"color": colour}}
    return [{**band, **group}, {**line, **group, **named, "mode": "lines+markers" if len(points) > 1 else "markers"}]


def _vertical(x: float) -> Spec:
    return {**_DASHED, "x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1}


def _label(panel: Panel, x: float, text: str) -> Spec:
    """A label at the top of the vertical line at `x`."""
    side = {"xanchor": "left", "xshift": 2} if is_in_left_half(panel, x) else {"xanchor": "right", "xshift": -2}
    # On a logarithmic axis, Plotly places a shape by its value but an annotation by its logarithm.
    place = {"x": math.log10(x) if panel.log_x else x, "yref": "paper", "y": 1, "yanchor": "top"}
    return {"text": _text(text), "showarrow": False, "bgcolor": "rgba(255, 255, 255, 0.75)", **place, **side}


def _map(panel: Panel) -> tuple[list[Spec], Spec]:
    series, epochs = panel.series, sorted({point.x for point in panel.points})
    cells = [[next((p for p in points if p.x == epoch), None) for epoch in epochs] for points in series.values()]
    values = [[None if p is None else p.quantity.detected_value for p in row] for row in cells]
    hover = [["" if p is None else _hover(panel, p) for p in row] for row in cells]
    grid = {"type": "heatmap", "text": hover, "hoverinfo": "text", "xgap": 2, "ygap": 2}
    grey = {"z": [[0] * len(epochs)] * len(series), "colorscale": [[0, "#e4e6ea"], [1, "#e4e6ea"]], "showscale": False}
    bar = {"title": {"text": _text(panel.unit), "side": "right"}, "thickness": 10, "x": 1, "xpad": 6, "ypad": 0}
    scale = {"colorscale": [[0, "#bfe0f5"], [1, "#003f66"]], "colorbar": bar}
    found = [value for row in values for value in row if value is not None]
    coloured = [{**grid, **scale, "z": values, "zmin": 0, "zmax": max(found), "hoverongaps": False}] if found else []
    names = {"tickvals": list(range(len(series))), "ticktext": [f"{_text(short(name))} " for name in series]}
    steps = {"tickvals": list(range(len(epochs))), "ticktext": list(map(str, epochs))}
    return [{**grid, **grey}, *coloured], {
        "height": max(180, _height(len(series))),
        "margin": {**_MARGIN, "r": _MARGIN["r"] + _COLOUR_BAR_WIDTH},
        "xaxis": {**steps, "title": {"text": _text(panel.x_title)}, "showgrid": False, "ticks": ""},
        "yaxis": {**names, "autorange": "reversed", "showgrid": False, "ticks": ""},
    }


def _bars(panel: Panel) -> tuple[list[Spec], Spec]:
    xs, counts = [point.x for point in panel.points], [point.quantity.value for point in panel.points]
    bars = {"type": "bar", "x": xs, "y": counts, "marker": {"color": series_colour(panel, panel.points[0].series)}}
    places = {"title": {"text": _text(panel.x_title)}, **(_PERCENT if panel.percent else {})}
    return [bars], {"height": 260, "xaxis": places, "yaxis": _value_axis(panel)}


def _value_axis(panel: Panel) -> Spec:
    axis: Spec = {"title": {"text": _text(panel.unit)}}
    if panel.log:
        values = [point.quantity.shown_value or 0 for point in panel.drawable(panel.points)]
        axis.update(type="log", tickformat="~g")
        if values and max(values) > 30 * min(values):
            axis["dtick"] = 1
    elif panel.value_range:
        axis["range"] = panel.value_range
    return {**axis, **_PERCENT} if panel.percent and panel.kind != "bars" else axis


def _height(rows: int, each: float = 1.0) -> int:
    return 70 + round(max(rows, 2) * each * (24 if rows <= 20 else 16))


def _markers(panel: Panel, points: list[Point], xs: Sequence[object], ys: Sequence[object]) -> Spec:
    symbols = [_symbol(point.quantity) for point in points]
    colours = [point_colour(panel, point) for point in points]
    hover = {"hovertext": [_hover(panel, point) for point in points], "hoverinfo": "text", "showlegend": False}
    return {"x": xs, "y": ys, "mode": "markers", "marker": {"size": 9, "color": colours, "symbol": symbols}, **hover}


def _symbol(quantity: Quantity) -> str:
    return "triangle-left" if quantity.is_upper_limit else "circle-open" if quantity.is_noise else "circle"


def _margins(panel: Panel, points: list[Point]) -> Spec:
    """The lengths of the error bars above and below the points."""
    above, below = [], []
    for quantity in (point.quantity for point in points):
        value, low, high = quantity.shown_value or 0.0, quantity.low, quantity.high
        above.append(0.0 if high is None else high - value)
        below.append(value - low if low is not None and panel.fits(low) else 0.0)
    return {"array": above, "arrayminus": below}


def _nulls(xs: Sequence[object], ys: Sequence[object]) -> Spec:
    """Crosses at the values that noise alone gives."""
    marker = {"symbol": "x-thin", "size": 7, "line": {"width": 1.3, "color": "#555"}}
    return {"x": xs, "y": ys, "mode": "markers", "marker": marker, "hoverinfo": "skip", "showlegend": False}


def _hover(panel: Panel, point: Point) -> str:
    where = point.x if isinstance(point.x, str) else f"at {point.x}"
    return f"{_text(f'{point.series}, {where}')}<br>{_text(panel.summary(point))}"


def _lines(text: str) -> list[str]:
    return list(map(_text, textwrap.wrap(text, _LETTERS)))


def _text(text: str) -> str:
    # Where MathJax is loaded, Plotly takes text between dollar signs for a formula.
    return html.escape(printable(text), quote=False).replace("$", "&#36;")
