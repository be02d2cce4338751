"""The report on the user's own model: with `runs=0`, before a study's copies, and from `measure_model`."""

import threading
from dataclasses import replace

import lightning.pytorch as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from scipy.stats import beta
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from gencallbacks import GapMonitor, GeneralizationCallback, SetupError, Study, load_report, measure_model
from gencallbacks._cli.main import main
from gencallbacks._store.store import Store
from gencallbacks._study import own_model
from tests.support.reporting import heard, is_copy, tell
from tests.support.scoring import WithLoss
from tests.support.training import (
    Net,
    Spy,
    around,
    blobs,
    error_rate,
    files_of,
    fit,
    loader,
    measure,
    same_weights,
    seeded,
    strict_json,
)

VAL = blobs(200, seed=1)


def val():
    return DataLoader(VAL, 100)


def alone(module=None, train=None, validation=None, **options):
    return measure(module, train, val() if validation is None else validation, runs=0, **options)


def without_audit(model):
    """A study's runs help with the audit, and with nothing else about the user's model."""
    return replace(model, privacy=None)


def memoriser():
    return around(lambda: torch.nn.Sequential(torch.nn.Linear(8, 128), torch.nn.ReLU(), torch.nn.Linear(128, 3)))


def test_runs_0_reports_on_the_model_and_trains_no_copy(capsys):
    module, plain = memoriser(), memoriser()
    fit(plain, [], loader(128), val(), max_epochs=40)
    state, module = torch.get_rng_state(), memoriser()
    with heard() as fits:
        spy = Spy(lambda *_: None)
        callback = alone(module, loader(128), others=[spy], copy_callbacks=["Spy"], trainer={"max_epochs": 40})
    assert [copy for copy, _ in fits] == [False]
    assert same_weights(module, plain)
    assert torch.equal(torch.get_rng_state(), state)
    model, error = callback.report.model, error_rate(module, VAL)
    assert (model.n, model.against, model.weights) == (128, "validation", "last")
    assert model.gap.value == callback.report.model_gap.value == pytest.approx(error - error_rate(module, blobs(128)))
    assert model.certificate.value == pytest.approx(beta.ppf(0.95, 200 * error + 1, 200 - 200 * error))
    assert model.information.low > 0
    assert model.bounds["no_contraction"].value == pytest.approx(np.sqrt(2 * model.information.value / 128))
    assert model.bounds["contraction"].value == pytest.approx(model.bounds["no_contraction"].value * model.eta.value)
    assert [layer.name for layer in model.layers] == ["net.0", "net.2"]
    assert strict_json(callback.out / "report.json")["model"].keys() == {
        *("n", "against", "weights", "gap", "information", "information_in_outputs", "eta", "layers", "bounds"),
        *("privacy", "certificate", "gain_from_epochs", "since_epoch", "metric", "constant_loss"),
    }
    shown = " ".join(capsys.readouterr().out.split())
    assert all(word in shown for word in ("With 95% confidence", "exp(-(2/2) log(1/", "no retraining"))
    assert "the runs'" not in shown
    before = callback.report
    main(["report", str(callback.out), "--details"])
    assert load_report(callback.out) == before
    shown = capsys.readouterr().out
    assert all(word in shown for word in ("no_contraction", "nats left after it", "net.0"))


def test_a_study_writes_and_shows_the_models_report_before_any_copy_ends(tmp_path, capsys):
    class Reader(L.Callback):
        def on_train_end(self, trainer, module):
            if is_copy(trainer) and (tmp_path / "out/manifest.json").exists():
                tell(load_report(tmp_path / "out").model)

    with heard() as seen:
        report = measure(val=val(), others=[Reader()], copy_callbacks=["Reader"], out=tmp_path / "out").report
    assert list(map(without_audit, seen)) == [without_audit(report.model)] * 5
    assert (seen[0].privacy.runs, report.model.privacy.runs) == (0, 4)
    shown = capsys.readouterr().err
    assert shown.index("Your model's validation error is") < shown.index("5 trainings")


@pytest.mark.slow
def test_a_study_may_follow_in_the_folder_but_is_never_replaced():
    first = alone(out="out").report.model
    assert without_audit(measure(val=val(), out="out").report.model) == without_audit(first)
    before, module = files_of("out"), seeded()
    with pytest.raises(SetupError, match="holds a study"):
        alone(module, out="out")
    assert (files_of("out"), module.trainer.global_step) == (before, 0)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*blobs().tensors, strict=True)


