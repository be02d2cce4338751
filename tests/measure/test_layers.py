import numpy as np
import pytest
import torch
from torch import nn
from torchvision.models import resnet18

from gencallbacks._measure import gradients, measurements
from gencallbacks._measure.layers import find_layers
from gencallbacks._scoring.first_use import order_of_use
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
def test_layers_that_a_path_bypasses_have_an_eta_and_grouping_them_keeps_the_share_that_reaches_the_outputs():
    def study(**options):
        train = loader(400, batch_size=200)
        return measure(around(Skipping), train, runs=8, twins=0, trainer={"max_epochs": 40}, **options).report

    single, grouped = study(), study(layers={"a": ["net.a"], "block": ["net.[bc]"], "d": ["net.d"]})
    for report, layers in [(single, 4), (grouped, 3)]:
        etas = [layer.eta.value for layer in report.layers]
        assert len(etas) == layers
        assert np.prod(etas) == pytest.approx(report.contraction.eta.value**layers)
    assert single.contraction.eta.low**4 <= grouped.contraction.eta.value**3 <= single.contraction.eta.high**4


@pytest.mark.slow
def test_large_layers_are_sketched_and_gradients_not_kept_without_changing_the_figures(in_workers):
    def study(out):
        return measure(
            around(lambda: nn.Sequential(nn.Linear(8, 9000), nn.ReLU(), nn.Linear(9000, 3)), lr=1e-3), out=out
        )

    in_workers(gradients, "_CACHED_FLOATS", 0)
    small = study("small")
    in_workers(gradients, "_CACHED_FLOATS", gradients._CACHED_FLOATS)
    in_workers(measurements, "_EXACT_SIZE", 10**9)
    exact = study(small.out.parent / "exact")
    assert [runs_of(each.out)[0].weights["net.0"].size for each in (small, exact)] == [2**14, 81_000]
    assert small.report.transport.R.value == pytest.approx(exact.report.transport.R.value, rel=0.02)
    assert small.report.transport.upper.value == pytest.approx(exact.report.transport.upper.value, rel=0.02)
    assert small.report.transport.lower.value == pytest.approx(exact.report.transport.lower.value, rel=1e-4)


def test_a_layer_that_training_leaves_alone_has_nothing_written_in_it():
    class OnlyTheHeadLearns(Net):
        def configure_optimizers(self):
            return torch.optim.Adam(self.net[2].parameters(), lr=0.05)

    witnesses = runs_of(measure(seeded(OnlyTheHeadLearns)).out)[0].witnesses
    assert not witnesses["net.0"][0].any()
    assert witnesses["net.2"][0].all()


@pytest.mark.slow
def test_layers_whose_activations_are_not_batch_first_have_witnesses_too():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.gru, self.head = nn.Linear(4, 6), nn.GRU(6, 6), nn.Linear(6, 3)

        def forward(self, x):
            return self.head(self.gru(self.embed(x.view(-1, 2, 4).transpose(0, 1)))[0][-1])

    callback = measure(around(Recurrent))
    assert [layer.information.value is not None for layer in callback.report.layers] == [True] * 3
    # The GRU's are finite differences, of which a small one may round to 0.
    assert all(np.mean(values[0] != 0) > 0.9 for values in runs_of(callback.out)[0].witnesses.values())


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
