"""A twin's distance is told from the distance by which a training that is not deterministic strays by itself."""

import re

import numpy as np
import pytest
import torch

from gencallbacks._show.terminal import show_details
from gencallbacks._store.store import Store
from tests.support.recipes import Changed
from tests.support.training import measure, seeded

pytestmark = pytest.mark.slow


def straying(size):
    """Gradients with noise that no seed reaches, as a GPU's kernels add."""

    def change(module, loss, *_):
        noise = np.random.default_rng().normal(size=module.net[0].weight.shape)
        return loss + size * (torch.tensor(noise).float() * module.net[0].weight).sum()

    return seeded(Changed, change)


def test_a_deterministic_training_needs_no_rerun():
    found = measure(twins=4)
    assert not any(record.job.kind == "rerun" for record in Store(found.out).read_all()[1])
    assert (found.report.transport.upper.status, found.report.transport.upper.null) == ("ok", None)


def test_an_upper_cost_that_is_the_trainings_own_noise_is_flagged(capsys):
    report = measure(straying(0.2), twins=4, checkpoints=[1]).report
    upper = report.transport.upper
    assert (upper.status, report.bounds["transport_weights"].status) == ("noise", "noise")
    assert upper.value == pytest.approx(upper.null, rel=0.3)
    assert report.curve[0].transport.upper.status == report.layers[0].transport.upper.status == "noise"
    assert (report.twins, report.finished) == (4, True)
    show_details(report)
    assert re.search(r"transport cost of the weights.{,60}\(noise\)", " ".join(capsys.readouterr().out.split()))


def test_slight_noise_is_shown_beside_the_cost_and_not_flagged():
    upper = measure(straying(1e-4), twins=4).report.transport.upper
    assert upper.status == "ok"
    assert 0 < upper.null < upper.value / 20
