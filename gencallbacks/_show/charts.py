"""Panels as Plotly figures, in its JSON form. Plotly reads markup in text, so every name is escaped."""

import html
from typing import Any

from gencallbacks._show.palette import GREY, point_colour, series_colour
from gencallbacks._show.panels import Panel, Point, short
from gencallbacks._show.text import number, printable

Spec = dict[str, Any]
_ROW_HEIGHT = 24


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
    labels, limit = panel.rows, panel.limit
    place, traces = {name: index for index, name in enumerate(labels)}, []
    several = len(panel.points) > len(labels)
    for name, points in panel.series.items():
        drawn = [point for point in points if _drawable(panel, point) and point.figure.status != "vacuous"]
        bars = {
            "type": "data",
            "symmetric": False,
            "width": 0,
            "color": GREY,
            "thickness": 1.5,
            **_margins(panel, drawn),
        }
        trace = _markers(panel, drawn, [p.shown for p in drawn], [place[p.x] for p in drawn])
        traces.append({**trace, "name": _text(name), "showlegend": several, "error_x": bars})
    if beyond := [point for point in panel.points if point.figure.status == "vacuous"]:
        trace = _markers(panel, beyond, [0.97 * (limit or 1)] * len(beyond), [place[point.x] for point in beyond])
        trace["marker"]["symbol"] = "triangle-right"
        values = [f"{number(point.figure.value)} " for point in beyond]
        traces.append({**trace, "mode": "markers+text", "text": values, "textposition": "middle left"})
    nulls = [] if panel.log else [point for point in panel.points if point.figure.null is not None]
    traces.append(_nulls([point.figure.null for point in nulls], [place[point.x] for point in nulls]))
    line = {"type": "line", "x0": panel.mark, "x1": panel.mark, "yref": "paper", "y0": 0, "y1": 1, "layer": "below"}
    ticks = {"tickvals": list(place.values()), "ticktext": [f"{_text(label)} " for label in labels.values()]}
    return traces, {
        "height": 70 + 25 * several + len(labels) * (_ROW_HEIGHT if len(labels) <= 20 else 16),
        "xaxis": _value_axis(panel),
        "yaxis": {**ticks, "range": [len(labels) - 0.5, -0.5], "fixedrange": True},
        "shapes": [] if panel.mark is None else [{**line, "line": {"dash": "dash", "width": 1, "color": "#111"}}],
    }


def _curves(panel: Panel) -> tuple[list[Spec], Spec]:
    traces = []
    for name, points in panel.series.items():
        points, colour = [point for point in points if _drawable(panel, point)], series_colour(panel, name)
        banded = [p for p in points if p.figure.low is not None and not (panel.log and p.figure.low <= 0)]
        xs, group = [point.x for point in banded], {"legendgroup": _text(name), "mode": "lines"}
        edge = [point.figure.high for point in banded] + [point.figure.low for point in reversed(banded)]
        band = {"x": xs + xs[::-1], "y": edge, "fill": "toself", "fillcolor": colour, "opacity": 0.14}
        traces.append({**band, **group, "line": {"width": 0}, "hoverinfo": "skip", "showlegend": False})
        line = _markers(panel, points, [point.x for point in points], [point.shown for point in points])
        line["marker"].update(
            color=colour, size=8, symbol=["circle" + "-open" * (p.figure.status != "ok") for p in points]
        )
        named = {"name": _text(name), "showlegend": True, "mode": "lines+markers", "line": {"color": colour}}
        traces.append({**line, **group, **named})
    nulls = [] if panel.log else [point for point in panel.points if point.figure.null is not None]
    traces.append(_nulls([point.x for point in nulls], [point.figure.null for point in nulls]))
    ticks = sorted({point.x for point in panel.points})
    return traces, {"xaxis": {"title": {"text": panel.x_title}, "tickvals": ticks}, "yaxis": _value_axis(panel)}


