import base64
import csv
import io
import shutil

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from experiments.learners import Blind, Planted, channel_capacity, indices, planted_loss
from gencallbacks import Study
from gencallbacks._plan import Plan
from gencallbacks._report.shown_examples import shown_examples
from tests.support.training import Net, around, blobs, fit, loader, measure, runs_of, seeded


@pytest.mark.slow
def test_a_checkpoint_shows_what_a_study_of_that_length_shows():
    long = measure(train=loader(128), trainer={"max_epochs": 8}, checkpoints=4).report
    short = measure(train=loader(128), trainer={"max_epochs": 4}, checkpoints=0).report
    assert [point.epoch for point in long.curve] == [1, 2, 4, 8]
    assert short.curve == []
    assert long.curve[2].gap.value == short.gap.value != long.gap.value == long.curve[-1].gap.value
    assert long.curve[2].transport.upper == short.transport.upper
    assert long.curve[2].information_in_loss.value == pytest.approx(short.information_in_loss.value)


@pytest.mark.slow
def test_the_curve_of_the_planted_learner_is_known_at_every_epoch():
    """Each epoch adds a again. The curve's 400 pairs, and the witnesses' 600, stand for all 1000."""

    def nats(shift, noisy_tables):
        return 1000 * channel_capacity(shift / noisy_tables**0.5 / 2)

    options = {"loss_fn": planted_loss, "loss_range": (-4, 16), "runs": 24, "checkpoints": [1, 2], "probe_pairs": 600}
    callback = measure(Planted(2000, 0.75), indices(2000), trainer={"max_epochs": 3}, **options)
    assert runs_of(callback.out)[0].witnesses["tables.1"].shape == (3, 600, 2)
    assert callback.report.information.value == pytest.approx(nats(2.25, 1), rel=0.12)
    for point, epoch in zip(callback.report.curve, (1, 2, 3), strict=True):
        assert point.pairs == 400
        assert point.gap.value == pytest.approx(0.75 * epoch, abs=0.08)
        # Each table that is out of sight adds its noise.
        left = [nats(0.75 * epoch, noisy_tables) for noisy_tables in (1, 2, 3)]
        assert [each.value for each in point.layer_information] == pytest.approx(left, rel=0.2)
        assert abs(point.information.value - point.layer_information[0].value) < 10
        assert point.transport.upper.value == pytest.approx(0.75 * epoch * 2**0.5, rel=1e-4)


@pytest.mark.slow
def test_a_run_that_stops_early_counts_with_its_final_weights():
    options = {"others": [EarlyStopping("val_loss", patience=0)], "trainer": {"max_epochs": 50}, "runs": 8}
    callback = measure(seeded(lr=0.05), val=loader(seed=1), checkpoints=list(range(1, 50)), **options)
    ends = np.array([run.epochs[-1] for run in runs_of(callback.out)])
    assert ends.min() < ends.max()
    assert not any("is finished" in point.eta.note for point in callback.report.curve)
    assert [(m.epoch, m.stopped) for m in callback.report.curve] == [
        (e, sum(ends < e)) for e in range(1, ends.max() + 1)
    ]


def test_a_launched_study_has_the_curve_and_the_examples_too():
    study = Study("out", blobs(), runs=4)
    for i in reversed(range(len(study))):
        fit(seeded(), [study.recorder(i)], DataLoader(study.subset(i), 16, shuffle=True), max_epochs=4)
    report = study.finish(seeded())
    assert [point.epoch for point in report.curve] == [1, 2, 4]
    assert report.curve[0].train_loss.value > report.curve[-1].train_loss.value
    assert sorted(example.index for example in report.examples) == list(range(64))
    assert report.finished


