import numpy as np
import pytest
import torch
from torch import nn

from gencallbacks._state.weights import changed, load_state, state_of, state_on_disk, tensors
from tests.support.training import same_weights


@pytest.mark.parametrize("read", [state_of, tensors], ids=["arrays", "tensors"])
def test_a_state_is_loaded_as_a_copy(read):
    source, target = nn.Linear(2, 3), nn.Linear(2, 3)
    source.register_buffer("grown", torch.ones(4))
    target.register_buffer("grown", torch.zeros(1))
    load_state(target, read(source))
    assert same_weights(source, target)
    assert all(tensors(source)[name].data_ptr() != tensor.data_ptr() for name, tensor in tensors(target).items())


def test_a_state_on_disk_equals_one_in_memory_and_does_not_follow_the_module():
    module = nn.Sequential(nn.Linear(2, 3).bfloat16(), nn.BatchNorm1d(3), nn.Linear(0, 1, dtype=torch.complex64))
    in_memory, on_disk = state_of(module), state_on_disk(module)
    nn.init.zeros_(module[0].weight)
    np.testing.assert_equal(on_disk, in_memory)
    assert [each.dtype for each in on_disk.values()] == [each.dtype for each in in_memory.values()]
    assert changed(on_disk, module) == ["0.weight"]


def test_a_weight_that_stays_nan_has_not_changed():
    module = nn.Linear(2, 3)
    nn.init.constant_(module.weight, float("nan"))
    before = state_of(module)
    nn.init.zeros_(module.bias)
    assert changed(before, module) == ["bias"]
