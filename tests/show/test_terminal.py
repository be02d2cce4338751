from dataclasses import replace
from pathlib import Path

from gencallbacks import load_report
from gencallbacks._analyse.analysis import analyse
from gencallbacks._show.terminal import show
from gencallbacks._show.text import number
from gencallbacks._show.verdict import verdict
from tests.support.stores import FORMAT_1, simulated
from tests.support.training import loader, measure


def test_the_report_fits_one_screen_and_shows_the_formula_filled_in(study, capsys):
    report = load_report(study)
    report = replace(report, model=None, model_gap=load_report(FORMAT_1).model_gap)
    show(report, study)
    printed = capsys.readouterr()
    lines = printed.out.strip().splitlines()[:-1]
    assert len(lines) <= 30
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
    assert all(text in printed.err for text in ("6 trainings on 20 examples each: about", " MB in ", "left"))
    assert "observed gap" in printed.out


def test_the_users_own_model_adds_few_lines_to_a_study(capsys):
    measure(val=loader(seed=1))
    lines = capsys.readouterr().out.strip().splitlines()[:-1]
    assert any(line.startswith("  certificate") for line in lines)
    assert len(lines) <= 36


def test_a_deep_model_fits_too(capsys):
    report = load_report(FORMAT_1)
    show(replace(report, layers=report.layers * 15), Path())
    printed = capsys.readouterr().out
    assert "top 8 of 30 layers" in printed
    assert len(printed.splitlines()) <= 40


def test_names_stay_text(capsys):
    report = load_report(FORMAT_1)
    show(
        replace(report, layers=[replace(report.layers[0], name="[/red]:smile:\x1b[2J")], notes=["[bold]x"]), Path("[b]")
    )
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("[/red]:smile:\\x1b[2J", "[bold]x", "[b]"))
    assert "\x1b" not in printed


def test_a_learner_that_gets_most_of_its_own_examples_wrong_is_not_said_to_overfit(tmp_path):
    report = analyse(simulated(tmp_path, lambda trained, rng: rng.random(trained.shape) < 0.85 - 0.1 * trained))
    assert verdict(report)[0].endswith("it underfits, with a gap besides.")
