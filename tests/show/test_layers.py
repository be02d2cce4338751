"""What the displays say about the information after each layer, eta and the formula."""

from dataclasses import replace

import pytest

from gencallbacks import Quantity
from gencallbacks._analyse.sweep import correlations, points, row_of
from gencallbacks._report.parts import Check
from gencallbacks._report.quantity import Bound
from gencallbacks._show import theory
from gencallbacks._show.page import page
from gencallbacks._show.panels import panels
from gencallbacks._show.verdict import notes
from tests.support.reports import by_hand


def charts(report):
    return {panel.key: panel for panel in panels(report)}


def without_runs(report):
    return replace(report, n=0, runs=0, gap=Quantity(), information=Quantity(), layers=[], curve=[])


@pytest.mark.parametrize(("prefix", "nats"), [("", [40, 22, 20, 20]), ("model_", [80, 44, 40, 40])])
def test_the_main_chart_runs_from_all_weights_to_the_outputs(prefix, nats):
    found = charts(by_hand())
    chart = found[f"{prefix}information_by_layer"]
    assert list(chart.rows) == ["all weights", "after L0", "after L1", "after L2: outputs"]
    assert [point.quantity.value for point in chart.points] == nats
    assert list(found).index(chart.key) < min(map(list(found).index, ("eta_by_layer", "bounds")))
    assert found[f"{prefix}eta_by_layer"].points[0].quantity.value == 0.55


def test_a_learner_without_layers_has_no_curve_and_its_information_is_that_of_its_outputs():
    report = replace(by_hand(), layers=[], model=None)
    assert not {"information_by_layer", "eta_by_layer"} & charts(report).keys()
    assert list(charts(report)["information_by_epoch"].series) == ["in the outputs", "in the loss"]
    assert theory.on_information(report).startswith("The runs' outputs hold an estimated 40.0 nats")


@pytest.mark.parametrize(
    ("nats", "said"),
    [
        ((100, 80, 20, 10), "the outputs show 10.0. It falls most at L1, which need not be the layer whose weights"),
        ((100, 99, 95, 93), "the outputs show 93.0. No single layer clearly lowers it."),
        ((100, 100, 1, 1), "none is detectable in the outputs. It falls most at L1"),
    ],
)
def test_the_sentence_on_information_names_the_largest_clear_fall(nats, said):
    assert said in theory.on_information(by_hand(nats))


def test_the_verdict_sets_the_bound_beside_the_gap_and_says_that_holding_is_no_evidence():
    report = by_hand()
    assert theory.on_the_bound(report) == (
        "The observed gap in the runs' error is 46.6% (39.4% to 53.8%), and the contraction bound 64.5% (59.5% to "
        "69.5%). It cannot fall below the gap, so that it holds is no evidence for the theory."
    )
    assert theory.on_the_bound(without_runs(report)).startswith("The observed gap in your model's error")
    assert "64.5%" not in theory.on_the_bound(replace(report, checks=[Check("outside", False, "")]))


def test_if_only_the_outputs_are_noise_only_upper_limits_of_eta_and_the_formula_are_quoted():
    report = by_hand((100, 1))
    assert theory.formula(report) == ""
    assert "bound at most 19.4%. Only that limit is known" in theory.on_the_bound(report)
    assert theory.ingredients(report) == "I(S_n;W) in nats: 100 (98.0 to 102); eta: at most 0.110"
    (point,) = charts(report)["eta_by_layer"].points
    assert point.quantity.shown_value == pytest.approx(0.11)


def test_information_that_is_noise_has_no_eta_and_needs_no_note():
    report = by_hand((1, 0.5))
    assert theory.ingredients(report).startswith("I(S_n;W) in nats: not detectable; eta: not measurable")
    assert (notes(report), "eta_by_layer" in charts(report)) == ([], False)


def test_a_model_whose_loss_has_no_range_shows_its_information_and_eta_without_a_formula():
    report = without_runs(by_hand())
    bounds = dict.fromkeys(report.model.bounds, Bound(reason="it needs a range."))
    report = replace(report, model=replace(report.model, bounds=bounds))
    assert (theory.formula(report), notes(report)) == ("", ["Your own model has no bounds: it needs a range."])
    assert all(f"<b>{value}</b>" in page(report) for value in ("80.0", "0.794"))


def test_the_chart_of_the_cost_in_function_space_marks_the_gap_of_the_soft_error():
    chart = charts(by_hand())["transport_predictions"]
    assert ([point.quantity.value for point in chart.points], chart.mark) == ([0.44, 0.41, 0.47], 0.44)


def test_a_sweeps_tables_have_the_curve_and_say_what_restates_the_gap():
    row = row_of({}, 0, "", by_hand())
    columns = ["information_layer_1", "eta_layer_1", "information_in_outputs", "own_privacy_weights"]
    assert [row[name] for name in (*columns, "transport_predictions_lower")] == [22, 0.55, 20, 0.31, 0.41]
    restates = {each["figure"]: each["restates_gap"] for each in correlations(points([row], []))}
    assert not [name for name, answer in restates.items() if answer is None or "_layer_" in name]
    assert (restates["eta"], restates["own_eta"]) == ("partly", "partly")
