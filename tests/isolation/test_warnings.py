import warnings

import pytest
from gencallbacks._isolation.guard import guarded

from gencallbacks import GapMonitor
from gencallbacks._errors import warn
from tests.support.training import Net, fit, loader, small


def complain():
    warnings.warn("mine", stacklevel=1)


class Complaining(Net):
    def training_step(self, batch, batch_idx):
        complain()
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize(("action", "times"), [("default", 1), ("always", 12), ("ignore", 0)])
@pytest.mark.parametrize("callback", [GapMonitor, small])
def test_the_users_warning_comes_as_often_as_without_us(isolation, callback, action, times):
    def count(*callbacks):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter(action)
            fit(Complaining(), callbacks, loader(), loader(seed=1), max_epochs=3)
        return sum(str(each.message) == "mine" for each in caught)

    assert count(callback()) == count() == times


def test_the_guard_lets_only_our_warnings_through():
    with warnings.catch_warnings(record=True) as caught, guarded():
        complain()
        warn("ours")
    assert [str(each.message) for each in caught] == ["gencallbacks: ours"]


def test_filters_that_a_copy_sets_end_with_it_and_hide_no_later_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        before = list(warnings.filters)
        with guarded():
            warnings.simplefilter("default")
            complain()
        assert warnings.filters == before
        caught.clear()
        complain()
    assert [str(each.message) for each in caught] == ["mine"]
