"""A measurement that fails costs only the figures that need it."""

from dataclasses import replace
from pathlib import Path

import pytest
from torch import nn
from torch.utils.data import DataLoader

from gencallbacks import SetupError, Study
from gencallbacks._record import measurements
from tests.support.training import Net, blobs, fit, measure, seeded

FIGURES = {
    "weights": lambda r: [r.transport.upper, r.transport.R, r.transport.clouds, r.layers[0].direct],
    "gradient_norm": lambda r: [r.transport.K, r.transport.lower, r.curve[0].transport.lower],
    "score": lambda r: [],
    "chain": lambda r: [r.contraction.eta, r.layers[0].eta, r.curve[0].eta],
    "probes": lambda r: [r.layers[0].information, r.curve[0].layer_information[0]],
    "stitched": lambda r: [r.layers[0].cumulative_information],
    "spectral": lambda r: [r.predictors["log_spectral_product"]],
}


def break_measurement(monkeypatch, name, fails=lambda job: True):
    def broken(entry):
        def out_of_luck(models, host, context):
            if fails(models[0].job):
                raise RuntimeError("out of\nluck")
            return entry.measure(models, host, context)

        return replace(entry, measure=out_of_luck)

    table = [broken(entry) if entry.gives == name else entry for entry in measurements.MEASUREMENTS]
    monkeypatch.setattr(measurements, "MEASUREMENTS", table)


@pytest.mark.parametrize("name", [entry.gives for entry in measurements.MEASUREMENTS])
def test_a_failing_measurement_is_logged_and_only_its_figures_are_unavailable(name, monkeypatch):
    break_measurement(monkeypatch, name)
    report = measure(out="study", repeats=1, checkpoints=[1]).report
    assert (report.finished, report.gap.status, bool(report.curve)) == (True, "ok", name != "score")
    report = replace(report, curve=report.curve or [report])
    for other in FIGURES if name != "score" else ["weights", "spectral"]:
        for figure in FIGURES[other](report):
            assert ("RuntimeError: out of luck" in figure.note) == (other == name)
            assert figure.status == "unavailable" or other != name
    assert sum("out of luck" in note for note in report.notes) == 1
    assert Path("study/errors.log").read_text().count("in out_of_luck") == 1


@pytest.mark.parametrize("name", ["weights", "gradient_norm", "probes"])
def test_a_measurement_that_fails_in_one_run_gives_no_figure_from_the_others(name, monkeypatch):
    break_measurement(monkeypatch, name, lambda job: job.run == 1)
    report = measure(repeats=1, checkpoints=[1]).report
    assert all("out of luck" in figure.note for figure in FIGURES[name](report))


def test_another_model_is_refused_and_the_runs_that_wait_are_kept():
    study = Study("study", blobs(), 4, checkpoints=0)
    for number in (0, 1):
        if number:
            Path("study/runs/reference.safetensors").rename("aside")
        fit(seeded(), [study.recorder(number)], DataLoader(study.subset(number), 16))
    Path("aside").rename("study/runs/reference.safetensors")
    with pytest.raises(SetupError, match=r"the weight net\.0\.weight"):
        study.finish(Net(net=nn.Linear(8, 3)))
    assert Path("study/waiting/run-001.safetensors").exists()
