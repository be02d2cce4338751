"""A measurement that fails costs only the figures that need it."""

from dataclasses import replace
from pathlib import Path

import pytest

from gencallbacks._measure import measurements
from gencallbacks._scoring import scorers
from tests.support.training import measure

FIGURES = {
    "weights": lambda r: [r.transport.upper, r.transport.R, r.transport.clouds, r.layers[0].direct],
    "gradient_norm": lambda r: [r.transport.K],
    "projection": lambda r: [r.transport.lower, r.layers[0].transport.lower, r.curve[0].transport.lower],
    "dropped_norm": lambda r: [],
    "score": lambda r: [],
    "measured": lambda r: [],
    "witnesses": lambda r: [
        *(r.contraction.eta, r.layers[0].eta, r.curve[0].eta),
        *(r.layers[0].information, r.curve[0].layer_information[0]),
    ],
    "probabilities": lambda r: [r.transport.predictions.lower, r.bounds["transport_predictions"]],
    "spectral": lambda r: [r.predictors["log_spectral_product"]],
}


def break_measurement(in_workers, name, fails=lambda job: True):
    def broken(entry):
        def out_of_luck(model, host, context):
            if fails(model.job):
                raise RuntimeError("out of\nluck")
            return entry.measure(model, host, context)

        return replace(entry, measure=out_of_luck)

    table = [broken(entry) if entry.gives == name else entry for entry in measurements.MEASUREMENTS]
    in_workers(measurements, "MEASUREMENTS", table)
    # Only a large pool's probabilities are a measurement of their own.
    in_workers(scorers, "MOST_PREDICTED", 0)


@pytest.mark.parametrize("name", [entry.gives for entry in measurements.MEASUREMENTS])
def test_a_failing_measurement_is_logged_and_only_its_figures_are_unavailable(name, in_workers):
    break_measurement(in_workers, name)
    report = measure(out="study", repeats=1, checkpoints=[1], measure=lambda module: 1).report
    assert (report.finished, report.gap.status, bool(report.curve)) == (True, "ok", name != "score")
    report = replace(report, curve=report.curve or [report])
    for other in FIGURES if name != "score" else ["weights", "spectral"]:
        for figure in FIGURES[other](report):
            assert ("RuntimeError: out of luck" in figure.note) == (other == name)
            assert figure.status == "unavailable" or other != name
    assert sum("out of luck" in note for note in report.notes) == 1
    assert Path("study/errors.log").read_text().count("in out_of_luck") == 1


@pytest.mark.parametrize("name", ["weights", "gradient_norm", "projection", "witnesses", "probabilities"])
def test_a_measurement_that_fails_in_one_run_gives_no_figure_from_the_others(name, in_workers):
    break_measurement(in_workers, name, lambda job: job.run == 1)
    report = measure(repeats=1, checkpoints=[1]).report
    assert all("out of luck" in figure.note for figure in FIGURES[name](report))
