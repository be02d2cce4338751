import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from gencallbacks._examples import examples
from gencallbacks._examples.from_loader import as_loaded
from gencallbacks._loaders.spec import read_loader
from tests.support.reporting import is_copy
from tests.support.training import Net, blobs, measure, seeded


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


class Guarded(Lazy):
    """Other attributes than the file itself say whether it is open."""

    def __init__(self):
        super().__init__(True)
        self.size, self.opened = None, set()

    def __getitem__(self, index):
        if self.size is None or os.getpid() not in self.opened:
            self.file, self.size = open(self.path, "rb", buffering=0), 32  # noqa: SIM115
            self.opened.add(os.getpid())
        self.file.seek(0)
        self.opener = os.getpid()
        return super().__getitem__(index)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_remembers_its_open_file_in_other_attributes_keeps_working(workers):
    class Relabelling(Net):
        def on_train_end(self):
            dataset.names = dataset.names if is_copy(self.trainer) else ("set in training",)

    (dataset := Guarded()).names = ()
    assert measure(seeded(Relabelling), DataLoader(dataset, 50, num_workers=workers)).report.runs == 4
    assert (dataset[4][1], dataset.names) == (1, ("set in training",))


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
def test_a_study_leaves_no_file_open_for_the_users_workers_to_inherit(engine):
    report = measure(train=DataLoader(Lazy(True), 50, num_workers=1), engine=engine).report
    assert (report.runs, report.engine) == (4, engine)


def test_batches_stay_on_an_accelerator_as_far_as_they_fit(monkeypatch):
    found = as_loaded(read_loader(DataLoader(blobs(256), 16)))
    monkeypatch.setattr(examples, "free_bytes", lambda device: 5 * 4000)
    first, again = ([batch.data[0] for batch in found.batches(device=torch.device("meta"))] for _ in range(2))
    assert [each.device.type for each in first] == ["meta", "meta", "cpu", "cpu"]
    assert all(one is other for one, other in zip(first, again, strict=True))
