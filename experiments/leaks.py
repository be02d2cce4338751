"""Does the outside check fire on leaky studies and on no others, and do `groups` give the gap on new groups?"""

import contextlib
import io
from pathlib import Path

import lightning.pytorch as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from experiments.learners import QUIET
from experiments.tables import Row, markdown, where
from gencallbacks import GeneralizationCallback, Report

LEAKY = ("groups", "windows", "second fit")
CLEAN = ("clean classifier", "clean regression")
MENDED = ("equal groups given", "unequal groups given")
CELLS = [{"kind": kind, "seed": seed} for kind in (*LEAKY, *CLEAN, *MENDED) for seed in range(20, 40)]
_WIDTH = 24


class Network(L.LightningModule):
    def __init__(self, rate: float = 0.01) -> None:
        super().__init__()
        self.rate, self.net = rate, nn.Sequential(nn.Linear(_WIDTH, 64), nn.ReLU(), nn.Linear(64, 2))

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        output, target = self.net(batch[0]), batch[1]
        return F.mse_loss(output[:, 0], target) if target.is_floating_point() else F.cross_entropy(output, target)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.rate)


def draw_data(kind: str, times: int) -> tuple[TensorDataset, Tensor | None]:
    """`times` as many examples as a training set has, and their groups if the study is to know them."""
    if "groups" in kind:
        sizes = torch.randint(1, 16, (50 * times,)) if "unequal" in kind else torch.full((50 * times,), 8)
        ids = torch.repeat_interleave(sizes)
        x = torch.randn(len(sizes), _WIDTH)[ids] + 0.05 * torch.randn(len(ids), _WIDTH)
        return TensorDataset(x, torch.randint(2, sizes.shape)[ids]), ids if kind in MENDED else None
    if kind == "windows":
        signals = 3 * F.avg_pool1d(torch.randn(20 * times, 1, 54), 12, 1)[:, 0]
        labels = torch.randint(2, (len(signals),)).repeat_interleave(20)
        return TensorDataset(signals.unfold(1, _WIDTH, 1).reshape(-1, _WIDTH), labels), None
    x = torch.randn(400 * times, _WIDTH)
    noisy = x[:, 0] + torch.distributions.StudentT(3.0).sample((len(x),))
    return TensorDataset(x, noisy if kind == "clean regression" else (noisy > 0).long()), None


def study(kind: str, seed: int, folder: Path, runs: int = 8) -> Report:
    torch.manual_seed(seed)
    (train, groups), (outside, _), model = (
        draw_data(kind, 1),
        draw_data(kind, 2),
        Network(),
    )
    loader, epochs = DataLoader(train, 50, shuffle=True), 15
    if kind == "second fit":
        L.Trainer(max_epochs=epochs, **QUIET).fit(model, loader)
        model.rate, epochs = 1e-3, 3
    options = {"groups": groups, "test_loader": DataLoader(outside, 200), "twins": 0, "checkpoints": 0, "strict": True}
    callback = GeneralizationCallback(match="epochs", runs=runs, seed=seed, out=folder, **options)
    with contextlib.redirect_stdout(io.StringIO()):
        L.Trainer(max_epochs=epochs, callbacks=[callback], **QUIET).fit(model, loader)
    return callback.report


def measure(kind: str, seed: int, folder: Path) -> list[Row]:
    report = study(kind, seed, folder / "study")
    gap, row = report.gap, {"kind": kind, "seed": seed, "fired": int(report.checks[0].passed is False)}
    # The labels of groups are coins, so any model errs on half of all new groups.
    on_new_groups = 0.5 - report.train_loss.value
    return [{**row, "gap": gap.value, "covered": int(gap.low <= on_new_groups <= gap.high) if kind in MENDED else None}]


def summarise(rows: list[Row]) -> None:
    def line(kind: str) -> list[object]:
        own = where(rows, kind=kind)
        covered = sum(row["covered"] for row in own) if kind in MENDED else ""
        return [kind, len(own), sum(row["fired"] for row in own), float(np.mean([row["gap"] for row in own])), covered]

    markdown(["kind", "studies", "check fired", "mean gap", "covered"], map(line, (*LEAKY, *CLEAN, *MENDED)))
