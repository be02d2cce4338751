"""The trained model is safe before the study begins, and signals stop the study but not the script."""

import os
import signal
import sys
from functools import partial
from pathlib import Path

import lightning.pytorch as L
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import SLURMEnvironment

from tests.support.reporting import heard, tell
from tests.support.training import Net, fit, is_copy, loader, measure, same_weights, seeded, small

STORED = Path("study/runs/run-002.safetensors")
JOB = os.getpid()


class Signalling(Net):
    """Signals the job, which is the user's process and the worker, from a copy's step once two runs are stored."""

    number = signal.SIGTERM

    def training_step(self, batch, batch_idx):
        if self.training and STORED.exists():
            for process in (os.getpid(), JOB) if not Path("quiet").exists() else ():
                os.kill(process, self.number)
        return super().training_step(batch, batch_idx)


def signalling(number):
    model = seeded(Signalling)
    model.number = number
    return model


def test_the_users_hooks_and_loggers_come_first_and_the_data_is_closed_last():
    class Ending(Net):
        def on_train_start(self):
            tell("copy" if is_copy(self.trainer) else "training")

        def on_fit_end(self):
            if not is_copy(self.trainer):
                tell("on_fit_end")
                self.net[0].bias.data += 1

        def teardown(self, stage):
            is_copy(self.trainer) or tell("teardown")

    class Finalizing(CSVLogger):
        def finalize(self, status):
            tell("finalize")

    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return loader()

        def teardown(self, stage):
            tell("data closed after " + stage)

    model, data, later = seeded(Ending), Data(), L.callbacks.LambdaCallback(on_fit_end=lambda *_: tell("callback"))
    with heard() as told:
        trainer = fit(model, [small(out="study"), later], datamodule=data, logger=Finalizing("logs"))
    first = ["callback", "on_fit_end", "teardown", "finalize"]
    assert told[told.index("training") + 1 :] == [
        *first,
        *["copy", "callback"] * 5,
        "finalize",
        "data closed after fit",
    ]
    assert same_weights(torch.load("study/trained_model.pt"), model)
    assert "teardown" not in vars(data)
    assert "describe" not in vars(trainer.profiler)


def test_the_weights_are_saved_even_if_the_users_own_hook_fails():
    class Failing(Net):
        def on_fit_end(self):
            assert is_copy(self.trainer)

    model = seeded(Failing)
    with pytest.raises(AssertionError):
        measure(model, out="study")
    assert same_weights(torch.load("study/trained_model.pt"), model)
    assert "describe" not in vars(model.trainer.profiler)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["lightning", "workers"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_the_study_and_the_script_goes_on(number, engine, capsys, request):
    # A test run in the background starts with Ctrl-C ignored.
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )
    model, handler = signalling(number), signal.getsignal(number)
    with pytest.warns(UserWarning, match="was interrupted"):
        callback = measure(model, out="study", runs=12, engine=engine, strict=False)
    assert signal.getsignal(number) is handler
    assert STORED.exists()
    assert (callback.report.finished, callback.report.model.n) == (False, 64)
    assert 0 < callback.report.runs == len(list(Path("study/runs").glob("run-???.safetensors"))) < 12
    command = capsys.readouterr().err.split("`model.")[-1].split("`")[0]
    eval(f"fresh.{command}", {"fresh": (fresh := Net()), "torch": torch})
    assert same_weights(fresh, model)


def test_the_users_own_sigterm_handler_is_called_when_the_study_has_stopped(request):
    calls = []
    before = signal.signal(signal.SIGTERM, lambda number, frame: calls.append(number))
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, before))
    with pytest.warns(UserWarning, match="was interrupted"):
        measure(signalling(signal.SIGTERM), out="study", runs=12, strict=False)
    assert calls == [signal.SIGTERM]


def test_a_signal_while_the_weights_are_saved_waits_for_them():
    class Slow(Net):
        def state_dict(self):
            signal.raise_signal(signal.SIGTERM)
            return super().state_dict()

    model = seeded(Slow)
    with pytest.warns(UserWarning, match="was interrupted"):
        measure(model, out="study", strict=False)
    assert [file.name for file in Path("study").glob("[!.]*")] == ["trained_model.pt"]
    assert same_weights(torch.load("study/trained_model.pt"), Net.state_dict(model))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="SLURM")
@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGHUP])
def test_slurms_signal_requeues_the_job_and_its_next_start_finishes_the_study(number, monkeypatch, request):
    # Under nohup, SIGHUP starts as ignored.
    request.addfinalizer(partial(signal.signal, number, signal.signal(number, signal.SIG_DFL)))
    Path("scontrol").write_text(f'#!/bin/sh\necho "$@" >> {Path.cwd()}/requeued\n')
    Path("scontrol").chmod(0o755)
    variables = {"PATH": f"{Path.cwd()}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "job"}
    for name, value in {**variables, "SLURM_NTASKS": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}.items():
        monkeypatch.setenv(name, value)
    options = {"out": "study", "runs": 8, "trainer": {"plugins": [SLURMEnvironment(requeue_signal=number)]}}
    with pytest.warns(UserWarning, match="was interrupted"):
        measure(model := signalling(number), strict=False, **options)
    assert Path("requeued").read_text() == "requeue 7\n"
    assert same_weights(torch.load("hpc_ckpt_1.ckpt")["state_dict"], model)
    Path("quiet").touch()
    assert measure(signalling(number), **options).report.runs == 8
