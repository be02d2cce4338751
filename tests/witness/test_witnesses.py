"""The witnesses against their formulas, and each kind of layer against a plainer one that computes the same."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import mannwhitneyu
from torch import nn
from torch.utils.checkpoint import checkpoint

from gencallbacks._state.weights import state_of
from gencallbacks._witness import moments, whitened, witnesses
from gencallbacks._witness.autograd import NoGradient
from gencallbacks._witness.witnesses import Forward


def found(module, x, score=None, start=None, layers=None, batch=20, **options):
    """By default all weights are one layer that began at 0, and the score is some smooth function of the output."""
    score = score or (lambda part: torch.sin(module(part)).flatten(1).sum(dim=1))
    layers = layers or {"all": [name for name, _ in module.named_parameters()]}

    def batches():
        return [Forward(len(part), partial(score, part)) for part in x.split(batch)]

    by_layer = witnesses.witnesses(module.eval(), start or {}, layers, batches, len(x), **options)
    return by_layer.get("all", by_layer)


def assert_alike(first, second, tolerance=2e-3):
    assert first.std(axis=0).min() > 0
    assert (np.abs(first - second).max(axis=0) <= tolerance * np.abs(first).max(axis=0)).all()


class Using(nn.Module):
    """A module with these parts and this forward pass."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.run = forward
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part.detach().clone()) if isinstance(part, torch.Tensor) else part)

    def forward(self, x):
        return self.run(self, x)


@pytest.fixture
def unscaled(monkeypatch):
    monkeypatch.setattr(moments, "_FEWEST_FOR_A_SLOPE", 10**9)


@pytest.fixture
def all_positions(monkeypatch):
    monkeypatch.setattr(whitened, "_STEEPEST_POSITIONS", 10**9)


@pytest.fixture
def no_fallback(monkeypatch):
    monkeypatch.setattr(witnesses, "UntappedWeight", lambda weight: pytest.fail("a weight was not tapped"))


@pytest.mark.usefixtures("unscaled", "no_fallback")
@pytest.mark.parametrize("block", [1024, 4])
def test_a_linear_layers_witnesses_are_their_formulas(monkeypatch, block):
    monkeypatch.setattr(moments, "_LARGEST_BLOCK", block)
    layer, began, x = nn.Linear(7, 3), nn.Linear(7, 3), torch.randn(50, 7) * torch.arange(1, 8)
    a, d = F.pad(x, (0, 1), value=1).double(), torch.cos(layer(x)).detach().double()

    def inverse(rows, damping):
        places = torch.arange(rows.shape[1]) // block
        moment = rows.T @ rows / len(rows) * (places[:, None] == places)
        return torch.linalg.inv(moment + damping * moment.diag().mean() * torch.eye(len(moment)))

    A, C = inverse(a, moments.INPUT_DAMPING), inverse(d, moments.GRADIENT_DAMPING)
    change = torch.cat([layer.weight - began.weight, (layer.bias - began.bias)[:, None]], dim=1).detach().double()
    e = a @ A @ change.T
    expected = [(d @ C * e).sum(1), (a @ A * a).sum(1) * (d @ C * d).sum(1), (e @ C * e).sum(1)]
    assert_alike(torch.stack(expected, dim=1).numpy(), found(layer, x, start=state_of(began)))
    assert_alike(expected[0][:, None].numpy(), found(layer, x, start=state_of(began), write_only=True))


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize(
    "options",
    [{}, {"stride": (2, 1), "padding": (1, 0)}, {"dilation": 2, "padding": 1}, {"padding": "same", "bias": False}],
    ids=str,
)
def test_a_convolution_is_a_linear_layer_on_its_patches(options):
    convolution, x = nn.Conv2d(2, 3, (2, 3), **options), torch.randn(40, 2, 4, 4)
    linear = nn.Linear(12, 3, convolution.bias is not None)
    linear.load_state_dict({name: each.reshape(3, -1).squeeze(1) for name, each in convolution.state_dict().items()})

    def patches(images):
        if options.get("padding") == "same":
            return F.unfold(F.pad(images, (1, 1, 0, 1)), (2, 3)).mT
        return F.unfold(images, (2, 3), **options).mT

    assert_alike(found(linear, patches(x)), found(convolution, x))


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize(("kind", "shape"), [(nn.Conv1d, (6,)), (nn.Conv3d, (6, 1, 1))])
def test_convolutions_of_other_dimensions_are_alike(kind, shape):
    flat, x = nn.Conv2d(2, 3, (3, 1)), torch.randn(40, 2, 6, 1)
    other = kind(2, 3, (3, *shape[1:]))
    other.load_state_dict({"weight": flat.weight.reshape(other.weight.shape), "bias": flat.bias})
    assert_alike(found(flat, x), found(other, x.reshape(40, 2, *shape)))


