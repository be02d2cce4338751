"""What a user adds from their own script: `measure`, `bounds` and `describe`, and the arrays and tables they read."""

import csv
import shutil
import signal
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_iris
from sklearn.tree import DecisionTreeClassifier
from torch import nn
from torch.utils.data import DataLoader, Subset

from gencallbacks import GeneralizationCallback, SetupError, load_report, load_runs, measure_learner
from gencallbacks._cli.main import main
from gencallbacks._examples.class_names import class_names
from gencallbacks._show.sharing import shared_report
from gencallbacks._store.store import Store
from tests.support.reporting import is_copy
from tests.support.stores import RELEASED
from tests.support.training import Net, around, blobs, fit, loader, measure, seeded

TABLES = (
    "figures",
    "bounds",
    "layers",
    "model_layers",
    "examples",
    "suspects",
    "exposed",
    "classes",
    "curve",
    "checks",
)


def trees(**options):
    return measure_learner(
        DecisionTreeClassifier(), *load_iris(return_X_y=True), **{"runs": 4, "verbose": False, **options}
    )


def spoiling(module, dataset):
    """It reads the weights, and then ruins them."""
    found = {
        "first": module.net[0].weight.flatten()[:3].clone(),
        "indices": sorted(dataset.indices),
        "size": len(dataset),
    }
    module.train().requires_grad_(False).net[0].weight.zero_()
    return found


