"""A frozen trunk is computed once for each example, and the module gives what it would without that."""

import copy
import pickle

import pytest
import torch
from torch import nn

from gencallbacks._errors import EngineNotSupported
from gencallbacks._state.weights import state_of
from gencallbacks._trunk import frozen as trunks
from gencallbacks._trunk.frozen import FrozenTrunk

X = torch.randn(48, 8, generator=torch.Generator().manual_seed(1))
ROWS = []
SCALE = [1.0]


class Counting(nn.Linear):
    def forward(self, x):
        ROWS.append(len(x))
        return super().forward(x) * SCALE[0]


class Model(nn.Module):
    """`run(model, x)` gives the features, from the frozen parts `first`, `act` and `second`."""

    def __init__(self, run=None, second=None):
        super().__init__()
        self.first, self.act = Counting(8, 256), nn.ReLU(inplace=True)
        self.second, self.run = second or nn.Linear(256, 256), run
        self.requires_grad_(False).eval()
        self.head = nn.Linear(256, 3)

    def forward(self, x):
        return self.head(self.run(self, x) if self.run else self.second(self.act(self.first(x))))


@pytest.fixture(autouse=True)
def _nothing_counted():
    ROWS.clear()
    SCALE[0] = 1.0


def reused(model, trunk=None, start=None):
    start = start or state_of(model)
    trunk = FrozenTrunk(frozenset(name for name in start if "head" not in name)) if trunk is None else trunk
    return trunk, trunk.reused(model, start, training=True)


def test_each_example_is_computed_once_for_all_copies_and_only_the_last_output_is_kept():
    model = Model()
    expected, (trunk, context) = model(X), reused(model)
    with context:
        model(X)
    with reused(other := copy.deepcopy(model), trunk)[1]:
        other(X[:4])
        ROWS.clear()
        order = torch.randperm(48)
        found = torch.cat([other(X[rows]) for rows in order.split(7)])
    assert ROWS == []
    torch.testing.assert_close(found, expected[order])
    assert trunk.nbytes == 48 * 256 * 4
    assert "forward" not in vars(other.first)


def test_an_output_does_not_depend_on_the_batch_that_first_asked_for_it():
    model, features = Model(), []
    for size in (48, 5):
        with reused(model)[1]:
            features.append(torch.cat([model.second(model.first(part)) + 0 for part in X.split(size)]))
    assert torch.equal(*features)


def changed_in_place(model, x):
    hidden = model.first(x)
    model.act(hidden)
    return model.second(hidden) + hidden


def input_overwritten(model, x):
    x = x.clone()
    features = model.second(model.first(x))
    x.zero_()
    return features.mul_(2)


class Named(nn.Linear):
    def forward(self, x, *, mask, twice):
        return {"states": super().forward(x) * mask * (1 + twice), "attention": None}


class Keeping(nn.Linear):
    def forward(self, x):
        self.last = super().forward(x)
        return self.last.tanh()


class Centring(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(dim=0))


class Trimming(nn.Linear):
    """Its output is as long as the longest sequence of the batch, as that of a packed LSTM is."""

    def forward(self, x):
        lengths = (x[:, :8] > 0).sum(dim=1) + 1
        steps = torch.arange(int(lengths.max())) < lengths[:, None]
        return super().forward(x)[:, None] * steps[..., None]


class Mixing(nn.Linear):
    def forward(self, x, mask):
        return super().forward(x) + (x[:, :16] @ mask).sum(dim=1, keepdim=True)


class Measuring(nn.Linear):
    def forward(self, x):
        return super().forward(x), len(x)


class Scaling(nn.Linear):
    def forward(self, x):
        return super().forward(x / x.max())


def with_a_hook():
    second, seen = nn.Sequential(nn.Linear(256, 256), nn.Tanh()), []
    second[0].register_forward_hook(lambda _, __, output: seen.append(output))
    return Model(lambda m, x: m.second(m.first(x)) + seen[-1], second)


