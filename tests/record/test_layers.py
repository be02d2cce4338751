import numpy as np
import pytest
import torch
from torch import nn
from torchvision.models import resnet18

from gencallbacks._record import gradients, measurements
from gencallbacks._record.layers import find_layers, order_of_use
from tests.support.training import Net, around, loader, measure, runs_of, seeded


class OutOfOrder(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.norm, self.frozen, self.first = (
            nn.Linear(8, 3),
            nn.BatchNorm1d(8),
            nn.Linear(8, 8),
            nn.Linear(8, 8),
        )
        self.tied = nn.Linear(8, 8, bias=False)
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)

    def forward(self, x):
        return self.head(self.tied(self.frozen(self.norm(self.first(x.to(self.head.weight.dtype))))))


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, x):
        x = self.a(x)
        return self.d(x + self.c(self.b(x).relu()))


def names(module, patterns=None):
    return [layer.name for layer in find_layers(module, patterns)]


def test_layers_are_in_forward_order_with_norms_attached_and_tied_or_frozen_weights_left_out():
    module = OutOfOrder()
    first, head = find_layers(module, None, order=order_of_use(module, lambda: module(torch.ones(2, 8))))
    assert (first.name, head.name) == ("first", "head")
    assert first.weights == ("norm.weight", "norm.bias", "first.weight", "first.bias")
    assert "norm.running_mean" in first.buffers


def test_deep_models_are_cut_between_blocks():
    assert names(resnet18()) == [
        "conv1",
        *(f"layer{stage}.{block}" for stage in range(1, 5) for block in range(2)),
        "fc",
    ]
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    assert names(nn.Sequential(nn.Embedding(5, 8), encoder, nn.Linear(8, 2))) == ["0", "1.layers.0", "1.layers.1", "2"]


def test_patterns_choose_and_group_layers():
    model = resnet18()
    assert names(model, ["layer?", "fc"]) == ["layer1", "layer2", "layer3", "layer4", "fc"]
    body, head = find_layers(model, {"head": ["fc"], "body": ["conv1", "bn1", "layer*"]})
    assert len(body.weights) + len(head.weights) == len(list(model.parameters()))
    with pytest.raises(ValueError, match="in two layers"):
        find_layers(model, ["layer1", "layer1.0"])


@pytest.mark.slow
def test_eta_is_withheld_where_a_path_bypasses_a_layer_and_grouping_keeps_the_prefactor():
    single = measure(around(Skipping), loader(400)).report
    assert [layer.eta.status for layer in single.layers] == ["ok", "unavailable", "unavailable", "ok"]
    grouped = measure(
        around(Skipping), loader(400), layers={"a": ["net.a"], "block": ["net.[bc]"], "d": ["net.d"]}
    ).report
    assert [layer.eta.status for layer in grouped.layers] == ["ok"] * 3
    assert grouped.contraction.eta.value**3 == pytest.approx(single.contraction.eta.value**4)


@pytest.mark.slow
def test_large_layers_are_sketched_and_gradients_not_kept_without_changing_the_figures(monkeypatch):
    def study(out):
        return measure(
            around(lambda: nn.Sequential(nn.Linear(8, 9000), nn.ReLU(), nn.Linear(9000, 3)), lr=1e-3), out=out
        )

    monkeypatch.setattr(gradients, "_CACHED_FLOATS", 0)
    small = study("small")
    monkeypatch.undo()
    monkeypatch.setattr(measurements, "_EXACT_SIZE", 10**9)
    exact = study(small.out.parent / "exact")
    assert [runs_of(each.out)[0].weights["net.0"].size for each in (small, exact)] == [2**14, 81_000]
    assert small.report.transport.R.value == pytest.approx(exact.report.transport.R.value, rel=0.02)
    assert small.report.transport.upper.value == pytest.approx(exact.report.transport.upper.value, rel=0.02)
    assert small.report.transport.lower.value == pytest.approx(exact.report.transport.lower.value, rel=1e-4)


def test_a_probe_depends_on_its_own_layer_alone():
    class OnlyTheHeadLearns(Net):
        def configure_optimizers(self):
            return torch.optim.Adam(self.net[2].parameters(), lr=0.05)

    first, second, *_ = runs_of(measure(seeded(OnlyTheHeadLearns)).out)
    assert np.array_equal(first.final["probes"][0], second.final["probes"][0])
    assert np.array_equal(first.final["probes"][1], first.final["score"])
    assert not np.array_equal(first.final["score"], second.final["score"])


@pytest.mark.slow
def test_activations_that_are_not_batch_first_cost_only_their_own_eta():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.gru, self.head = nn.Linear(4, 6), nn.GRU(6, 6), nn.Linear(6, 3)

        def forward(self, x):
            return self.head(self.gru(self.embed(x.view(-1, 2, 4)).transpose(0, 1))[0][-1])

    report = measure(around(Recurrent), loader(400)).report
    assert [layer.eta.status for layer in report.layers] == ["unavailable", "unavailable", "ok"]
    assert report.contraction.eta.status == "ok"


def test_a_swap_is_scored_with_batch_norm_statistics_that_fit_it():
    """The first layer's scale differs wildly between runs. BatchNorm undoes that, but only with fresh statistics."""

    class Rescaled(Net):
        def on_train_start(self):
            self.net[0].weight.data *= 10 ** (3 * torch.rand(()))

    def build():
        return nn.Sequential(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 3))

    runs = runs_of(measure(Rescaled(lr=0.0, net=seeded(build)), layers=["net.0", "net.2"]).out)
    assert all(run.final["probes"] == pytest.approx(runs[0].final["probes"][[1, 1]], abs=1e-3) for run in runs)
    assert runs[0].final["probes"].std() > 0.1


def test_a_buffer_that_does_the_learning_is_a_layer_and_a_counter_is_not():
    class RunningMean(Net):
        def __init__(self):
            super().__init__(net=nn.Linear(1, 1))
            self.register_buffer("mean", torch.zeros(8))
            self.register_buffer("steps", torch.zeros(()))

        def training_step(self, batch, batch_idx):
            self.mean += batch[0].sum(0) / 32
            self.steps += 1

    def squared_error(module, batch):
        return (batch[0] - module.mean).square().sum(1)

    report = measure(RunningMean(), loss_fn=squared_error, trainer={"max_epochs": 1}).report
    assert [layer.name for layer in report.layers] == ["mean", "net"]
    assert report.transport.upper.value == report.layers[0].transport.upper.value > 0
