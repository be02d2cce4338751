"""Data that lies in files or on a server is read where it is."""

import json
import multiprocessing
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest
import requests
import torch
from torch.utils.data import DataLoader, Dataset

from gencallbacks import SetupError
from tests.support.servers import servers
from tests.support.training import Net, blobs, measure, seeded
from tests.support.workers import in_a_worker

X, Y = blobs().tensors
PADDING = 2**24


class Rows(Dataset):
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return len(Y)

    def __getitem__(self, index):
        return torch.tensor(self.read(index), dtype=torch.float32), Y[index]


def gap_of(read, **options):
    return measure(train=DataLoader(Rows(read), 16, shuffle=True, **options)).report.gap


@pytest.fixture(scope="module")
def plain_gap(tmp_path_factory):
    return measure(out=tmp_path_factory.mktemp("plain")).report.gap


@pytest.fixture
def files():
    """The rows in three formats, each with 16 MB that no example needs."""
    np.append(X.numpy(), np.zeros(PADDING // 4, np.float32)).tofile("rows.bin")
    with h5py.File("rows.h5", "w") as file:
        file["rows"], file["padding"] = X.numpy(), np.zeros(PADDING, np.uint8)
    with closing(sqlite3.connect("rows.db")) as database, database:
        database.execute("pragma journal_mode=wal")
        database.execute("create table rows (text)")
        database.executemany("insert into rows values (?)", [[json.dumps(row)] for row in X.tolist()])
        database.execute("insert into rows values (zeroblob(?))", [PADDING])


def select(database, index):
    return json.loads(database.execute("select text from rows where rowid = ?", [index + 1]).fetchone()[0])


def mapped():
    return np.memmap("rows.bin", np.float32)


READERS = {
    "a map that is opened each time": lambda: lambda index: mapped()[8 * index :][:8].tolist(),
    "a view of an open map": lambda: np.asarray(mapped())[8:].base.reshape(-1, 8)[:, :].__getitem__,
    "a tensor of a map": lambda: lambda index, rows=torch.from_numpy(mapped()): rows[8 * index :][:8].tolist(),  # noqa: B008
    "a database that is opened each time": lambda: lambda index: select(sqlite3.connect("rows.db"), index),
    "an open database": lambda: lambda index, database=sqlite3.connect("rows.db"): select(database, index),  # noqa: B008
    "an open HDF5 file": lambda: lambda index, rows=h5py.File("rows.h5")["rows"]: rows[index],  # noqa: B008
}


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
def test_a_file_that_is_only_read_is_never_copied(reader, files, plain_gap):
    def written():
        return sum(
            each.io_counters().write_chars for each in (psutil.Process(), *psutil.Process().children(recursive=True))
        )

    read = reader()
    before = written()
    gap = gap_of(read)
    # The page is written twice, and takes 5 MB.
    assert written() - before < PADDING
    assert gap == plain_gap


def test_a_database_is_copied_at_its_first_change_and_then_reads_like_the_real_one(files):
    def change():
        database = sqlite3.connect("rows.db")
        database.row_factory, cursor = sqlite3.Row, database.cursor()
        first = select(database, 0)
        with database:
            cursor.executemany("update rows set text = ? where rowid = 1", iter([["[1]"]]))
        return (
            first,
            database.execute("select text from rows").fetchone()["text"],
            select(sqlite3.connect("rows.db"), 0),
        )

    before = Path("rows.db").read_bytes()
    assert in_a_worker(change) == (X[0].tolist(), "[1]", [1])
    assert Path("rows.db").read_bytes() == before
    assert [file.name for file in Path().glob("rows.db*")] == ["rows.db"]


def test_rows_that_are_views_of_one_tensor_are_sent_once():
    rows = list(torch.zeros(1000, 1000))
    assert in_a_worker(lambda rows: len({row.untyped_storage().data_ptr() for row in rows}), rows, data=[rows]) == 1


def test_a_counter_that_loader_workers_share_is_a_copys_own():
    epoch = multiprocessing.Value("i", 3)

    def count():
        epoch.value += 1
        return epoch.value

    assert (in_a_worker(count), epoch.value) == (4, 3)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with servers({f"/{index}": json.dumps(row).encode() for index, row in enumerate(X.tolist())}) as running:
        yield running


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_reads_from_its_server(server, workers, plain_gap):
    url = server.url
    assert gap_of(lambda index: requests.get(f"{url}/{index}").json(), num_workers=workers) == plain_gap
    assert server.got == []


def test_a_dataset_may_fetch_by_another_program_and_a_hook_may_not(server):
    command = [sys.executable, "-c", f"import urllib.request as u; print(u.urlopen('{server.url}/0').read().decode())"]
    data = DataLoader(Rows(lambda index: json.loads(subprocess.check_output(command))))
    assert in_a_worker(lambda: next(iter(data))[0].tolist()) == X[:1].tolist()
    assert len(server.reads) == 1
    with pytest.raises((subprocess.CalledProcessError, PermissionError)):
        in_a_worker(subprocess.check_output, command)
    assert len(server.reads) == 1


def test_what_a_hook_sends_by_https_is_accepted_and_dropped(server):
    url = server.url.replace("http", "https")
    assert in_a_worker(lambda: requests.put(url, bytes(2**22)).status_code) == 200
    assert server.got == []


def test_a_hook_that_needs_a_servers_answer_is_refused_before_training(server):
    url = server.url

    class Asking(Net):
        def on_train_start(self):
            self.scale = requests.get(f"{url}/0").json()[0]

    with pytest.raises(SetupError, match="reach a server"):
        measure(Asking())
    assert server.reads == []


def test_the_report_says_that_copies_did_not_send(server):
    url = server.url

    class Posting(Net):
        def on_train_epoch_end(self):
            requests.post(url, "an epoch").json()

    assert sum("What copies send is dropped" in note for note in measure(seeded(Posting)).report.notes) == 1
    assert len(server.got) == 2
