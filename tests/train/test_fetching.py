import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from gencallbacks._record import examples
from gencallbacks._record.loader_examples import as_loaded
from gencallbacks._train.loaders import read_loader
from tests.support.training import measure


class Lazy(Dataset):
    """It opens its file when it is first read, so that each loader worker has its own."""

    def __init__(self, preset):
        Path("rows").write_bytes(np.random.default_rng(0).normal(size=(200, 8)).astype(np.float32).tobytes())
        self.path = os.path.abspath("rows")
        if preset:
            self.file = None

    def __len__(self):
        return 200

    def __getitem__(self, index):
        if getattr(self, "file", None) is None:
            self.file, self.opener = open(self.path, "rb", buffering=0), os.getpid()  # noqa: SIM115
        assert self.opener == os.getpid()
        self.file.seek(32 * index)
        return torch.frombuffer(bytearray(self.file.read(32)), dtype=torch.float32) + torch.rand(8), index % 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("preset", [True, False])
def test_workers_read_the_same_examples_and_inherit_no_open_file(preset, monkeypatch):
    found = as_loaded(read_loader(DataLoader(dataset := Lazy(preset), 16, num_workers=2)))
    alone = found.take(slice(None)).digest()
    monkeypatch.setattr(examples, "_WORTH_WORKERS", 0)
    assert found.digest() == alone
    assert getattr(dataset, "file", None) is None


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("engine", ["lightning", "stacked"])
def test_a_study_leaves_no_file_open_for_the_users_workers_to_inherit(isolation, engine):
    report = measure(train=DataLoader(Lazy(True), 50, num_workers=1), engine=engine).report
    assert (report.runs, report.engine) == (4, engine)
