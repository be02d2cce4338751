from types import SimpleNamespace
from unittest.mock import DEFAULT, patch

import numpy as np
from safetensors.numpy import load_file

from gencallbacks._store.store import Store
from gencallbacks._study import pipeline
from tests.support.training import measure


def trained(*args, **options):
    """As `measure`, without the analysis, on which engines have no bearing. Gives the stored request and the folder."""
    steps = dict.fromkeys(("analyse_with", "save_report", "show_report", "show_own_model"), DEFAULT)
    with patch.multiple(pipeline, **steps):
        out = measure(*args, **{"checkpoints": 4, **options}).out
    return SimpleNamespace(out=out, **vars(Store(out).read_request()))


def arrays_of(out):
    """Every array of every stored training, by the file's name and the array's."""
    return {file.stem: load_file(file) for file in Store(out).path.glob("runs/*.safetensors")}


def assert_same_study(first, second, tolerance=1e-4):
    """Every training has the same coins and, to rounding error, the same weights, scores, losses and witnesses."""
    ours, theirs = arrays_of(first.out), arrays_of(second.out)
    assert ours.keys() == theirs.keys()
    assert len(ours) >= 4
    assert any({"score", "loss"} <= arrays.keys() for arrays in ours.values())
    for job, arrays in ours.items():
        assert arrays.keys() == theirs[job].keys(), job
        for name, array in arrays.items():
            # Weights' errors add up in what is computed from them.
            margin = tolerance if "weights" in name or "trajectory" in name else 10 * tolerance
            # Witnesses have no scale of their own, and some are finite differences, which magnify rounding.
            scale = 3 * max(np.abs(array).max(), 1) if "witnesses/" in name else 1
            np.testing.assert_allclose(1.0 * theirs[job][name], array, 0, margin * scale, err_msg=f"{job}: {name}")
