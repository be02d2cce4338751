"""Each example works, leaves the user's training as it is, and never trains a copy on a held-out example."""

import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest
import torch
from transformers import DistilBertConfig, DistilBertModel, DistilBertTokenizerFast

from examples import launcher, own_bound, text_audit
from gencallbacks import load_report
from gencallbacks._cli.main import main
from gencallbacks._store.store import Store
from tests.support.pretrained import skip_without_weights
from tests.support.training import ROOT, runs_of, same_weights
from tests.support.watched_example import run_example

pytestmark = pytest.mark.slow


def equal(first, second):
    if isinstance(first, dict):
        return equal(list(first.items()), list(second.items()))
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(equal, first, second))
    if isinstance(first, str):
        return first.replace("plain", "measured") == second
    return torch.equal(first, second) if isinstance(first, torch.Tensor) else first == second


def compare(run, monkeypatch):
    """Run in `plain/` and `measured/`, check the three promises, and give the report and the copies' logs."""
    top = Path.cwd()
    for folder in ("plain", "measured"):
        (top / folder).mkdir()
        monkeypatch.chdir(top / folder)
        run(folder == "measured")
    assert same_weights(torch.load(top / "plain/final.pt"), torch.load("final.pt"))
    (checkpoint,) = Path("checkpoints").iterdir()
    assert equal(torch.load(top / "plain" / checkpoint, weights_only=True), torch.load(checkpoint, weights_only=True))

    (out,) = Path("generalization").iterdir()
    pool, records = Store(out).read_all()
    logs = [json.loads(line) for file in Path().glob("watched-*.jsonl") for line in file.read_text().splitlines()]
    users = next(log for log in logs if log["whose"] == "user")
    keys = np.array(users["everything"])
    assert len(set(keys)) == len(keys)
    assert len(np.unique(pool.columns["pool"])) == pool.columns["pool"].size
    pairs = np.arange(len(pool.columns["pool"]))
    allowed = [set(keys[pool.columns["pool"][pairs, record.coins]]) for record in records]
    # A replay sees what the user's fit saw, and is not measured.
    copies = [log for log in logs if log["whose"] == "copy" and log["seen"] != users["seen"][: len(log["seen"])]]
    # Each copy saw nothing but the training set of a stored run, and each stored run has a copy of its own.
    homes = [[index for index, own in enumerate(allowed) if set(log["seen"]) <= own] for log in copies]
    assert all(homes)
    assert {index for home in homes for index in home} == set(range(5))
    copies = [log for log in copies if len(log["sizes"]) > 1][-5:]
    assert len(copies) == 5
    return load_report(out), copies


def test_a_datamodule_with_early_stopping(monkeypatch):
    report, _ = compare(lambda measured: run_example("datamodule", measured, size=300, epochs=12), monkeypatch)
    assert (report.n, report.loss, report.model_gap.against) == (120, "0-1 error", "validation")
    assert [layer.name for layer in report.layers] == ["net.0", "net.4"]
    assert report.gap.value > 0


def test_a_resnet_with_augmentation(monkeypatch):
    images, labels = torch.rand(140, 3, 8, 8), torch.randint(10, (140,))
    images[:, 0, 4, 4] = 2 + torch.arange(140) / 140
    report, _ = compare(lambda m: run_example("resnet", m, images, labels, epochs=3, depth=1, width=8), monkeypatch)
    assert [layer.name for layer in report.layers] == ["stem.0", "blocks.0", "blocks.1", "blocks.2", "head"]
    assert None not in [layer.information.value for layer in report.layers]
    assert [note for note in report.notes if not note.startswith("Copies take as many steps")] == []


def test_fine_tuning_a_hugging_face_model(monkeypatch, tmp_path):
    words = [f"w{index}" for index in range(40)]
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny/vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]))
    DistilBertModel(DistilBertConfig(vocab_size=45, dim=16, n_layers=3, n_heads=2, hidden_dim=16)).save_pretrained(
        "tiny"
    )
    DistilBertTokenizerFast.from_pretrained("tiny").save_pretrained("tiny")
    rng = np.random.default_rng(0)
    labelled = {" ".join(rng.choice(words, rng.integers(4, 9))): index % 3 for index in range(100)}
    report, _ = compare(
        lambda m: run_example("huggingface", m, labelled, str(tmp_path / "tiny"), epochs=2), monkeypatch
    )
    names = [layer.name.removeprefix("model.") for layer in report.layers]
    assert names == ["distilbert.transformer.layer.1", "distilbert.transformer.layer.2", "pre_classifier", "classifier"]
    assert (report.loss, report.model_gap.status, report.transport.K.status) == ("0-1 error", "ok", "ok")
    witnesses = runs_of(next(Path("generalization").iterdir()))[0].witnesses
    assert witnesses.keys() == {layer.name for layer in report.layers}
    assert all(np.isfinite(values).all() and values[0].all() for values in witnesses.values())