def with_dropout(run=None):
    model = Model(run, second=nn.Sequential(nn.Linear(256, 256), nn.Dropout(0.5)))
    return model.train()


VARIANTS = {
    "a skip connection": lambda: Model(changed_in_place),
    "an input that is overwritten": lambda: Model(input_overwritten),
    "keywords and a dict": lambda: Model(
        lambda m, x: m.second(m.first(x), mask=x[:, :1] > 0, twice=True)["states"], Named(256, 256)
    ),
    "a part that keeps its output": lambda: Model(lambda m, x: m.second(m.first(x)) + m.second.last, Keeping(256, 256)),
    "statistics of the batch": lambda: Model(second=Centring(256, 256)),
    "the largest value of the batch": lambda: Model(second=Scaling(256, 256)),
    "a shape that depends on the batch": lambda: Model(lambda m, x: m.second(m.first(x)).mean(1), Trimming(256, 256)),
    "a mask as large as the batch": lambda: Model(lambda m, x: m.second(m.first(x), torch.eye(16)), Mixing(256, 256)),
    "a number among the results": lambda: Model(lambda m, x: torch.mul(*m.second(m.first(x))), Measuring(256, 256)),
    "a fork after dropout": lambda: with_dropout(lambda m, x: (lambda h: m.act(h + 0) - h)(m.second(m.first(x)))),
    "a forward hook": with_a_hook,
    "dropout": with_dropout,
}


@pytest.mark.parametrize("make", VARIANTS.values(), ids=VARIANTS)
def test_the_module_gives_the_same_and_draws_the_same(make):
    def outputs():
        torch.manual_seed(1)
        return torch.cat([model(part) for size in (16, 7, 1) for part in X.split(size)])

    model = make()
    expected = outputs()
    with reused(model)[1]:
        torch.testing.assert_close(outputs(), expected, atol=1e-5, rtol=1e-4)


def test_gradients_by_the_input_and_by_weights_that_are_unfrozen_are_right():
    def gradients():
        x = X.clone().requires_grad_()
        by_input = torch.autograd.grad(model(x).sum(), x)
        model.second.requires_grad_(True)
        by_weight = torch.autograd.grad(model(X).sum(), model.second.weight)
        model.second.requires_grad_(False)
        return by_input, by_weight

    model = Model()
    expected = gradients()
    with reused(model)[1]:
        model(X)
        torch.testing.assert_close(gradients(), expected)


def test_other_weights_or_settings_are_not_looked_up():
    model = Model(second=nn.Sequential(nn.Linear(256, 256), nn.LeakyReLU(0.1)))
    plain = copy.deepcopy(model)
    with reused(model)[1]:
        model(X)
        for each in (model, plain):
            each.second[1].negative_slope = 0.5
        torch.testing.assert_close(model(X), plain(X))
        for each in (model, plain):
            each.second[0].weight.mul_(2)
        torch.testing.assert_close(model(X), plain(X))


def test_a_trunk_that_changes_in_a_hidden_way_ends_the_training(monkeypatch):
    monkeypatch.setattr(trunks, "_CALLS_BETWEEN_CHECKS", 1)
    model = Model()
    with reused(model)[1]:
        model(X)
        SCALE[0] = 1.1
        with pytest.raises(EngineNotSupported, match="`first` changed"):
            model(X)


def test_what_validation_has_computed_can_be_trained_on_and_autocast_gets_its_own():
    model = Model()
    with torch.autocast("cpu"):
        expected = model.second(model.act(model.first(X)))
    with reused(model)[1]:
        with torch.inference_mode():
            model(X.clone())
        model(X).sum().backward()
        with torch.autocast("cpu"):
            found = model.second(model.act(model.first(X))) + 0
    assert model.head.weight.grad.abs().sum() > 0
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_the_module_uses_its_own_weights(copied):
    model = Model()
    with reused(model)[1]:
        other = copied(model)
    other.second.weight.zero_()
    torch.testing.assert_close(other(X), other.head(other.second.bias).expand(48, -1))
