"""The models that the shipped configs name."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import pytorch_lightning as pl
import torch
from torch import nn

__all__ = ["CNN", "MLP", "Threshold"]


class _Classifier(pl.LightningModule):
    def __init__(self, net: nn.Module, lr: float) -> None:
        super().__init__()
        self.net, self.lr = net, lr

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.net(x)

    def training_step(self, batch: tuple[torch.Tensor, torch.Tensor], batch_idx: int) -> torch.Tensor:
        x, y = batch
        return nn.functional.cross_entropy(self(x), y)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.lr)


class MLP(_Classifier):
    """Linear layers with ReLU between them, trained with Adam.

    Args:
        inputs: The number of values in one example.
        widths: The sizes of the hidden layers.
        classes: The number of classes.
        lr: The learning rate.
    """

    def __init__(
        self, inputs: int = 784, widths: Sequence[int] = (64, 64, 64), classes: int = 10, lr: float = 1e-3
    ) -> None:
        layers = [part for sizes in pairwise([inputs, *widths]) for part in (nn.Linear(*sizes), nn.ReLU())]
        super().__init__(nn.Sequential(nn.Flatten(), *layers, nn.Linear([inputs, *widths][-1], classes)), lr)


class CNN(_Classifier):
    """3x3 convolutions of stride 2 with ReLU, then a linear layer, trained with Adam.

    Args:
        channels: The number of colour channels.
        image_size: The side of the square images.
        widths: The channels of each convolution.
        classes: The number of classes.
        lr: The learning rate.
    """

    def __init__(
        self,
        channels: int = 3,
        image_size: int = 32,
        widths: Sequence[int] = (16, 32, 32),
        classes: int = 10,
        lr: float = 1e-3,
    ) -> None:
        layers: list[nn.Module] = []
        for width in widths:
            layers += [nn.Conv2d(channels, width, 3, stride=2, padding=1), nn.ReLU()]
            channels, image_size = width, (image_size + 1) // 2
        super().__init__(nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * image_size**2, classes)), lr)


class Threshold(pl.LightningModule):
    """The threshold learner: `w` is the largest x with y = 0 that it has seen. A wrong answer costs abs(x - w)."""

    def __init__(self) -> None:
        super().__init__()
        self.w = nn.Parameter(torch.zeros(()))
        self.automatic_optimization = False

    def training_step(self, batch: tuple[torch.Tensor, torch.Tensor], batch_idx: int) -> torch.Tensor:
        x, y = batch
        if self.training:
            with torch.no_grad():
                self.w.copy_(torch.maximum(self.w, torch.where(y == 0, x, 0).max()))
        return ((x - self.w).abs() * ((x >= self.w) != (y == 1))).mean()

    def configure_optimizers(self) -> Any:
        return None
