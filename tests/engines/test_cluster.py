import os
import subprocess
import sys

import pytest

from tests.support.training import ROOT, measure

pytestmark = pytest.mark.slow


def test_a_study_on_two_nodes_outlives_one_of_them():
    """In a process of its own: with conda-forge's torch, a loader's workers crash in one that has run this cluster."""
    variables = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-m", "tests.support.on_two_nodes"], env=variables, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-4000:]


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ValueError, match=r"extra \[ray\]"):
        measure(engine="ray")