def _map(panel: Panel) -> tuple[list[Spec], Spec]:
    series, epochs = panel.series, sorted({point.x for point in panel.points})
    cells = [[next((p for p in points if p.x == epoch), None) for epoch in epochs] for points in series.values()]
    values = [[None if p is None or p.figure.status == "noise" else p.figure.value for p in row] for row in cells]
    hover = [["" if p is None else _hover(p) for p in row] for row in cells]
    grid = {"type": "heatmap", "text": hover, "hoverinfo": "text", "xgap": 2, "ygap": 2}
    grey = {"z": [[0] * len(epochs)] * len(series), "colorscale": [[0, "#e4e6ea"], [1, "#e4e6ea"]], "showscale": False}
    scale = {
        "colorscale": [[0, "#bfe0f5"], [1, "#003f66"]],
        "colorbar": {"title": {"text": panel.unit}, "thickness": 12},
    }
    found = [value for row in values for value in row if value is not None]
    coloured = [{**grid, **scale, "z": values, "zmin": 0, "zmax": max(found), "hoverongaps": False}] if found else []
    names = {"tickvals": list(range(len(series))), "ticktext": [f"{_text(short(name))} " for name in series]}
    steps = {"tickvals": list(range(len(epochs))), "ticktext": list(map(str, epochs))}
    return [{**grid, **grey}, *coloured], {
        "height": max(180, 70 + len(series) * (_ROW_HEIGHT if len(series) <= 20 else 16)),
        "xaxis": {**steps, "title": {"text": panel.x_title}, "showgrid": False},
        "yaxis": {**names, "autorange": "reversed", "showgrid": False},
    }


def _bars(panel: Panel) -> tuple[list[Spec], Spec]:
    xs, counts = [point.x for point in panel.points], [point.figure.value for point in panel.points]
    bars = {"type": "bar", "x": xs, "y": counts, "marker": {"color": series_colour(panel, panel.points[0].series)}}
    return [bars], {"height": 260, "xaxis": {"title": {"text": panel.x_title}}, "yaxis": _value_axis(panel)}


def _value_axis(panel: Panel) -> Spec:
    axis: Spec = {"title": {"text": _text(panel.unit)}}
    if panel.log:
        ends = [point.shown for point in panel.points if _drawable(panel, point) and point.shown]
        return {
            **axis,
            "type": "log",
            "tickformat": "~g",
            **({"dtick": 1} if ends and max(ends) > 30 * min(ends) else {}),
        }
    if (limit := panel.limit) is None:
        return axis
    return {**axis, "range": [min(-0.03 * limit, *(point.figure.low or 0 for point in panel.points)), limit]}


def _markers(panel: Panel, points: list[Point], xs: list[Any], ys: list[Any]) -> Spec:
    symbols = ["triangle-left" if p.is_limit else "circle" + "-open" * (p.figure.status == "noise") for p in points]
    one_colour = len(panel.points) > len(panel.rows) and points
    colours = series_colour(panel, points[0].series) if one_colour else [point_colour(panel, p) for p in points]
    hover = {"hovertext": list(map(_hover, points)), "hoverinfo": "text", "showlegend": False}
    return {"x": xs, "y": ys, "mode": "markers", "marker": {"size": 9, "color": colours, "symbol": symbols}, **hover}


def _margins(panel: Panel, points: list[Point]) -> Spec:
    values = [point.shown or 0.0 for point in points]
    lows = [
        v if p.figure.low is None or (panel.log and p.figure.low <= 0) else p.figure.low
        for p, v in zip(points, values, strict=True)
    ]
    highs = [v if p.figure.high is None else p.figure.high for p, v in zip(points, values, strict=True)]
    return {
        "array": [high - value for high, value in zip(highs, values, strict=True)],
        "arrayminus": [value - low for low, value in zip(lows, values, strict=True)],
    }


def _nulls(xs: list[Any], ys: list[Any]) -> Spec:
    marker = {"symbol": "x-thin", "size": 7, "line": {"width": 1.3, "color": "#555"}}
    return {"x": xs, "y": ys, "mode": "markers", "marker": marker, "hoverinfo": "skip", "showlegend": False}


def _drawable(panel: Panel, point: Point) -> bool:
    return point.shown is not None and not (panel.log and point.shown <= 0)


def _hover(point: Point) -> str:
    where = point.x if isinstance(point.x, str) else f"at {point.x}"
    return f"{_text(f'{point.series}, {where}')}<br>{_text(point.summary)}"


def _text(text: str) -> str:
    return html.escape(printable(text), quote=False)
