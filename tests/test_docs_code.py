"""Runs the Python code in the manual. The tutorial has a test of its own."""

import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import MethodType, SimpleNamespace

import lightning.pytorch as L
import pandas as pd
import pytest
import sklearn.metrics
import torch
import torchmetrics
from safetensors.numpy import load_file
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import Ridge
from torch import nn
from torch.utils.data import DataLoader

import gencallbacks
from experiments.learners import QUIET
from gencallbacks import WeightTracker, load_report
from gencallbacks._cli.main import main
from tests.support.training import ROOT, Net, around, blobs, fit, measure, same_weights, seeded, small

pytestmark = pytest.mark.slow
TRAIN, VAL = (DataLoader(blobs(64, seed, classes=2), 16) for seed in (0, 1))


def blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def binary(dropout=0.0):
    return around(lambda: nn.Sequential(nn.Dropout(dropout), nn.Linear(8, 2)))


def run(code, **given):
    """Run code with the names that the manual takes for granted. A callback that it only makes is then used."""
    made = []

    def callback(**options):
        made.append(small(twins=0, **options))
        return made[-1]

    def train(callback):
        fit(binary(), [callback], given.get("train_loader", TRAIN), VAL)

    trainer = partial(L.Trainer, **QUIET, max_epochs=1)
    names = {"GeneralizationCallback": callback, "Trainer": trainer, "train": train, "train_loader": TRAIN}
    names |= {"val_loader": VAL, "model": binary(), "gencallbacks": gencallbacks, "torch": torch, **given}
    exec(code.replace("\n...\n", "\ntrain(callback)\n"), names)
    for each in made:
        if each.report is None:
            train(each)
    return SimpleNamespace(**names, reports=[each.report for each in made])


def test_every_page_with_code_is_run_here():
    pages = {path.relative_to(ROOT).as_posix() for path in (ROOT / "docs").rglob("*.md") if blocks(path)}
    assert {Path(page).stem for page in pages if f'"{page}"' not in Path(__file__).read_text()} == {"tutorial"}


def test_the_readme():
    (code,) = blocks("README.md")
    run(code)
    (out,) = Path("generalization").iterdir()
    assert (load_report(out).runs, load_report(out).gap.status) == (8, "ok")


def test_choosing_a_setting(capsys):
    (code,) = blocks("docs/choosing.md")
    run(
        code,
        pl=SimpleNamespace(seed_everything=L.seed_everything, Trainer=partial(L.Trainer, **QUIET)),
        MyModule=binary,
    )
    capsys.readouterr()
    main(["compare", "dropout-0.0", "dropout-0.5"])
    assert "Dropout.p" in capsys.readouterr().out


def test_the_formula_gives_the_reports_bound():
    measure(out="out")
    (code,) = blocks("docs/bound.md")
    *setup, formula = code.splitlines()
    ran = run("\n".join([*setup, f"value = {formula}"]))
    assert ran.value == pytest.approx(ran.bound.value)


def test_the_suspects_and_the_exposed_examples(capsys):
    measure(train=DataLoader(blobs(300), 50), val=DataLoader(blobs(300, seed=1), 50), out="out", twins=0)
    for page, column in (("docs/labels.md", "suggested_label"), ("docs/privacy.md", "false_positive_rate")):
        capsys.readouterr()
        (code,) = blocks(page)
        run(code)
        assert column in capsys.readouterr().out


def test_the_other_callbacks_and_functions():
    of_tracker, of_study, of_model, of_learner = blocks("docs/reference/callbacks.md")
    tracker = WeightTracker()
    fit(binary(), [tracker], TRAIN).save_checkpoint("best.ckpt")
    run(of_tracker, tracker=tracker)
    names = {"seed_everything": L.seed_everything, "Study": gencallbacks.Study, "DataLoader": DataLoader}
    assert run(of_study, dataset=TRAIN.dataset, i=0, **names).study.done(0)
    loading = SimpleNamespace(load_from_checkpoint=partial(Net.load_from_checkpoint, net=binary().net))
    assert 0 < run(of_model, Model=loading, test_loader=VAL).report.model.certificate.value <= 1
    X, y = (part.numpy() for part in TRAIN.dataset.tensors)
    names = {"fit": lambda X, y: Ridge().fit(X, y), "loss": lambda model, X, y: (model.predict(X) - y) ** 2}
    assert run(of_learner, X=X, y=y, RandomForestClassifier=partial(RandomForestClassifier, 3), **names).report.n == 32


def test_the_python_interface():
    comparing, measuring, bounding, describing = blocks("docs/reference/python.md")
    (first,), (second,) = run(measuring).reports, run(bounding).reports
    assert set(first.measured) == {"net.1.weight", "net.1.bias"}
    assert second.bounds["total_variation"].value >= 0
    shutil.copytree(second.path, "folder/of/c")
    assert len(run(comparing, report_a=first, report_b=second).result.ranking) == 3

    class Tokens(list):
        """An example that a step reads by position, and `describe` by name."""

        def __getitem__(self, key):
            return super().__getitem__(0 if key == "input_ids" else key)

    texts = DataLoader([Tokens(example) for example in TRAIN.dataset], 16)
    tokenizer, table = SimpleNamespace(decode=lambda ids: "decoded"), pd.DataFrame({"title": ["a title"] * 64})
    for line, text in zip(describing.splitlines(), ("decoded", "a title"), strict=True):
        (report,) = run(line, train_loader=texts, tokenizer=tokenizer, table=table).reports
        assert text in report.examples.columns["text"]


def test_metrics():
    named, own = blocks("docs/reference/metrics.md")
    metric = run(named).metric
    assert (metric.name, metric.constant) == ("auroc", 0.5)
    for line in own.splitlines():
        (report,) = run(line, sklearn=sklearn, torchmetrics=torchmetrics).reports
        assert not report.metric.is_loss
        assert report.metric.low < report.metric.value < report.metric.high


def test_a_hook_that_skips_copies_and_the_saved_weights():
    hook, loading = blocks("docs/reference/safety.md")
    model, uploads = seeded(), []
    model.client = SimpleNamespace(upload=uploads.append)
    model.on_train_end = MethodType(run(hook).on_train_end, model)
    out = measure(model).out
    assert len(uploads) == 1
    assert same_weights(run(loading.replace("<fingerprint>", out.name), model=seeded()).model, model)


def test_the_additions_to_the_package():
    shutil.copytree(ROOT / "gencallbacks", "gencallbacks")
    for code in blocks("docs/architecture.md"):
        with Path("gencallbacks", code.split()[1]).open("a") as file:
            file.write(code)
    script = f"""
import sys, torch
sys.path.append({str(ROOT)!r})
from tests.support.training import around, measure
class Inner(torch.nn.Linear):
    def forward(self, x):
        return torch.inner(x, self.weight)
measure(around(lambda: Inner(8, 3, bias=False)), out="out", twins=0)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    report, (run_file, *_) = load_report("out"), sorted(Path("out/runs").iterdir())
    assert report.bounds["twice"].value == pytest.approx(2 * report.gap.value)
    assert report.predictors["largest"].value > 0
    assert (report.checks[-1].name, report.checks[-1].passed) == ("diverged", True)
    # Only a tapped weight has the other two witnesses.
    assert load_file(run_file)["witnesses/net"][1:].any()
