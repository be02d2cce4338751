import pytest
import torch
from torch import nn

from gencallbacks._train.weights import load_state, state_of, tensors
from tests.support.training import same_weights


@pytest.mark.parametrize("read", [state_of, tensors], ids=["arrays", "tensors"])
def test_a_state_is_loaded_as_a_copy(read):
    source, target = nn.Linear(2, 3), nn.Linear(2, 3)
    source.register_buffer("grown", torch.ones(4))
    target.register_buffer("grown", torch.zeros(1))
    load_state(target, read(source))
    assert same_weights(source, target)
    assert all(tensors(source)[name].data_ptr() != tensor.data_ptr() for name, tensor in tensors(target).items())
