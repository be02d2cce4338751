"""Speed and memory, side by side in one run.

Usage: python -m experiments.bench [--data DIR] [PART ...]. Each measurement is made in a new process.
"""

import argparse
import os
import resource
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, Subset

from experiments.bench_analysis import large_pool
from experiments.bench_folds import TRAININGS, against_folds
from experiments.bench_growth import growth
from experiments.bench_memory import memory
from experiments.bench_studies import device, engines, study, whole_study
from experiments.learners import QUIET
from experiments.ross import ross
from experiments.timing import Rows, fresh, images, seconds_to_fit, time_hooks
from gencallbacks import GapMonitor, GeneralizationCallback, WeightTracker
from gencallbacks._analyse.analysis import analyse
from gencallbacks._store.store import Store
from gencallbacks.models import CNN, _Classifier


def estimators(data: Path, scratch: Path) -> Rows:
    from npeet_plus import micd
    from sklearn.feature_selection._mutual_info import _compute_mi_cd

    rng = np.random.default_rng(0)
    labels = rng.integers(0, 2, 100_000)
    values = labels + rng.normal(size=len(labels))
    ways = {
        "Ross, ours": lambda: ross(labels, values, k=20, rank=False),
        "Ross, scikit-learn's": lambda: _compute_mi_cd(values, labels, 20),
        "NPEET's `micd`": lambda: micd(values[:, None], labels[:, None], k=20, base=np.e),
    }
    for name, way in ways.items():
        yield (
            f"100,000 samples, k = 20: {name}",
            f"{1000 * min(timeit.repeat(way, number=1, repeat=3)):.1f} ms for {way():.9f} nats",
        )


def analysis_seconds(out: Path) -> float:
    return timeit.timeit(lambda: analyse(Store(out)), number=1)


def analysis(data: Path, scratch: Path) -> Rows:
    for n in (2000, 20_000):
        fresh(study, data, "mnist", scratch / f"n{n}", 2 * n, 4, runs=16, checkpoints=[1, 2, 3])
        yield (
            f"analysis of 16 runs with 4 checkpoints, n = {n:,}",
            f"{fresh(analysis_seconds, scratch / f'n{n}'):.2f} s",
        )


class ResNet18(_Classifier):
    def __init__(self) -> None:
        from torchvision.models import resnet18

        super().__init__(resnet18(num_classes=10), 1e-3)


def resnet_study(data: Path, out: Path, runs: int) -> float:
    callback = GeneralizationCallback(runs=runs, twins=2, out=out, strict=True, engine="lightning")
    seconds_to_fit(ResNet18, images(data, "cifar", 64).train_dataloader(), callbacks=[callback], max_epochs=2)
    return max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)) / 1e3


def large_model(data: Path, scratch: Path) -> Rows:
    few, many = (fresh(resnet_study, data, scratch / f"resnet{runs}", runs) for runs in (4, 16))
    yield (
        "ResNet-18, n = 32, 2 epochs: peak memory at 4 and 16 runs",
        f"{few:.0f} and {many:.0f} MB, {many / few:.2f} times",
    )
    sizes = [file.stat().st_size / 1e6 for file in (scratch / "resnet16/runs").iterdir()]
    yield "ResNet-18: stored", f"at most {max(sizes):.2f} MB a run"


def overhead(data: Path, size: int, epochs: int) -> tuple[float, float]:
    """A training's own seconds and those in the callbacks' hooks, which share any drift in the machine's speed."""
    module = images(data, "cifar", size)
    spent = time_hooks(callbacks := [WeightTracker(), GapMonitor(test_loader=module.test_dataloader())])
    whole = seconds_to_fit(CNN, module.train_dataloader(), callbacks=callbacks, max_epochs=epochs)
    return whole - sum(spent), sum(spent)


def monitors(data: Path, scratch: Path) -> Rows:
    for size, epochs in ((50_000, 2), (4000, 10)):
        plain, added = fresh(overhead, data, size, epochs)
        what = f"`WeightTracker` and `GapMonitor`, CNN on {size:,} images, {epochs} epochs"
        yield what, f"{added:.2f} s on top of {plain:.2f} s, {added / plain:+.0%}"


def own_model_cost(data: Path, out: Path, size: int, steps: int) -> tuple[float, float, float]:
    """The seconds of a training and of `runs=0`, and the megabytes by which that raises the largest process."""
    module = images(data, "cifar", min(size, 10_000))
    whole = module.train_dataloader().dataset
    # Larger sets repeat these images, so that the data's own memory stays the same.
    loader = DataLoader(Subset(whole, np.arange(size) % len(whole)), 64, shuffle=True)
    spent = time_hooks([callback := GeneralizationCallback(runs=0, out=out, test_loader=module.test_dataloader())])
    pl.Trainer(max_steps=10, **QUIET).fit(CNN(), loader)
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    pl.Trainer(max_steps=steps, max_epochs=-1, callbacks=[callback], **QUIET).fit(CNN(), loader)
    peak = max(resource.getrusage(whose).ru_maxrss for whose in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return time.perf_counter() - began - sum(spent), sum(spent), (peak - before) / 1e3


def own_model(data: Path, scratch: Path) -> Rows:
    for size, steps in ((4000, 7000), (50_000, 7000), (10_000, 200), (1_000_000, 200)):
        plain, added, megabytes = fresh(own_model_cost, data, scratch / "own", size, steps)
        share = f" on top of {plain:.0f} s, {added / plain:+.1%}" if steps > 200 else ""
        yield f"`runs=0`, CNN on {size:,} images, {steps} steps", f"{added:.1f} s{share}; {megabytes:.0f} MB more"


def study_that_loses_a_node(data: Path, out: Path) -> str:
    from experiments.cluster import killing_after, two_nodes

    with two_nodes() as kill, killing_after(6, kill) as written:
        found = study(data, "mnist", out, epochs=5, runs=20, engine="ray")
    files = f"{len(written)} files written, {len(set(written))} distinct"
    return f"{found.report.runs} runs by `{found.report.engine}` in {found}; {files}"


def cluster(data: Path, scratch: Path) -> Rows:
    yield "two Ray nodes, one killed after 6 of 20 trainings", fresh(study_that_loses_a_node, data, scratch / "ray")


PARTS: dict[str, Callable[[Path, Path], Rows]] = {
    **{name: partial(against_folds, name=name) for name in TRAININGS},
    **{kind: partial(whole_study, kind=kind) for kind in ("mnist", "cifar")},
    "50M": partial(memory, networks=["MLP of 50M weights"]),
    **{part.__name__: part for part in (growth, engines, estimators, analysis, large_pool, large_model, monitors)},
    **{part.__name__: part for part in (own_model, memory, cluster, device)},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}")
    parser.add_argument("--data", type=Path, default=os.environ.get("GENCALLBACKS_DATA", "data"))
    arguments = parser.parse_args()
    print(f"{os.cpu_count()} cores, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print("| Measurement | Result |\n|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for part in arguments.parts or PARTS:
            for what, result in PARTS[part](arguments.data, Path(folder)):
                print(f"| {what} | {result} |", flush=True)
