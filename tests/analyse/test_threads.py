import threading
import warnings
from functools import partial

import pytest

from gencallbacks._analyse.analysis import analyse
from gencallbacks._analyse.threads import run_all, threads_for
from gencallbacks._store.store import Store
from tests.support.training import measure


def test_the_report_does_not_depend_on_the_number_of_threads(monkeypatch):
    store, reports = Store(measure(repeats=1, checkpoints=[1]).out), []
    filters = list(warnings.filters)
    for threads in (1, 2, 8):
        monkeypatch.setattr("gencallbacks._analyse.analysis.threads_for", lambda samples, threads=threads: threads)
        reports.append(analyse(store))
    assert reports[0].curve
    assert reports[0].layers[0].information.value is not None
    assert reports[0] == reports[1] == reports[2]
    assert warnings.filters == filters


def test_parts_run_at_the_same_time_and_their_results_keep_their_order():
    both = threading.Barrier(2, timeout=60)
    parts = [lambda: both.wait() * 0, lambda: both.wait() * 0 + 1, *(partial(int, number) for number in range(2, 9))]
    assert run_all(parts, 2) == list(range(9))


def test_an_error_in_another_thread_reaches_the_caller():
    began = threading.Event()
    with pytest.raises(ZeroDivisionError):
        run_all([partial(began.wait, 60), lambda: began.set() or 1 / 0], 2)


def test_threads_keep_to_the_cores_and_a_tiny_or_huge_study_gets_one(monkeypatch):
    monkeypatch.setattr("gencallbacks._analyse.threads.cpu_count", lambda: 3)
    for allowed, samples, expected in [(8, 10**5, 3), (2, 10**5, 2), (8, 100, 1), (8, 10**7, 1)]:
        monkeypatch.setattr("threadpoolctl.ThreadpoolController.info", lambda _, n=allowed: [{"num_threads": n}])
        assert threads_for(samples) == expected
