"""Figures of the earlier method stay in sight, and never pass for today's."""

from dataclasses import replace
from pathlib import Path

import pytest

from gencallbacks import load_report
from gencallbacks._analyse.candidate import read_candidate
from gencallbacks._analyse.ranking import rank
from gencallbacks._analyse.sweep import row_of
from gencallbacks._show import earlier
from gencallbacks._show.compare import comparison_page
from gencallbacks._show.page import page
from gencallbacks._show.panels import panels
from gencallbacks._show.scalars import at_epoch, headline
from gencallbacks._show.terminal import show, show_details
from gencallbacks._show.text import number
from tests.support.reports import by_hand, released
from tests.support.stores import RELEASED


def marked_in(content):
    if isinstance(content, dict) and content.get("earlier_method"):
        yield content
    elif isinstance(content, dict | list):
        for part in content.values() if isinstance(content, dict) else content:
            yield from marked_in(part)


@pytest.mark.parametrize("name", [name for name, folder in RELEASED.items() if (folder / "report.json").exists()])
def test_each_is_on_the_page_and_in_the_details_and_in_no_chart(name, capsys):
    report = load_report(RELEASED[name])
    stored = list(marked_in(report.to_dict()))
    assert sum(map(len, earlier.figures(report).values())) == len(stored) > 0
    show_details(report)
    printed, html = (text.rpartition(earlier.TITLE)[2] for text in (capsys.readouterr().out, page(report)))
    for figure in stored:
        assert number(figure["high" if figure["status"] == "noise" else "value"]) in printed
        assert number(figure["value"]) in html.partition("</section>")[0]
    drawn = [point.quantity for panel in panels(report) for point in panel.points]
    assert not [each for each in drawn if each.earlier_method and each.value is not None]


@pytest.mark.parametrize("name", ["callback", "runs-0"])
def test_todays_formula_and_sentences_are_not_filled_with_them(name, capsys):
    show(report := released(name), Path())
    printed = capsys.readouterr().out
    assert earlier.TITLE in printed
    for text in (printed, page(report).rpartition(earlier.TITLE)[0]):
        assert not [words for words in ("exp(", "I(S_n;W)", "nats", "has no information") if words in text]


def test_a_report_may_have_todays_runs_and_an_earlier_model():
    report = replace(by_hand(), model=released().model)
    keys = {panel.key for panel in panels(report)}
    assert ("eta_by_layer" in keys, {key for key in keys if key.startswith("model_")}) == (True, set())
    assert {name.partition("/")[0] for name in earlier.figures(report)} == {"model"}
    logged = headline(report)
    assert ("generalization/eta" in logged, "generalization/model/eta" in logged) == (True, False)
    assert logged["generalization/earlier_method/model/eta"] == report.model.eta.value


def test_a_curve_is_logged_under_other_keys_and_a_sweep_leaves_them_out():
    report = released()
    logged, row = at_epoch(report.curve[0]), row_of({}, 0, "", report)
    assert logged["generalization/curve/earlier_method/eta"] == report.curve[0].eta.value
    assert ("generalization/curve/gap" in logged, "generalization/curve/eta" in logged) == (True, False)
    assert [row[name] for name in ("eta", "information_layer_1", "contraction")] == [None] * 3


def test_compare_gives_them_rows_of_their_own_and_no_place_in_a_chart():
    reports = {"old": released(), "new": by_hand()}
    html = comparison_page(rank({name: [read_candidate(each, None)] for name, each in reports.items()}), reports, {})
    assert "<td>information in the weights</td><td>-</td><td>40.0 (38.0 to 42.0)</td>" in html
    assert "<td>information in the weights, earlier method</td><td>29.4 (24.3 to 34.4)</td><td>-</td>" in html
    assert ('id="chart-gap"' in html, 'id="chart-eta"' in html) == (True, False)
    assert "does not show that a model is private" in html
