from functools import partial

import pytest
import torch

from tests.support.workers import set_simulator


@pytest.fixture
def simulator(gpu):
    """The simulated GPU's settings and counters in this process, which are put back afterwards."""
    if (device := getattr(torch, "_second_device", None)) is None:
        pytest.skip("the GPU is a real one")
    before = {name: getattr(device, name) for name in ("capacity", "tf32", "noise")}
    yield device
    set_simulator(before)


@pytest.fixture
def simulator_in_workers(simulator, monkeypatch):
    """Gives a dict of the settings that the simulated GPU has in this test's workers. Each process has its own."""
    from gencallbacks._workers import isolation
    from tests.support.workers import begin_on_simulator

    settings = {}
    monkeypatch.setattr(isolation, "begin_study", partial(begin_on_simulator, settings))
    return settings
