"""What the displays say about the information in the first layers."""

from dataclasses import replace

import pytest

from gencallbacks import Quantity, load_report
from gencallbacks._show.page import page
from gencallbacks._show.terminal import show_details
from gencallbacks._show.theory import on_information
from tests.support.stores import FORMAT_1


def with_curve(*values):
    """The stored report with layers L0, L1, ... that have these values, plus or minus 10. None is unavailable."""
    report = load_report(FORMAT_1)

    def point(value):
        if value is None:
            return Quantity()
        return Quantity(value=value, low=value - 10, high=value + 10, status="ok" if value > 10 else "noise")

    layers = [replace(report.layers[0], name=f"L{i}", cumulative_information=point(v)) for i, v in enumerate(values)]
    return replace(report, layers=layers)


@pytest.mark.parametrize(
    ("values", "where"),
    [
        ((0, 3, 200, 205), "in L2"),
        ((100, 105, 110, 300), "in L0 and in L3"),
        ((30, 35, 300), "in L2"),
        ((0, None, 200, 205), "from L1 to L2"),
        ((0, 15, 30, 32), "from L1 to L2"),
    ],
)
def test_the_sentence_on_information_names_the_layers_with_the_largest_clear_rises(values, where):
    assert on_information(with_curve(*values)).endswith(f"The estimate rises most {where}.")


@pytest.mark.parametrize("values", [(0, 5, 15), (None, None, 200)])
def test_the_sentence_on_information_names_no_rise_that_the_intervals_explain_or_that_has_no_place(values):
    assert "rises" not in on_information(with_curve(*values))


def test_the_sentence_on_information_does_not_deny_what_the_first_layers_show():
    noise = Quantity(value=1, low=-9, high=11, status="noise")
    report = replace(with_curve(50, 50), information=noise, information_in_loss=noise)
    assert on_information(report).startswith("Its first layers show information")


def test_a_deep_models_table_has_the_largest_steps_and_the_last_layer(capsys):
    show_details(with_curve(*[0] * 20, *[200] * 10))
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line.startswith("L")}
    assert len(rows) == 8
    assert all("200 (190 to 210)" in rows[name] for name in ("L20", "L29"))


def test_the_curve_is_the_pages_first_layer_chart_if_there_is_one():
    stitched, unstitched = page(with_curve(0, 200)), page(with_curve(None, 200))
    assert stitched.index("Where does the training set enter?") < stitched.index("What does each layer show alone?")
    assert "Where does the training set enter?" not in unstitched
    assert "In which layers?" in unstitched
