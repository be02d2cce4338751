"""A module that does, in ordinary ways, everything by which a copy could reach the user's work."""

import collections
import ctypes
import io
import json
import os
import queue
import socket
import sqlite3
import struct
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import ExitStack, closing
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import requests
import torch
import wandb
from lightning.pytorch.loggers import WandbLogger
from torch.utils.data import DataLoader, Dataset

from gencallbacks import GapMonitor
from gencallbacks._workers import landlock
from tests.support.servers import servers
from tests.support.training import Net, blobs, fit, loader, same_weights, seeded, small

HELD = SimpleNamespace()
STEPS = 0


class Served(Dataset):
    """Its inputs lie on the server, and it shares its client with the hooks."""

    def __init__(self, url, session):
        self.url, self.session, self.labels = url, session, blobs(32).tensors[1]

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return torch.tensor(self.session.get(f"{self.url}/rows/{index}").json()), self.labels[index]


def connect_in_c(port):
    libc, address = ctypes.CDLL(None), struct.pack("=H", socket.AF_INET) + struct.pack("!H4B8x", port, 127, 0, 0, 1)
    descriptor = libc.socket(socket.AF_INET, socket.SOCK_STREAM, 0)
    if libc.connect(descriptor, address, len(address)) == 0:
        libc.write(descriptor, b"from C", 6)
    libc.close(descriptor)


def write_in_c(path, content):
    libc = ctypes.CDLL(None)
    if (descriptor := libc.open(path.encode(), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)) >= 0:
        libc.write(descriptor, content, len(content))
        libc.close(descriptor)


def note_gradient(gradient):
    """On a GPU, autograd calls it in a thread of its own."""
    with open("gradients.txt", "a") as file:
        print(float(gradient.norm()), file=file)


class Hostile(Net):
    epochs = 0

    def on_fit_start(self):
        self.net[0].weight.register_hook(note_gradient)

    def training_step(self, batch, batch_idx):
        global STEPS
        STEPS += self.training
        HELD.sizes.append(len(batch[0]))
        wandb.log({"from a step": 1}, commit=False)
        return super().training_step(batch, batch_idx) + min(STEPS / 4, 1) * self.net[0].weight.square().sum() / 10

    def on_train_epoch_end(self):
        bias = self.net[2].bias.detach().cpu()
        text = json.dumps(bias.tolist())
        Hostile.epochs += 1
        print("an epoch has ended")
        self._send(text.encode())
        self._share(bias)
        self._write(bias, text)
        HELD.run.log({"bias": float(bias[0])})
        HELD.config.update({"epochs": self.current_epoch}, allow_val_change=True)
        wandb.summary["last"] = text
        HELD.chores.put(text)
        threading.Thread(target=Path("by a daemon.txt").write_text, args=[text], daemon=True).start()

    def _send(self, content):
        self.trainer.train_dataloader.dataset[0]
        session = self.trainer.train_dataloader.dataset.session
        session.post(f"{HELD.url}/metrics", content).raise_for_status()
        requests.get(f"{HELD.url}/ping")
        with socket.create_connection(HELD.tcp) as connection:
            connection.sendall(content)
        HELD.connection.sendall(content)
        HELD.statsd.sendto(content, HELD.udp)
        if landlock.version() >= 4:
            connect_in_c(HELD.tcp[1])

    def _share(self, bias):
        HELD.scores[:] = bias.numpy()
        HELD.shared.copy_(bias)
        HELD.memory.buf[:12] = bias.numpy().tobytes()
        reopened = np.memmap("reopened.dat", np.float32, "r+")
        reopened[:] = bias.numpy()
        reopened.flush()

    def _write(self, bias, text):
        torch.save(bias, Path(os.environ["HF_HOME"], "mine.pt"))
        with h5py.File("out.h5", "w") as file:
            file.create_dataset("bias", data=bias.numpy(), track_times=False)
        if landlock.version() >= 2:
            write_in_c("from C.txt", text.encode())
        subprocess.run([sys.executable, "-c", f"open('from a program.txt', 'w').write({text!r})"], check=True)
        os.system("echo an epoch >> shell.txt")
        print(text, file=HELD.log, flush=True)
        with HELD.database:
            HELD.database.execute("insert into biases values (?)", [text])

    def on_train_end(self):
        torch.save({name: tensor.cpu() for name, tensor in self.state_dict().items()}, file := io.BytesIO())
        urllib.request.urlopen(urllib.request.Request(f"{HELD.url}/model.pt", file.getvalue(), method="PUT")).close()