class FirstHalf:
    """A batch sampler that leaves out part of its dataset."""

    def __iter__(self):
        return iter(torch.arange(64).flip(0).reshape(4, 16).tolist())

    def __len__(self):
        return 4


def longer():
    return TensorDataset(*(torch.cat(both) for both in zip(blobs().tensors, VAL.tensors, strict=True)))


def uncopyable():
    module = seeded()
    module.connection = (step for step in ())
    module.lock = threading.Condition()
    return module


@pytest.mark.parametrize(
    ("make", "train"),
    [
        (seeded, lambda: DataLoader(Stream(), 16)),
        (seeded, lambda: DataLoader(longer(), batch_sampler=FirstHalf())),
        (seeded, lambda: DataLoader(Subset(blobs(), [*range(64)] * 2), 16, sampler=range(64))),
        (seeded, lambda: loader(batch_size=64, drop_last=True)),
        (uncopyable, loader),
    ],
    ids=["stream", "batch sampler", "listed twice", "drop_last", "cannot be copied"],
)
def test_what_cannot_be_retrained_or_resampled_is_measured(make, train):
    model = alone(module := make(), train()).report.model
    assert (model.n, model.gap.train_loss) == (64, pytest.approx(error_rate(module, blobs())))
    assert [layer.information.value is not None for layer in model.layers] == [True, True]


def test_a_trainer_that_goes_on_is_measured_again():
    trainer = fit(module := seeded(), [callback := GeneralizationCallback(runs=0)], loader(), val())
    first = callback.out
    trainer.fit_loop.max_epochs = 6
    trainer.fit(module, loader(), val())
    assert callback.out != first
    assert callback.report.model.gap.heldout_loss == pytest.approx(error_rate(module, VAL))


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (seeded, {"validation": []}, "no validation loader"),
        (lambda: WithLoss(lambda m, x, y: torch.cdist(m(x), m(x)).mean()), {"test_loader": val()}, "No loss per"),
        (seeded, {"layers": ["decoder"]}, "matches nothing"),
        (seeded, {"groups": [1, 2]}, "2 ids"),
    ],
)
def test_what_cannot_be_measured_is_refused_before_training(make, options, message):
    with pytest.raises(SetupError, match=message):
        alone(module := make(), **options)
    assert module.trainer.global_step == 0


def test_only_the_callback_takes_0_runs():
    with pytest.raises(SetupError, match="at least 4"):
        Study("out", blobs(), runs=0)


def test_a_large_set_is_scored_on_a_fixed_number_of_examples(in_workers):
    in_workers(own_model, "SCORED", 40)
    callback = alone(train=loader(640), probe_pairs=30)
    model, record = callback.report.model, Store(callback.out).read_model()
    assert (model.n, len(record.train_loss), len(record.heldout_loss)) == (640, 40, 40)
    assert (model.privacy.audited, model.privacy.heldout) == (30, 30)


def keeping(monitor="val_loss", **options):
    keeper, module = ModelCheckpoint("kept", monitor=monitor), memoriser()
    trainer = {"max_epochs": 12, "enable_checkpointing": True}
    report = measure(module, loader(), val(), others=[keeper], trainer=trainer, **options).report
    kept = memoriser()
    kept.load_state_dict(torch.load(keeper.best_model_path)["state_dict"])
    return report, module, kept


@pytest.mark.slow
def test_the_kept_checkpoint_is_measured_and_model_gap_is_still_the_last_epochs():
    report, last, kept = keeping()
    assert not same_weights(last, kept)
    assert report.model.weights == "checkpoint"
    assert report.model.gap.value == pytest.approx(error_rate(kept, VAL) - error_rate(kept, blobs()))
    assert report.model_gap.value == pytest.approx(error_rate(last, VAL) - error_rate(last, blobs()))
    assert any("do not describe that checkpoint" in note for note in report.notes)
    assert "steered the checkpointing" in report.model.gap.note
    errors = 200 * error_rate(kept, VAL)
    assert report.model.certificate.value == pytest.approx(beta.ppf(1 - 0.05 / 12, errors + 1, 200 - errors))


