from dataclasses import replace
from pathlib import Path

import pytest

from gencallbacks import load_report
from gencallbacks._report.parts import Check
from gencallbacks._show.page import page
from gencallbacks._show.terminal import show, show_details
from gencallbacks._show.text import number
from tests.support.reports import by_hand
from tests.support.stores import FORMAT_1
from tests.support.training import loader, measure


def test_the_first_screen_has_the_answer_in_its_order_and_the_formula_filled_in(capsys):
    report = replace(by_hand(), checks=[], notes=["A note."], curve=[], learning_curve=[], classes=[])
    show(report, Path())
    printed = capsys.readouterr().out
    starts = ["Generalization: ", "Your model", "Labels:", "Privacy:", "Note:", "Bound:", "Full report: "]
    assert sorted(starts, key=lambda start: printed.index(f"\n{start}")) == starts
    bound = report.bounds["contraction"]
    assert f"exp(-(3/2) log(1/{number(bound.inputs['eta'])})) * sqrt(2^2 * 40.0 / (2*96)) = 64.5%" in printed


@pytest.mark.parametrize("columns", [80, 120])
@pytest.mark.parametrize("failed", [0, 1, 2])
@pytest.mark.parametrize("notes", [0, 12])
def test_it_never_takes_over_25_lines_and_what_gives_way_is_named_and_kept(capsys, monkeypatch, columns, failed, notes):
    monkeypatch.setenv("COLUMNS", str(columns))
    checks = [Check(name, False, f"The {name} check failed. {'It matters. ' * 35}") for name in ("outside", "shift")]
    report = replace(by_hand(), checks=checks[:failed], notes=[f"Number {i}: {'word ' * 25}" for i in range(notes)])
    show(report, Path())
    first = capsys.readouterr().out
    *lines, last = first.splitlines()
    assert len(lines) < 25
    assert max(map(len, lines)) <= columns
    assert lines[2].startswith("The outside check failed" if failed else "Your model")
    assert ("Bound:" in first, "more notes" in last) == (True, bool(notes))
    show_details(report)
    both = first + capsys.readouterr().out
    assert all(both.count(f"Number {i}:") == 1 for i in range(notes))


def test_a_study_says_what_it_will_cost_and_how_far_it_is_and_then_prints_its_report(capsys):
    measure(train=loader(40), engine="lightning")
    printed = capsys.readouterr()
    assert all(text in printed.err for text in ("5 trainings on 20 examples each: about", " MB in ", "left"))
    assert "observed gap" in printed.out


def test_the_users_own_model_adds_few_lines_to_a_study(capsys):
    measure(val=loader(seed=1))
    lines = capsys.readouterr().out.strip().splitlines()[:-1]
    assert lines[1].startswith("Your model, trained on 64 examples")
    assert len(lines) < 25


def test_bounds_that_are_vacuous_or_restate_the_gap_are_left_to_the_details(study, capsys):
    report = load_report(study)
    assert (report.bounds["contraction_weights"].status, report.bounds["loss_information"].status) == ("vacuous", "ok")
    show(report, study)
    first = capsys.readouterr().out
    show_details(report)
    rest = capsys.readouterr().out
    assert all(
        key in rest and key not in first for key in ("contraction_weights", "loss_information", "f_cmi", "</script>")
    )
    assert "contraction bound" in first


def test_a_deep_models_tables_have_the_largest_falls_and_the_last_layer(capsys):
    show_details(by_hand(nats=[*[200] * 21, *[50] * 10]))
    printed = capsys.readouterr().out
    rows = [line.split()[:2] for line in printed.splitlines() if line.startswith("L")]
    assert printed.count("layer (8 of 30)") == 2
    assert (rows[6:8], rows[14:]) == ([["L20", "50.0"], ["L29", "50.0"]], [["L20", "100"], ["L29", "100"]])
    assert len(printed.splitlines()) <= 60


def test_the_details_have_the_transport_costs(capsys):
    show_details(by_hand())
    printed = capsys.readouterr().out
    assert "transport cost of the predictions: 41.0% to 47.0%; soft error's gap: 44.0%" in printed
    assert all(text in printed for text in ("transport cost of the weights", "soft error, gap 44.0%"))


def test_the_details_say_why_a_bound_is_missing_or_under_the_gap(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    report = by_hand()
    missing = replace(report.bounds["contraction"], value=None, status="unavailable", reason="it needs twins.")
    under = replace(report.bounds["contraction"], value=0.17, gap=0.18, status="ok", loss=report.loss)
    show_details(replace(report, bounds={"contraction": under, "one": missing, "other": missing}))
    printed = capsys.readouterr().out
    assert "There is no one and no other: it needs twins." in printed
    assert "under the gap" in printed


def test_the_certificate_is_rounded_up_wherever_it_is_printed(capsys):
    report = by_hand()
    report = replace(report, model=replace(report.model, certificate=replace(report.model.certificate, value=0.18523)))
    show(report, Path())
    show_details(report)
    assert capsys.readouterr().out.count("18.6%") == 2
    assert page(report).count("18.6%") == 2


def test_names_stay_text(capsys):
    report = load_report(FORMAT_1)
    show(replace(report, notes=["[bold]x"]), Path("[b]"))
    show_details(replace(report, layers=[replace(report.layers[0], name="[/red]:smile:\x1b[2J")]))
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("[/red]:smile:\\x1b[2J", "[bold]x", "[b]"))
    assert "\x1b" not in printed
