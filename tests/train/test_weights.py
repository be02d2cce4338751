import copy

import pytest
import torch
from torch import nn

from gencallbacks._train.weights import Emptied, changed, load_state, state_of, tensors
from tests.support.training import same_weights


@pytest.mark.parametrize("read", [state_of, tensors], ids=["arrays", "tensors"])
def test_a_state_is_loaded_as_a_copy(read):
    source, target = nn.Linear(2, 3), nn.Linear(2, 3)
    source.register_buffer("grown", torch.ones(4))
    target.register_buffer("grown", torch.zeros(1))
    load_state(target, read(source))
    assert same_weights(source, target)
    assert all(tensors(source)[name].data_ptr() != tensor.data_ptr() for name, tensor in tensors(target).items())


def test_an_emptied_copy_holds_no_values_and_leaves_what_it_shares_with_the_original():
    original = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    copied, before = nn.Sequential(copy.deepcopy(original[0]), original[1]), state_of(original)
    emptied = Emptied(copied, original)
    assert [each.numel() for each in copied.parameters()] == [0, 0, 3, 1]
    with emptied.allocated():
        load_state(copied, before)
        assert same_weights(copied, original)
    assert copied[0].weight.numel() == 0
    assert changed(before, original) == []


def test_a_weight_that_stays_nan_has_not_changed():
    module = nn.Linear(2, 3)
    nn.init.constant_(module.weight, float("nan"))
    before = state_of(module)
    nn.init.zeros_(module.bias)
    assert changed(before, module) == ["bias"]