@pytest.mark.parametrize(
    ("options", "allows"),
    [
        ({"test_loader": DataLoader(blobs(200, seed=2), 100)}, False),
        ({"test_loader": DataLoader(Subset(VAL, range(100)), 100)}, True),
        ({"monitor": "train_loss"}, False),
    ],
    ids=["test data", "test data that is validation data", "training metric"],
)
def test_a_certificate_allows_for_a_choice_only_if_its_data_made_one(options, allows):
    assert ("allows for the choice" in keeping(runs=0, **options)[0].model.certificate.note) == allows


def test_early_stopping_gets_a_certificate_that_holds_for_any_number_of_epochs():
    module = memoriser()
    model = alone(module, others=[EarlyStopping("val_loss", patience=2)], trainer={"max_epochs": 50}).report.model
    epochs, errors = module.trainer.current_epoch, 200 * error_rate(module, VAL)
    assert epochs < 50
    assert model.certificate.value == pytest.approx(
        beta.ppf(1 - 0.05 / epochs / (epochs + 1), errors + 1, 200 - errors)
    )


def test_data_that_steered_a_schedule_gives_no_certificate(capsys):
    class Plateau(Net):
        def configure_optimizers(self):
            schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer := super().configure_optimizers())
            return {"optimizer": optimizer, "lr_scheduler": schedule, "monitor": "val_loss"}

    assert alone(seeded(Plateau)).report.model.certificate.value is None
    assert "no certificate: your validation data steered" in " ".join(capsys.readouterr().out.split())


def test_another_loss_is_certified_only_within_a_range_that_the_user_fixed():
    def model(**options):
        module = seeded(WithLoss, lambda m, x, y: F.l1_loss(m(x)[:, 0], y.float()))
        return measure(module, runs=0, test_loader=val(), **options).report.model

    assert "Pass `loss_range`" in model().certificate.note
    bounded = model(loss_range=(0, 4))
    assert (
        bounded.gap.heldout_loss < bounded.certificate.value < bounded.gap.heldout_loss + 4 * np.sqrt(np.log(20) / 400)
    )


def test_augmented_data_gives_no_information_until_the_plain_data_is_passed():
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + 2 * torch.randn(8), y

    train = DataLoader(Noisy(*blobs().tensors), 16, shuffle=True)
    assert "Pass `unaugmented_dataset`" in alone(train=train).report.model.information.note
    report = alone(train=train, unaugmented_dataset=blobs()).report
    assert report.model.information.value is not None
    assert "augmented" in report.checks[1].note


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (lambda data: {"groups": np.arange(64) // 4}, "come in groups"),
        (lambda data: {"validation": DataLoader(Subset(data, range(30, 64)), 16)}, "are training examples"),
    ],
)
def test_held_out_examples_that_are_not_new_and_independent_give_at_most_a_gap(options, reason):
    data = blobs()
    model = alone(train=DataLoader(data, 16, shuffle=True), **options(data)).report.model
    assert (model.gap.value is not None) == ("groups" in reason)
    assert reason in model.certificate.reason
    assert reason in model.information.reason


def test_examples_without_a_label_add_no_information():
    fit(module := memoriser(), [], loader(128), max_epochs=40)
    x, y = blobs(128).tensors
    padded = DataLoader(TensorDataset(torch.cat([x, x + 1, x + 2]), torch.cat([y, torch.full((256,), -100)])), 16)
    plain, more = (measure_model(module, train, val()) for train in (loader(128), padded))
    assert more.model.information.value == pytest.approx(plain.model.information.value)
    assert any("67% of your training examples have no label" in note for note in more.notes)


def test_a_batch_that_can_be_read_only_once_reaches_the_users_step_whole():
    class Unzipping(Net):
        def training_step(self, batch, batch_idx):
            return super().training_step(list(map(torch.stack, batch)), batch_idx)

        validation_step = training_step

    def lazily(size, seed):
        return loader(size, seed, collate_fn=lambda items: zip(*items, strict=True))

    assert alone(seeded(Unzipping), lazily(64, 0), test_loader=lazily(64, 1), validation=[]).report.model.n == 64


@pytest.mark.parametrize("runs", [0, 4])
def test_a_deferred_report_uses_the_fits_data_whatever_the_trainer_did_since(runs):
    callback = measure(module := seeded(), val=val(), runs=runs, defer=True)
    module.trainer.validate(module, loader(), verbose=False)
    assert callback.run().model.gap.heldout_loss == pytest.approx(error_rate(module, VAL))
    assert callback.report.checks[0].passed is (True if runs else None)


