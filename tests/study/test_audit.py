"""The information in the user's own model, and which training examples it gives away."""

import copy
import csv

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from gencallbacks import SetupError, measure_model
from tests.support.training import around, fit, measure

TRAINING = {"max_epochs": 6}


def noise(size, seed):
    """Labels that can only be learnt by heart."""
    generator = torch.Generator().manual_seed(seed)
    return TensorDataset(torch.randn(size, 100, generator=generator), torch.randint(4, (size,), generator=generator))


def batches(dataset):
    return DataLoader(dataset, 100, shuffle=True)


def network():
    return around(lambda: nn.Sequential(nn.Linear(100, 64), nn.ReLU(), nn.Linear(64, 4)), lr=0.002)


def exposed(out):
    with (out / "exposed.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_weights_give_away_more_than_the_outputs_without_any_copy():
    callback = measure(network(), batches(noise(600, 0)), batches(noise(600, 1)), runs=0, trainer=TRAINING)
    model = callback.report.model
    privacy, etas = model.privacy, [layer.eta.value for layer in model.layers]
    assert (privacy.audited, privacy.heldout, privacy.runs, privacy.weights.status) == (600, 600, 0, "ok")
    assert privacy.weights.low > 2 * privacy.outputs.value > 0.02
    assert "3000 held-out examples" in privacy.weights.at_one_in_1000.reason
    assert len(exposed(callback.out)) == len(privacy.exposed) == round(600 * privacy.weights.value)
    assert {row["level"] for row in exposed(callback.out)} >= {"outputs", "net.0"}

    assert model.information.low > model.information_in_outputs.high
    assert model.layers[-1].information.value == model.information_in_outputs.value
    assert etas[0] < 0.7
    assert np.prod(etas) == pytest.approx(model.eta.value**2)
    bound = model.bounds["contraction"]
    assert bound.inputs["KR"] == 2
    assert model.gap.value <= bound.value == pytest.approx(np.sqrt(2 * model.information_in_outputs.value / 600))


def test_the_list_names_the_examples_that_were_trained_on_by_their_indices():
    source, module = noise(900, 0), network()
    start, given = copy.deepcopy(module.state_dict()), Subset(source, range(899, 299, -1))
    # The model trains on a third of what it is said to have trained on.
    fit(module, [], batches(Subset(given, range(200))), max_epochs=18)
    report = measure_model(module, batches(given), batches(noise(500, 1)), initial_weights=start, out="out")
    flagged = report.model.privacy.exposed
    assert (report.model.privacy.audited, report.model.privacy.heldout) == (600, 500)
    assert len(flagged) > 100
    assert np.mean([each.index < 200 for each in flagged]) > 0.9
    assert all(each.source_index == 899 - each.index for each in flagged)
    rates = [each.false_positive_rate for each in flagged]
    assert rates == sorted(rates)
    assert rates[0] < rates[-1] <= 0.01


@pytest.mark.slow
def test_copies_make_the_audit_stronger_and_leave_the_models_information_alone():
    def model(runs):
        generator = torch.Generator().manual_seed(0)
        y = torch.randint(4, (4000,), generator=generator)
        # Some examples are far easier than others, which only other models can tell.
        x = torch.randn(4000, 100, generator=generator)
        x[torch.arange(4000), y] += 6 * torch.rand(4000, generator=generator)
        train, heldout = batches(TensorDataset(x[:800], y[:800])), batches(TensorDataset(x[800:], y[800:]))
        options = {"runs": runs, "twins": 0, "probe_pairs": 800, "trainer": {"max_epochs": 20}}
        return measure(network(), train, heldout, **options).report.model

    alone, helped = model(0), model(16)
    assert (alone.privacy.runs, helped.privacy.runs) == (0, 16)
    assert helped.privacy.outputs.low > alone.privacy.outputs.high
    assert helped.privacy.weights.value > alone.privacy.weights.value
    assert helped.information.value == pytest.approx(alone.information.value)


@pytest.mark.slow
def test_copies_accuse_no_example_of_a_model_that_has_learnt_nothing():
    class Forgetting(type(network())):
        def on_train_end(self):
            if self.trainer.num_training_batches == 10:
                self.load_state_dict(other.state_dict())

    other = network()
    fit(other, [], batches(noise(1000, 2)), **TRAINING)
    module = Forgetting(0.002, network().net)
    report = measure(module, batches(noise(1000, 0)), batches(noise(1000, 1)), runs=8, twins=0, trainer=TRAINING).report
    assert report.information.status == "ok"
    assert (report.model.privacy.runs, report.model.privacy.weights.status) == (8, "noise")
    assert report.model.privacy.weights.value < 0.025


def test_a_model_that_trained_on_other_data_shows_nothing_and_is_not_called_private(capsys):
    module = network()
    start = copy.deepcopy(module.state_dict())
    fit(module, [], batches(noise(600, 2)), **TRAINING)
    model = measure_model(module, batches(noise(3000, 0)), batches(noise(3000, 1)), initial_weights=start).model
    assert (model.information.status, model.eta.value) == ("noise", None)
    for found in (model.privacy.outputs, model.privacy.weights):
        assert (found.status, found.at_one_in_1000.status) == ("noise", "noise")
        assert found.value == pytest.approx(0.01, abs=0.008)
    assert "does not show that the model is private" in " ".join(capsys.readouterr().out.split())


def test_without_its_initial_weights_a_model_is_still_audited_and_told_what_it_lacks():
    module, train = network(), batches(noise(600, 0))
    fit(module, [], train, max_epochs=30)
    report = measure_model(module, train, batches(noise(600, 1)))
    assert report.model.privacy.weights.low > 0.1
    assert any("`initial_weights`" in note for note in report.notes)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda module: module, "must be a `state_dict`"),
        (lambda module: module.net.state_dict(), r"has no net\.0\.weight"),
        (lambda module: module.state_dict(), "equals the trained weights"),
    ],
)
def test_initial_weights_that_cannot_be_the_modules_are_refused(given, message):
    module = network()
    with pytest.raises(SetupError, match=message):
        measure_model(module, batches(noise(50, 0)), batches(noise(50, 1)), initial_weights=given(module))


