"""A copy cannot hold the user's job up, end it, or outlive it."""

import ctypes
import errno
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from gencallbacks import SetupError, load_report
from gencallbacks._study import copy_training, studied_fit
from gencallbacks._workers import parcel
from tests.support.training import ROOT, Net, around, fit, is_copy, loader, measure, same_weights, seeded

pytestmark = pytest.mark.slow


class Troubled(Net):
    """Calls `trouble` in each copy that starts while the file `sign` exists."""

    def __init__(self, trouble, sign):
        super().__init__()
        self.trouble, self.sign = trouble, sign

    def on_train_start(self):
        if is_copy(self.trainer) and os.path.exists(self.sign):
            self.trouble()


def endless():
    """Holds the interpreter's lock, so that no other thread of its process can act."""
    sum(range(10**15))


def test_max_time_ends_a_copy_that_hangs_and_keeps_the_runs_before_it(monkeypatch):
    monkeypatch.setattr(copy_training, "_PATIENCE", 0)
    monkeypatch.setattr(copy_training, "_LEAST_SECONDS", 8)
    report = measure(Troubled(endless, "study/runs/run-004.safetensors"), runs=8, out="study").report
    assert report.runs == 4
    assert any("a copy had not ended" in note for note in report.notes)


def test_a_trial_that_hangs_does_not_keep_the_user_from_training(monkeypatch):
    monkeypatch.setattr(studied_fit, "_SECONDS_BEFORE_TRAINING", 1)

    class Waiting(Troubled):
        def on_train_end(self):
            Path(self.sign).unlink(missing_ok=True)

    Path("busy").touch()
    assert measure(Waiting(lambda: time.sleep(600), "busy")).report.runs == 4


@pytest.mark.parametrize(
    ("crash", "told"),
    [
        (lambda: ctypes.string_at(0), "ended by SIGSEGV"),
        (lambda: signal.raise_signal(9), "SIGKILL, as happens when memory"),
    ],
    ids=["segmentation fault", "killed"],
)
def test_a_crash_is_reported_by_its_signal_and_the_script_goes_on(crash, told):
    with pytest.warns(UserWarning, match=told):
        study = measure(model := Troubled(crash, "study/manifest.json"), out="study", strict=False)
    assert same_weights(torch.load(study.out / "trained_model.pt"), model)


def test_a_crash_in_the_trial_is_refused_before_training():
    with pytest.raises(SetupError, match="SIGABRT"):
        measure(model := Troubled(os.abort, "."))
    assert model.trainer.global_step == 0


def test_a_signal_that_reaches_only_the_worker_ends_nothing():
    def signal_itself():
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.raise_signal(number)

    assert measure(seeded(Troubled, signal_itself, ".")).report.gap == measure().report.gap


def test_a_full_temporary_folder_ends_the_study_and_not_the_fit(monkeypatch):
    def wide():
        return torch.nn.Sequential(torch.nn.Linear(8, 2**16), torch.nn.Linear(2**16, 3))

    fit(plain := around(wide), [])
    monkeypatch.setattr(parcel.shutil, "disk_usage", lambda _: SimpleNamespace(free=2**21))
    with pytest.warns(UserWarning, match="no room.*TMPDIR.*Your training goes on"):
        study = measure(model := around(wide), defer=True)
    assert same_weights(model, plain)
    assert study.run() is None


def test_a_folder_whose_locks_would_outlive_their_holder_is_refused(monkeypatch):
    def missing(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", missing)
    with pytest.raises(SetupError, match="cannot be written and locked"):
        measure()


def test_fits_that_differ_in_their_seed_keep_their_own_model():
    def study(seed, **options):
        model = seeded()
        torch.manual_seed(seed)
        return model, measure(model, val=loader(seed=1), **options)

    (first, ours), (second, theirs) = study(1), study(2)
    assert same_weights(torch.load(ours.out / "trained_model.pt"), first)
    assert same_weights(torch.load(theirs.out / "trained_model.pt"), second)
    assert ours.report.gap == theirs.report.gap
    assert ours.report.model != theirs.report.model
    assert (study(1)[1].out, study(2)[1].out) == (ours.out, theirs.out)
    with pytest.warns(UserWarning, match="took another course"):
        study(2, out=ours.out)
    assert same_weights(torch.load(ours.out / "earlier-1/trained_model.pt"), first)


def script(source, **variables):
    """Start a script that has the tests' helpers, and no main guard."""
    Path("script.py").write_text(f"from tests.support.training import *\nimport os, sys, time\n{source}")
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    return psutil.Popen([sys.executable, "script.py"], env={**os.environ, "PYTHONPATH": path, **variables})


def test_nothing_outlives_a_script_that_is_killed(tmp_path):
    source = """
class Lingering(Net):
    def on_train_start(self):
        if is_copy(self.trainer):
            os.fork()
            tell(True)
            time.sleep(600)
import logging
logging.getLogger("gencallbacks").addFilter(lambda record: Path("begun").touch())
measure(Lingering())
"""
    (tmp_path / "tmp").mkdir()
    job = script(source, TMPDIR=str(tmp_path / "tmp"))
    while job.poll() is None and not Path("begun").exists():
        time.sleep(0.1)
    children = job.children(recursive=True)
    assert len(list(Path("tmp").glob("g*"))) >= 3
    job.kill()
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(children, 5)[1])
    assert not list(Path("tmp").glob("g*"))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
def test_a_cap_on_memory_ends_the_study_and_not_the_fit_and_a_long_temporary_path_holds_nothing_up():
    source = """
import psutil, resource
for method in ("fork", "forkserver"):
    if __name__ == "__main__":
        data = loader(num_workers=1, multiprocessing_context=method)
        measure(train=data, out=method, twins=0, trainer={"max_epochs": 1})
if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 350 * 2**20,) * 2)
    import gencallbacks._workers.worker as worker
    resource.prlimit(worker._idle[0]._process.pid, resource.RLIMIT_DATA, (1, 1))
    wide = nn.Sequential(nn.Linear(8, 3400), nn.Linear(3400, 3400), nn.Linear(3400, 3))
    measure(model := Net(net=wide), loader(32), strict=False, trainer={"max_epochs": 1})
    Path("steps").write_text(str(model.trainer.global_step))
"""
    with tempfile.TemporaryDirectory(dir="/tmp") as base:
        os.mkdir(long := f"{base}/".ljust(75, "x"))
        assert script(source, TMPDIR=long).wait(600) == 0
    assert (load_report("fork").runs, load_report("forkserver").runs, Path("steps").read_text()) == (4, 4, "2")


def test_a_script_that_waits_for_its_own_processes_does_not_wait_for_ours():
    before = multiprocessing.active_children()
    measure()
    assert multiprocessing.active_children() == before
