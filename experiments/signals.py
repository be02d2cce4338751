"""Sends signals to a training script at random moments of its study, and checks that nothing is lost.

Usage: python -m experiments.signals [--signals 30]
"""

import argparse
import contextlib
import itertools
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset

from gencallbacks import GeneralizationCallback, load_report
from gencallbacks.models import MLP

ENGINES = ("lightning", "loop", "stacked", "workers")
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGKILL)


def script(folder: Path, engine: str) -> None:
    """A user's script, which saves its model after the fit."""
    os.chdir(folder)
    os.setpgid(0, 0)
    (folder / "tmp").mkdir(exist_ok=True)
    tempfile.tempdir = os.environ["TMPDIR"] = str(folder / "tmp")
    sys.stdout = sys.stderr = open(folder / "output.txt", "a")  # noqa: SIM115 (it stays open)
    logging.disable(logging.INFO)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    pl.seed_everything(0)
    model, data = MLP(8, [16], 3), TensorDataset(torch.randn(256, 8), torch.randint(3, (256,)))
    study = GeneralizationCallback(runs=12, twins=2, out="study", engine=engine, workers=2)
    pl.Trainer(max_epochs=6, callbacks=[study], accelerator="cpu", barebones=True).fit(model, DataLoader(data, 16))
    torch.save(model.state_dict(), "own.pt")


def start(folder: Path, engine: str) -> multiprocessing.Process:
    """Start the script, and wait until its study has begun."""
    folder.mkdir(exist_ok=True)
    process = multiprocessing.get_context("fork").Process(target=script, args=(folder, engine))
    process.start()
    while process.is_alive() and not (folder / "study/manifest.json").exists():
        time.sleep(0.002)
    return process


def stored(folder: Path) -> dict[str, tuple[int, bytes]]:
    return {file.name: (file.stat().st_mtime_ns, file.read_bytes()) for file in folder.glob("study/runs/*.safetensors")}


def same_weights(first: Path, second: Path) -> bool:
    if not first.exists():
        return False
    ours, theirs = torch.load(first), torch.load(second)
    return all(torch.equal(ours[name], theirs[name]) for name in theirs)


def faults(folder: Path, whole: Path, engine: str, number: signal.Signals, delay: float) -> list[str] | None:
    """What one signal has cost. None if the study had ended before it."""
    process = start(folder, engine)
    time.sleep(delay)
    before, children = stored(folder), psutil.Process(process.pid).children(recursive=True)
    # There is a report on the own model before any run is trained.
    if (folder / "study/report.json").exists() and load_report(folder / "study").finished:
        process.join()
        return None
    # A terminal signals the whole group, and a scheduler may end each of the job's processes.
    (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
    for child in children if number == signal.SIGTERM else ():
        with contextlib.suppress(psutil.Error):
            child.terminate()
    process.join(120)
    went_on = process.exitcode == 0 and same_weights(folder / "own.pt", whole / "own.pt")
    alive = [each for each in psutil.wait_procs(children, 5)[1] if each.status() != psutil.STATUS_ZOMBIE]
    checks = {
        "the trained weights": same_weights(folder / "study/trained_model.pt", whole / "own.pt"),
        "the script's own save": went_on or number == signal.SIGKILL,
        "a process is left": not alive,
        "a temporary file is left": not [*folder.glob("tmp/gencallbacks-*"), *folder.glob("tmp/gcb-*")],
    }
    start(folder, engine).join()
    checks["a finished run"] = before.items() <= stored(folder).items()
    checks["the resumed report"] = load_report(folder / "study") == load_report(whole / "study")
    print(f"{engine:10}{number.name:8} after {delay:4.1f} s and {len(before):2} runs", end=": ")
    return [name for name, passed in checks.items() if not passed]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--signals", type=int, default=30)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    # What every script would import first.
    torch.optim.Adam([torch.zeros(1)])
    rng, seconds, results = random.Random(0), {}, []
    with tempfile.TemporaryDirectory() as root:
        for engine in ENGINES:
            process, began = start(Path(root, engine), engine), time.perf_counter()
            process.join()
            seconds[engine] = time.perf_counter() - began
        for attempt in itertools.count():
            engine, number = ENGINES[len(results) % len(ENGINES)], SIGNALS[len(results) % len(SIGNALS)]
            found = faults(
                Path(root, str(attempt)), Path(root, engine), engine, number, rng.uniform(0, seconds[engine])
            )
            if found is not None:
                print(", ".join(found) or "nothing lost", flush=True)
                results.append(found)
            if len(results) == arguments.signals:
                break
    print(f"{results.count([])} of {len(results)} signals lost nothing.")
    sys.exit(any(results))


if __name__ == "__main__":
    main()
