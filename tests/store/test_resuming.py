"""Nothing is lost, and nothing is mixed."""

import errno
import json
import os
import shutil
import signal
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import save_file
from torch.utils.data import DataLoader, Dataset, TensorDataset

from gencallbacks import load_report
from gencallbacks._analyse.analysis import analyse
from gencallbacks._cli.main import main
from gencallbacks._examples import from_loader
from gencallbacks._plan import Plan
from gencallbacks._store import files
from gencallbacks._store.arrays import checksum
from gencallbacks._store.store import Store
from tests.support.reporting import heard, tell
from tests.support.training import (
    Net,
    blobs,
    files_of,
    fit,
    is_copy,
    loader,
    measure,
    seeded,
    small,
)

# What a dataset holds is no part of the fingerprint.
HIDDEN = Dataset()
HIDDEN.event = None
ENDED = Path("the user's training has ended")
PLAN = Plan(64, 32, 6, 1, 0, 0)


class Eventful(Net):
    """Calls `HIDDEN.event(module, number)` in each copy after the user's training. The first run is number 1."""

    def on_train_start(self):
        if is_copy(self.trainer) and HIDDEN.event and ENDED.exists():
            tell("trained")
            HIDDEN.event(self, 1 + [PLAN.seed_of(job) for job in PLAN.jobs()].index(torch.initial_seed()))

    def on_train_end(self):
        if not is_copy(self.trainer):
            ENDED.touch()


def eventful(event=None, **options):
    ENDED.unlink(missing_ok=True)
    HIDDEN.event = event
    try:
        return measure(seeded(Eventful), **options)
    finally:
        HIDDEN.event = None
        ENDED.unlink(missing_ok=True)


def trained_copies(**options):
    with heard() as told:
        eventful(lambda module, number: None, **options)
    return len(told)


@pytest.mark.slow
def test_the_same_script_trains_nothing_again_and_more_runs_extend_the_study():
    assert trained_copies() == 5
    assert trained_copies() == 0
    assert trained_copies(runs=6) == 2
    (out,) = Path("generalization").iterdir()
    assert load_report(out) == eventful(runs=6, out="fresh").report


def test_fields_that_a_later_version_adds_are_skipped():
    whole = measure(out="study").report
    for name in ("manifest.json", "request.json"):
        (path := Path("study", name)).write_text(json.dumps({**json.loads(path.read_text()), "later": 1}))
    with safe_open(file := "study/runs/run-002.safetensors", "np") as stored:
        tensors, header = {name: stored.get_tensor(name) for name in stored.keys()}, stored.metadata()  # noqa: SIM118
    tensors.update({"later": np.ones(2), "later_group/array": np.ones(2)})
    header["fields"] = json.dumps({**json.loads(header["fields"]), "later_setting": None})
    save_file(tensors, file, {**header, "sha256": checksum(tensors, header["fields"])})
    assert analyse(Store("study")) == whole


