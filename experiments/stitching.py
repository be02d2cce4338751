"""The information in the first l layers: on five networks, and on a chain in which its place and size are known."""

import contextlib
import io
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from examples.resnet import ResNet, load
from experiments import learners
from experiments.known_answers import report_of
from experiments.recipes import OneCycle, ResNet9
from experiments.tables import Row, markdown, run_config, where
from gencallbacks import GeneralizationCallback, Report, load_report
from gencallbacks.data import Images

CELLS = [{"network": name} for name in ("mnist", "cifar10", "small-resnet", "resnet-20", "transformer", "planted")]
_ONLY_RUNS = {"twins": 0, "repeats": 0, "checkpoints": 0}
_WORDS, _LENGTH, _WIDTH = 200, 12, 32


class Transformer(OneCycle):
    """Three encoder blocks and a mean over the tokens. Token 0 is padding."""

    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(_WORDS, _WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(_WIDTH, 2, 2 * _WIDTH, dropout=0, batch_first=True) for _ in range(3)
        )
        self.head = nn.Linear(_WIDTH, 4)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        x, real = self.words(batch[0]), batch[0] > 0
        for block in self.blocks:
            x = block(x, src_key_padding_mask=~real)
        return F.cross_entropy(self.head((x * real[..., None]).sum(dim=1) / real.sum(dim=1, keepdim=True)), batch[1])


def sentences(size: int, redrawn: float) -> TensorDataset:
    """Padded sequences, in which half of the words are typical of the class. A share of the labels is drawn again."""
    rng = np.random.default_rng(0)
    labels, words = rng.integers(4, size=size), rng.integers(4, _WORDS, (size, _LENGTH))
    words = np.where(rng.random(words.shape) < 0.5, words // 4 * 4 + labels[:, None], words)
    words *= np.arange(_LENGTH) < rng.integers(_LENGTH // 2, _LENGTH + 1, (size, 1))
    labels = np.where(rng.random(size) < redrawn, rng.integers(4, size=size), labels)
    return TensorDataset(torch.tensor(words), torch.tensor(labels))


def measure(network: str, data: Path, folder: Path) -> list[Row]:
    report = _study(network, data, folder)
    planted = report.n * learners.channel_capacity(learners.PLANTED / np.sqrt(2))
    return [
        {
            "network": network,
            "n": report.n,
            "runs": report.runs,
            "train_loss": report.train_loss.value,
            "information": report.information.value,
            "layer": layer.name,
            "alone": layer.information.value,
            "alone_status": layer.information.status,
            "cumulative": layer.cumulative_information.value,
            **{f"cumulative_{key}": getattr(layer.cumulative_information, key) for key in ("low", "high", "status")},
            "truth": planted * (index >= 1) if network == "planted" else None,
        }
        for index, layer in enumerate(report.layers)
    ]


def _study(network: str, data: Path, folder: Path) -> Report:
    pl.seed_everything(0, verbose=False)
    if network in ("mnist", "cifar10"):
        options = {**_ONLY_RUNS, "runs": 16 if network == "mnist" else 12, "out": folder}
        run_config(network, data, "--data.test_size=500", *(f"--generalization.{k}={v}" for k, v in options.items()))
        return load_report(folder)
    if network == "planted":
        losses = {"loss_fn": learners.chain_loss, "loss_range": (0, 16), "checkpoints": 0}
        return report_of(learners.PlantedChain(2000), learners.numbered(2000), epochs=1, runs=16, **losses)
    if network == "transformer":
        return _fit(Transformer(), DataLoader(sentences(1000, redrawn=0.3), 50, shuffle=True), 25, folder)
    pictures = data / "cifar10-jpeg/train"
    if network == "resnet-20":
        loader = DataLoader(TensorDataset(*load(str(pictures), size=800, redrawn=0.3)), 50, shuffle=True)
        return _fit(ResNet(depth=3, width=8).to(memory_format=torch.channels_last), loader, 20, folder)
    images = Images("folder", str(pictures.parent), size=2000, test_size=2)
    images.setup("fit")
    return _fit(ResNet9(width=8).to(memory_format=torch.channels_last), images.train_dataloader(), 14, folder)


def _fit(module: pl.LightningModule, loader: DataLoader, epochs: int, folder: Path) -> Report:
    callback = GeneralizationCallback(runs=8, out=folder, strict=True, engine="lightning", **_ONLY_RUNS)
    with contextlib.redirect_stdout(io.StringIO()):
        pl.Trainer(callbacks=[callback], max_epochs=epochs, **learners.QUIET).fit(module, loader)
    return load_report(folder)


def summarise(rows: list[Row]) -> None:
    def by_layer(layers: list[Row], column: str) -> str:
        shown = ("-" if row[f"{column}_status"] in ("noise", "unavailable") else f"{row[column]:.0f}" for row in layers)
        return ", ".join(shown)

    studies = [where(rows, **cell) for cell in CELLS]
    markdown(
        ["Network", "n", "runs", "each layer alone", "the first l layers"],
        (
            [
                *(layers[0][key] for key in ("network", "n", "runs")),
                *(by_layer(layers, c) for c in ("alone", "cumulative")),
            ]
            for layers in studies
        ),
    )
