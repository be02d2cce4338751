import pickle
import random
import time
from importlib.metadata import version
from pathlib import Path

import lightning.pytorch as L
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import gencallbacks
from gencallbacks import GapMonitor, GeneralizationCallback, WeightTracker, bounds, load_report
from gencallbacks.models import MLP
from tests.support.reporting import heard, tell
from tests.support.training import (
    QUIET,
    Net,
    blobs,
    error_rate,
    files_of,
    fit,
    is_copy,
    loader,
    measure,
    same_weights,
    seeded,
    small,
    strict_json,
)


class Untrainable(Net):
    """Fails the test if the user's own training takes a step."""

    def on_train_batch_start(self, batch, batch_idx):
        assert is_copy(self.trainer), "the user's training started"


class Noisy(Dataset):
    """Draws from every global generator, and from one of its own."""

    def __init__(self):
        self.data, self.rng = blobs(), np.random.default_rng(0)

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        x, y = self.data[index]
        return x + 0.1 * (torch.randn(8) + np.random.rand() + random.random() + self.rng.random()), y


@pytest.mark.slow
def test_the_report_has_every_fixed_key_and_its_bounds_follow_from_their_inputs():
    model, validation = seeded(), loader(90, seed=1, shuffle=False)
    callback = measure(
        model, loader(200), validation, runs=8, twins=2, eta=0.8, checkpoints=4, trainer={"max_epochs": 15}
    )
    stored = strict_json(callback.out / "report.json")
    assert callback.report == load_report(callback.out)
    assert callback.report.to_dict()["layers"] == stored["layers"]
    assert callback.out.parent == Path.cwd() / "generalization"
    assert (stored["format"], stored["n"], stored["runs"], stored["loss"]) == (2, 100, 8, "0-1 error")
    assert [layer["name"] for layer in stored["layers"]] == ["net.0", "net.2"]
    quantities = [
        *(
            stored[key]
            for key in ("gap", "train_loss", "heldout_loss", "model_gap", "information", "information_in_loss")
        ),
        *(stored["contraction"][key] for key in ("eta", "critical_eta")),
        stored["information_in_outputs"],
        *(stored["transport"][key] for key in ("lower", "upper", "K", "R")),
        *stored["transport"]["predictions"].values(),
        *(layer[key] for layer in stored["layers"] for key in ("information", "direct", "eta")),
        *(layer["transport"][key] for layer in stored["layers"] for key in ("lower", "upper")),
        *stored["bounds"].values(),
    ]
    for quantity in quantities:
        assert {"value", "low", "high", "unit", "status", "note"} <= quantity.keys()
        assert (quantity["value"] is None) == (quantity["status"] == "unavailable")
        assert quantity["note"] or None not in (quantity["value"], quantity["low"], quantity["high"])
        if None not in (quantity["low"], quantity["high"]):
            assert quantity["low"] <= quantity["value"] <= quantity["high"]
    for key in ("contraction", "contraction_weights", "contraction_assumed", "no_contraction", "loss_information"):
        inputs = stored["bounds"][key]["inputs"]
        again = bounds.contraction(
            K=1, R=inputs["KR"], **{name: inputs[name] for name in ("H", "eta", "information", "n")}
        )
        assert again == pytest.approx(stored["bounds"][key]["value"])
        assert again > 0
    own = stored["model_gap"]
    assert own["value"] == pytest.approx(error_rate(model, blobs(90, seed=1)) - error_rate(model, blobs(200)))
    assert (own["n"], own["against"]) == (200, "validation")


@pytest.mark.parametrize("validate", [None, True, False])
def test_validate_decides_whether_copies_validate(validate):
    class Telling(Net):
        def on_validation_epoch_end(self):
            tell(is_copy(self.trainer))

    with heard() as in_copies:
        measure(seeded(Telling), val=loader(seed=1), validate=validate, defer=True)
    assert any(in_copies) == (validate is not False)


@pytest.mark.slow
def test_the_report_the_error_and_the_warning_can_be_imported():
    report = measure().report
    assert (type(report), type(report.gap)) == (gencallbacks.Report, gencallbacks.Quantity)
    assert type(report.bounds["contraction"]) is gencallbacks.Bound
    assert gencallbacks.__version__ == version("gencallbacks")
    with pytest.raises(gencallbacks.SetupError) as raised:
        small(runs=1)
    assert isinstance(raised.value, ValueError)
    (trainer := fit(seeded(), [])).callbacks.append(small())
    with pytest.warns(gencallbacks.GeneralizationWarning, match="goes on from an earlier fit"):
        trainer.fit(trainer.lightning_module, loader())


