"""Which changes of a training give another study, and which do not."""

import pytest
import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gencallbacks._study.fingerprint import digest
from gencallbacks._train.settings import TrainerSettings
from gencallbacks.models import MLP
from tests.support.training import (
    QUIET,
    Net,
    around,
    blobs,
    loader,
    measure,
    seeded,
)


def relabelled():
    x, y = blobs().tensors
    y[7] = (y[7] + 1) % 3
    return DataLoader(TensorDataset(x, y), 16, shuffle=True)


def other_code():
    def forward(self, x):
        return 2 * self.net(x)

    return seeded(type("Net", (Net,), {"forward": forward}))


def dropout(p):
    return around(lambda: nn.Sequential(nn.Dropout(p), nn.Linear(8, 3)))


def scaled(factor):
    return seeded(type("Scaled", (Net,), {"forward": lambda self, x: factor * self.net(x)}))


@pytest.mark.slow
def test_every_change_of_the_learner_gets_its_own_study():
    def out(*args, **options):
        return measure(*args, defer=True, **options).out

    outs = [
        out(),
        out(seeded(lr=0.03)),
        out(Net()),
        out(other_code()),
        *(out(dropout(p)) for p in (0.1, 0.2)),
        *(out(scaled(factor)) for factor in (2, 3)),
        out(None, relabelled()),
        out(None, loader(batch_size=8)),
        out(trainer={"max_epochs": 3}),
        out(trainer={"gradient_clip_val": 1.0}),
        out(n=20),
        out(seed=1),
        out(match="steps"),
        out(layers=["net.0"]),
        *(out(loss_fn=loss_fn) for loss_fn in (lambda m, b: m(b[0])[:, 0], lambda m, b: m(b[0])[:, 1])),
    ]
    assert len(set(outs)) == len(outs)
    assert out(runs=9, eta=0.5, max_time="2h") == outs[0]


def test_trials_that_differ_only_in_the_optimisers_learning_rate_get_separate_studies():
    def out(rate):
        model = seeded()
        optimizer = torch.optim.SGD(model.parameters(), lr=rate)
        model.configure_optimizers = lambda: optimizer
        return measure(model, defer=True).out

    assert out(0.01) == out(0.01) != out(0.02)


def test_a_docstring_is_no_part_of_the_fingerprint():
    def out(docstring, factor=2):
        script = {"__name__": "script", "Net": Net}
        source = f"""
class Model(Net):
    {docstring}
    def forward(self, x):
        {docstring}
        if self.lr is None:
            return None
        return {factor} * self.net(x) if self.current_epoch else self.net(x)
"""
        exec(compile(source, "script.py", "exec"), script)
        return measure(seeded(script["Model"]), defer=True).out

    assert out("'One wording.'") == out("'Another.'") != out("'Another.'", factor=3)


def test_the_fingerprint_holds_values_and_none_of_this_packages_code(monkeypatch):
    def parts(**options):
        return digest(TrainerSettings.of(Trainer(**QUIET, **options))), digest(MLP(8, [4], 3, blocks=1))

    before = parts(max_epochs=3)
    monkeypatch.setattr(TrainerSettings, "added", lambda self: 1, raising=False)
    monkeypatch.setattr(MLP, "forward", lambda self, x: x)
    assert parts(max_epochs=3) == before
    assert parts(max_epochs=4)[0] != before[0]
    assert digest(MLP(8, [4], 3, blocks=1, lr=0.5)) != before[1]
    assert digest(32, 1, 0, (4000, 4), {"precision": "32-true"}) == "493e57a6efaa604d"


SCRIPT = """
from types import SimpleNamespace
import os, torch, torch.nn.functional as F
from tests.support.training import Net
{settings}
class Model(Net):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1]) * (1 + (batch_idx > 0) * {use})
"""


@pytest.mark.parametrize(
    ("settings", "use"),
    [
        ("S, unused = {}, os.urandom(4)", "S"),
        ("args = SimpleNamespace(s={})", "args.s"),
        ("cfg = dict(loss=dict(s={}))", "cfg['loss']['s']"),
        ("weights = torch.tensor([{}])", "weights[0]"),
        ("criterion = torch.nn.Softplus(beta={})", "criterion(torch.ones(()))"),
        ("def helper(): return {}", "helper()"),
    ],
)
def test_globals_count_if_the_module_uses_them(settings, use):
    def out(value):
        script = {"__name__": "script"}
        exec(compile(SCRIPT.format(settings=settings.format(value), use=use), "script.py", "exec"), script)
        return measure(seeded(script["Model"]), defer=True).out

    assert out(0.1) == out(0.1) != out(0.2)


def test_the_validation_data_counts_unless_copies_leave_it_out():
    def out(seed, **options):
        return measure(val=loader(seed=seed), defer=True, **options).out

    assert out(1) != out(2)
    assert out(1, validate=False) == out(2, validate=False)
