"""Runs the other tests of this folder on a simulated GPU, in a process of their own, where there is no real one."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from tests.support.training import ROOT

CAN_SIMULATE = sys.platform == "linux" and torch.__version__.startswith("2.14.") and torch.version.cuda
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available() or torch.backends.mps.is_available(), reason="there is a GPU"),
    pytest.mark.skipif(not (CAN_SIMULATE and shutil.which("c++")), reason="it needs c++ and torch 2.14 for CUDA"),
]


@pytest.mark.parametrize(
    ("kind", "files", "marks"),
    [
        ("cuda", ["test_simulator.py", "test_training_on_a_device.py"], "not real_gpu"),
        ("cuda", ["test_device_memory.py", "test_harmless_on_a_device.py"], "not real_gpu"),
        ("mps", [""], "main_path"),
    ],
    ids=["cuda training", "cuda safety", "mps"],
)
def test_on_a_simulated_gpu(kind, files, marks, tmp_path):
    tests = [f"tests/gpu/{file}" for file in files]
    command = [sys.executable, "tests/support/second_device.py", kind, "-m", "pytest", "-q", "-m", marks, *tests]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    assert " passed" in done.stdout
    assert "skipped" not in done.stdout.splitlines()[-1]