def test_weights_that_the_last_hook_restores_are_the_ones_measured():
    class Restores(Net):
        def on_fit_end(self):
            self.net[2].bias.data = torch.tensor([9.0, 0, 0])

    assert alone(module := seeded(Restores)).report.model.gap.heldout_loss == pytest.approx(error_rate(module, VAL))


def test_loading_pretrained_weights_is_no_steering_but_stopping_the_fit_is():
    class Pretrained(Net):
        def setup(self, stage):
            self.load_state_dict({"state_dict": self.state_dict()}["state_dict"])

    class Stops(Net):
        def on_validation_epoch_end(self):
            self.trainer.should_stop = self.current_epoch > 0

    assert alone(seeded(Pretrained)).report.model.certificate.value is not None
    assert "stopped the fit" in alone(seeded(Stops)).report.model.certificate.reason


def test_measure_model_takes_a_datamodules_batch_hooks():
    class Negated(L.LightningDataModule):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [-batch[0], batch[1]]

    fit(module := seeded(), [])
    found = measure_model(module, loader(), val(), datamodule=Negated()).model.gap.heldout_loss
    assert found == pytest.approx(error_rate(module, TensorDataset(-VAL.tensors[0], VAL.tensors[1])))


@pytest.mark.parametrize("shifted", [False, True])
def test_the_shift_check_fails_if_the_held_out_labels_mean_something_else(shifted):
    x, y = blobs(600, seed=1).tensors
    validation = DataLoader(TensorDataset(x, (y + (torch.arange(600) % 2) * shifted) % 3), 200)
    report = alone(train=loader(1280, batch_size=32), validation=validation, trainer={"max_epochs": 1}).report
    assert (report.checks[1].name, report.checks[1].passed) == ("shift", not shifted)
    assert (report.model.information.value is None) == shifted
    assert ("scored it worse" in "".join(report.notes[:1])) == shifted


@pytest.mark.parametrize(
    ("train", "reason"),
    [(lambda: loader(shuffle=False), "does not shuffle"), (lambda: DataLoader(Stream(), 16), "cannot be known")],
)
def test_the_shift_check_is_not_made_where_the_order_tells_nothing(train, reason):
    check = alone(train=train()).report.checks[1]
    assert check.passed is None
    assert reason in check.note


def test_measure_model_gives_the_callbacks_figures_and_changes_nothing():
    expected, loaded = alone(module := memoriser()).report.model, memoriser()
    loaded.load_state_dict(module.state_dict())
    loaded.requires_grad_(False)
    start, state = memoriser().state_dict(), torch.get_rng_state()
    found = measure_model(loaded, loader(), val(), initial_weights=start).model
    assert (found.weights, found.against) == ("given", "test")
    for name in ("information", "eta", "layers", "bounds", "privacy"):
        assert getattr(found, name) == getattr(expected, name)
    assert (found.gap.value, found.certificate.value) == (expected.gap.value, expected.certificate.value)
    assert same_weights(loaded, module)
    assert loaded.training
    assert torch.equal(torch.get_rng_state(), state)
    chosen = measure_model(loaded, loader(), val(), chosen_among=20).model
    assert chosen.certificate.value > found.certificate.value
    assert [layer.name for layer in chosen.layers] == ["net.0", "net.2"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.nn.Linear(8, 3), loader(), val()), "not a LightningModule"),
        ((Net(), blobs(), val()), "`train_loader` must give batches"),
        ((Net(), loader(), None), "`heldout_loader` must give batches"),
    ],
)
def test_measure_model_names_a_wrong_argument(arguments, message):
    with pytest.raises(SetupError, match=message):
        measure_model(*arguments)


def test_the_monitor_logs_the_final_reports_information_in_the_outputs_and_the_bound_on_that():
    module, validation = memoriser(), loader(128, seed=1, shuffle=False)
    model = alone(module, loader(128), validation, others=[GapMonitor(20)], trainer={"max_epochs": 40}).report.model
    logged = {name.rpartition("monitor/")[2]: float(value) for name, value in module.trainer.callback_metrics.items()}
    assert logged["information"] == pytest.approx(model.information_in_outputs.value)
    assert logged["no_contraction"] == pytest.approx(model.bounds["contraction"].value)