@pytest.mark.usefixtures("unscaled", "no_fallback")
@pytest.mark.parametrize("groups", [2, 4])
@pytest.mark.usefixtures("all_positions")
def test_a_grouped_convolution_is_the_sum_of_its_groups(groups):
    grouped, x = nn.Conv2d(4, 8, 3, groups=groups), torch.randn(40, 4, 5, 5)
    parts = nn.ModuleList(nn.Conv2d(4 // groups, 8 // groups, 3) for _ in range(groups))
    for part, weight, bias in zip(parts, grouped.weight.chunk(groups), grouped.bias.chunk(groups), strict=True):
        part.load_state_dict({"weight": weight, "bias": bias})

    def forward(self, images):
        return torch.cat([part(each) for part, each in zip(self.parts, images.chunk(groups, 1), strict=True)], 1)

    assert_alike(found(Using(forward, parts=parts), x), found(grouped, x))


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize(
    "options",
    [{}, {"stride": 2, "padding": 1, "output_padding": 1}, {"dilation": 2, "bias": False}, {"stride": 2, "padding": 3}],
    ids=str,
)
def test_a_transposed_convolution_is_a_linear_layer_on_its_patches(axes, options):
    kind, x = getattr(nn, f"ConvTranspose{axes}d"), torch.randn(40, 2, *(5, 4, 4)[:axes])
    layer, size = kind(2, 3, (3, 2, 2)[:axes], **options), 2 * (3, 6, 12)[axes - 1]
    # With the identity as its weight, the same layer gives each position's patch.
    spread = kind(2, size, layer.kernel_size, **{**options, "bias": False}).requires_grad_(False)
    spread.weight.copy_(torch.eye(size).reshape(size, 2, *layer.kernel_size).transpose(0, 1))
    linear = nn.Linear(size, 3, layer.bias is not None)
    linear.load_state_dict({**layer.state_dict(), "weight": layer.weight.transpose(0, 1).flatten(1)})
    assert_alike(found(linear, spread(x).flatten(2).mT), found(layer, x))


def test_a_transposed_convolution_in_groups_keeps_the_fallback():
    witnessed = found(nn.ConvTranspose2d(4, 4, 2, groups=2), torch.randn(40, 4, 3, 3))
    assert witnessed.any(axis=0).tolist() == [True, False, False]


@pytest.mark.usefixtures("unscaled", "no_fallback")
def test_an_embedding_is_a_linear_layer_on_one_hot_rows(monkeypatch):
    monkeypatch.setattr("gencallbacks._witness.whitened._TABLE_DAMPING", moments.INPUT_DAMPING)
    table, tokens = nn.Embedding(9, 4), torch.randint(9, (40, 5)) // torch.randint(1, 3, (40, 5))
    linear = Using(lambda self, x: F.linear(x, self.weight), weight=table.weight.T.contiguous())
    assert_alike(found(linear, F.one_hot(tokens, 9).float()), found(table, tokens))


WAYS = {
    "transposed": lambda self, x: x @ self.weight.T,
    "matmul": lambda self, x: torch.matmul(x, self.weight.transpose(0, 1)),
    "addmm, flattened": lambda self, x: torch.addmm(torch.zeros(3), x.flatten(0, 1), self.weight.t()).view(len(x), -1),
    "time first": lambda self, x: F.linear(x.transpose(0, 1), self.weight).transpose(0, 1),
    "time first, flattened": lambda self, x: (
        F.linear(x.transpose(0, 1).flatten(0, 1), self.weight).view(4, len(x), 3).transpose(0, 1)
    ),
    "step by step": lambda self, x: torch.stack([F.linear(step, self.weight) for step in x.unbind(1)], dim=1),
    "changed in place": lambda self, x: F.linear(x, self.weight).mul_(2) / 2,
    "padded": lambda self, x: F.linear(F.pad(x, (0, 0, 0, 3), value=7), self.weight)[:, :4],
}


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.usefixtures("all_positions")
def test_it_does_not_matter_how_a_product_is_written(way):
    # As many steps as examples in a batch, so that shapes cannot tell the two axes apart.
    linear, x = nn.Linear(10, 3, bias=False), torch.randn(40, 4, 10) * torch.arange(1, 11)
    assert_alike(found(linear, x, batch=4), found(Using(WAYS[way], weight=linear.weight), x, batch=4))


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize(("batch_first", "keys"), [(True, 8), (False, 8), (True, 5)])
def test_attention_is_four_linear_layers(batch_first, keys):
    attention, x = nn.MultiheadAttention(8, 2, batch_first=batch_first, kdim=keys, vdim=keys), torch.randn(40, 3, 8)
    nn.init.normal_(attention.in_proj_bias)
    own = [attention.q_proj_weight, attention.k_proj_weight, attention.v_proj_weight]
    maps = nn.ModuleList([nn.Linear(8, 8), nn.Linear(keys, 8), nn.Linear(keys, 8), copy.deepcopy(attention.out_proj)])
    matrices = attention.in_proj_weight.chunk(3) if keys == 8 else own
    for linear, weight, bias in zip(maps, matrices, attention.in_proj_bias.chunk(3), strict=False):
        linear.load_state_dict({"weight": weight, "bias": bias})

    def by_hand(self, x):
        given = zip(self.maps, (x, x[..., :keys], x[..., :keys]), strict=False)
        heads = [linear(each).unflatten(-1, (2, 4)).transpose(1, 2) for linear, each in given]
        return self.maps[3](F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))

    def packed(self, x):
        x = x if batch_first else x.transpose(0, 1)
        output = self.attention(x, x[..., :keys], x[..., :keys])[0]
        return output if batch_first else output.transpose(0, 1)

    assert_alike(found(Using(by_hand, maps=maps), x), found(Using(packed, attention=attention), x), 0.02)


@pytest.mark.usefixtures("no_fallback")
def test_a_tied_weight_is_the_sum_of_its_uses():
    table, tokens = nn.Embedding(9, 4), torch.randint(9, (40, 5))
    tied = Using(lambda self, x: self.table(x).tanh() @ self.table.weight.T, table=table)
    apart = Using(lambda self, x: self.table(x).tanh() @ self.head.T, table=table, head=table.weight)
    assert_alike(found(apart, tokens), found(tied, tokens))


def test_a_table_that_all_examples_share_does_not_mix_their_witnesses():
    # Its gradient is a sum over the batch, and it has as many rows as a batch has examples.
    module = Using(lambda self, x: x * self.places(torch.arange(4)), places=nn.Embedding(4, 3))
    x = torch.randn(40, 4, 3)
    x[20:] = x[:20].flip(0).roll(1, 0)
    write = found(module, x, batch=4)[:, :1]
    assert_alike(write[20:], np.roll(write[:20][::-1], 1, 0), 0.02)


def lora(product):
    frozen = nn.Linear(24, 24).requires_grad_(False)
    parts = {"frozen": frozen, "down": torch.randn(16, 24) / 5, "up": torch.zeros(24, 16)}
    return Using(lambda self, x: (self.frozen(x) + product(self, x)).tanh(), **parts)


BODIES = {
    "LSTM": lambda: Using(lambda self, x: self.rnn(x)[0], rnn=nn.LSTM(24, 24, batch_first=True)),
    "GRU": lambda: Using(lambda self, x: self.rnn(x)[0], rnn=nn.GRU(24, 24, batch_first=True)),
    "encoder layer": lambda: nn.TransformerEncoderLayer(24, 2, 48, dropout=0, batch_first=True),
    "checkpointed encoder layer": lambda: Using(
        lambda self, x: checkpoint(self.layer, x, use_reentrant=False), layer=BODIES["encoder layer"]()
    ),
    "LoRA": lambda: lora(lambda self, x: x @ self.down.T @ self.up.T),
    "merged LoRA": lambda: lora(lambda self, x: F.linear(x, self.up @ self.down)),
    "weight norm": lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(24, 24)), nn.Tanh()),
    "vectors": lambda: Using(
        lambda self, x: (x * self.gain + self.shift).tanh(), gain=torch.ones(1, 4, 24), shift=torch.zeros(1, 4, 24)
    ),
}


