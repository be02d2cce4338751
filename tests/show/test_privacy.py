"""What the displays say about the membership audit."""

from dataclasses import replace
from pathlib import Path

import pytest

from gencallbacks import Quantity
from gencallbacks._report.parts import Check, Privacy
from gencallbacks._report.quantity import Bound, Exposure
from gencallbacks._show.page import page
from gencallbacks._show.privacy import level_panel, rate_panel, sentence
from gencallbacks._show.tables import exposed_csv
from gencallbacks._show.terminal import show, show_details
from gencallbacks._show.verdict import notes
from tests.support.reports import by_hand


@pytest.mark.parametrize(
    ("weights", "outputs", "said"),
    [
        (0.31, 0.042, "31.0% of the audited training examples from the weights and 4.2% from the outputs alone"),
        (0.31, 0.01, "31.0% of the audited training examples from the weights"),
        (None, 0.14, "14.0% of the audited training examples from the outputs alone"),
        (0.015, 0.03, "3.0% of the audited training examples from the outputs alone"),
    ],
)
def test_the_verdict_quotes_the_rates_that_are_above_chance(weights, outputs, said):
    rest = "while wrongly accusing 1% of others. exposed.csv lists them; the rest may be at risk too."
    assert sentence(by_hand(weights=weights, outputs=outputs)) == f"An attack recognises {said}, {rest}"


def test_the_verdict_says_if_the_two_sides_were_not_checked_to_be_alike():
    report = replace(by_hand(), checks=[Check("shift", None, "It was not made.")])
    assert sentence(report).endswith("like the training data, which could not be checked.")


@pytest.mark.parametrize("levels", [(), ("outputs",)])
def test_an_attack_that_finds_nothing_is_no_all_clear(levels):
    said = sentence(by_hand(weights=0.012, outputs=0.009, levels=levels))
    assert "% of the training examples, so this does not show that the model is private." in said
    assert said.endswith("exposed.csv may be chance.") == bool(levels)


def test_a_report_without_runs_has_the_audit_in_the_terminal_and_on_the_page(capsys):
    report = replace(by_hand(), n=0, runs=0, gap=Quantity(), layers=[], curve=[])
    show(report, Path())
    assert capsys.readouterr().out.count("Privacy:") == 1
    show_details(report)
    for text in (" ".join(capsys.readouterr().out.split()), page(report)):
        assert "192 training examples against 3000 held-out ones, with 6 retrained copies" in text
        assert "does not show that a model is private" in text


def test_the_charts_have_the_measured_rates_and_count_the_flags_from_the_outputs_back():
    model = by_hand(levels=("L0", "L2", "L0", "outputs")).model
    rates, counts = ({p.x: p.quantity.value for p in panel(model).points} for panel in (rate_panel, level_panel))
    assert rates == {"weights, at 1%": 0.31, "outputs, at 1%": 0.14, "weights, at 0.1%": 0.155}
    assert list(counts.items()) == [("outputs", 1), ("L2", 1), ("L0", 2)]


def test_a_missing_audit_has_its_reason_once():
    assert notes(by_hand(weights=None)) == ["Your own model has no audit of its weights: the witnesses failed."]
    report, why = by_hand(), {"reason": "a check failed."}
    lacking = {"information": Quantity(**why), "eta": Quantity(**why), "privacy": Privacy(outputs=Exposure(**why))}
    model = replace(report.model, **lacking, bounds=dict.fromkeys(report.model.bounds, Bound(**why)))
    report = replace(report, model=model)
    assert notes(report) == ["Your own model has no information, no bounds and no privacy audit: a check failed."]
    assert sentence(report) is None


def test_exposed_csv_lists_the_flags_and_keeps_a_layers_name_text():
    assert exposed_csv(by_hand(levels=("outputs", "=1+1"))).decode().splitlines() == [
        "index,source_index,level,false_positive_rate",
        "70,987650,outputs,0.001",
        "71,987651,'=1+1,0.002",
    ]
    assert (exposed_csv(by_hand(levels=())), exposed_csv(replace(by_hand(), model=None))) == (None, None)
