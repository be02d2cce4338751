"""Where there is no membership to find, how often is information claimed, and does the audit stay at chance?

Each network is trained and gets its witnesses once. A seed then draws other coins for a study's runs, or other examples
for a single model, and analyses them afresh.
"""

import contextlib
import copy
import io
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from experiments.audit import odds_of_copies
from experiments.learners import QUIET
from experiments.tables import Row, markdown, report_on, where
from gencallbacks import measure_model
from gencallbacks._analyse.chain import Chain, information_in_gap
from gencallbacks._analyse.inputs import Assumptions, Inputs
from gencallbacks._analyse.model_information import _exposure
from gencallbacks._analyse.model_report import model_report
from gencallbacks._analyse.runs import Runs
from gencallbacks._estimators.membership import levels
from gencallbacks._report.quantity import Quantity
from gencallbacks._store.arrays import under
from gencallbacks._store.records import ModelRecord
from gencallbacks._store.store import Store
from gencallbacks.data import Images
from gencallbacks.models import CNN

PAIRS, SEEDS = 1000, 100
# The CNN's training images, and those on each of the two sides, which it has never seen.
_TRAINED, _SIDE = 4000, 10_000
# In the units of `Images`, which divides pixels in [0, 1] by 0.25.
_NOISE = 2 / 255 / 0.25
_SIDES = ("train", "heldout")


def _resized(images: Tensor) -> Tensor:
    return F.interpolate(F.interpolate(images, 64, mode="bilinear"), 32, mode="bilinear")


# The learning rate of each study's MLP, and what is done to each single model's held-out images.
STUDIES = {"redrawn coins": 1e-3, "learning rate 0": 0.0}
MODELS: dict[str, Callable[[Tensor], Tensor]] = {
    "other data": lambda images: images,
    "resized": _resized,
    "noisy": lambda images: images + _NOISE * torch.randn_like(images),
}
KINDS = (*STUDIES, *MODELS)
CELLS = [{"kind": kind, "seed": seed} for seed in range(SEEDS) for kind in KINDS]


def measure(kind: str, seed: int, data: Path, folder: Path) -> list[Row]:
    rng, out = np.random.default_rng([KINDS.index(kind), seed]), folder.with_name(kind)
    if kind in STUDIES:
        information, audit = _with_other_coins(_study(kind, data, out), rng)
    else:
        information, audit = _on_other_examples(*_single_model(kind, data, out), rng)
    found = {"information": information.value, "out_of_fold": information.out_of_fold, "rate": audit.value}
    alarms = {"claimed": int(not information.is_noise), "audit_claimed": int(not audit.is_noise)}
    return [{"kind": kind, "seed": seed, **found, **alarms}]


@cache
def _study(kind: str, data: Path, out: Path) -> Runs:
    options = [f"--generalization.{each}" for each in ("runs=8", "twins=0", "repeats=0", "checkpoints=0")]
    sizes = f"--data.size={2 * PAIRS}", "--data.test_size=500"
    report_on("mnist", data, out, f"--model.lr={STUDIES[kind]}", *sizes, *options)
    return Runs.read(Store(out))


def _with_other_coins(stored: Runs, rng: np.random.Generator) -> tuple[Quantity, Quantity]:
    """The study's information, and the audit of its first run. At a learning rate of 0, any coins give these runs."""
    runs = replace(stored, runs=[replace(run, coins=rng.integers(0, 2, stored.n, np.uint8)) for run in stored.runs])
    inputs, odds = Inputs(runs, Assumptions()), odds_of_copies(runs, rng)
    floor = information_in_gap(inputs.train_loss.value, inputs.gap, runs.loss_range)
    chain = Chain.of(levels(odds, runs.trained_rows, floor, rng), runs.n, len(runs.layers), "")
    return chain.information, _exposure(odds[-1][0], runs.trained_rows[0], "its weights", rng)


@cache
def _trained(data: Path) -> tuple[CNN, dict[str, Tensor], Tensor, Tensor]:
    """The CNN, its initial weights, and images with their labels that it has not trained on."""
    pl.seed_everything(0, verbose=False)
    source = ("folder", str(jpeg)) if (jpeg := data / "cifar10-jpeg").is_dir() else ("cifar10", str(data))
    drawn = Images(*source, size=_TRAINED + 2 * _SIDE, test_size=2)
    drawn.setup("fit")
    images, labels = drawn.train_dataloader().dataset.tensors
    start = copy.deepcopy((model := CNN()).state_dict())
    loader = DataLoader(TensorDataset(images[:_TRAINED], labels[:_TRAINED]), 64, shuffle=True)
    pl.Trainer(max_epochs=20, **QUIET).fit(model, loader)
    return model, start, images[_TRAINED:], labels[_TRAINED:]


@cache
def _single_model(kind: str, data: Path, out: Path) -> tuple[ModelRecord, Runs]:
    if not (out / "report.json").exists():
        model, start, images, labels = _trained(data)
        torch.manual_seed(0)
        sides = (
            TensorDataset(images[:_SIDE], labels[:_SIDE]),
            TensorDataset(MODELS[kind](images[_SIDE:]), labels[_SIDE:]),
        )
        with contextlib.redirect_stdout(io.StringIO()):
            loaders = (DataLoader(side, 64) for side in sides)
            measure_model(model, *loaders, initial_weights=start, probe_pairs=_SIDE, out=out)
    return Store(out).read_model(), Runs.read(Store(out))


def _on_other_examples(record: ModelRecord, runs: Runs, rng: np.random.Generator) -> tuple[Quantity, Quantity]:
    """The model's information and the audit of its weights, on some of the examples of each side."""
    paired, shipped = {}, {}
    for side in _SIDES:
        rows = rng.permutation(_SIDE)[:PAIRS]
        paired |= {f"{side}/{name}": values[rows] for name, values in under(record.paired, f"{side}/").items()}
        shipped |= dict(zip((f"{side}_loss", f"{side}_score"), paired[f"{side}/outputs"].T, strict=True))
    model = model_report(replace(record, n=PAIRS, paired=paired, shipped=shipped), runs, design_effect=1, failed=False)
    return model.information, model.privacy.weights


def summarise(rows: list[Row]) -> None:
    columns = ("claimed", "information", "out_of_fold", "rate", "audit_claimed")
    by_kind = {kind: where(rows, kind=kind) for kind in KINDS}
    means = ([kind, len(own), *(fmean(row[key] for row in own) for key in columns)] for kind, own in by_kind.items())
    markdown(["null", "seeds", *columns], means)
