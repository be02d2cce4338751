"""Panels as Plotly figures, in its JSON form. Plotly reads markup in text, so every name is escaped."""

import html
from typing import Any

from gencallbacks._report import Quantity
from gencallbacks._show.palette import GREY, point_colour, series_colour
from gencallbacks._show.panel import Panel, Point, short
from gencallbacks._show.text import number, printable

Spec = dict[str, Any]
_ERROR_BARS = {"type": "data", "symmetric": False, "width": 0, "color": GREY, "thickness": 1.5}


def chart(panel: Panel) -> Spec:
    traces, layout = {"rows": _rows, "curves": _curves, "map": _map, "bars": _bars}[panel.kind](panel)
    for axis in ("xaxis", "yaxis"):
        layout[axis] = {"automargin": True, "gridcolor": "#eceef1", "zeroline": False, **layout[axis]}
    shared = {
        "height": 320,
        "margin": {"l": 10, "r": 14, "t": 10, "b": 10},
        "font": {"family": "system-ui, sans-serif", "size": 12},
        "legend": {"orientation": "h", "x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom"},
        "hovermode": "closest",
    }
    return {"data": traces, "layout": {**shared, **layout}}


def _rows(panel: Panel) -> tuple[list[Spec], Spec]:
    labels = panel.rows
    place, traces = {name: index for index, name in enumerate(labels)}, []
    for name, points in panel.series.items():
        drawn = [point for point in panel.drawable(points) if point.quantity.status != "vacuous"]
        bars = {**_ERROR_BARS, **_margins(panel, drawn)}
        trace = _markers(panel, drawn, [p.quantity.shown_value for p in drawn], [place[p.x] for p in drawn])
        traces.append({**trace, "name": _text(name), "showlegend": panel.shares_rows, "error_x": bars})
    if ends := panel.value_range:
        beyond = [point for point in panel.points if point.quantity.status == "vacuous"]
        trace = _markers(panel, beyond, [0.97 * ends[1]] * len(beyond), [place[point.x] for point in beyond])
        trace["marker"]["symbol"] = "triangle-right"
        values = [f"{number(point.quantity.value)} " for point in beyond]
        traces.append({**trace, "mode": "markers+text", "text": values, "textposition": "middle left"})
    nulls = [] if panel.log else [point for point in panel.points if point.quantity.null is not None]
    traces.append(_nulls([point.quantity.null for point in nulls], [place[point.x] for point in nulls]))
    line = {"type": "line", "x0": panel.mark, "x1": panel.mark, "yref": "paper", "y0": 0, "y1": 1, "layer": "below"}
    ticks = {"tickvals": list(place.values()), "ticktext": [f"{_text(label)} " for label in labels.values()]}
    return traces, {
        "height": _height(len(labels)) + (25 if panel.shares_rows else 0),
        "xaxis": _value_axis(panel),
        "yaxis": {**ticks, "range": [len(labels) - 0.5, -0.5], "fixedrange": True},
        "shapes": [] if panel.mark is None else [{**line, "line": {"dash": "dash", "width": 1, "color": "#111"}}],
    }


def _curves(panel: Panel) -> tuple[list[Spec], Spec]:
    traces = []
    for name, points in panel.series.items():
        points, colour = panel.drawable(points), series_colour(panel, name)
        banded = [point for point in points if panel.fits(point.quantity.low)]
        xs, group = [point.x for point in banded], {"legendgroup": _text(name), "mode": "lines"}
        edge = [point.quantity.high for point in banded] + [point.quantity.low for point in reversed(banded)]
        band = {"x": xs + xs[::-1], "y": edge, "fill": "toself", "fillcolor": colour, "opacity": 0.14}
        traces.append({**band, **group, "line": {"width": 0}, "hoverinfo": "skip", "showlegend": False})
        line = _markers(panel, points, [point.x for point in points], [point.quantity.shown_value for point in points])
        symbols = ["circle" if point.quantity.status == "ok" else "circle-open" for point in points]
        line["marker"].update(color=colour, size=8, symbol=symbols)
        named = {"name": _text(name), "showlegend": True, "mode": "lines+markers", "line": {"color": colour}}
        traces.append({**line, **group, **named})
    nulls = [] if panel.log else [point for point in panel.points if point.quantity.null is not None]
    traces.append(_nulls([point.x for point in nulls], [point.quantity.null for point in nulls]))
    ticks = sorted({point.x for point in panel.points})
    return traces, {"xaxis": {"title": {"text": panel.x_title}, "tickvals": ticks}, "yaxis": _value_axis(panel)}