@pytest.mark.slow
def test_each_example_is_what_its_runs_say():
    data = Subset(blobs(100), list(range(99, 35, -1)))
    callback = measure(train=DataLoader(data, 16, shuffle=True), runs=5, trainer={"max_epochs": 15})
    plan, runs, examples = Plan(64, 32, 5, 1, 0, 0), runs_of(callback.out), callback.report.examples
    for row, example in enumerate(examples):
        seen = np.array([example.index in plan.subset(run.job) for run in runs])
        loss, score = (np.array([run.final[name].ravel()[row] for run in runs]) for name in ("loss", "score"))
        assert (example.source_index, example.label) == (99 - example.index, str(int(data[example.index][1])))
        assert example.runs_with == seen.sum()
        if 0 < seen.sum() < 5:
            assert example.memorisation == pytest.approx(loss[~seen].mean() - loss[seen].mean(), abs=1e-5)
            assert example.heldout_score == pytest.approx(score[~seen].mean(), rel=1e-4)
        else:
            assert example.memorisation is example.transport is None
    assert any(example.memorisation is None for example in examples)
    costs = [example.transport for example in examples if example.transport is not None]
    assert np.mean(costs) == pytest.approx(callback.report.bounds["transport_loss"].value, rel=1e-4)
    rows = list(csv.DictReader((callback.out / "examples.csv").open()))
    assert [(int(row["index"]), row["memorisation"]) for row in rows] == [
        (e.index, "" if e.memorisation is None else str(e.memorisation)) for e in examples
    ]


def test_a_wrong_label_is_found_and_shown_as_its_picture():
    y = torch.arange(80) % 2
    x = torch.rand(80, 3, 8, 8) + (2 * y[:, None, None, None] - 1) * torch.linspace(-1, 1, 8)
    y[17] = 0
    data = TensorDataset(x, y)
    data.classes = ["left", "right"]
    module = around(lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 2)))
    (found,) = shown_examples(measure(module, DataLoader(data, 16, shuffle=True), runs=8).report)[
        "probably_mislabelled"
    ]
    assert (found.index, found.label, found.heldout_prediction) == (17, "left", "right")
    picture = np.asarray(Image.open(io.BytesIO(base64.b64decode(found.picture))))
    assert np.corrcoef(picture.ravel(), x[17].permute(1, 2, 0).ravel())[0, 1] > 0.999


def test_the_cheap_predictors_are_those_of_the_stored_weights():
    callback = measure()
    runs, found = runs_of(callback.out), callback.report.predictors
    flat = np.array([np.concatenate([run.weights["net.0"], run.weights["net.2"]]) for run in runs])
    start = nn.utils.parameters_to_vector(seeded().parameters()).detach().numpy()
    spectral = [np.linalg.norm(w[:128].reshape(16, 8), 2) * np.linalg.norm(w[144:192].reshape(3, 16), 2) for w in flat]
    margins = [np.quantile(run.final["score"][np.arange(32), run.coins], 0.1) for run in runs]
    expected = [195, np.linalg.norm(flat, axis=1).mean(), np.linalg.norm(flat - start, axis=1).mean()]
    assert [each.value for each in found.values()] == pytest.approx(
        [*expected, np.log10(spectral).mean(), np.mean(margins)], rel=1e-4
    )


def test_the_analysis_leaves_the_weights_on_the_disk():
    out = measure().out
    weights = runs_of(out)[0].weights
    assert weights["net.0"].shape == (144,)
    shutil.rmtree(out / "runs")
    with pytest.raises(FileNotFoundError):
        weights["net.0"]


@pytest.mark.slow
def test_a_layer_that_thaws_late_is_at_its_start_in_earlier_checkpoints():
    class Thawing(Net):
        def __init__(self):
            super().__init__()
            self.net[0].requires_grad_(False)

        def on_train_epoch_start(self):
            self.net[0].requires_grad_(self.current_epoch >= 4)

    long, short = (measure(seeded(Thawing), trainer={"max_epochs": epochs}, checkpoints=4).report for epochs in (16, 2))
    assert (long.curve[0].epoch, long.curve[0].gap.value) == (2, short.gap.value)


@pytest.mark.slow
def test_a_blind_learner_has_no_most_memorised_examples():
    report = measure(seeded(Blind), loader(200), runs=8).report
    assert report.information_in_loss.status == "noise"
    assert max(example.memorisation or 0 for example in report.examples) > 0.5
    assert shown_examples(report)["most_memorised"] == []
