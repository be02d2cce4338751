"""Whatever a copy does to files, the user's folder ends up as it would without the callbacks."""

import gc
import glob
import io
import json
import logging
import os
import pickle
import shutil
import sqlite3
import subprocess
import tarfile
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from os import remove
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import save

from gencallbacks import GapMonitor, SetupError, WeightTracker
from gencallbacks._workers import landlock
from tests.support.training import Net, fit, is_copy, loader, measure, same_weights, seeded, small
from tests.support.workers import in_a_worker

LOG = logging.getLogger("the user's own")
OPEN = {}
POOL = ThreadPoolExecutor(1)


class Writing(Net):
    """Keeps files in every way that it knows, and reads back what it wrote."""

    def on_train_start(self):
        shutil.rmtree("epochs", ignore_errors=True)
        os.makedirs("epochs/deep")
        os.makedirs("made once")

    def training_step(self, batch, batch_idx):
        with open("steps.txt", "a") as file:
            print(len(batch[0]), file=file)
        return super().training_step(batch, batch_idx)

    def on_train_epoch_end(self):
        state, bias = self.state_dict(), self.net[0].bias.detach().numpy()
        text = json.dumps(bias.tolist())
        if os.path.exists("best.pt"):
            remove("best.pt")
        save(state, "best.pt")
        torch.save(state, "atomic.tmp")
        os.replace("atomic.tmp", "atomic.pt")
        assert same_weights(torch.load("atomic.pt", mmap=True), state)
        assert not Path("atomic.tmp").exists()
        with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as file:
            file.write(text)
        Path(file.name).rename("renamed.json")
        Path("text.json").write_text(text)
        assert Path("text.json").read_text() == text
        np.save("bias.npy", bias)
        np.savetxt(Path("bias.txt").absolute(), bias)
        bias.tofile("bias.raw")
        Path("pickled").write_bytes(pickle.dumps(bias))
        save_file(state, "model.safetensors")
        assert same_weights(load_file("model.safetensors"), state)
        Image.fromarray((100 * np.abs(bias)).astype(np.uint8).reshape(4, 4)).save("bias.png")
        shutil.copy2("text.json", f"epochs/deep/{self.current_epoch}.json")
        assert len(list(Path("epochs").glob("deep/*.json"))) == self.current_epoch + 1
        assert len(glob.glob("epochs/*/*.json")) == len(list(Path("epochs").rglob("*.json"))) == self.current_epoch + 1
        Path("last").unlink(missing_ok=True)
        Path("last").symlink_to(f"epochs/deep/{self.current_epoch}.json")
        assert Path("last").read_text() == text
        os.write(descriptor := os.open("low.bin", os.O_WRONLY | os.O_CREAT | os.O_APPEND), bias.tobytes())
        os.close(descriptor)
        with open("notes.txt", "r+") as file:
            file.write(text[:5])
        with closing(sqlite3.connect("runs.db")) as database, database:
            database.execute("create table if not exists biases (text)")
            database.execute("insert into biases values (?)", [text])
        with closing(sqlite3.connect("file:runs.db?mode=ro", uri=True)) as database:
            assert database.execute("select * from biases").fetchall()[-1] == (text,)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(torch.save, state, "from_a_thread.pt").result()
        with tarfile.open("empty.tar", "w") as archive:
            archive.addfile(tarfile.TarInfo(text[:20]))
        POOL.submit(torch.save, state, "from_a_global_pool.pt").result()
        threading.Thread(target=Path("unjoined.txt").write_text, args=["the same text"]).start()
        os.makedirs(f"epoch-{self.current_epoch}")
        shutil.copytree("epochs", f"epoch-{self.current_epoch}/backup", dirs_exist_ok=True)
        assert not Path(f"epoch-{self.current_epoch}/backup/deep/0.json").is_symlink()
        if os.path.islink("latest"):
            os.remove("latest")
        os.symlink(f"epoch-{self.current_epoch}", "latest")
        assert os.readlink("latest") == Path("latest").resolve().name == f"epoch-{self.current_epoch}"
        LOG.warning(text)
        if "file" in OPEN:
            print(text, file=OPEN["file"])

    def on_fit_end(self):
        self.trainer.save_checkpoint("final.ckpt", weights_only=True)
        shutil.move("epochs", "finished")
        shutil.move("finished", "epochs")


def content_of(folder):
    return {
        str(path.relative_to(folder)): os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes()
        for path in Path(folder).rglob("*")
    }


@pytest.fixture
def temporary(tmp_path_factory, monkeypatch):
    """The system's temporary folder for this test, empty."""
    monkeypatch.setattr(tempfile, "tempdir", str(folder := tmp_path_factory.mktemp("temporary")))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["lightning", "workers"])
