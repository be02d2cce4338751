"""Trainings that people run every day. The default study is timed on them, with no argument."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.callbacks import EarlyStopping
from sklearn.datasets import make_classification
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchvision import transforms

from experiments.learners import QUIET
from experiments.networks import PACKAGES, first_lines
from experiments.recipes import Cifar, Recipe, ResNet9, read_cifar


@dataclass(frozen=True)
class Training:
    """A module with its data.

    Attributes:
        train: The training set, and `plain` the same without augmentation, on which a fold is held out.
        loader: The arguments of both loaders.
        callbacks: Makes the user's own callbacks.
    """

    module: Callable[[], pl.LightningModule]
    train: Dataset
    plain: Dataset
    validation: Dataset
    epochs: int
    loader: dict[str, Any]
    callbacks: Callable[[], list[pl.Callback]] = list
    trainer: dict[str, Any] = field(default_factory=dict)

    def fit(self, *callbacks: pl.Callback, data: tuple[Dataset, Dataset] | None = None, **arguments: Any) -> pl.Trainer:
        """Train on the training and validation sets in `data`, by default the user's own."""
        train, validation = data or (self.train, self.validation)
        pl.seed_everything(0, verbose=False)
        arguments = {**QUIET, "devices": 1, "max_epochs": self.epochs, **self.trainer, **arguments}
        trainer = pl.Trainer(callbacks=[*self.callbacks(), *callbacks], **arguments)
        trainer.fit(
            self.module(), DataLoader(train, shuffle=True, **self.loader), DataLoader(validation, **self.loader)
        )
        return trainer


class Classifier(pl.LightningModule):
    """Trains a network with AdamW, and logs its losses."""

    def __init__(self, network: nn.Module, lr: float) -> None:
        super().__init__()
        self.network, self.lr = network, lr

    def forward(self, inputs: Tensor) -> Tensor:
        return self.network(inputs)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        logits = self(batch[0])
        self.log("val_loss", F.cross_entropy(logits, batch[1]))
        self.log("val_accuracy", (logits.argmax(dim=1) == batch[1]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([weight for weight in self.parameters() if weight.requires_grad], self.lr)


def ordinary(data: Path) -> Training:
    """A small ResNet with BatchNorm on augmented CIFAR-10, with a one-cycle schedule and torchmetrics."""
    recipe = Recipe(size=3000, epochs=8)
    return Training(partial(ResNet9, recipe.width), *recipe.datasets(data), recipe.epochs, {"batch_size": 64})


def _last_block_of_resnet() -> Classifier:
    import timm

    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
    network.requires_grad_(False).eval()
    for part in (network.layer4[-1], network.fc):
        part.requires_grad_(True).train()
    return Classifier(network, 1e-3)


def fine_tuning(data: Path) -> Training:
    """The last block and the head of a pretrained ResNet-18, on CIFAR-10 at 64 pixels. The rest is in eval mode."""
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    prepare = transforms.Compose([transforms.Resize(64), transforms.ToTensor(), normalise])
    train, validation = (Cifar(*read_cifar(data, side, size), prepare) for side, size in ((True, 1000), (False, 400)))
    return Training(_last_block_of_resnet, train, train, validation, 3, {"batch_size": 32})


class TextEncoder(nn.Module):
    """Two transformer blocks over words. Word 0 is padding."""

    def __init__(self, words: int, width: int = 64, longest: int = 24) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(words, width, padding_idx=0), nn.Embedding(longest, width)
        block = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
        self.blocks = nn.TransformerEncoder(block, 2, enable_nested_tensor=False)
        self.head = nn.Linear(width, len(PACKAGES))

    def forward(self, words: Tensor) -> Tensor:
        states = self.words(words) + self.places(torch.arange(words.shape[1], device=words.device))
        states, real = self.blocks(states, src_key_padding_mask=words == 0), (words > 0)[..., None]
        return self.head((states * real).sum(dim=1) / real.sum(dim=1))


def _padded(examples: list[tuple[Tensor, int]]) -> list[Tensor]:
    words, labels = zip(*examples, strict=True)
    return [pad_sequence(list(words), batch_first=True), torch.tensor(labels)]


def text(data: Path) -> Training:
    """A small transformer with EarlyStopping, which tells from a docstring's first line which package it is from."""
    lines = {
        tuple(re.findall(r"\w+|\S", line)[:24]): label
        for label, package in enumerate(PACKAGES)
        for line in sorted(first_lines(package))
    }
    common = Counter(word for line in lines for word in line).most_common(3000)
    numbers = {word: number for number, (word, _) in enumerate(common, 2)}
    labels = {tuple(numbers.get(word, 1) for word in line): label for line, label in lines.items()}
    examples = [(torch.tensor(line), label) for line, label in labels.items()]
    examples = [examples[index] for index in np.random.default_rng(0).permutation(len(examples))]
    train, validation = examples[1000:7000], examples[:1000]

    def module() -> Classifier:
        return Classifier(TextEncoder(len(numbers) + 2), 1e-3)

    def callbacks() -> list[pl.Callback]:
        return [EarlyStopping("val_loss", patience=3)]

    return Training(module, train, train, validation, 50, {"batch_size": 32, "collate_fn": _padded}, callbacks)


def _table_network() -> Classifier:
    blocks = [(nn.Linear(inputs, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(0.1)) for inputs in (40, 128, 128)]
    return Classifier(nn.Sequential(*(part for block in blocks for part in block), nn.Linear(128, 2)), 1e-3)


def table(data: Path) -> Training:
    """An MLP with BatchNorm and dropout, on a synthetic table of 20,000 rows and 40 columns."""
    rows, labels = make_classification(24_000, 40, n_informative=20, n_clusters_per_class=8, random_state=0)
    rows, labels = torch.tensor(rows / rows.std(axis=0), dtype=torch.float32), torch.tensor(labels)
    train, validation = TensorDataset(rows[4000:], labels[4000:]), TensorDataset(rows[:4000], labels[:4000])
    return Training(_table_network, train, train, validation, 20, {"batch_size": 128})
