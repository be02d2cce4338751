"""What copies cannot reproduce of the user's Trainer is named."""

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins.precision import MixedPrecision, Precision
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

from gencallbacks._isolation.isolation import Snapshot
from gencallbacks._study.plugins import plugin_notes
from gencallbacks._train.learner import Learner
from tests.support.training import QUIET, Net, measure


class Noisy(Precision):
    pass


class Averaging(SingleDeviceStrategy):
    pass


class Simulated(CPUAccelerator):
    pass


def patched():
    plugin = Precision()
    plugin.pre_backward = lambda tensor, module: 0 * tensor
    return plugin


def notes(**options):
    return plugin_notes(Learner(Trainer(**{**QUIET, **options}), Net(), None, (), Snapshot()))


@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-true", "16-true", "bf16-mixed", "16-mixed"])
def test_what_the_precision_string_carries_needs_no_note(precision):
    assert notes(precision=precision) == []


def test_standard_plugins_and_strategies_need_no_note():
    assert notes(plugins=[MixedPrecision("bf16-mixed", "cpu")]) == notes(strategy=DDPStrategy(), devices=2) == []


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (lambda: {"plugins": [Noisy()]}, "plugin Noisy"),
        (lambda: {"plugins": [patched()]}, "settings of your precision plugin Precision"),
        (lambda: {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))]}, "MixedPrecision"),
        (lambda: {"strategy": Averaging()}, "strategy Averaging"),
        (lambda: {"strategy": DDPStrategy(ddp_comm_hook=fp16_compress_hook), "devices": 2}, "ddp_comm_hook"),
        (lambda: {"accelerator": Simulated()}, "accelerator Simulated"),
    ],
)
def test_anything_else_is_named(options, named):
    (note,) = notes(**options())
    assert named in note


def test_the_note_reaches_the_report():
    assert any("Noisy" in note for note in measure(trainer={"plugins": [Noisy()]}).report.notes)
