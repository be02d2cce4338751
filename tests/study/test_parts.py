"""The readable settings of what a module holds."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

from gencallbacks import models
from gencallbacks._study.fingerprint import digest
from gencallbacks._study.readable_settings import settings_of
from tests.support.training import Net


def parts_of(module):
    return {name: value for name, value in settings_of("model", module).items() if name.startswith("self.")}


class Private(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.login, self.activation = 0.5, "me:hunter2", F.gelu

    @property
    def costly(self):
        raise AssertionError("The user's code was run.")


def test_numbers_and_functions_are_read_and_private_texts_and_metrics_are_not():
    module = Net(net=Private())
    module.loss, module.accuracy = partial(F.huber_loss, delta=2.0), MulticlassAccuracy(3)
    # Lightning makes `hparams` when it is first read.
    assert not module.hparams
    before = digest(module)
    assert parts_of(module) == {
        "self.loss": "huber_loss",
        "self.loss.delta": 2.0,
        "self.net": "Private",
        "self.net.scale": 0.5,
        "self.net.activation": "gelu",
    }
    assert digest(module) == before


def test_class_weights_and_frozen_weights_are_read():
    module = Net()
    module.criterion = nn.CrossEntropyLoss(torch.tensor([1, 0.1, 3]), reduction="sum")
    module.net[0].requires_grad_(False)
    found = parts_of(module)
    assert (found["self.criterion.weight"], found["self.criterion.reduction"]) == ("[1.0, 0.1, 3.0]", "sum")
    assert (found["self.net.frozen"], found["self.net.parameters"]) == (8 * 16 + 16, 8 * 16 + 16 + 16 * 3 + 3)


def test_depth_adds_no_entries_and_lazy_layers_do_no_harm():
    shallow, deep = (parts_of(Net(net=nn.Sequential(*(nn.LazyLinear(4) for _ in range(n))))) for n in (1, 300))
    assert deep == {**shallow, "self.net.layers": "300 LazyLinear"}


def test_a_shipped_model_lists_no_parts_and_its_subclass_does():
    class Mine(models.MLP):
        pass

    settings = settings_of("model", Mine())
    assert settings["self.net.Linear.out_features"] == "64 (3 times), 10"
    assert parts_of(models.MLP()) == {}
