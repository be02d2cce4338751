"""Real processes that are killed, or that share a study."""

import multiprocessing
import os
import random
import time
from pathlib import Path

import pytest

from gencallbacks import load_report
from tests.support.training import ROOT, measure_in

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def start():
    """Starts the script in a new process. They fork from one server, which imports torch only once."""
    # The server takes no notice of `sys.path`, and without its preload every start would import torch again.
    patch = pytest.MonkeyPatch()
    patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.training", "torch._dynamo"])

    def started(folder):
        Path(folder).mkdir(exist_ok=True)
        process = context.Process(target=measure_in, args=(Path(folder).absolute(),))
        process.start()
        return process

    yield started
    patch.undo()


def stored(folder):
    return {file: file.stat().st_mtime_ns for file in Path(folder).glob("generalization/*/runs/*.safetensors")}


def report_in(folder):
    (out,) = Path(folder, "generalization").iterdir()
    return load_report(out)


def test_a_study_killed_at_five_random_moments_equals_an_unbroken_one(start):
    rng, finished, cut_short = random.Random(0), {}, 0
    for _ in range(5):
        process, goal = start("killed"), len(finished) + rng.randint(0, 4)
        while len(stored("killed")) < goal and process.is_alive():
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.1))
        process.kill()
        process.join()
        cut_short += process.exitcode == -9
        assert finished.items() <= stored("killed").items()
        finished = stored("killed")
    assert finished
    assert cut_short >= 4
    for folder in ("killed", "unbroken"):
        (process := start(folder)).join()
        assert process.exitcode == 0
    assert finished.items() <= stored("killed").items()
    assert report_in("killed") == report_in("unbroken")


def test_two_processes_share_one_study(start):
    processes = [start("shared"), start("shared"), start("alone")]
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0, 0]
    assert report_in("shared") == report_in("alone")
    assert len(stored("shared")) == 22
