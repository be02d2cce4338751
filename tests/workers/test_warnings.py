import warnings

import pytest

from gencallbacks import GapMonitor, GeneralizationWarning
from gencallbacks._errors import warn
from tests.support.training import Net, fit, loader, small
from tests.support.workers import in_a_worker


def complain():
    warnings.warn("mine", stacklevel=1)


class Complaining(Net):
    def training_step(self, batch, batch_idx):
        complain()
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize(("action", "times"), [("default", 1), ("always", 12), ("ignore", 0)])
@pytest.mark.parametrize("callback", [GapMonitor, small])
def test_the_users_warning_comes_as_often_as_without_us(callback, action, times):
    def count(*callbacks):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter(action)
            fit(Complaining(), callbacks, loader(), loader(seed=1), max_epochs=3)
        return sum(str(each.message) == "mine" for each in caught)

    assert count(callback()) == count() == times


def test_only_our_warnings_come_from_a_worker():
    with warnings.catch_warnings(record=True) as caught:
        in_a_worker(lambda: (complain(), warn("ours")))
    assert [(each.category, str(each.message)) for each in caught] == [(GeneralizationWarning, "gencallbacks: ours")]
