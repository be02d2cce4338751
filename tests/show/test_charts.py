"""Each shape of chart, as a real browser and matplotlib draw it."""

import json
from dataclasses import replace
from itertools import pairwise

import pytest

from gencallbacks._show.charts import titled_chart
from gencallbacks._show.figures import _drawn
from gencallbacks._show.markup import chart_section, document
from gencallbacks._show.placement import x_ticks
from tests.support.panels import CHECKPOINTS, CLASSES, EPOCHS, LEARNING_CURVE, SHAPES, point


@pytest.fixture(scope="module", params=[380, 1200])
def tab(request, opened, tmp_path_factory):
    file = tmp_path_factory.mktemp("charts") / "page.html"
    file.write_text(document("Charts", list(map(chart_section, SHAPES)), SHAPES), encoding="utf-8")
    tab, problems = opened(file, request.param)
    tab.locator("#chart-layers .colorbar").wait_for()
    yield tab
    assert problems == []


def boxes(tab, selector):
    return tab.eval_on_selector_all(selector, "all => all.map(each => each.getBoundingClientRect().toJSON())")


def middles(tab, selector, axis):
    return [box[axis] + box[{"x": "width", "y": "height"}[axis]] / 2 for box in boxes(tab, selector)]


def meet(a, b):
    return a["left"] < b["right"] and b["left"] < a["right"] and a["top"] < b["bottom"] and b["top"] < a["bottom"]


@pytest.mark.slow
def test_the_toolbar_covers_no_legend_and_no_data(tab):
    for panel in SHAPES:
        tab.locator(chart := f"#chart-{panel.key}").hover()
        buttons, content = (
            boxes(tab, f"{chart} .modebar-btn"),
            boxes(tab, f"{chart} :is(.legend, .colorbar, .nsewdrag)"),
        )
        assert (len(buttons), len(content)) == (2, 2)
        assert not any(meet(button, part) for button in buttons for part in content), panel.key


@pytest.mark.slow
def test_a_title_for_wandb_is_in_sight_and_clear_of_the_rest(tab):
    for panel in SHAPES:
        draw = """async text => {
            document.getElementById("titled")?.remove();
            const place = Object.assign(document.body.appendChild(document.createElement("div")), {id: "titled"});
            await Plotly.newPlot(place, JSON.parse(text));
        }"""
        tab.evaluate(draw, json.dumps(titled_chart(panel)))
        (title,), (whole,) = boxes(tab, "#titled .gtitle"), boxes(tab, "#titled")
        assert title["top"] >= whole["top"]
        assert not any(meet(title, part) for part in boxes(tab, "#titled :is(.legend, .colorbar, .nsewdrag)"))


@pytest.mark.slow
def test_doublings_are_evenly_spaced_and_a_lone_point_has_its_interval(tab):
    chart = "#chart-learning_curve"
    xs, ys = (middles(tab, f"{chart} .scatterlayer .point", axis) for axis in "xy")
    assert [b - a for a, b in pairwise(xs)] == pytest.approx([xs[1] - xs[0]] * 4, abs=1)
    assert tab.locator(f"{chart} .xtick").all_text_contents() == ["7500", "15000", "30000", "60000", "120000"]
    (bar,) = [box for box in boxes(tab, f"{chart} .scatterlayer .js-line") if box["width"] < 3]
    # The interval is as long as the fall from the third point to the fourth, twice.
    assert (bar["x"], bar["height"]) == pytest.approx((xs[4], 2 * (ys[3] - ys[2])), abs=2)


@pytest.mark.parametrize(("panel", "place", "side"), [(LEARNING_CURVE, 3, "right"), (EPOCHS, 9, "left")])
@pytest.mark.slow
def test_the_marked_place_has_its_line_and_its_label(tab, panel, place, side):
    chart = f"#chart-{panel.key}"
    x = middles(tab, f"{chart} .scatterlayer .point", "x")[place]
    assert middles(tab, f"{chart} .shapelayer path", "x") == pytest.approx([x], abs=1)
    assert tab.locator(f"{chart} .annotation-text").all_text_contents() == [panel.mark_x[1]]
    assert boxes(tab, f"{chart} .annotation-text")[0][side] == pytest.approx(x, abs=8)


@pytest.mark.slow
def test_two_series_lie_above_and_below_their_rows_label(tab):
    ys, rows = (middles(tab, f"#chart-classes {each}", "y") for each in (".scatterlayer .point", ".ytick text"))
    assert [tick.strip() for tick in tab.locator("#chart-classes .ytick").all_text_contents()][:3] == [
        "ship",
        "10",
        "2",
    ]
    for above, below, row in zip(ys[:4], ys[4:], rows, strict=True):
        assert below - above > 7
        assert (above + below) / 2 == pytest.approx(row, abs=2)


def test_matplotlib_draws_the_log_axis_the_mark_and_the_lone_interval():
    with _drawn(LEARNING_CURVE) as figure:
        (axes,) = figure.axes
    assert (axes.get_xscale(), list(axes.get_xticks())) == ("log", [7500, 15000, 30000, 60000, 120000])
    assert [list(line.get_xdata()) for line in axes.lines if line.get_linestyle() == "--"] == [[60000, 60000]]
    assert [(text.get_text(), text.get_position()[0]) for text in axes.texts] == [("your model", 60000)]
    assert axes.collections[-1].get_segments()[0].ravel() == pytest.approx([120000, 0.07, 120000, 0.11])


def test_matplotlib_sets_two_series_of_a_row_apart():
    with _drawn(CLASSES) as figure:
        marks = [line.get_ydata() for line in figure.axes[0].lines if line.get_marker() == "o"]
    heights = [row + shift for shift in (-0.14, 0.14) for row in range(4)]
    assert [y for ys in marks for y in ys] == pytest.approx(heights)


def test_matplotlib_joins_the_rows_of_a_curve():
    rows = replace(CLASSES, points=[point("a", "first", 3), point("a", "second", 1)], joined=True)
    with _drawn(rows) as figure:
        assert [[3, 0], [1, 1]] in [line.get_xydata().tolist() for line in figure.axes[0].lines]


def test_matplotlib_labels_a_log_axis_that_spans_no_power_of_ten():
    with _drawn(replace(EPOCHS, log=True, points=[point("a", 1, 0.15), point("a", 2, 0.7)])) as figure:
        (axes,) = figure.axes
    low, high = axes.get_ylim()
    assert [tick for tick in axes.get_yticks() if low <= tick <= high] == pytest.approx([0.2, 0.5])


def test_ticks_that_would_run_into_each_other_are_left_out():
    assert list(x_ticks(CHECKPOINTS).values()) == ["2", "10", "21", "46", "100"]
    assert list(x_ticks(replace(CHECKPOINTS, log_x=True))) == [1, 2, 4, 10, 21, 46, 100]
    assert x_ticks(EPOCHS) is None
