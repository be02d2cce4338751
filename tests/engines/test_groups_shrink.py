"""A group that runs out of memory or of time is trained in smaller parts, with the same result."""

from types import SimpleNamespace
from uuid import uuid4

import numpy as np
import pytest
import torch

from gencallbacks._engines import jobs
from gencallbacks._engines.backends import LoopBackend
from gencallbacks._plan import Job
from gencallbacks._record.scorers import Classifier
from gencallbacks._store.store import Store
from gencallbacks._study import copy_training, scheduler
from tests.support.engines import assert_same_study, trained
from tests.support.training import loader, measure

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unforked")]


def study(out, **options):
    return trained(None, loader(72), trainer={"max_epochs": 8}, engine="stacked", runs=15, out=out, **options)


@pytest.fixture
def groups(monkeypatch):
    """The sizes of the groups that were trained to their end. `before` is called as each one starts."""
    seen, train = SimpleNamespace(sizes=[], before=lambda request: request), LoopBackend.train

    def watched(backend, request):
        if request.steps is not None:
            return train(backend, request)
        result = train(backend, seen.before(request))
        seen.sizes.append(len(request.jobs))
        return result

    monkeypatch.setattr(LoopBackend, "train", watched)
    return seen


def test_a_stack_that_runs_out_of_memory_is_halved(groups):
    whole = study("whole")

    def too_large(request):
        if len(request.jobs) > 5:
            raise torch.OutOfMemoryError
        return request

    groups.sizes, groups.before = [], too_large
    parts = study("parts")
    assert (parts.engine, groups.sizes) == ("stacked", [4, 4, 4, 4])
    assert_same_study(whole, parts)


def test_a_lack_of_memory_while_measuring_is_never_stored(monkeypatch, groups):
    calls, read = SimpleNamespace(made=0, failing=0), Classifier.read

    def short_once(*args):
        calls.made += bool(groups.sizes)
        if calls.made == calls.failing > 0:
            raise torch.OutOfMemoryError
        return read(*args)

    monkeypatch.setattr(Classifier, "read", short_once)
    whole = trained(val=loader(seed=1), engine="stacked", out="whole")
    for failing in np.geomspace(1, calls.made, 16).round():
        groups.sizes, calls.made, calls.failing = [], 0, failing
        found = trained(val=loader(seed=1), engine="stacked", out=str(uuid4()))
        assert "ran out of memory" in (found.out / "errors.log").read_text(), failing
        assert not any(record.failures for record in Store(found.out).read_all()[1])
        assert_same_study(whole, found)


def test_a_study_that_never_has_the_memory_fails_and_stores_no_run(monkeypatch):
    def never(*args):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr("gencallbacks._record.measurements.witness_arrays", never)
    with pytest.raises(torch.OutOfMemoryError):
        measure(out="study")
    assert Store("study").read_all()[1] == []


@pytest.fixture
def clock(monkeypatch, groups):
    """A clock on which each member of a stack takes 100 seconds."""
    now = SimpleNamespace(seconds=1.0)
    now.monotonic = now.perf_counter = lambda: now.seconds
    monkeypatch.setattr(jobs, "time", now)
    monkeypatch.setattr(scheduler, "time", now)

    def slow(request):
        def on_step(share):
            now.seconds += 100 * len(request.jobs) / 24
            request.on_step(share)

        return type(request)(**{**vars(request), "on_step": on_step})

    groups.before = slow
    return now


def test_a_kill_would_lose_only_a_short_group(clock, groups, monkeypatch):
    monkeypatch.setattr(copy_training, "GROUP_SECONDS", 450)
    study("study", max_time=None)
    assert groups.sizes == [4, 4, 4, 4]
    assert clock.seconds < 1600 * 1.1


def test_a_stack_keeps_to_max_time_though_it_is_slower_than_its_trial(clock, groups, monkeypatch):
    monkeypatch.setattr(copy_training, "GROUP_SECONDS", 1e9)
    found = study("study", max_time=1000)
    assert 800 < clock.seconds < 1000 * 1.25
    assert 7 <= len(Store(found.out).read_all()[1]) == sum(groups.sizes)
    assert any("stopped at `max_time`" in note for note in found.notes)


def test_groups_that_train_at_once_get_as_many_runs_each():
    planned = [*(Job("run", run) for run in range(1, 8)), Job("twin", 1), Job("twin", 2)]
    kinds = [[job.kind for job in group] for group in scheduler._grouped(planned, 5, 2)]
    assert kinds == [["run"] * 4 + ["twin"], ["run"] * 3 + ["twin"]]
