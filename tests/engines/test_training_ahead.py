"""Workers train while the reference does, and each job is trained once."""

import os
import time

import pytest

from gencallbacks._engines.backends import LoopBackend
from gencallbacks._plan import Job
from gencallbacks._record.recorder import Recorder
from gencallbacks._study import scheduler
from tests.support.engines import assert_same_study, trained
from tests.support.reporting import heard, tell

pytestmark = pytest.mark.slow


def test_runs_train_while_the_reference_is_measured(monkeypatch):
    train, reference = LoopBackend.train, Recorder.reference

    def told(backend, request):
        if request.steps is None:
            tell((request.jobs[0].name, os.getpid()))
        return train(backend, request)

    def slow(*args):
        time.sleep(3)
        tell(("measured", os.getpid()))
        return reference(*args)

    plain = trained(engine="lightning", out="plain", runs=6)
    monkeypatch.setattr(LoopBackend, "train", told)
    monkeypatch.setattr(Recorder, "reference", slow)
    with heard() as events:
        found = trained(engine="workers", workers=2, out="workers", runs=6)
    names = [name for name, _ in events]
    assert set(names[: names.index("measured")]) == {"reference", "run-001", "run-002", "run-003"}
    assert len(names) == len(set(names)) == 9
    assert_same_study(plain, found)


def test_groups_that_train_at_once_get_as_many_runs_each():
    jobs = [*(Job("run", run) for run in range(1, 8)), Job("twin", 1), Job("twin", 2)]
    kinds = [[job.kind for job in group] for group in scheduler._grouped(jobs, 5, 2)]
    assert kinds == [["run"] * 4 + ["twin"], ["run"] * 3 + ["twin"]]
