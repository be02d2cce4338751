"""The simulated GPU computes what the CPU does, and is as strict as a real one."""

import numpy as np
import pytest
import torch

from tests.support.training import fit, same_weights, seeded

pytestmark = [pytest.mark.main_path, pytest.mark.usefixtures("simulator")]


def test_a_fit_equals_the_cpus_bit_for_bit(gpu):
    def trained(accelerator):
        model = seeded()
        model.configure_optimizers = lambda: torch.optim.Adam(model.parameters(), 0.02, foreach=False)
        fit(model, [], accelerator=accelerator, devices=1)
        return model

    assert same_weights(trained(gpu), trained("cpu"))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (np.asarray, "convert"),
        (lambda there: there * torch.ones(4), "same device"),
        (lambda there: there.normal_(generator=torch.Generator()), "generator"),
        (lambda there: there.new_empty(2**32 + 1), "out of memory"),
    ],
    ids=["numpy", "two devices", "generator", "memory"],
)
def test_what_a_real_gpu_refuses_raises(gpu, mistake, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        mistake(torch.arange(4.0, device=gpu))