@pytest.mark.parametrize("body", BODIES)
def test_write_is_higher_on_the_examples_that_a_layer_trained_on_and_on_no_others(body):
    module, x, targets = BODIES[body](), torch.randn(900, 4, 24), torch.randn(900, 4, 24)
    start = state_of(module)
    trained = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}

    def score(rows):
        return (module(x[rows]) * targets[rows]).sum(dim=(1, 2))

    optimizer = torch.optim.Adam(trained.values(), 0.003)
    for _ in range(10):
        optimizer.zero_grad()
        (-score(slice(300)).mean()).backward()
        optimizer.step()
    before = state_of(module)
    write = found(module, torch.arange(900), score, start, {"all": list(trained)}, batch=30, write_only=True)
    members, others, more = write.reshape(3, 300)
    assert mannwhitneyu(members, others).statistic / 300**2 > 0.6
    assert abs(mannwhitneyu(others, more).statistic / 300**2 - 0.5) < 0.07
    assert all(np.array_equal(array, before[name]) for name, array in state_of(module).items())


def test_the_fallback_agrees_with_the_tap_on_a_linear_layer():
    linear, x = nn.Linear(10, 3, bias=False), torch.randn(2000, 10) * torch.arange(1, 11) / 10
    hidden = Using(lambda self, x: F.linear(x, 1 * self.weight), weight=linear.weight)
    tapped, untapped = (found(each, x, batch=4, write_only=True)[:, 0] for each in (linear, hidden))
    assert np.corrcoef(tapped, untapped)[0, 1] > 0.95
    assert np.std(untapped) == pytest.approx(np.std(tapped), rel=0.2)