def test_a_test_loader_takes_the_place_of_validation():
    model = seeded()
    own = measure(model, val=loader(seed=1), test_loader=loader(50, seed=2)).report.model_gap
    assert own.against == "test"
    assert own.heldout_loss == pytest.approx(error_rate(model, blobs(50, seed=2)))


@pytest.mark.slow
def test_trainers_of_both_namespaces_give_the_same_figures():
    def report(model, namespace):
        model.net = seeded(MLP, 8, [16], 3).net
        return measure(model, trainer={"namespace": namespace}).report

    theirs, ours = report(MLP(lr=0.02), pl), report(Net(), L)
    assert (theirs.gap, theirs.information, theirs.transport) == (ours.gap, ours.information, ours.transport)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:gencallbacks. The data is augmented")
def test_the_users_weights_and_random_state_are_bit_identical():
    def train(callbacks):
        L.seed_everything(5)
        data, generator = Noisy(), torch.Generator().manual_seed(1)
        model = Net(net=nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 3)))
        model.net[1].eval()
        train = DataLoader(data, 16, shuffle=True, generator=generator)
        fit(model, callbacks, train, loader(seed=1), max_epochs=3)
        draws = [
            torch.rand(1),
            np.random.rand(),
            random.random(),
            data.rng.random(),
            torch.rand(1, generator=generator),
        ]
        return model, [float(draw) for draw in draws], [part.training for part in model.modules()]

    callback = small(replay=True, checkpoints=4)
    plain, measured = train([]), train([callback, WeightTracker(), GapMonitor()])
    assert same_weights(plain[0], measured[0])
    assert plain[1:] == measured[1:]
    assert (callback.report.runs, callback.report.replay) == (4, True)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("runs", 3), ("runs", 4.5), ("n", 0), ("twins", -1), ("repeats", "2"), ("seed", -1), ("out", 3)],
        *[("eta", 0), ("eta", 1.01), ("eta", [0.5, 2]), ("eta", float("nan")), ("eta", "0.5")],
        *[("max_time", "soon"), ("max_time", 0), ("loss_range", (1, 1)), ("loss_range", 3), ("loss_fn", "mse")],
        *[
            ("match", "time"),
            ("layers", [3]),
            ("test_loader", blobs()),
            ("defer", "no"),
            ("validate", "auto"),
            ("copy_callbacks", [L.Callback]),
        ],
    ],
)
def test_nonsense_arguments_are_named(name, value):
    with pytest.raises(ValueError, match=f"`{name}`"):
        GeneralizationCallback(**{name: value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 33}, "Use `n=32` or less"),
        ({"eta": [0.9, 0.9, 0.9]}, "3 values but the model has 2 layers"),
        ({"layers": ["head"]}, r"matches nothing.*net\.0, net\.2"),
        ({"loss_range": (0, 5)}, "0-1 error"),
        ({"copy_callbacks": ["Ema"]}, "names Ema"),
    ],
)
def test_arguments_that_do_not_fit_the_training_are_refused_before_it(options, message):
    with pytest.raises(ValueError, match=message):
        measure(Untrainable(), **options)
    assert not Path("generalization").exists()


@pytest.mark.slow
def test_an_out_that_holds_another_study_is_refused_and_untouched():
    measure(out="study")
    before = files_of("study")
    with pytest.raises(ValueError, match=r"holds another study, which differs in its .*plan"):
        measure(module := seeded(), out="study", seed=1)
    assert (files_of("study"), module.trainer.global_step) == (before, 0)


def test_an_out_that_holds_other_results_is_refused():
    Path("results").mkdir()
    Path("results/report.json").write_text("mine")
    with pytest.raises(ValueError, match="Choose another `out`"):
        measure(Untrainable(), out="results")
    assert Path("results/report.json").read_text() == "mine"


def test_defer_waits_for_run_and_measures_the_model_as_it_was_trained():
    model = seeded()
    callback = measure(model, val=loader(seed=1), defer=True)
    assert callback.report is None
    trained_error = error_rate(model, blobs())
    nn.init.zeros_(model.net[2].weight)
    assert callback.run() == callback.report
    assert callback.report.runs == 4
    assert callback.report.model_gap.train_loss == pytest.approx(trained_error)
    assert not model.net[2].weight.any()


def test_run_before_a_fit_says_what_to_do():
    with pytest.raises(ValueError, match="needs a finished fit"):
        small(defer=True).run()


def test_when_four_runs_do_not_fit_none_starts_and_the_choices_are_shown(capsys):
    callback = measure(val=loader(seed=1), max_time=1e-4)
    assert (callback.report.runs, callback.report.gap.status, callback.report.model_gap.status) == (
        0,
        "unavailable",
        "ok",
    )
    assert not (callback.out / "runs").exists()
    assert "raise `max_time`" in " ".join(capsys.readouterr().out.split())


