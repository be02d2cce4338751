"""One more everyday training, chosen without reading the package, so that it is not tuned to it."""

from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import random_split
from torchvision import transforms
from torchvision.datasets import MNIST

from experiments.everyday import Training


class VariationalAutoencoder(pl.LightningModule):
    """Two strided convolutions down to a Gaussian code, and two back up to the pixels' logits."""

    def __init__(self, width: int = 32, code: int = 16, lr: float = 1e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.encoder = nn.Sequential(
            nn.Conv2d(1, width, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(width, 2 * width, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(2 * width * 7 * 7, 2 * code),
        )
        self.decoder = nn.Sequential(
            nn.Linear(code, 2 * width * 7 * 7),
            nn.ReLU(),
            nn.Unflatten(1, (2 * width, 7, 7)),
            nn.ConvTranspose2d(2 * width, width, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.ConvTranspose2d(width, 1, 4, stride=2, padding=1),
        )

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean, log_variance = self.encoder(images).chunk(2, dim=1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        return self.decoder(code), mean, log_variance

    def _step(self, batch: list[Tensor], stage: str) -> Tensor:
        images, _ = batch
        logits, mean, log_variance = self(images)
        reconstruction = F.binary_cross_entropy_with_logits(logits, images, reduction="sum") / len(images)
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(dim=1).mean() / 2
        loss = reconstruction + divergence
        self.log_dict({f"{stage}_loss": loss, f"{stage}_reconstruction": reconstruction, f"{stage}_kl": divergence})
        return loss

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self._step(batch, "train")

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self._step(batch, "val")

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), self.hparams["lr"])
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss", "strict": False}}


def autoencoder(data: Path) -> Training:
    """A convolutional VAE on a random split of MNIST, with clipped gradients and a rate that falls on a plateau."""
    digits = MNIST(data, transform=transforms.ToTensor())
    train, validation, _ = random_split(digits, [8000, 1000, 51_000], torch.Generator().manual_seed(0))
    return Training(
        VariationalAutoencoder, train, train, validation, 5, {"batch_size": 128}, trainer={"gradient_clip_val": 5.0}
    )