def test_too_few_held_out_examples_give_no_rate_and_no_list():
    callback = measure(network(), batches(noise(300, 0)), batches(noise(60, 1)), runs=0, trainer={"max_epochs": 30})
    assert "needs 100 held-out examples" in callback.report.model.privacy.weights.reason
    assert callback.report.model.information.status != "unavailable"
    assert not (callback.out / "exposed.csv").exists()


def test_held_out_data_of_another_kind_gives_no_audit():
    x, y = noise(600, 1).tensors
    callback = measure(network(), batches(noise(1200, 0)), batches(TensorDataset(5 * x, y)), runs=0)
    assert "a check failed" in callback.report.model.privacy.outputs.reason
    assert not (callback.out / "exposed.csv").exists()


def test_a_loss_without_a_gradient_is_audited_by_its_outputs_alone():
    def loss_fn(module, batch):
        return nn.functional.cross_entropy(module(batch[0]), batch[1], reduction="none").detach()

    options = {"runs": 0, "loss_fn": loss_fn, "trainer": {"max_epochs": 40}}
    model = measure(network(), batches(noise(300, 0)), batches(noise(300, 1)), **options).report.model
    assert "no gradient" in model.privacy.weights.reason
    assert model.privacy.outputs.value is not None
    assert model.information.value == model.information_in_outputs.value > 50
    assert "`loss_range`" in model.bounds["contraction"].reason


def test_plain_examples_from_before_a_split_keep_the_indices_of_the_loaders_dataset():
    source = noise(900, 0)
    train, options = Subset(source, range(899, 499, -1)), {"runs": 0, "trainer": {"max_epochs": 20}}
    report = measure(network(), batches(train), batches(noise(400, 1)), unaugmented_dataset=source, **options).report
    flagged = report.model.privacy.exposed
    assert len(flagged) > 40
    assert all(each.source_index == 899 - each.index for each in flagged)
