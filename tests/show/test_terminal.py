from dataclasses import replace
from pathlib import Path

from gencallbacks import load_report
from gencallbacks._show.terminal import show, show_details
from gencallbacks._show.text import number
from tests.support.reports import by_hand
from tests.support.stores import FORMAT_1
from tests.support.training import loader, measure


def test_the_report_fits_one_screen_and_shows_the_formula_filled_in(study, capsys):
    report = load_report(study)
    report = replace(report, model=None, model_gap=load_report(FORMAT_1).model_gap)
    show(report, study)
    printed = capsys.readouterr()
    lines = printed.out.strip().splitlines()[:-1]
    assert len(lines) <= 28
    assert max(map(len, lines)) <= 80
    bound = report.bounds["contraction"]
    eta, nats = number(bound.inputs["eta"]), number(report.information.value)
    assert f"exp(-(2/2) log(1/{eta})) * sqrt(2^2 * {nats} / (2*80)) = {number(bound.value)}" in printed.out
    for start, figure in [("observed gap", report.gap), ("your model", report.model_gap), ("contraction ", bound)]:
        line = next(line for line in lines if line.startswith(start))
        assert all(part in line for part in (number(figure.value), number(figure.high), figure.status))


def test_a_study_says_what_it_will_cost_and_how_far_it_is_and_then_prints_its_report(capsys):
    measure(train=loader(40), engine="lightning")
    printed = capsys.readouterr()
    assert all(text in printed.err for text in ("5 trainings on 20 examples each: about", " MB in ", "left"))
    assert "observed gap" in printed.out


def test_the_users_own_model_adds_few_lines_to_a_study(capsys):
    measure(val=loader(seed=1))
    lines = capsys.readouterr().out.strip().splitlines()[:-1]
    assert lines[1].startswith("Your model, trained on 64 examples")
    assert len(lines) <= 34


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
    assert "contraction = exp" in first


def test_a_deep_models_tables_have_the_largest_falls_and_the_last_layer(capsys):
    show_details(by_hand(nats=[*[200] * 21, *[50] * 10]))
    printed = capsys.readouterr().out
    rows = [line.split()[:2] for line in printed.splitlines() if line.startswith("L")]
    assert printed.count("layer (8 of 30)") == 2
    assert (rows[6:8], rows[14:]) == ([["L20", "50.0"], ["L29", "50.0"]], [["L20", "100"], ["L29", "100"]])
    assert len(printed.splitlines()) <= 60


def test_the_cost_in_function_space_takes_the_place_of_that_of_the_weights(capsys):
    show(report := by_hand(), Path())
    first = capsys.readouterr().out
    show_details(report)
    rest = capsys.readouterr().out
    assert [line for line in first.splitlines() if "transport" in line] == [
        "transport cost of the predictions: 0.410 to 0.470; soft error's gap: 0.440"
    ]
    assert all(text in rest for text in ("transport cost of the weights", "soft error, gap 0.440"))
    show(replace(report, bounds={k: b for k, b in report.bounds.items() if k != "transport_predictions"}), Path())
    assert "transport cost of the weights" in capsys.readouterr().out


def test_names_stay_text(capsys):
    report = load_report(FORMAT_1)
    show(replace(report, notes=["[bold]x"]), Path("[b]"))
    show_details(replace(report, layers=[replace(report.layers[0], name="[/red]:smile:\x1b[2J")]))
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("[/red]:smile:\\x1b[2J", "[bold]x", "[b]"))
    assert "\x1b" not in printed
