"""The figures that rest on gradients are right, or they are unavailable and say why."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models import resnet18

from gencallbacks._measure.gradient_check import WrongGradient, check_slopes, random_direction
from gencallbacks._measure.layers import find_layers
from gencallbacks._state.weights import state_of
from tests.support.training import around, measure, seeded


class Through(nn.Module):
    """Two layers, the first of which is called by `call(layer, x)`."""

    def __init__(self, call=nn.Module.__call__):
        super().__init__()
        self.first, self.head, self.call = nn.Linear(8, 16), nn.Linear(16, 3), call

    def forward(self, x):
        return self.head(self.call(self.first, x).relu())


def study(call):
    return measure(around(lambda: Through(call))).report


def reentrant(layer, x):
    return checkpoint(layer, x.clone().requires_grad_(), use_reentrant=True)


def reentrant_after_a_weight(layer, x):
    return checkpoint(torch.clone, layer(x), use_reentrant=True)


def per_sample_hook(layer, x):
    """Like a library for private training, it keeps inputs only while training, and needs them in each backward."""
    kept, output = [x] if layer.training else [], layer(x)
    if output.requires_grad:
        output.register_hook(lambda gradient: gradient + 0 * kept.pop().sum())
    return output


def clipped(layer, x):
    output = layer(x)
    if output.requires_grad:
        output.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return output


@pytest.mark.parametrize("call", [reentrant, clipped])
def test_wrong_gradients_cost_only_K(call):
    """The other figures are lower estimates along any direction that knows no coin."""
    report = study(call)
    assert "gradient for net.first is not how the score changes" in report.transport.K.reason
    assert report.bounds["transport_weights"].status == "unavailable"
    assert report.transport.lower.value <= report.transport.upper.value
    assert None not in (report.gap.value, report.layers[0].information.value)


@pytest.mark.parametrize(
    ("call", "reason"),
    [(reentrant_after_a_weight, "use_reentrant"), (per_sample_hook, "IndexError: pop from empty list")],
)
def test_gradients_that_fail_cost_only_their_own_figures(call, reason):
    report = study(call)
    first = report.layers[0]
    for figure in (report.transport.K, report.transport.lower, first.transport.lower, first.information, first.eta):
        assert (figure.status, reason in figure.note) == ("unavailable", True)
    assert report.bounds["transport_weights"].status == "unavailable"
    assert None not in (report.gap.value, report.transport.upper.value, report.information.value)


def test_checkpointing_that_is_not_reentrant_gives_the_plain_figures():
    saving, plain = study(lambda layer, x: checkpoint(layer, x, use_reentrant=False)), study(nn.Module.__call__)
    assert plain.transport.K.value > 0
    assert saving.transport == plain.transport


def test_a_model_with_its_own_autocast_is_measured_with_the_weights_that_are_loaded():
    def in_half(layer, x):
        with torch.autocast("cpu", torch.bfloat16):
            return layer(x).float()

    half, plain = study(in_half), study(nn.Module.__call__)
    assert half.transport.K.value == pytest.approx(plain.transport.K.value, rel=0.05)
    assert half.transport.lower.value == pytest.approx(plain.transport.lower.value, rel=0.05)


@pytest.mark.usefixtures("newer_tf32_settings")
def test_gradients_are_taken_under_the_newer_tf32_settings():
    plain = measure(out="plain").report
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    assert measure().report.transport.K == plain.transport.K
    assert (torch.backends.cudnn.enabled, torch.backends.cudnn.conv.fp32_precision) == (True, "ieee")


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 32), nn.Linear(32, 3)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 3)

    def forward(self, x):
        return self.head(self.encoder(self.embed(x)).mean(1))


def deep():
    return nn.Sequential(*(part for _ in range(12) for part in (nn.Linear(8, 8), nn.Tanh())), nn.Linear(8, 3))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "inputs"),
    [
        (lambda: resnet18(num_classes=3), lambda: torch.randn(8, 3, 16, 16)),
        (Tokens, lambda: torch.randint(20, (16, 6))),
        (deep, lambda: torch.randn(16, 8)),
    ],
    ids=["resnet", "transformer", "vanishing"],
)
def test_the_check_passes_true_gradients_of_deep_models_and_finds_one_layer_that_is_off(build, inputs):
    module, x = seeded(build).eval(), inputs()
    layers, before = find_layers(module, None), state_of(module)
    weights = {name: weight.detach().clone() for name, weight in module.named_parameters()}
    direction = random_direction(module, weights)

    def scores(rows):
        return -F.cross_entropy(module(rows), torch.zeros(len(rows), dtype=torch.long), reduction="none")

    along = []
    for row in x:
        gradients = dict(zip(weights, torch.autograd.grad(scores(row[None]), list(module.parameters())), strict=True))
        along.append([sum(float((gradients[n] * direction[n]).sum()) for n in layer.weights) for layer in layers])
    slopes = dict(zip(layers, np.transpose(along), strict=True))

    def check(claimed):
        check_slopes(claimed, direction, module, weights, lambda: scores(x).detach().numpy())

    check(slopes)
    for layer in layers[-4:]:
        for factor in (0, 2, -1):
            with pytest.raises(WrongGradient, match=layer.name):
                check({layer: factor * slopes[layer]})
    assert all(np.array_equal(array, before[name]) for name, array in state_of(module).items())


def test_a_loss_that_samples_has_its_gradient_checked_on_the_same_draws():
    report = study(lambda layer, x: layer(x) + 2 * torch.randn(len(x), 16))
    assert any("one fixed draw" in note for note in report.notes)
    assert report.transport.K.value > 0