def test_an_adaptive_optimisers_scaling_is_undone_and_plain_descent_is_left_alone():
    x, layer = torch.randn(300, 60) * torch.logspace(-1, 0, 60), nn.Linear(60, 30, bias=False)
    signals = torch.randn(300, 30)
    descent = signals[:150].T @ x[:150]

    def write(change):
        layer.weight.data = change
        return found(layer, torch.arange(300), lambda rows: (layer(x[rows]) * signals[rows]).sum(dim=1))[:, 0]

    plain, adaptive = write(descent.clone()), write(descent / x.square().mean(dim=0).sqrt())
    assert np.corrcoef(plain, adaptive)[0, 1] > 0.99
    assert mannwhitneyu(plain[:150], plain[150:]).statistic / 150**2 > 0.97


def test_a_layer_that_has_not_moved_writes_nothing():
    module, x = nn.Sequential(nn.Linear(5, 4), nn.LayerNorm(4), nn.Linear(4, 3)), torch.randn(40, 5)
    start = {name: array for name, array in state_of(module).items() if not name.startswith("2")}
    layers = {place: [f"{place}.weight", f"{place}.bias"] for place in "012"}
    by_layer = found(module, x, start=start, layers=layers, write_only=True)
    assert [bool(by_layer[place].any()) for place in "012"] == [False, False, True]


def test_frozen_weights_get_witnesses_and_stay_frozen():
    layer, x = nn.Linear(5, 3), torch.randn(40, 5)
    expected = found(layer, x)
    with torch.no_grad():
        assert_alike(expected, found(layer.requires_grad_(False), x))
    assert [(weight.requires_grad, weight.grad) for weight in layer.parameters()] == [(False, None)] * 2


def test_a_score_without_a_gradient_says_so():
    layer = nn.Linear(5, 3)
    with pytest.raises(NoGradient):
        found(layer, torch.randn(40, 5), lambda x: layer(x).argmax(dim=1).float())


def test_the_moments_come_from_exactly_the_same_share_of_each_set(monkeypatch):
    x, module, observed = torch.randn(4500, 20), nn.Linear(20, 1), []
    x[4000:, 0] = 1000
    add = moments.Moment.add
    monkeypatch.setattr(moments.Moment, "add", lambda self, rows: (observed.append(rows[:, 0]), add(self, rows)))
    batches = [
        Forward(500, partial(lambda part: module(part)[:, 0], part), (at / len(side), (at + 500) / len(side)))
        for side in x.split(4000)
        for at, part in zip(range(0, 4000, 500), side.split(500), strict=False)
    ]
    found = witnesses.witnesses(module, {}, {"all": ["weight", "bias"]}, lambda: batches, 4500)["all"]
    firsts = torch.cat([rows[:, 0] for rows in observed if rows.shape[1] == 21])
    # 512 of the 4500 are needed.
    assert (int(((firsts != 0) & (firsts != 1000)).sum()), int((firsts == 1000).sum())) == (455, 57)
    assert np.count_nonzero(found[:, 0]) == 4500
