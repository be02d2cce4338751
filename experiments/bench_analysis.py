"""The part `large_pool` of the benchmarks: `gencallbacks report` on 400,000 examples.

Usage: python -m experiments.bench_analysis STUDY [CHECKOUT ...] times each checkout's command on a stored study.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset

from experiments.timing import Timed, fresh, seconds_to_fit, timed_study
from gencallbacks.models import MLP

_EXAMPLES = 400_000
# A process's peak memory starts at that of the one that started it, so a small one stands in between.
_LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss / 1e3)
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    json_megabytes: float

    def __str__(self) -> str:
        return (
            f"{self.seconds:.1f} s ({self.cpu_seconds:.1f} s of CPU), {self.megabytes:.0f} MB at most, "
            f"report.json {self.json_megabytes:.2f} MB"
        )


def report_cost(study: Path, checkout: Path | None = None) -> Cost:
    """What `gencallbacks report` costs in a new process, on a copy of the study without its report.

    The code is that of `checkout`, or else what PYTHONPATH or the installation gives.
    """
    paths = [str(checkout)] if checkout else os.environ.get("PYTHONPATH", "").split(os.pathsep)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in paths if path)}
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(study, Path(folder, "study"), ignore=shutil.ignore_patterns("report*", "examples.*"))
        command = [sys.executable, "-c", _LAUNCHER, sys.executable, "-m", "gencallbacks", "report", str(copy)]
        began = time.perf_counter()
        # In another folder, since `-m` would prefer a package in this one.
        cpu_seconds, megabytes = map(float, subprocess.check_output(command, cwd=folder, env=environment).split())
        return Cost(time.perf_counter() - began, cpu_seconds, megabytes, (copy / "report.json").stat().st_size / 1e6)


def store_large_study(out: Path, examples: int = _EXAMPLES) -> Timed:
    """16 runs of a small network, for two epochs on a synthetic table."""
    pl.seed_everything(0)
    x = torch.randn(examples + 2000, 20)
    y = (x @ torch.randn(20, 3) + torch.randn(len(x), 3)).argmax(dim=1)
    test = DataLoader(TensorDataset(x[examples:], y[examples:]), 500)
    train = DataLoader(TensorDataset(x[:examples], y[:examples]), 4096, shuffle=True)
    fit = partial(seconds_to_fit, partial(MLP, 20, (32, 32), 3, 1e-2), train, max_epochs=2)
    return timed_study(fit, out, runs=16, match="epochs", test_loader=test)


def large_pool(data: Path, scratch: Path) -> Iterator[tuple[str, str]]:
    found = fresh(store_large_study, scratch / "large")
    yield f"a study of 16 runs on a pool of {_EXAMPLES:,}, engine `{found.report.engine}`", str(found)
    yield f"`gencallbacks report`, 16 runs on a pool of {_EXAMPLES:,}", str(report_cost(scratch / "large"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path)
    parser.add_argument("checkouts", type=Path, nargs="*")
    arguments = parser.parse_args()
    for each in arguments.checkouts or [None]:
        print(f"{each or 'this environment'}: {report_cost(arguments.study, each)}", flush=True)
