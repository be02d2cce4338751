"""`gencallbacks.compare` in Python, and `gencallbacks figure`."""

import csv
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.tree import DecisionTreeClassifier
from torch.utils.data import DataLoader, WeightedRandomSampler

from gencallbacks import SetupError, compare, load_report, measure_learner
from gencallbacks._cli.main import main
from gencallbacks.models import MLP
from tests.support.training import blobs, measure, seeded


def tree(depth, **options):
    return measure_learner(
        DecisionTreeClassifier(max_depth=depth), *load_digits(return_X_y=True), runs=4, verbose=False, **options
    )


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trees")
    return [tree(depth, out=folder / name) for depth, name in ((2, "stump"), (9, "<b>deep"), (4, "middle"))]


@pytest.fixture(scope="module")
def depths(tmp_path_factory):
    """Networks of 2 and 3 layers, each on two sizes of data."""
    import pytorch_lightning

    folder, found = tmp_path_factory.mktemp("depths"), {}
    for widths, size in (([8], 100), ([8, 8], 100), ([8], 200), ([8, 8], 200)):
        options = {"out": folder / f"{len(widths)}-{size}", "twins": 0, "bounds": {"gap": lambda runs: 0.5}}
        data, model = DataLoader(blobs(size), 20, shuffle=True), seeded(MLP, 8, widths, 3, 0.02)
        found[len(widths) + 1, size // 2] = measure(
            model, data, trainer={"namespace": pytorch_lightning}, **options
        ).report
    return found


def drawn(folder="figure"):
    return list(csv.DictReader(Path(folder, "figures.csv").open()))


def test_reports_folders_and_names_give_one_ranking_and_nothing_is_printed_or_written(trees, capsys):
    paths = [report.path for report in trees]
    results = [compare(trees), compare(*paths), compare([str(paths[0]), paths[1] / "report.json", trees[2]])]
    for result in results:
        assert [entry.path for entry in result.ranking] == [paths[1], paths[2], paths[0]]
        assert [entry.value for entry in result.ranking] == pytest.approx(
            [trees[i].heldout_loss.value for i in (1, 2, 0)]
        )
        assert (result.winner.name, result.differences) == ("<b>deep", {"model.max_depth": ["9", "4", "2"]})
    assert compare({"a": trees[0], "b": paths[1]}).verdict.startswith("Best: b, ahead of a by")
    assert (capsys.readouterr().out, list(Path().iterdir())) == ("", [])


def test_it_reads_well_as_text_in_a_notebook_and_as_a_table(trees):
    result = compare(trees)
    assert repr(result).startswith("Best: <b>deep, ahead of middle")
    assert "\x1b" not in repr(result)
    assert "&lt;b&gt;deep" in result._repr_html_()
    assert len(result._repr_html_()) < 2000
    frame = result.to_frame()
    assert (list(frame["model.max_depth"]), list(frame["behind_status"])) == (["9", "4", "2"], ["ok"] * 3)


def test_it_needs_no_torch(trees):
    folders = [str(each.path) for each in trees]
    script = f"import sys, gencallbacks; gencallbacks.compare({folders}); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_report_whose_folder_holds_another_study_now_is_refused(trees):
    first = load_report(shutil.copytree(trees[0].path, "out"))
    shutil.rmtree("out")
    shutil.copytree(trees[1].path, "out")
    with pytest.raises(SetupError, match="now holds another study"):
        compare(first, trees[2])


def test_one_study_or_a_metric_that_they_lack_is_refused(trees):
    with pytest.raises(SetupError, match="two different studies"):
        compare([trees[0].path, trees[0].path])
    with pytest.raises(SetupError, match="mae cannot be computed"):
        compare(trees, metric="mae")


@pytest.mark.slow
def test_studies_in_default_folders_are_called_by_their_sampler():
    samplers = [{"shuffle": True}, {"sampler": WeightedRandomSampler(torch.ones(64), 64)}]
    result = compare([measure(None, DataLoader(blobs(), 16, **each)).report for each in samplers])
    assert {entry.name for entry in result.ranking} == {"sampler=RandomSampler", "sampler=WeightedRandomSampler"}


@pytest.mark.slow
def test_the_figure_is_against_h_with_a_slice_for_each_size_and_its_table_has_all_that_is_drawn(depths):
    main(["figure", *(str(report.path) for report in depths.values())])
    rows = drawn()
    assert {row["figure"] for row in rows} == {file.stem for file in Path("figure").glob("*.pdf")}
    assert len({row["figure"] for row in rows}) == 6
    own = [row for row in rows if row["settings"] == "examples=200" and row["figure"].endswith("bounds")]
    assert {row["x_title"] for row in own} == {"number of layers, H"}
    assert {row["series"] for row in own} == {"observed gap", "contraction bound", "contraction, eta = 1", "gap"}
    for row in (row for row in own if row["series"] == "observed gap"):
        gap = depths[int(float(row["x"])), 100].gap
        assert [float(row[end]) for end in ("value", "low", "high")] == pytest.approx(
            [gap.value, gap.low, gap.high], rel=1e-4
        )
    by_layer = [row for row in rows if row["settings"] == "examples=200" and row["series"] == "H = 3"]
    expected = [depths[3, 100].information, *(layer.information for layer in depths[3, 100].layers)]
    assert [float(row["high"]) for row in by_layer] == pytest.approx([each.high for each in expected], rel=1e-4)


def test_a_setting_that_is_not_set_comes_last_and_one_that_changes_along_is_named(capsys):
    X, y = load_digits(return_X_y=True)
    trees = [DecisionTreeClassifier(max_depth=depth, min_samples_leaf=depth or 1) for depth in (16, 2, None, 4)]
    main(["figure", *(str(measure_learner(tree, X, y, runs=4).path) for tree in trees)])
    assert [row["x"] for row in drawn() if row["series"] == "observed gap"] == ["2", "4", "16", "not set"]
    assert "do not name them: model.min_samples_leaf" in capsys.readouterr().err


@pytest.mark.slow
def test_the_axis_and_the_bounds_can_be_chosen(depths, capsys):
    folders = [str(depths[2, n].path) for n in (50, 100)]
    main(["figure", *folders, "--x=n", "--bounds=f_cmi, loss_information", "--out=mine"])
    rows = [row for row in drawn("mine") if row["figure"] == "n-bounds"]
    assert {(row["series"], float(row["x"])) for row in rows} == {
        (name, n) for name in ("observed gap", "f-CMI bound", "loss-difference bound") for n in (50, 100)
    }
    for flag, message in (
        ("--x=H", "No two studies differ in H alone"),
        ("--x=lr", "must be H, n or"),
        ("--bounds=x", "They have contraction"),
    ):
        with pytest.raises(SystemExit, match="2"):
            main(["figure", *folders, flag])
        assert message in capsys.readouterr().err