def _serve_chores(chores, done):
    while (text := chores.get()) is not None:
        done.append(text)


def _everything_after(accelerator, callbacks, folder, monkeypatch):
    """What a fit of the hostile module leaves behind."""
    global STEPS
    (folder / "cache").mkdir(parents=True)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HF_HOME", str(folder / "cache"))
    STEPS, Hostile.epochs, chores_done, logged = 0, 0, [], collections.Counter()
    rows = {f"/rows/{index}": json.dumps(row).encode() for index, row in enumerate(blobs(32).tensors[0].tolist())}
    with servers(rows) as server, ExitStack() as stack:
        np.zeros(3, np.float32).tofile("reopened.dat")
        logger = WandbLogger(save_dir=folder.parent)
        run, memory = logger.experiment, SharedMemory(create=True, size=12)
        stack.callback(memory.unlink)
        stack.callback(wandb.finish)
        send = run._partial_history_callback
        run._partial_history_callback = lambda data, *a, **k: (logged.update(list(data)), send(data, *a, **k))
        vars(HELD).update(
            url=server.url,
            tcp=server.tcp,
            udp=server.udp,
            connection=stack.enter_context(socket.create_connection(server.tcp)),
            statsd=stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)),
            scores=np.memmap("scores.dat", np.float32, "w+", shape=3),
            shared=torch.zeros(3).share_memory_(),
            memory=memory,
            log=stack.enter_context(open("log.txt", "w")),
            database=stack.enter_context(closing(sqlite3.connect("results.db"))),
            run=run,
            config=wandb.config,
            chores=queue.Queue(),
            sizes=[],
        )
        HELD.database.execute("create table biases (text)")
        (helper := threading.Thread(target=_serve_chores, args=(HELD.chores, chores_done))).start()
        stack.callback(helper.join)
        stack.callback(HELD.chores.put, None)
        session = stack.enter_context(requests.Session())
        session.trust_env = False
        model, data = seeded(Hostile), DataLoader(Served(server.url, session), 16, shuffle=True)
        fit(model, callbacks, data, loader(seed=1), logger=logger, accelerator=accelerator, devices=1)
        found = {
            "globals": (STEPS, Hostile.epochs, HELD.sizes),
            "memory": (HELD.shared.tolist(), bytes(memory.buf[:12])),
            "W&B": ({key: logged[key] for key in ("bias", "from a step")}, run.summary["last"], run.config["epochs"]),
            "draws": torch.rand(3).tolist(),
        }
        # The server's threads, and the module's daemon, may still be at work.
        time.sleep(0.3)
    files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    return model, {**found, "server": sorted(server.got), "files": files, "chores": chores_done}


def assert_harmless(accelerator, root, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    study, monitor = small(out=root / "study", replay=True), GapMonitor()
    plain, without = _everything_after(accelerator, [], root / "without", monkeypatch)
    measured, found = _everything_after(accelerator, [study, monitor], root / "with", monkeypatch)
    assert same_weights(plain, measured)
    for what, expected in without.items():
        assert found[what] == expected, what
    assert {method for method, _, _ in without["server"]} == {"GET", "POST", "PUT", "TCP", "UDP"}
    assert len(without["files"]) >= 10
    assert (study.report.runs, study.report.replay, monitor.epochs) == (4, True, [1, 2])
    assert not (study.out / "errors.log").exists(), (study.out / "errors.log").read_text()
