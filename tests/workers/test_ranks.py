"""Under DDP, ranks that have nothing left to do neither time out nor miss SLURM's signal."""

import os
import socket
import sys
from pathlib import Path

import pytest

from gencallbacks import load_report
from tests.support.processes import Script

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="SLURM")]

SCRIPT = """
import os, signal, sys, time
from datetime import timedelta
from tests.support.training import *
RANK = os.environ["SLURM_PROCID"]
Path(f"pid {RANK}").write_text(str(os.getpid()))

class FailsOnRank1(Net):
    def on_train_start(self):
        assert os.environ["SLURM_PROCID"] == "0" or not Path("study/manifest.json").exists()

class Late(L.loggers.CSVLogger):
    def log_metrics(self, metrics, step=None):
        if RANK == "0" and any(key.startswith("generalization/") for key in metrics) and not Path("late").exists():
            Path("late").touch()
            time.sleep(3)
            for rank in "10" if "requeue" in sys.argv else "":
                os.kill(int(Path(f"pid {rank}").read_text()), signal.SIGUSR1)

class Impatient(L.Callback):
    def on_fit_end(self, trainer, module):
        if "requeue" not in sys.argv and torch.distributed.is_initialized():
            torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=1))

study = small(out="study", strict=False)
model = seeded(FailsOnRank1)
if "requeue" in sys.argv:
    model.rank = RANK
fit(model, [Impatient(), study], strategy="ddp", devices=2, logger=Late("logs"))
Path(f"went on {RANK}").write_text(str(study.report.runs))
"""


def two_tasks(*arguments):
    Path("script.py").write_text(SCRIPT)
    Path("scontrol").write_text(f"#!/bin/sh\ntouch {Path.cwd()}/requeued\n")
    Path("scontrol").chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    job = {"NTASKS": "2", "NTASKS_PER_NODE": "2", "JOB_NAME": "job", "JOB_ID": "7", "NODEID": "0"}
    shared = {"PATH": f"{Path.cwd()}:{os.environ['PATH']}", "MASTER_PORT": str(port)}
    tasks = []
    for rank in "01":
        slurm = {f"SLURM_{name}": value for name, value in {**job, "PROCID": rank, "LOCALID": rank}.items()}
        tasks.append(Script("script.py", *arguments, **shared, **slurm))
    for task in tasks:
        task.printed()


def test_a_rank_whose_copy_fails_waits_for_the_report_beyond_the_timeout_of_collectives():
    two_tasks()
    assert [Path(f"went on {rank}").read_text() for rank in "01"] == ["4", "4"]


def test_slurms_signal_requeues_the_job_while_a_rank_with_another_learner_waits():
    two_tasks("requeue")
    assert Path("requeued").exists()
    assert load_report("study").runs == 4
