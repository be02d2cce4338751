from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, transforms

from gencallbacks import load_report
from gencallbacks.data import Features, Images
from tests.support.labels import clusters, flipped, study, suspect_rows
from tests.support.training import around, measure, runs_of

COLUMNS = ["index", "source_index", "label", "suggested_label", "heldout_score"]


def test_the_suspects_are_the_flipped_labels_with_their_true_class_and_the_surest_first():
    X, y = clusters(300, apart=8)
    given = flipped(y, 20)
    study(X, given, runs=16)
    rows = suspect_rows()
    assert list(rows[0]) == COLUMNS
    expected = {(index, given[index], y[index]) for index in np.flatnonzero(given != y)}
    assert {(int(row["index"]), int(row["label"]), int(row["suggested_label"])) for row in rows} == expected
    scores = [float(row["heldout_score"]) for row in rows]
    assert scores == sorted(scores)


def test_the_suggested_label_is_never_the_given_one():
    report = study(*clusters(600, apart=0.3), runs=16)
    suspects = [example for example in report.examples if example.suggested_label is not None]
    assert any(example.heldout_prediction == example.label for example in suspects)
    assert all(example.suggested_label != example.label for example in suspects)
    assert load_report("out").examples == report.examples


def test_a_class_name_stays_text_in_a_spreadsheet():
    X, y = clusters(100, apart=8, classes=2)
    study(X, np.array(["=1+1", "@cmd"])[flipped(y, 6)])
    assert {row[key] for row in suspect_rows() for key in ("label", "suggested_label")} == {"'=1+1", "'@cmd"}


def test_a_report_without_suspects_removes_the_earlier_file():
    study(*clusters(100, apart=12))
    Path("out/suspects.csv").write_text("index\n7\n")
    study(*clusters(100, apart=12), runs=9)
    assert not Path("out/suspects.csv").exists()
    assert "suggested_label" not in load_report("out").to_dict()["examples"][0]


@pytest.fixture
def misfiled():
    """Red and blue images in their folders, and the one blue image among the red."""
    rng = np.random.default_rng(0)
    files = [("red", f"{i}.png", 0) for i in range(30)] + [("blue", f"{i}.png", 2) for i in range(29)]
    for folder, name, channel in [*files, ("red", "Zo\xeb, 2.png", 2)]:
        Path("images", folder).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(40, size=(2, 2, 3)) + 200 * np.eye(3)[channel]
        Image.fromarray(pixels.astype(np.uint8)).save(Path("images", folder, name))
    return str(Path("images/red/Zo\xeb, 2.png").absolute())


def linear():
    return around(lambda: nn.Sequential(nn.Flatten(), nn.Linear(12, 2)), lr=0.1)


@pytest.mark.parametrize("groups", [None, np.arange(40) // 2])
def test_a_misfiled_image_is_named_by_its_path_and_both_indices(misfiled, groups):
    data = Subset(datasets.ImageFolder("images", transforms.ToTensor()), range(59, 19, -1))
    options = {"runs": 8, "twins": 0, "out": "out", "groups": groups, "trainer": {"max_epochs": 5}}
    measure(linear(), DataLoader(data, 8, shuffle=True), **options)
    (row,) = suspect_rows()
    assert list(row) == [*COLUMNS, "path"]
    assert [row[key] for key in (*COLUMNS[:4], "path")] == ["0", "59", "red", "blue", misfiled]


@pytest.mark.parametrize("kind", [Images, Features])
def test_the_shipped_datamodules_keep_the_paths(misfiled, kind):
    data = kind(source="folder", root="images", image_size=2, batch_size=8, seed=1)
    data.setup("fit")
    measure(linear(), data.train_dataloader(), runs=8, twins=0, out="out", trainer={"max_epochs": 5})
    assert [row["path"] for row in suspect_rows()] == [misfiled]


def test_the_stored_lead_is_the_highest_logit_minus_the_second():
    x, y = clusters(64, apart=1)
    data = torch.utils.data.TensorDataset(torch.tensor(x).float(), torch.tensor(y))
    callback = measure(around(lambda: nn.Linear(8, 3, bias=False)), DataLoader(data, 16, shuffle=True))
    run, order = runs_of(callback.out)[0], [example.index for example in callback.report.examples]
    logits = np.sort(x[order] @ run.weights["net"].reshape(3, 8).T, axis=1)
    assert run.final["lead"].ravel() == pytest.approx(logits[:, 2] - logits[:, 1], abs=1e-5)
