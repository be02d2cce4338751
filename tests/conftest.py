import gc
import logging
import os
import sys
from functools import cache, partial
from importlib import import_module
from pathlib import Path

import pytest

# Before torch and wandb are imported, and for every process that a test starts.
os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_SILENT="true",
    WANDB_X_DISABLE_STATS="true",
    WANDB_X_DISABLE_META="true",
    WANDB_X_DISABLE_MACHINE_INFO="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    MASTER_ADDR="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo" if Path("/sys/class/net/lo").exists() else "lo0",
    NCCL_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
    OPENBLAS_NUM_THREADS="1",
    COLUMNS="80",
)


def pytest_collection_finish():
    # The libraries' millions of objects would slow every garbage collection down.
    gc.freeze()
    import_module("tests.support.processes").start_workers_preloaded()
    # Tests with several workers then start theirs only once.
    import_module("gencallbacks._workers.worker")._KEPT_WARM = 3
    # Each Trainer would search all installed packages for callbacks again.
    for name in ("lightning.fabric.utilities.registry", "lightning_fabric.utilities.registry"):
        if hasattr(registry := sys.modules.get(name), "entry_points"):
            registry.entry_points = cache(registry.entry_points)


@pytest.fixture
def gpu():
    """The name of this machine's GPU, real or simulated. Without one the test is skipped."""
    import torch

    if not (torch.cuda.is_available() or torch.backends.mps.is_available()):
        pytest.skip("there is no GPU")
    return "cuda" if torch.cuda.is_available() else "mps"


@pytest.fixture(autouse=True)
def _own_folder_and_seed(tmp_path, monkeypatch):
    import torch

    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        os.environ.pop(name, None)


@pytest.fixture(autouse=True)
def engine_faults():
    """A fault in a fast engine fails its test, though plain fits finish the study. A test that plants one clears it."""
    from gencallbacks._engines.faults import FAULT

    faults, handler = [], logging.Handler()
    handler.emit = lambda record: faults.append(handler.format(record)) if hasattr(record, FAULT) else None
    (log := logging.getLogger("gencallbacks")).addHandler(handler)
    yield faults
    log.removeHandler(handler)
    assert not faults, faults[0]


@pytest.fixture
def in_workers(monkeypatch):
    """Gives a function like `monkeypatch.setattr`, which acts in the workers of this test's studies."""
    from gencallbacks._workers import isolation
    from tests.support.workers import begin_patched

    patches = []
    monkeypatch.setattr(isolation, "begin_study", partial(begin_patched, patches))
    return lambda owner, name, value: patches.append((owner, name, value))


@pytest.fixture
def newer_tf32_settings():
    """Lets a test set `fp32_precision` for convolutions and matrix products."""
    import torch

    if not hasattr(torch.backends, "fp32_precision"):
        pytest.skip("this torch has only the older TF32 settings")
    owners = (torch.backends.cudnn.conv, torch.backends.cuda.matmul)
    before = [owner.fp32_precision for owner in owners]
    yield
    for owner, value in zip(owners, before, strict=True):
        owner.fp32_precision = value


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("GENCALLBACKS_DATA"):
        pytest.skip("GENCALLBACKS_DATA does not name a folder with MNIST/ and cifar10-jpeg/")
    return Path(os.environ["GENCALLBACKS_DATA"])


@pytest.fixture(scope="session")
def tiny_images(tmp_path_factory):
    """Random pixels in ten classes: 40 images in `train` and 40 in `test`."""
    import numpy as np
    from PIL import Image

    root, rng = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for index in range(80):
        (folder := root / ("train" if index < 40 else "test") / str(index % 10)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(folder / f"{index}.png")
    return root