def test_the_runs_that_fit_into_max_time_are_done(monkeypatch):
    """On a clock that only training moves: 100 s an epoch, for the user and for each copy."""

    class Slow(Net):
        def on_train_epoch_end(self):
            tell(100)

    with heard() as seconds:
        monkeypatch.setattr(time, "perf_counter", lambda: 1.0 + sum(seconds))
        report = measure(seeded(Slow), runs=16, max_time="25m").report
    assert report.runs == 7
    assert any("stopped at `max_time`" in note for note in report.notes)


@pytest.mark.parametrize(("name", "runs"), [("model.safetensors", 0), ("examples.csv", 4), ("trained_model.pt", 4)])
def test_a_file_of_the_users_in_out_is_never_overwritten(name, runs):
    Path("results").mkdir()
    Path("results", name).write_text("mine")
    with pytest.raises(ValueError, match=f"holds {name}"):
        measure(module := seeded(), val=loader(seed=1), out="results", runs=runs)
    assert (Path("results", name).read_text(), module.trainer.global_step) == ("mine", 0)


def test_the_callback_survives_pickling_before_and_after_a_fit():
    callback = pickle.loads(pickle.dumps(small()))
    fit(seeded(), [callback])
    assert pickle.loads(pickle.dumps(callback)).report == callback.report
    assert callback.report.runs == 4


@pytest.mark.slow
def test_checkpoints_load_safely_and_a_resumed_fit_makes_the_same_study():
    whole = measure(out="whole", trainer={"max_epochs": 4})
    fit(seeded(), [small(defer=True), WeightTracker(), GapMonitor()], val=loader(seed=1)).save_checkpoint("half.ckpt")
    assert torch.load("half.ckpt", weights_only=True)["callbacks"] == {}
    resumed = measure(out="resumed", trainer={"max_epochs": 4, "ckpt_path": "half.ckpt"})
    assert (resumed.report.gap, resumed.report.layers) == (whole.report.gap, whole.report.layers)


@pytest.mark.slow
def test_resuming_a_finished_fit_starts_no_study_but_goes_on_with_one():
    fit(seeded(), []).save_checkpoint("done.ckpt")
    assert measure(trainer={"ckpt_path": "done.ckpt"}).report is None
    assert not Path("generalization").exists()
    out = measure().out
    (out / "runs/run-002.safetensors").unlink()
    assert measure(trainer={"ckpt_path": "done.ckpt"}).out == out
    assert (out / "runs/run-002.safetensors").exists()


@pytest.mark.slow
def test_tuning_and_dry_runs_start_no_study():
    fit(Net(), [small()], val=loader(), fast_dev_run=True)
    model, callback = seeded(), small(replay=True)
    trainer = L.Trainer(callbacks=[callback], max_epochs=2, **QUIET)
    L.tuner.Tuner(trainer).lr_find(model, loader(), num_training=30)
    trainer.validate(model, loader(), verbose=False)
    assert not Path("generalization").exists()
    trainer.fit(model, loader(), loader())
    assert callback.report.runs == 4
    assert not any("fitted before" in note for note in callback.report.notes)
    assert len(list(Path("generalization").iterdir())) == 1


@pytest.mark.slow
def test_a_second_fit_of_one_module_says_that_its_start_has_seen_the_data():
    model, callback = Net(), small()
    trainer = fit(model, [callback])
    trainer.fit_loop.max_epochs = 3
    with pytest.warns(UserWarning, match="initial weights are gone"):
        trainer.fit(model, loader())
    assert any("fitted before" in note for note in measure(model).report.notes)


@pytest.mark.slow
def test_lightning_cli_configures_the_callbacks_from_yaml():
    from pytorch_lightning.cli import LightningCLI

    Path("config.yaml").write_text(
        """
        model: gencallbacks.models.Threshold
        data: gencallbacks.data.ThresholdData
        trainer:
          max_epochs: 1
          callbacks:
            - class_path: gencallbacks.WeightTracker
            - class_path: gencallbacks.GeneralizationCallback
              init_args: {runs: 5, out: study, max_time: 10m, loss_range: [0, 1], eta: 0.5, strict: true}
        """
    )
    LightningCLI(args=["fit", "--config=config.yaml"], seed_everything_default=0)
    assert load_report("study").runs == 5
    assert load_report("study").bounds["contraction_assumed"].inputs["eta"] == 0.5


@pytest.mark.slow
def test_the_report_is_read_once_and_again_when_its_file_changes():
    callback = measure(out="study")
    assert callback.report is callback.report
    measure(out="study", runs=5)
    assert callback.report.runs == 5
