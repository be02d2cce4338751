import time

import pytest
import torch
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torchmetrics import MeanMetric

from gencallbacks._train.logging_hooks import notes_of, notes_of_validation, read_note
from tests.support.training import Net

SEEN = []


class Hooked(Net):
    def __init__(self):
        super().__init__()
        self.mean, self.outputs, self.queue, self.teacher = MeanMetric(), [], nn.ModuleList(), nn.Linear(8, 3)
        self.average = torch.optim.swa_utils.AveragedModel(self.teacher)

    def shrink(self):
        self.teacher.weight.data.mul_(0.5)

    def report(self):
        self.log("mean", torch.stack(self.outputs).mean())
        self.outputs.clear()


def hooked(hook, body):
    scope = {"time": time, "torch": torch, "grad_norm": grad_norm, "SEEN": SEEN}
    exec(f"def {hook}(self, *args):\n    {body}", scope)
    return type("Module", (Hooked,), {hook: scope[hook]})()


@pytest.mark.parametrize(
    ("body", "notes"),
    [
        ("self.log('mean', self.mean.compute()); self.mean.reset()", set()),
        ("self.log_dict(grad_norm(self, 2))", set()),
        ("self.log('lr', self.optimizers().param_groups[0]['lr'] / self.lr)", set()),
        ("print(f\"{self.current_epoch}: {self.trainer.callback_metrics['loss']:.3f}\")", set()),
        ("self.logger.experiment.add_histogram('w', self.teacher.weight, self.global_step)", set()),
        ("self.began = time.time()", {"began"}),
        ("self.report()", {"outputs"}),
    ],
)
def test_a_hook_that_only_logs_is_known_with_its_notes(body, notes):
    assert notes_of(hooked("on_train_epoch_end", body), "on_train_epoch_end") == notes


@pytest.mark.parametrize(
    "body",
    [
        "self.shrink()",
        "self.teacher.weight.data.mul_(0.5)",
        "self.teacher.requires_grad_(False)",
        "self.teacher.weight.requires_grad = False",
        "self.teacher = self.net",
        "self.teacher(torch.ones(1, 8))",
        "self.forward(torch.ones(1, 8))",
        "self(torch.ones(1, 8))",
        "[layer(torch.ones(1, 8)) for layer in self.net]",
        "self.average.update_parameters(self.teacher)",
        "self.queue.append(self.teacher)",
        "self.optimizers().param_groups[0]['lr'] = 0",
        "self.optimizers().param_groups[0].update(lr=0)",
        "self.lr_schedulers().step()",
        "self.trainer.should_stop = True",
        "self.hparams.update(noise=1)",
        "self.training = False",
        "self.eval()",
        "torch.manual_seed(0)",
        "torch.rand(1)",
        "setattr(self, 'lr', 0)",
        "SEEN.append(1)",
        "w = self.teacher.weight; w *= 2",
    ],
)
def test_a_hook_that_may_shape_the_training_is_not(body):
    assert notes_of(hooked("on_train_epoch_end", body), "on_train_epoch_end") is None


def test_a_hook_that_ends_the_epoch_is_not():
    module = hooked("on_train_batch_start", "return -1 if self.global_step > 99 else None")
    assert notes_of(module, "on_train_batch_start") is None


@pytest.mark.parametrize(
    ("body", "notes"),
    [
        ("self.outputs.append(self(args[0]))", {"outputs"}),
        ("self.teacher.weight.requires_grad = False", None),
        ("self.optimizers().param_groups[0]['lr'] = 0", None),
        ("SEEN.append(1)", None),
        ("self.report()", {"outputs"}),
        ("self.shrink()", None),
    ],
)
def test_validation_may_only_store_notes(body, notes):
    assert notes_of_validation(hooked("validation_step", body)) == notes


@pytest.mark.parametrize(
    ("method", "body", "read"),
    [
        ("training_step", "self.outputs.append(1)", False),
        ("training_step", "self.outputs += [1]", False),
        ("training_step", "return self.outputs is None", True),
        ("training_step", "return hasattr(self, 'outputs')", True),
        ("training_step", "self.report()", True),
        ("forward", "return 1 if self.training else self.outputs", True),
        ("test_step", "return self.outputs", False),
    ],
)
def test_a_note_that_training_or_scoring_reads_is_found(method, body, read):
    assert read_note(hooked(method, body), {"outputs"}) == "outputs" * read
