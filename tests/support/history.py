"""Runs a script under an earlier commit of the package, to get a study as that version stored it."""

import io
import os
import subprocess
import sys
import zipfile

import pytest

from tests.support.training import ROOT

# The last commit whose fingerprint is of version 2.
VERSION_2 = "aecb953"


def run_under(commit, code):
    """Run Python code in the working folder, in a process that imports that commit's package."""
    archive = subprocess.run(["git", "archive", "--format=zip", commit, "gencallbacks"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"there is no git history with commit {commit}")
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(commit)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([commit, str(ROOT)])}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