def observed_gap(runs):
    return runs.losses[~runs.member].mean() - runs.losses[runs.member].mean() + 0.1


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A study on the end of a larger set, with every extension."""
    model = seeded()
    model.net.config = SimpleNamespace(id2label={"0": "ant", "1": "bee", "2": "cat"})
    data = DataLoader(Subset(blobs(500), range(300, 500)), 16, shuffle=True)
    options = {
        "measure": spoiling,
        "bounds": observed_gap,
        "describe": lambda example, index: f"={index}: {int(example[1])}",
    }
    return measure(
        model, data, loader(200, 1), engine="stacked", checkpoints=[1], out=tmp_path_factory.mktemp("all"), **options
    ).report


def test_the_arrays_are_those_of_the_report(study):
    runs, examples = load_runs(study.path), study.to_frame("examples")
    assert (runs.member.dtype, runs.member.shape, runs.losses.shape) == (bool, (4, 200), (4, 200))
    assert (runs.member.sum(axis=1) == runs.n).all()
    assert np.array_equal(runs.member.sum(axis=0), examples["runs_with"])
    assert np.array_equal(runs.source_index, runs.index + 300)
    assert np.array_equal(runs.targets, blobs(500).tensors[1][runs.source_index])
    assert np.array_equal(runs.losses, runs.predictions.argmax(axis=2) != runs.targets)
    assert {name: each.shape for name, each in runs.weights.items()} == {"net.0": (4, 144), "net.2": (4, 51)}


def test_a_measurement_gets_each_trained_copy_with_its_own_data_and_cannot_spoil_it(study):
    runs = load_runs(study.path)
    assert np.array_equal(runs.measured["first"], runs.weights["net.0"][:, :3])
    assert runs.measured["indices"].tolist() == [sorted(runs.index[member]) for member in runs.member]
    assert {name: each.value for name, each in study.measured.items()} == {"size": 100}
    data = DataLoader(Subset(blobs(500), range(300, 500)), 16, shuffle=True)
    plain = measure(None, data, loader(200, 1), engine="stacked", checkpoints=[1]).report
    assert (plain.gap, plain.information, plain.curve) == (study.gap, study.information, study.curve)


def test_a_measurement_can_flatten_kernels_whatever_layout_the_copies_train_in():
    def network():
        return nn.Sequential(nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 4, 2, padding=1), nn.Flatten(), nn.Linear(36, 3))

    def norm(module):
        return nn.utils.parameters_to_vector(module.parameters()).norm()

    report = measure(around(network), engine="loop", measure=norm).report
    assert report.measured["norm"].value == pytest.approx(report.predictors["weight_norm"].value, rel=1e-4)


def test_a_bound_of_ones_own_is_shown_and_outlasts_its_function(study, capsys):
    bound = study.bounds["observed_gap"]
    assert (bound.value, bound.gap, bound.status) == (observed_gap(load_runs(study.path)), study.gap.value, "unproven")
    main(["report", str(shutil.copytree(study.path, "copy"))])
    assert load_report("copy").bounds["observed_gap"] == bound
    assert f"observed_gap = {bound.value:.1%}; size = 100" in capsys.readouterr().out
    assert "observed_gap" in Path("copy/report.html").read_text(encoding="utf-8")


def test_each_bound_gets_its_status_and_a_failing_one_costs_only_itself():
    def draws(runs):
        runs.losses[:] = np.random.rand()
        return 0.3, 0.2, 0.4

    np.random.seed(1)
    given = {
        "ends": draws,
        "low": lambda runs: -1,
        "high": lambda runs: 2,
        "fails": lambda runs: 1 / 0,
        "nan": lambda runs: np.nan,
    }
    report = trees(bounds=given)
    assert np.random.rand() == np.random.RandomState(1).rand()
    assert [report.bounds[name].status for name in given] == ["unproven", "violated", "vacuous", *["unavailable"] * 2]
    assert (report.bounds["ends"].low, report.train_loss.value) == (0.2, 0)
    assert "ZeroDivisionError" in (report.path / "errors.log").read_text()
    assert not given.keys() & trees().bounds.keys()


def test_a_bound_is_not_reported_for_runs_that_it_has_not_seen():
    report = trees(runs=5, bounds=observed_gap)
    for name in ("runs/run-005.safetensors", "report.json"):
        (report.path / name).unlink()
    main(["report", str(report.path)])
    assert "has seen 5 runs" in load_report(report.path).bounds["observed_gap"].reason


def test_another_measurement_is_another_study():
    depth, leaves = (
        trees(measure=lambda tree: tree.get_depth()),
        trees(measure=lambda tree, data: {"rows": len(data[1])}),
    )
    assert depth.path != leaves.path
    assert (list(depth.measured), leaves.measured["rows"].value) == (["measure"], 75)


def test_a_setting_that_a_measurement_reads_is_part_of_the_study():
    config = {"factor": 1}
    first = trees(measure=lambda tree: config["factor"])
    config["factor"] = 2
    assert [each.measured["measure"].value for each in (first, trees(measure=lambda tree: config["factor"]))] == [1, 2]


def test_a_learners_measurement_may_fail_later_or_differ_in_length():
    calls = iter([1, 2, 0, 3])
    assert "your `measure` could not be measured" in str(trees(measure=lambda tree: 1 / next(calls)).notes).lower()
    sizes = iter(range(1, 5))
    found = load_runs(trees(measure=lambda tree: {"ones": np.ones(next(sizes))}).path).measured["ones"]
    assert list(map(len, found)) == [1, 2, 3, 4]
    with pytest.raises(SetupError, match="`measure` cannot be used: ZeroDivisionError"):
        trees(measure=lambda tree: 1 / 0)


@pytest.mark.parametrize(
    ("classes", "relabel", "expected"),
    [("abc", torch.tensor, "abc"), ("abcd", None, ""), ("abc", lambda label: 2 - label, "")],
)
def test_a_datasets_names_of_classes_are_not_used_for_other_labels(classes, relabel, expected):
    data = blobs()
    data.classes, data.target_transform = list(classes), relabel
    assert class_names(Net(), SimpleNamespace(dataset=data, indices=np.arange(4)), 3) == list(expected)


def test_without_describe_the_texts_leave_the_study():
    for describe, count in ((lambda example: "her diagnosis", True), (None, False)):
        files = [each for each in measure(describe=describe, out="study").out.rglob("*") if each.is_file()]
        assert any(b"her diagnosis" in each.read_bytes() for each in files) == count


def test_texts_and_names_of_classes_stand_for_the_examples_and_stay_at_home(study):
    names, labels = ["ant", "bee", "cat"], blobs(500).tensors[1][300:].tolist()
    suspects = list(csv.DictReader((study.path / "suspects.csv").open()))
    assert len(suspects) > 24
    for row in suspects:
        label = labels[int(row["index"])]
        assert (row["text"], row["label"]) == (f"'={row['index']}: {label}", names[label])
    assert all(each.text == f"={each.index}: {labels[each.index]}" for each in study.model.privacy.exposed)
    first = suspects[0]
    assert f'<td>{first["index"]}</td><td><div class="text">{first["text"][1:]}<' in (
        study.path / "report.html"
    ).read_text(encoding="utf-8")
    shared = str(shared_report(study, share_examples=False).to_dict())
    assert not any(secret in shared for secret in (first["text"][1:], "bee", str(study.path)))


@pytest.mark.parametrize(
    "picture", [lambda example: Image.new("RGB", (200, 100), "red"), lambda example: example[0].reshape(2, 4)]
)
def test_a_description_may_be_a_picture(picture):
    callback = measure(describe=picture)
    shapes = {each.shape for each in Store(callback.out).read_pictures().images.values()}
    assert shapes in ({(48, 96, 3)}, {(2, 4, 1)})
    assert "<img" in (callback.out / "report.html").read_text(encoding="utf-8").partition("<script")[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"describe": lambda example: example["text"]}, "`describe` cannot be used: TypeError"),
        ({"describe": lambda example: 3}, "must return a text"),
        ({"measure": lambda module: module.nothing}, "`measure` cannot be used: AttributeError"),
        ({"measure": lambda module: "large"}, "must return a number"),
        ({"measure": lambda module: {"a/b": 1}}, "may have 120 letters"),
        ({"measure": len, "runs": 0}, "`runs=0` makes none"),
        ({"bounds": {"contraction": len}}, "already"),
        ({"bounds": 0.5}, "takes a function"),
        ({"verbose": "no"}, "True or False"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(options, message):
    class Untrained(Net):
        def on_train_epoch_end(self):
            assert is_copy(self.trainer)

    with pytest.raises(SetupError, match=message):
        fit(seeded(Untrained), [GeneralizationCallback(**options)])


@pytest.mark.parametrize("runs", [0, 4])
def test_without_verbose_nothing_is_printed(capfd, runs):
    report = measure(val=loader(seed=1), runs=runs, verbose=False).report
    trees()
    assert (report.runs, *capfd.readouterr()) == (runs, "", "")


@pytest.mark.parametrize("table", [*TABLES, "learning_curve"])
def test_every_table_has_plain_cells_also_for_a_released_study(study, table):
    for report in (study, load_report(RELEASED["8f25220/callback"])):
        frame = report.to_frame(table)
        assert all(
            type(cell) in (int, float, str, bool, type(None))
            for row in frame.to_dict("records")
            for cell in row.values()
        )
    assert len(study.to_frame(table)) or table == "exposed"


def test_the_tables_hold_the_reports_figures(study):
    layers, bounds = study.to_frame("layers"), study.to_frame("bounds").set_index("name")
    assert list(layers["name"]) == ["net.0", "net.2"]
    assert list(layers["information_high"]) == [layer.information.high for layer in study.layers]
    assert list(layers["transport_upper"]) == [layer.transport.upper.value for layer in study.layers]
    assert bounds.loc["contraction", "high"] == study.bounds["contraction"].high
    assert "eta" not in load_report(RELEASED["8f25220/callback"]).to_frame("layers")
    with pytest.raises(SetupError, match="It has figures, bounds"):
        study.to_frame("layer")


@pytest.mark.parametrize("name", ["format-1", "8f25220/callback", "8f25220/measure-learner"])
def test_the_runs_of_a_released_study_load(name):
    runs, report = load_runs(RELEASED[name]), load_report(RELEASED[name])
    assert runs.member.shape == runs.losses.shape == (report.runs, 2 * report.n)
    assert list(runs.weights) == [layer.name for layer in report.layers]


@pytest.mark.slow
def test_a_study_that_is_cut_short_reports_its_runs_with_their_pictures(monkeypatch, capsys):
    write = Store.write

    def write_and_stop(store, record):
        write(store, record)
        if len(list(store.path.glob("runs/run-*"))) == 5:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Store, "write", write_and_stop)
    images = torch.utils.data.TensorDataset(torch.rand(64, 1, 8, 8), torch.randint(3, (64,)))
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        model = around(lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 3)))
        report = measure(model, DataLoader(images, 16, shuffle=True), runs=16, strict=False, engine="lightning").report
    assert (report.runs, report.finished, report.gap.status) == (5, False, "ok")
    assert any(each.picture for each in report.examples)
    assert "Generalization: 5 of 16 runs" in capsys.readouterr().out
    assert any("gencallbacks report" in str(each.message) for each in told)
