"""Trainings as people write them: augmented PIL images, BatchNorm, a metric in the step, and validation."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics.classification import MulticlassAccuracy
from torchvision import datasets, transforms

from examples.resnet import convolution

_PLAIN = [transforms.ToTensor(), transforms.Normalize((0.491, 0.482, 0.447), (0.247, 0.243, 0.262))]
_RANDOM = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]


class Convolutions(nn.Module):
    """One convolution with BatchNorm and ReLU, or a residual pair of them if it keeps the width."""

    def __init__(self, inputs: int, outputs: int, pool: int = 1) -> None:
        super().__init__()
        self.residual, self.pool = inputs == outputs, pool
        parts = [part for _ in range(1 + self.residual) for part in (*convolution(inputs, outputs), nn.ReLU())]
        self.path = nn.Sequential(*parts)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.path(x) if self.residual else self.path(x)
        return F.max_pool2d(x, self.pool) if self.pool > 1 else x


class OneCycle(pl.LightningModule):
    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), weight_decay=0.05)
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}


class ResNet9(OneCycle):
    """Eight convolutions and a linear layer. At a `width` of 8 it is the small ResNet."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        a, b, c, d = (width * 2**stage for stage in range(4))
        shapes = [(3, a), (a, b, 2), (b, b), (b, c, 2), (c, d, 2), (d, d)]
        self.blocks, self.head = nn.Sequential(*(Convolutions(*shape) for shape in shapes)), nn.Linear(d, 10)
        self.train_accuracy, self.val_accuracy = MulticlassAccuracy(10), MulticlassAccuracy(10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(x).amax(dim=(2, 3)))

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        loss = F.cross_entropy(logits := self(batch[0]), batch[1])
        self.train_accuracy(logits, batch[1])
        self.log_dict({"train_loss": loss, "train_accuracy": self.train_accuracy})
        return loss

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        loss = F.cross_entropy(logits := self(batch[0]), batch[1])
        self.val_accuracy(logits, batch[1])
        self.log_dict({"val_loss": loss, "val_accuracy": self.val_accuracy})


class Cifar(Dataset):
    """Pixels in memory that go through PIL and a transform on each fetch, as in torchvision's CIFAR10."""

    def __init__(self, pixels: np.ndarray, labels: np.ndarray, transform: Callable[[Any], Tensor]) -> None:
        self.pixels, self.labels, self.transform = pixels, labels, transform

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[index])), int(self.labels[index])


def read_cifar(data: Path, train: bool, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The pixels and labels of some images: from the JPEG copy if it is there, and else from torchvision's files."""
    folder = data / "cifar10-jpeg" / ("train" if train else "test")
    source = datasets.ImageFolder(folder) if folder.is_dir() else datasets.CIFAR10(data, train, download=True)
    images, labels = zip(*(source[i] for i in np.random.default_rng(0).permutation(len(source))[:size]), strict=True)
    return np.stack(images), np.array(labels)


@dataclass(frozen=True)
class Recipe:
    """A ResNet-9 on augmented CIFAR-10. The defaults are the *ordinary recipe*."""

    width: int = 8
    size: int = 2000
    held_out: int = 1000
    epochs: int = 6
    batch_size: int = 64
    precision: str = "32-true"
    loader_workers: int = 0

    def datasets(self, data: Path) -> tuple[Cifar, Cifar, Cifar]:
        """The augmented training set, the same without augmentation, and the validation set."""
        train, plain = read_cifar(data, True, self.size), transforms.Compose(_PLAIN)
        augmented = Cifar(*train, transforms.Compose([*_RANDOM, *_PLAIN]))
        return augmented, Cifar(*train, plain), Cifar(*read_cifar(data, False, self.held_out), plain)

    def loader(self, dataset: Dataset, shuffle: bool) -> DataLoader:
        busy = bool(self.loader_workers)
        options = {"num_workers": self.loader_workers, "persistent_workers": busy, "pin_memory": busy}
        return DataLoader(dataset, self.batch_size, shuffle=shuffle, **options)