def _map(panel: Panel) -> tuple[list[Spec], Spec]:
    series, epochs = panel.series, sorted({point.x for point in panel.points})
    cells = [[next((p for p in points if p.x == epoch), None) for epoch in epochs] for points in series.values()]
    values = [[None if p is None else p.quantity.detected_value for p in row] for row in cells]
    hover = [["" if p is None else _hover(p) for p in row] for row in cells]
    grid = {"type": "heatmap", "text": hover, "hoverinfo": "text", "xgap": 2, "ygap": 2}
    grey = {"z": [[0] * len(epochs)] * len(series), "colorscale": [[0, "#e4e6ea"], [1, "#e4e6ea"]], "showscale": False}
    bar = {"title": {"text": panel.unit}, "thickness": 12}
    scale = {"colorscale": [[0, "#bfe0f5"], [1, "#003f66"]], "colorbar": bar}
    found = [value for row in values for value in row if value is not None]
    coloured = [{**grid, **scale, "z": values, "zmin": 0, "zmax": max(found), "hoverongaps": False}] if found else []
    names = {"tickvals": list(range(len(series))), "ticktext": [f"{_text(short(name))} " for name in series]}
    steps = {"tickvals": list(range(len(epochs))), "ticktext": list(map(str, epochs))}
    return [{**grid, **grey}, *coloured], {
        "height": max(180, _height(len(series))),
        "xaxis": {**steps, "title": {"text": panel.x_title}, "showgrid": False},
        "yaxis": {**names, "autorange": "reversed", "showgrid": False},
    }


def _bars(panel: Panel) -> tuple[list[Spec], Spec]:
    xs, counts = [point.x for point in panel.points], [point.quantity.value for point in panel.points]
    bars = {"type": "bar", "x": xs, "y": counts, "marker": {"color": series_colour(panel, panel.points[0].series)}}
    return [bars], {"height": 260, "xaxis": {"title": {"text": panel.x_title}}, "yaxis": _value_axis(panel)}


def _value_axis(panel: Panel) -> Spec:
    axis: Spec = {"title": {"text": _text(panel.unit)}}
    if panel.log:
        values = [point.quantity.shown_value or 0 for point in panel.drawable(panel.points)]
        axis.update(type="log", tickformat="~g")
        if values and max(values) > 30 * min(values):
            axis["dtick"] = 1
    elif panel.value_range:
        axis["range"] = panel.value_range
    return axis


def _height(rows: int) -> int:
    return 70 + rows * (24 if rows <= 20 else 16)


def _markers(panel: Panel, points: list[Point], xs: list[Any], ys: list[Any]) -> Spec:
    symbols = [_symbol(point.quantity) for point in points]
    one_colour = panel.shares_rows and points
    colours = series_colour(panel, points[0].series) if one_colour else [point_colour(panel, p) for p in points]
    hover = {"hovertext": list(map(_hover, points)), "hoverinfo": "text", "showlegend": False}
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


def _nulls(xs: list[Any], ys: list[Any]) -> Spec:
    """Crosses at the values that noise alone gives."""
    marker = {"symbol": "x-thin", "size": 7, "line": {"width": 1.3, "color": "#555"}}
    return {"x": xs, "y": ys, "mode": "markers", "marker": marker, "hoverinfo": "skip", "showlegend": False}


def _hover(point: Point) -> str:
    where = point.x if isinstance(point.x, str) else f"at {point.x}"
    return f"{_text(f'{point.series}, {where}')}<br>{_text(point.summary)}"


def _text(text: str) -> str:
    return html.escape(printable(text), quote=False)