def test_fine_tuning_a_pretrained_network_and_studying_its_head(tiny_images):
    skip_without_weights()
    from examples import finetune

    tiny = {"size": 24, "epochs": 1, "source": "folder", "root": str(tiny_images)}
    whole, head = finetune.fine_tune(**tiny), finetune.study_head(runs=4, **tiny)
    assert (whole.runs, whole.model.n, whole.model.against) == (0, 24, "test")
    assert (head.runs, head.n, head.model.n) == (4, 12, 24)
    assert head.bounds["transport_weights"].value == pytest.approx(2**0.5 * head.transport.upper.value, rel=1e-3)


def test_regression_with_a_hand_written_loss(monkeypatch):
    report, _ = compare(lambda measured: run_example("regression", measured, epochs=25), monkeypatch)
    assert report.loss == "training loss"
    assert report.gap.low > 0
    assert report.bounds["loss_information"].high > report.gap.value


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_ddp_gives_one_report_from_runs_with_the_effective_batch_size(monkeypatch, strategy):
    def run(measured):
        # Without the callback any way of starting the ranks will do, and forks need no imports.
        arguments = ["measured", strategy] if measured else ["plain", "ddp_fork"]
        command = [sys.executable, ROOT / "tests/support/watched_example.py", *arguments]
        path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=180, env={**os.environ, "PYTHONPATH": path}
        )
        assert done.returncode == 0, done.stderr
        assert done.stdout.count("Generalization: ") == done.stdout.count("RUNS 4") == measured

    report, copies = compare(run, monkeypatch)
    assert (report.n, report.model_gap.n) == (50, 101)
    assert len(Store(next(Path("generalization").iterdir())).read_model().heldout_loss) == 301
    assert {tuple(log["sizes"]) for log in copies} == {(32, 18, 32, 18)}


def test_a_bound_and_a_measurement_of_ones_own():
    report = own_bound.main(epochs=3)
    bound = report.bounds["total_variation"]
    assert (bound.status, bound.role, bound.gap) == ("unproven", "own", report.gap.value)
    assert report.gap.value < bound.value < 1
    assert 0 < report.measured["gradient_norm"].low < report.measured["gradient_norm"].high


def test_the_audit_of_a_text_model_shows_the_texts_that_it_memorised():
    report = text_audit.main(runs=4)
    assert [each.label for each in report.classes] == list(text_audit.TOPICS)
    texts = [ticket["text"] for ticket in text_audit.tickets(600, np.random.default_rng(0))]
    exposed = list(csv.DictReader((report.path / "exposed.csv").open()))
    assert [row["text"] for row in exposed] == [texts[int(row["index"])] for row in exposed]
    secrets = sum(text.startswith("account") for text in texts)
    assert sum(row["text"].startswith("account") for row in exposed) >= secrets / 2


def test_the_notebook_of_a_search_runs_quietly_and_stays_small(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(ROOT / "examples/optuna_search.ipynb", as_version=4)
    nbclient.NotebookClient(notebook).execute()
    _, search, comparison, report, table = [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]
    assert not any("gencallbacks" in str(each) or "Generalization" in str(each) for each in search)
    best = float(re.search(r"'lr': ([\d.e-]+)", search[-1]["data"]["text/plain"])[1])
    assert f"<td>lr={best}</td>" in comparison[0]["data"]["text/html"].split("<tr>")[2]
    assert "average precision" in report[0]["data"]["text/html"]
    assert "metric_high" in table[0]["data"]["text/plain"]
    assert len(nbformat.writes(notebook)) < 30_000


def test_the_launcher_example_feeds_the_report_command():
    for i in (3, 0, 1, 2, 2):
        launcher.main(i, epochs=2)
    main(["report", "digits-study"])
    assert (load_report("digits-study").runs, load_report("digits-study").n) == (4, 898)
