import numpy as np
import pytest

from gencallbacks._analyse import checks
from gencallbacks._analyse.analysis import analyse
from gencallbacks._report.parts import Check
from gencallbacks._show.first_screen import paragraphs
from gencallbacks._store.store import Store
from tests.support.training import loader, measure


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return Store(measure(val=loader(seed=1), out=tmp_path_factory.mktemp("study")).out)


@pytest.mark.parametrize("compares_data", [False, True])
def test_a_failed_check_comes_first_and_only_one_of_the_data_withholds_the_models_information(
    store, monkeypatch, compares_data
):
    entry = checks.CheckEntry(lambda inputs, record: Check("own", np.False_, "It failed."), compares_data)
    monkeypatch.setattr(checks, "CHECKS", (entry, *checks.CHECKS))
    report = analyse(store)
    assert report.notes[0] == "It failed."
    assert paragraphs(report)[0].text == "It failed."
    assert (report.model.information.value is None) == compares_data
    assert report.gap.status == "ok"
    assert paragraphs(report)[-1].text.endswith("A check failed, so no bound is set beside it.")