@pytest.mark.slow
@pytest.mark.parametrize("name", ["runs/run-002", "pool"])
def test_a_damaged_file_is_named_and_redone(name):
    whole, file = eventful(out="study").report, Path(f"study/{name}.safetensors")
    sound = file.read_bytes()
    for damaged in (sound[: len(sound) // 2], sound[:-5] + b"wrong", b""):
        file.write_bytes(damaged)
        with pytest.warns(UserWarning, match=f"{file.name} is not used"):
            assert trained_copies(out="study") == 1
        assert load_report("study") == whole


@pytest.mark.slow
def test_a_missing_pool_is_named_and_redone_with_the_first_run():
    whole = eventful(out="study").report
    Path("study/pool.safetensors").unlink()
    assert any("pool.safetensors is missing" in note for note in analyse(Store("study")).notes)
    assert trained_copies(out="study") == 1
    assert load_report("study") == whole


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["runs", "runs/run-005", "pool", "runs/twin-002-0", "runs/repeat-001-0", "model"])
def test_a_report_is_not_replaced_when_files_behind_it_are_missing(lost, capsys):
    out = measure(val=loader(seed=1), runs=5, twins=2, repeats=1, out="study").out
    shutil.rmtree(out / lost) if lost == "runs" else (out / f"{lost}.safetensors").unlink()
    before = files_of(out)
    with pytest.raises(SystemExit, match="2"):
        main(["report", "study", "--figures"])
    assert "now missing or damaged" in capsys.readouterr().err
    assert files_of(out) == before
    (out / "report.json").unlink()
    main(["report", "study"])
    assert load_report("study").runs == {"runs": 0, "pool": 0, "runs/run-005": 4}.get(lost, 5)


def test_a_script_with_no_time_to_redo_lost_runs_keeps_the_report():
    whole = measure(out="study").report
    shutil.rmtree("study/runs")
    with pytest.warns(UserWarning, match="4 of its runs"):
        measure(out="study", max_time=1e-4, strict=False)
    assert load_report("study") == whole


@pytest.mark.slow
def test_a_run_from_another_study_is_not_used():
    measure(out="study", runs=5), measure(seeded(lr=0.5), out="other")
    shutil.copy("other/runs/run-001.safetensors", "study/runs")
    with pytest.warns(UserWarning, match="belongs to another study"):
        report = analyse(Store("study"))
    assert report.runs == 4
    assert any("run-001" in note for note in report.notes)


def test_a_full_disk_warns_keeps_the_finished_runs_and_leaves_no_partial_file(monkeypatch):
    def fill(descriptor):
        if Path("study/runs/run-002.safetensors").exists():
            raise OSError(errno.ENOSPC, "No space left")

    with monkeypatch.context() as patched:
        patched.setattr(files.os, "fsync", fill)
        with pytest.warns(UserWarning, match="No space left.*finished runs are kept"):
            eventful(out="study", strict=False)
    assert sorted(os.listdir("study/runs")) == ["run-001.safetensors", "run-002.safetensors"]
    assert trained_copies(out="study") == 3


@pytest.mark.slow
def test_ctrl_c_ends_the_study_but_not_the_script(request):
    # A test run in the background starts with Ctrl-C ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(partial(signal.signal, signal.SIGINT, before))

    users_process = os.getpid()

    def interrupt(module, number):
        if number == 3:
            os.kill(users_process, signal.SIGINT)
            time.sleep(60)

    handler = signal.getsignal(signal.SIGINT)
    fit(seeded(Eventful), [])
    before = torch.get_rng_state()
    with pytest.warns(UserWarning, match="was interrupted"):
        callback = eventful(interrupt, strict=False)
    assert torch.equal(torch.get_rng_state(), before)
    assert signal.getsignal(signal.SIGINT) is handler
    assert len(os.listdir(callback.out / "runs")) == 2
    assert callback.run() == eventful(out="unbroken").report


def test_strict_raises_a_failure_after_the_training():
    with pytest.raises(ZeroDivisionError):
        eventful(lambda module, number: 1 / (number - 2))


@pytest.mark.parametrize("failure", [lambda: 1 / 0, lambda: sys.exit(3)], ids=["error", "exit"])
def test_a_swallowed_failure_leaves_its_traceback_in_the_folder(failure, caplog):
    def failing_hook(module, number):
        return failure() if number == 2 else None

    with pytest.warns(UserWarning, match="The study failed.*errors.log"):
        eventful(failing_hook, strict=False, out="study")
    assert "in failing_hook\n    return failure()" in Path("study/errors.log").read_text()
    assert "The study failed" in caplog.text


def diverge(*numbers):
    return lambda module, number: module.net[0].weight.data.fill_(torch.nan) if number in numbers else None


def test_diverged_runs_are_counted_and_reported(capsys):
    report = eventful(diverge(3, 4), runs=6).report
    assert (report.runs, report.diverged, report.gap.status) == (4, 2, "ok")
    assert "2 of 6 runs" in capsys.readouterr().out


def test_too_many_diverged_runs_give_no_figures():
    report = eventful(diverge(2)).report
    assert (report.runs, report.diverged, report.gap.status) == (3, 1, "unavailable")


def test_a_first_run_that_diverges_still_stores_the_pool_and_costs_only_itself():
    report = eventful(diverge(1), runs=5).report
    assert (report.runs, report.diverged, report.gap.status) == (4, 1, "ok")
    assert None not in [report.transport.K.value, *(layer.information.value for layer in report.layers)]
    assert {example.label for example in report.examples} == {"0", "1", "2"}


@pytest.mark.slow
def test_a_study_that_cannot_fit_on_the_disk_is_refused_before_training(monkeypatch):
    used = sum(len(content) for _, content in files_of(measure(train=loader(600)).out).values())
    model = seeded()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=used - 1))
    with pytest.raises(ValueError, match="MB are free"):
        fit(model, [small(out="study")], loader(600))
    assert model.trainer.global_step == 0
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2 * used))
    assert measure(train=loader(600), out="study").report.runs == 4


def test_a_newer_format_asks_for_an_upgrade():
    out = measure(out="study").out
    for name in ("manifest.json", "report.json"):
        (out / name).write_text(json.dumps({"format": 3, "all": "new"}))
    for call in (lambda: analyse(Store(out)), lambda: load_report(out), lambda: measure(out="study")):
        with pytest.raises(ValueError, match=r"format 3.*Upgrade"):
            call()


@pytest.mark.slow
def test_data_that_differs_beyond_the_fingerprints_sample_is_not_mixed_in(in_workers):
    in_workers(from_loader, "HASHED", 4)
    x, y = blobs(200).tensors
    measure(train=DataLoader(TensorDataset(x, y), 4), out="study", defer=True).run()
    before = files_of("study/runs"), load_report("study")
    x[Plan(200, 100, 4, 1, 0, 0).pool()[-1, 0]] += 1
    with pytest.raises(ValueError, match="other data"):
        measure(train=DataLoader(TensorDataset(x, y), 4), out="study")
    assert (files_of("study/runs"), load_report("study")) == before


@pytest.mark.slow
def test_such_data_is_not_mixed_in_either_when_the_pool_is_lost(in_workers):
    in_workers(from_loader, "HASHED", 4)
    x, y = blobs(200).tensors
    measure(train=DataLoader(TensorDataset(x, y), 20), out="study")
    Path("study/pool.safetensors").unlink()
    before = files_of("study/runs"), load_report("study")
    x[Plan(200, 100, 4, 1, 0, 0).pool()[-1, 0]] += 1
    with pytest.raises(ValueError, match="other data"):
        measure(train=DataLoader(TensorDataset(x, y), 20), out="study")
    assert (files_of("study/runs"), load_report("study")) == before
