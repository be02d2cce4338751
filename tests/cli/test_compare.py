"""`gencallbacks compare` on real studies."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import ttest_rel
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.neighbors import KNeighborsClassifier
from torch import nn
from torch.utils.data import DataLoader

from gencallbacks import load_report, measure_learner
from gencallbacks._cli.main import main
from gencallbacks._show.differences import differences, names_of
from gencallbacks._study import own_model
from tests.support.labels import clusters
from tests.support.stores import FORMAT_1
from tests.support.training import Net, around, blobs, loader, measure, seeded

X, Y = (part[:600] for part in load_digits(return_X_y=True))


@pytest.fixture
def compare(capsys):
    """Gives what the command prints, with single spaces, and the ranking that it prints as JSON."""

    def run(*paths):
        capsys.readouterr()
        main(["compare", *map(str, paths)])
        printed = " ".join(capsys.readouterr().out.split())
        main(["compare", *map(str, paths), "--json"])
        ranking = json.loads(capsys.readouterr().out)["ranking"]
        return printed, ranking

    return run


def neighbours(count, **options):
    return measure_learner(KNeighborsClassifier(count), X, Y, **{"runs": 8, **options})


@pytest.mark.slow
def test_the_lowest_error_wins_and_digests_name_nothing(compare):
    near, far = neighbours(1), neighbours(100)
    folders = sorted(Path("generalization").iterdir(), key=lambda path: -load_report(path).heldout_loss.value)
    printed, (first, second) = compare(*folders)
    assert printed.startswith("Best: n_neighbors=1, ahead of n_neighbors=100 by")
    assert f"what differs n_neighbors=1 n_neighbors=100 model.n_neighbors 1 100 folder {folders[1].name}" in printed
    assert [first["path"], second["path"]] == [str(folders[1]), str(folders[0])]
    losses = [near.heldout_loss.value, far.heldout_loss.value]
    assert [first["heldout_loss"], second["heldout_loss"]] == pytest.approx(losses)
    assert (first["behind"]["value"], second["behind"]["value"]) == (0, pytest.approx(losses[1] - losses[0]))
    assert list(second) == ["path", "value", "heldout_loss", "behind"]
    assert (list(second["behind"]), second["behind"]["status"]) == (list(near.to_dict()["heldout_loss"]), "ok")


@pytest.mark.slow
def test_another_random_state_gets_no_winner(compare):
    for state in (0, 1):
        measure_learner(RandomForestClassifier(3, random_state=state), X, Y, runs=4, seed=state, out=f"s{state}")
    printed, (_, second) = compare("s0", "s1")
    assert printed.startswith("Too close to call")
    assert "differ only in their seeds" in printed
    assert second["behind"]["low"] < 0 < second["behind"]["value"]


@pytest.mark.slow
def test_an_unfinished_study_counts_with_the_runs_that_it_has_now(compare):
    reports = [neighbours(1, out="near"), neighbours(100, out="far", runs=4)]
    Path("far/report.json").write_text(json.dumps(replace(reports[1], runs=0, finished=False).to_dict()))
    assert "Note" not in compare("near", "far/report.json")[0]
    Path("far/runs/run-004.safetensors").unlink()
    printed, ranking = compare("near", "far")
    assert printed.startswith("No pick")
    assert "far is not ranked: it has 3 runs, and needs 4." in printed
    assert [place["heldout_loss"] for place in ranking] == [None, None]


def test_reports_without_their_runs_are_put_in_order_with_no_pick(compare):
    report = load_report(FORMAT_1)
    for name, loss in (("high.json", 0.4), ("low\x1b[2J.json", 0.1)):
        changed = replace(report, heldout_loss=replace(report.heldout_loss, value=loss))
        Path(name).write_text(json.dumps(changed.to_dict()))
    printed, ranking = compare("high.json", "low\x1b[2J.json")
    assert printed.startswith("No pick: low\\x1b[2J.json has the lowest held-out error, but without the runs' files")
    assert [(place["heldout_loss"], place["behind"]["status"]) for place in ranking] == [
        (0.1, "ok"),
        (0.4, "unavailable"),
    ]


def test_studies_of_format_1_are_compared_and_left_as_they_are(compare):
    before = (FORMAT_1 / "report.json").read_bytes()
    printed, _ = compare(FORMAT_1, shutil.copytree(FORMAT_1, "copy"))
    assert printed.startswith("Too close to call")
    assert Path("copy/report.json").read_bytes() == before


@pytest.mark.slow
def test_models_alone_are_paired_example_by_example_and_get_no_pick(compare, monkeypatch):
    heldout, modules = blobs(400, seed=1), {"fast": seeded(), "slow": seeded(lr=1e-4), "study": seeded(lr=1e-4)}
    for (name, module), size in zip(modules.items(), (16, 64, 32), strict=True):
        measure(module, loader(128), DataLoader(heldout, size), runs=4 * (name == "study"), twins=0, out=name)
    with torch.no_grad():
        wrong = [(modules[name](heldout.tensors[0]).argmax(1) != heldout.tensors[1]).double() for name in modules]
    expected = ttest_rel(wrong[1], wrong[0]).confidence_interval()
    for other in ("slow", "study"):
        printed, (_, second) = compare(other, "fast")
        assert printed.startswith("No pick: fast has the lowest")
        assert (printed.count("Note"), "One training cannot tell" in printed) == (1, True)
        assert (second["behind"]["low"], second["behind"]["high"]) == pytest.approx(tuple(expected), abs=1e-3)
        assert second["behind"]["status"] == "unproven"

    monkeypatch.setattr(own_model, "SCORED", 390)
    measure(seeded(), loader(128), DataLoader(heldout, 16), runs=0, out="fewer")
    printed, (_, second) = compare("fewer", "fast")
    assert ("same data" in printed, second["behind"]["high"] < 0.02) == (False, True)
    measure(seeded(), loader(128), loader(400, seed=2), runs=0, out="elsewhere")
    assert "Nothing shows that they were scored on the same data" in compare("elsewhere", "slow")[0]


@pytest.mark.slow
def test_the_settings_of_a_network_and_criterion_that_were_passed_in_are_named():
    def report(width, dropout, smoothing):
        module = around(lambda: nn.Sequential(nn.Linear(8, width), nn.Dropout(dropout), nn.Linear(width, 3)))
        module.criterion = nn.CrossEntropyLoss(label_smoothing=smoothing)
        return measure(module, twins=0).report

    assert differences({"a": report(4, 0.0, 0.0), "b": report(32, 0.5, 0.2)}) == {
        "self.net.parameters": ["51", "387"],
        "self.net.Linear.out_features": ["4, 3", "32, 3"],
        "self.net.Dropout.p": ["0.0", "0.5"],
        "self.criterion.label_smoothing": ["0.0", "0.2"],
    }


def variants(*changes):
    report = load_report(FORMAT_1)
    return {
        f"{number:016x}": replace(
            report, settings={**report.settings, **settings}, fingerprint={**report.fingerprint, **parts}
        )
        for number, (settings, parts) in enumerate(changes)
    }


def test_a_digest_shows_as_a_letter_and_only_if_no_setting_explains_it():
    explained = [({"model.lr": lr, "optimizer.lr": lr}, {"module": str(lr), "optimiser": str(lr)}) for lr in (1, 2)]
    assert differences(variants(*explained)) == {"model.lr": ["1", "2"]}
    reports = variants(*explained, (explained[1][0], {"module": "edited", "optimiser": "2"}))
    assert differences(reports) == {"model.lr": ["1", "2", "2"], "module's code": ["A", "B", "C"]}
    assert list(names_of(reports).values()) == ["study 1", "study 2", "study 3"]


def test_settings_that_an_earlier_version_did_not_read_are_no_difference():
    assert differences(variants(({}, {}), ({"self.net": "Sequential", "scheduler": "none"}, {}))) == {}


def test_a_grid_of_studies_is_named_by_its_two_settings():
    grid = [({"model.lr": lr, "data.size": size, "data.steps": 2 * size}, {}) for lr, size in np.ndindex(2, 3)]
    assert list(names_of(variants(*grid)).values())[:2] == ["lr=0, size=0", "lr=0, size=1"]


def test_a_lead_that_comes_from_near_copies_is_no_pick(compare):
    (X, y), rng = clusters(300, apart=1), np.random.default_rng(0)
    rows = np.tile(np.arange(300), 4)
    copied = X[rows] + rng.normal(size=(1200, 8)) / 100
    measure_learner(KNeighborsClassifier(1), copied, y[rows], runs=8, out="leaky")
    measure_learner(KNeighborsClassifier(15), X, y, runs=8, out="plain")
    measure_learner(KNeighborsClassifier(15), copied, y[rows], groups=rows, runs=8, out="grouped")
    for honest in ("plain", "grouped"):
        printed, ranking = compare("leaky", honest)
        assert printed.startswith("No pick")
        assert ranking[1]["behind"]["status"] == "unproven"


@pytest.mark.slow
def test_no_winner_is_picked_between_losses_that_mean_different_things(compare):
    class Squared(Net):
        def training_step(self, batch, batch_idx):
            return nn.functional.mse_loss(self(batch[0])[:, 0], 5.0 * batch[1])

        validation_step = training_step

    class Huber(Net):
        def training_step(self, batch, batch_idx):
            return nn.functional.smooth_l1_loss(self(batch[0])[:, 0], 5.0 * batch[1])

        validation_step = training_step

    for name, module in {"fast": seeded(Squared, 0.1), "slow": seeded(Squared, 0), "huber": seeded(Huber, 0)}.items():
        measure(module, loader(256), out=name, twins=0)
    assert compare("fast", "slow")[0].startswith("Best")
    assert compare("slow", "huber")[0].startswith("No pick")


def test_other_features_under_another_seed_are_a_setting(compare):
    neighbours(1, out="all")
    measure_learner(KNeighborsClassifier(1), X[:, :12], Y, runs=8, seed=1, out="some")
    printed, _ = compare("all", "some")
    assert printed.startswith("Best: all")
    assert "data A B" in printed
