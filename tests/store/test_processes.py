"""Real processes that are killed, or that share a study."""

import random
import time
from pathlib import Path

import pytest

from gencallbacks import load_report
from tests.support.processes import Script

pytestmark = pytest.mark.slow


SCRIPT = """
from tests.support.training import loader, measure, seeded
measure(seeded(), loader(128), loader(seed=1), runs=20, twins=2, trainer={"max_epochs": 3})
"""


def start(folder):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "train.py").write_text(SCRIPT)
    return Script("train.py", cwd=folder)


def stored(folder):
    return {file: file.stat().st_mtime_ns for file in Path(folder).glob("generalization/*/runs/*.safetensors")}


def report_in(folder):
    (out,) = Path(folder, "generalization").iterdir()
    return load_report(out)


def test_a_study_killed_at_five_random_moments_equals_an_unbroken_one():
    rng, finished, cut_short = random.Random(0), {}, 0
    for _ in range(5):
        process, goal = start("killed").process, len(finished) + rng.randint(0, 4)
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
        start(folder).printed()
    assert finished.items() <= stored("killed").items()
    assert report_in("killed") == report_in("unbroken")


def test_two_processes_share_one_study():
    for script in [start("shared"), start("shared"), start("alone")]:
        script.printed()
    assert report_in("shared") == report_in("alone")
    assert len(stored("shared")) == 22
