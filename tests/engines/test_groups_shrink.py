"""A group that runs out of memory or of time is trained in smaller parts, with the same result."""

from types import SimpleNamespace
from uuid import uuid4

import numpy as np
import pytest
import torch

from gencallbacks._engines import jobs, workload
from gencallbacks._engines.backends import LoopBackend
from gencallbacks._measure import measurements
from gencallbacks._plan import Job
from gencallbacks._scoring.scorers import Classifier
from gencallbacks._store.store import Store
from gencallbacks._study import scheduler
from tests.support.engines import assert_same_study, trained
from tests.support.reporting import heard, tell
from tests.support.training import loader, measure

pytestmark = pytest.mark.slow


def study(out, **options):
    return trained(None, loader(72), trainer={"max_epochs": 8}, engine="stacked", runs=15, out=out, **options)


def watch_groups(in_workers, before=lambda request: request):
    """Have workers tell the size of each group that was trained to its end. `before` is called as each one starts."""
    train = LoopBackend.train

    def watched(backend, request):
        if request.steps is not None:
            return train(backend, request)
        result = train(backend, before(request))
        tell(len(request.jobs))
        return result

    in_workers(LoopBackend, "train", watched)


def test_a_stack_that_runs_out_of_memory_is_halved(in_workers):
    whole = study("whole")

    def too_large(request):
        if len(request.jobs) > 5:
            raise torch.OutOfMemoryError
        return request

    watch_groups(in_workers, too_large)
    with heard() as sizes:
        parts = study("parts")
    assert (parts.engine, sizes) == ("stacked", [4, 4, 4, 4])
    assert_same_study(whole, parts)


def test_a_lack_of_memory_while_measuring_is_never_stored(in_workers):
    calls, read = SimpleNamespace(trained=False, made=0, failing=0), Classifier.read

    def short_once(*args):
        calls.made += calls.trained
        tell(("read", calls.made))
        if calls.made == calls.failing > 0:
            raise torch.OutOfMemoryError
        return read(*args)

    watch_groups(in_workers, lambda request: setattr(calls, "trained", True) or request)
    in_workers(Classifier, "read", short_once)
    with heard() as told:
        whole = trained(val=loader(seed=1), engine="stacked", out="whole")
    for calls.failing in np.geomspace(1, max(each[1] for each in told if isinstance(each, tuple)), 16).round():
        found = trained(val=loader(seed=1), engine="stacked", out=str(uuid4()))
        assert "ran out of memory" in (found.out / "errors.log").read_text(), calls.failing
        assert not any(record.failures for record in Store(found.out).read_all()[1])
        assert_same_study(whole, found)


def test_a_study_that_never_has_the_memory_fails_and_stores_no_run(in_workers):
    def never(*args):
        raise torch.OutOfMemoryError("no room")

    in_workers(measurements, "witness_arrays", never)
    with pytest.raises(torch.OutOfMemoryError):
        measure(out="study")
    assert Store("study").read_all()[1] == []


@pytest.fixture
def clock(monkeypatch, in_workers):
    """A clock on which each member of a stack takes 100 seconds. Gives the time, and the sizes of the groups."""
    now = SimpleNamespace(seconds=1.0)
    now.monotonic = lambda: now.seconds

    def slow(request):
        def on_step(share):
            now.seconds += 100 * len(request.jobs) / 24
            tell(now.seconds)
            request.on_step(share)

        return type(request)(**{**vars(request), "on_step": on_step})

    watch_groups(in_workers, slow)
    in_workers(jobs, "time", now)
    with heard() as told:
        clock = SimpleNamespace(
            perf_counter=lambda: max([1.0, *(each for each in told if isinstance(each, float))]),
            sizes=lambda: [each for each in told if isinstance(each, int)],
        )
        monkeypatch.setattr(scheduler, "time", clock)
        yield clock


def test_a_long_study_is_trained_in_several_stacks_so_that_a_kill_loses_little(clock, in_workers):
    in_workers(workload, "_STACK_SECONDS", 0)
    study("study", max_time=None)
    assert clock.sizes() == [4, 4, 4, 4]


def test_no_stack_starts_that_would_overrun_max_time(clock, in_workers):
    in_workers(workload, "_STACK_SECONDS", 0)
    found = study("study", max_time=1000)
    assert 800 <= clock.perf_counter() < 1000 * 1.25
    assert 7 <= len(Store(found.out).read_all()[1]) == sum(clock.sizes())
    assert any("stopped at `max_time`" in note for note in found.notes)


def test_groups_that_train_at_once_get_as_many_runs_each():
    planned = [*(Job("run", run) for run in range(1, 8)), Job("twin", 1), Job("twin", 2)]
    kinds = [[job.kind for job in group] for group in scheduler._grouped(planned, 5, 2)]
    assert kinds == [["run"] * 4 + ["twin"], ["run"] * 3 + ["twin"]]
