"""The transport bounds on learners whose K and whose twins' distances are known."""

import json
import math

import lightning.pytorch as L
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gencallbacks import GeneralizationCallback, SetupError, load_report
from gencallbacks._analyse.analysis import Assumptions, analyse
from gencallbacks._cli.main import main
from gencallbacks._plan import Job, Plan
from gencallbacks._store.store import Store
from gencallbacks.models import Logistic
from tests.support.training import ROOT, blobs, files_of, measure

N = 40
# Of very different lengths, so that each example has a K of its own.
POINTS = torch.tensor(np.random.default_rng(0).normal(size=(2 * N, 3)) * np.geomspace(0.1, 3, 2 * N)[:, None]).float()


class Mean(L.LightningModule):
    """One step takes it to the mean of its examples or, if it is blind, to 1."""

    def __init__(self, blind=False):
        super().__init__()
        self.blind, self.centre = blind, nn.Embedding.from_pretrained(torch.zeros(1, 3), freeze=False)

    def training_step(self, batch, batch_idx):
        points = torch.ones_like(batch[0]) if self.blind and self.training else batch[0]
        return (points - self.centre.weight).square().sum(dim=1).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def study_of_mean(blind=False, **options):
    train = DataLoader(TensorDataset(POINTS), 2 * N)
    return measure(Mean(blind), train, loss_range=(0, 100), trainer={"max_epochs": 1}, **options).report


def study_of_logistic(classes=3, labels=lambda y: y, **options):
    x, y = blobs(200, classes=classes).tensors
    module, train = Logistic(inputs=8, classes=classes, lr=1), DataLoader(TensorDataset(x, labels(y)), 50)
    return measure(module, train, trainer={"namespace": pl}, **{"twins": 4, **options})


def test_the_local_bound_of_a_mean_is_its_closed_form_and_lies_between_the_gap_and_the_bound_with_one_K():
    report, plan = study_of_mean(runs=8, twins=32), Plan(2 * N, N, 8, 32, 0, 0)
    terms = []
    for twin in (job for job in plan.jobs() if job.kind == "twin"):
        own, of_run = plan.subset(twin), plan.subset(Job("run", twin.run))
        (dropped,), mean = set(of_run) - set(own), POINTS[own].mean(dim=0)
        terms.append(2 * (POINTS[dropped] - mean).norm() * (POINTS[of_run].mean(dim=0) - mean).norm())
    bound = report.bounds["transport_local"]
    assert bound.value == pytest.approx(np.mean(terms), rel=1e-4)
    assert (bound.status, bound.inputs) == ("unproven", {"twins": 32})
    # The expected gap of a mean, given the pool.
    pairs = POINTS[plan.pool()]
    gap = float((pairs[:, 0] - pairs[:, 1]).square().sum(dim=1).mean()) / N
    assert gap < bound.value
    assert bound.value < report.bounds["transport_weights"].value


def test_a_blind_learner_gets_no_local_bound():
    bound = study_of_mean(blind=True, twins=30).bounds["transport_local"]
    assert (bound.status, "have not moved" in bound.note) == ("unavailable", True)


@pytest.mark.parametrize(
    "options", [{"twins": 29}, {"twins": 30, "groups": np.arange(2 * N) // 2}], ids=["few", "groups"]
)
def test_there_is_no_local_bound_from_few_twins_or_with_groups(options):
    report = study_of_mean(**options)
    assert report.transport.upper.value > 0
    assert "transport_local" not in report.bounds


@pytest.mark.parametrize(("classes", "K"), [(2, 1), (3, math.sqrt(2))])
def test_the_logistic_models_K_is_as_documented_and_is_that_of_every_example(classes, K):
    report = study_of_logistic(classes, twins=30).report
    assert report.transport.K.value == pytest.approx(K)
    assert report.bounds["transport_local"].value == pytest.approx(K * report.transport.upper.value)
    assert report.bounds["transport_weights"].status == "unproven"


def test_a_given_K_is_stored_and_changes_only_the_analysis():
    out = study_of_logistic(twins=30).out
    runs, callback = files_of(out / "runs"), study_of_logistic(twins=30, K=2)
    assert (callback.out, files_of(out / "runs")) == (out, runs)
    main(["report", str(out)])
    report = load_report(out)
    assert report.bounds["transport_weights"].status == "ok"
    assert report.bounds["transport_weights"].value == pytest.approx(2 * report.transport.upper.value)
    assert analyse(Store(out), Assumptions(K=3)).transport.K.value == 3

    request = json.loads((out / "request.json").read_text())
    (out / "request.json").write_text(json.dumps({**request, "K": -1}))
    with pytest.raises(SetupError, match="`K` must be a positive number"):
        analyse(Store(out))


def test_a_K_that_a_gradient_exceeds_proves_nothing():
    bound = study_of_logistic(twins=30, K=1).report.bounds["transport_weights"]
    assert bound.status == "unproven"
    assert "Your K is too low: the gradient of an example's score has the norm 1.41." in bound.note


def test_a_K_proves_nothing_where_losses_are_scaled_up_for_missing_labels():
    report = study_of_logistic(labels=lambda y: y.masked_fill(torch.arange(len(y)) % 4 == 0, -100), K=2).report
    assert report.bounds["transport_weights"].status == "unproven"
    assert "without a label" in report.bounds["transport_weights"].note


@pytest.mark.parametrize("K", [0, -1, math.nan, math.inf, 1e60, True, "1"])
def test_a_K_that_is_no_usable_number_is_refused(K):
    with pytest.raises(SetupError, match="`K`"):
        GeneralizationCallback(K=K)


@pytest.mark.slow
def test_on_mnist_the_linear_learners_bracket_is_narrow_and_its_bound_is_small(real_data):
    main(["run", str(ROOT / "configs/linear.yaml"), f"--data.root={real_data}", "--generalization.out=study"])
    report = load_report("study")
    bound, cost = report.bounds["transport_weights"], report.transport
    assert bound.status == "ok"
    assert bound.gap < cost.lower.value < cost.upper.value < 3 * cost.lower.value
    assert bound.value < 0.1
    assert bound.high < 0.2


def test_a_few_twins_give_no_interval_and_prove_nothing():
    report = study_of_logistic(twins=4, K=2).report
    bound = report.bounds["transport_weights"]
    assert (bound.status, bound.value) == ("unproven", pytest.approx(2 * report.transport.upper.value))
    assert (bound.low, bound.high, report.transport.upper.low, report.transport.upper.high) == (None,) * 4
    assert "An interval needs 30 twins" in bound.note
