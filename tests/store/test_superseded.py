"""Runs whose losses an earlier version read wrongly are trained again. All others are kept."""

from dataclasses import replace

import pytest
import torch.nn.functional as F

from gencallbacks import GeneralizationWarning
from gencallbacks._store.store import Store
from tests.support.scoring import WithLoss
from tests.support.training import files_of, measure, seeded

pytestmark = pytest.mark.slow


def study():
    return measure(seeded(WithLoss, lambda m, x, y: 1 + F.mse_loss(m(x)[:, 0], y.float())), out="out")


def as_version_1(dropped):
    store = Store("out")
    reference = store.read_reference()
    final = {**reference.final, "score": reference.final["score"] + dropped, "loss": reference.final["loss"] - dropped}
    store.write(replace(reference, final=final, scoring=1))


def test_a_study_whose_constant_was_dropped_is_set_aside_and_trained_again():
    expected = study().report
    as_version_1(dropped=1)
    with pytest.warns(GeneralizationWarning, match="old ones are kept in .*superseded-"):
        callback = study()
    assert (callback.report.gap, callback.report.loss_range) == (expected.gap, expected.loss_range)
    assert len(list(callback.out.glob("superseded-*/runs/*.safetensors"))) == 6


def test_an_earlier_study_whose_losses_are_right_trains_nothing():
    study()
    as_version_1(dropped=0)
    before = files_of("out/runs")
    study()
    assert files_of("out/runs") == before
