"""A CIFAR-style ResNet with `pytorch_lightning`, bare loaders, augmentation, `drop_last`, workers and OneCycle.

Usage: python examples/resnet.py DIR, where DIR has one folder of images per class. They are scaled to 16x16, so
that a CPU will do, and 30% of their labels are drawn again, so that there is something to memorise.
"""

import sys
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, transforms

from gencallbacks import GeneralizationCallback


class Pictures(Dataset):
    def __init__(self, images: torch.Tensor, labels: torch.Tensor, transform: Callable[..., Any] | None = None) -> None:
        self.images, self.labels, self.transform = images, labels, transform or nn.Identity()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.transform(self.images[index]), self.labels[index]


def convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)]


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.path = nn.Sequential(*convolution(inputs, outputs, 3, stride), nn.ReLU(), *convolution(outputs, outputs))
        self.shortcut = nn.Sequential(*convolution(inputs, outputs, 1, stride)) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.path(x) + self.shortcut(x))


class ResNet(pl.LightningModule):
    """6 * depth + 2 layers: ResNet-20 at depth 3."""

    def __init__(self, depth: int, width: int) -> None:
        super().__init__()
        widths = [width * 2**stage for stage in range(3) for _ in range(depth)]
        self.stem = nn.Sequential(*convolution(3, width), nn.ReLU(inplace=True))
        self.blocks = nn.Sequential(*map(Block, [width, *widths], widths))
        self.head = nn.Linear(widths[-1], 10)

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(self.head(self.blocks(self.stem(images)).mean(dim=(2, 3))), labels)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters())
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}


def load(folder: str, size: int, redrawn: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Some images, with a share of their labels drawn again at random."""
    pictures = datasets.ImageFolder(folder, transforms.Compose([transforms.Resize((16, 16)), transforms.ToTensor()]))
    generator = torch.Generator().manual_seed(0)
    images, labels = zip(*(pictures[i] for i in torch.randperm(len(pictures), generator=generator)[:size]), strict=True)
    noise = torch.randint(10, (size,), generator=generator)
    return 4 * torch.stack(images) - 2, torch.where(torch.arange(size) < redrawn * size, noise, torch.tensor(labels))


def main(images: torch.Tensor, labels: torch.Tensor, epochs: int = 50, depth: int = 3, width: int = 16) -> pl.Trainer:
    pl.seed_everything(0, workers=True)
    augment = transforms.Compose(
        [transforms.RandomCrop(images.shape[-1], padding=1), transforms.RandomHorizontalFlip()]
    )
    train = DataLoader(Pictures(images, labels, augment), 32, shuffle=True, drop_last=True, num_workers=1)
    callbacks = [pl.callbacks.ModelCheckpoint("checkpoints")]
    callbacks.append(GeneralizationCallback(unaugmented_dataset=Pictures(images, labels)))
    trainer = pl.Trainer(max_epochs=epochs, callbacks=callbacks, logger=False)
    trainer.fit(ResNet(depth, width).to(memory_format=torch.channels_last), train)
    return trainer


if __name__ == "__main__":
    main(*load(sys.argv[1], size=800, redrawn=0.3))