def test_a_working_folder_is_byte_for_byte_the_same(engine, tmp_path, temporary, monkeypatch):
    def train(folder, callbacks):
        (tmp_path / folder).mkdir()
        monkeypatch.chdir(tmp_path / folder)
        Path("notes.txt").write_text("these were here before")
        with closing(logging.FileHandler("train.log")) as handler, open("handle.txt", "w") as handle:
            monkeypatch.setattr(LOG, "handlers", [handler])
            monkeypatch.setitem(OPEN, "file", handle)
            fit(seeded(Writing), callbacks, val=loader(seed=1))
        return content_of(tmp_path / folder)

    study = small(out=tmp_path / "study", engine=engine, replay=True)
    plain = train("plain", [])
    assert train("measured", [study, GapMonitor(), WeightTracker()]) == plain
    assert len(plain) >= 24
    assert (study.report.runs, study.report.replay, study.report.engine) == (4, True, engine)
    del study
    gc.collect()
    assert not list(temporary.glob("gencallbacks*"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_the_users_torchscript_files_keep_the_users_weights():
    class Exporting(Net):
        def on_train_end(self):
            torch.jit.save(torch.jit.trace(self.net, torch.ones(1, 8)), "traced.ts")
            torch.jit.script(self.net).save("scripted.ts")
            assert same_weights(torch.jit.load("traced.ts"), self.net)

    assert measure(model := seeded(Exporting)).report.runs == 4
    assert all(same_weights(torch.jit.load(file), model.net) for file in ("traced.ts", "scripted.ts"))


def test_paths_from_the_logger_can_be_written_to():
    class Joining(Net):
        def on_train_end(self):
            if is_copy(self.trainer):
                logger = self.logger
                Path(logger.save_dir, logger.name, f"version_{logger.version}", "w.txt").write_text("a copy's")
                Path(logger.experiment.dir, "w.txt").write_text("a copy's")
                logger.experiment.summary["best"] = min(logger.experiment.summary["best"], 1)

    assert measure(seeded(Joining)).report.runs == 4
    assert not list(Path().rglob("w.txt"))


def test_a_copy_does_not_see_what_an_earlier_copy_wrote():
    class Counting(Net):
        def on_train_start(self):
            assert not Path("mine").exists()
            if is_copy(self.trainer):
                Path("mine").touch()

    assert measure(seeded(Counting)).report.runs == 4


def test_a_route_past_the_redirection_is_refused():
    Path("kept").write_text("mine")
    with pytest.raises(PermissionError, match="does not let a copy change"):
        in_a_worker(io.FileIO, "kept", "w")
    assert content_of(".") == {"kept": b"mine"}


@pytest.mark.skipif(landlock.version() < 4, reason="this system has no Landlock")
def test_the_kernel_stops_a_program_whose_output_a_copy_reads():
    Path("kept").write_text("mine")
    command = "echo > kept; rm kept; mv kept other; mkdir new; echo fine > $TMPDIR/own; cat $TMPDIR/own"
    assert in_a_worker(subprocess.getoutput, command).endswith("fine")
    assert content_of(".") == {"kept": b"mine"}


def test_without_landlock_such_a_program_is_refused_before_training(in_workers):
    class Asking(Net):
        def on_train_end(self):
            subprocess.getoutput("echo a copy > kept")

    in_workers(landlock, "version", lambda: 0)
    with pytest.raises(SetupError, match="does not let a copy's hook run this program"):
        measure(Asking())
    assert content_of(".") == {}


def test_a_file_that_the_user_is_reading_keeps_its_position():
    Path("data").write_bytes(b"0123456789")
    with open("data", "rb", buffering=0) as reading, open("both", "w+b", buffering=0) as both:

        def copy():
            both.write(b"a copy's")
            both.seek(0)
            return reading.read(3), both.read()

        reading.read(2)
        both.write(b"mine, ")
        assert in_a_worker(copy) == (b"234", b"mine, a copy's")
        assert (reading.read(1), Path("both").read_bytes()) == (b"2", b"mine, ")


NAMES = st.sampled_from(["a", "b", "d", "d/a", "d/e", "d/e/a", "n", "n/a"])
OPERATIONS = {
    "write": lambda first, _: Path(first).write_text(_),
    "append": lambda first, _: open(first, "a").close() or os.truncate(first, 1),
    "create": lambda first, _: Path(first).touch(exist_ok=False),
    "remove": lambda first, _: os.remove(first),
    "mkdir": lambda first, _: Path(first).mkdir(exist_ok=True),
    "copytree": lambda first, second: shutil.copytree(first, f"{second}-copy", dirs_exist_ok=True),
    "rmdir": lambda first, _: os.rmdir(first),
    "rmtree": lambda first, _: shutil.rmtree(first),
    "rename": lambda first, second: os.rename(first, second),
    "copy": lambda first, second: shutil.copyfile(first, second),
}


@pytest.mark.slow
@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from(list(OPERATIONS)), NAMES, NAMES), max_size=8))
def test_the_private_view_behaves_like_a_real_folder(steps):
    def play(root):
        outcomes = []
        for name, first, second in steps:
            try:
                OPERATIONS[name](f"{root}/{first}", second if name == "write" else f"{root}/{second}")
                outcomes.append(True)
            except OSError:
                outcomes.append(False)
        paths = (Path(folder, name) for folder, *names in os.walk(root) for name in [*names[0], *names[1]])
        return outcomes, {str(p).partition("root")[2]: p.is_dir() or p.read_bytes() for p in paths}

    with tempfile.TemporaryDirectory() as folder:
        real, viewed = Path(folder, "real/root"), Path(folder, "viewed/root")
        for root in (real, viewed):
            (root / "d/e").mkdir(parents=True)
            for name in ("a", "d/a", "d/e/a"):
                (root / name).write_text(name)
        before = content_of(viewed)
        assert in_a_worker(play, viewed) == play(real)
        assert content_of(viewed) == before
