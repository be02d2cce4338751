"""Learners whose answers are known."""

import lightning.pytorch as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

PLANTED = 1.5
# Arguments for a Trainer that prints and saves nothing.
QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "accelerator": "cpu",
}


def channel_capacity(s: float) -> float:
    """The information that s * (+-1) + N(0, 1) holds about the sign."""
    z, weights = np.polynomial.hermite_e.hermegauss(120)
    return np.log(2) - np.sum(weights * np.logaddexp(0, -2 * s * (s + z))) / np.sqrt(2 * np.pi)


class Planted(L.LightningModule):
    """Three tables of noise. Training adds `a` to the middle one's entries of the training examples."""

    def __init__(self, size: int, a: float = PLANTED) -> None:
        super().__init__()
        self.a = a
        self.tables = nn.ModuleList(nn.Embedding(size, 1, _weight=torch.zeros(size, 1)) for _ in range(3))
        self.automatic_optimization = False

    def on_train_start(self) -> None:
        for table in self.tables:
            table.weight.data += torch.randn_like(table.weight)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self.tables[1].weight.data[batch[0]] += self.a

    def configure_optimizers(self) -> None:
        return None


def planted_loss(module: Planted, batch: list[Tensor]) -> Tensor:
    return 8 - sum(table(batch[0])[:, 0] for table in module.tables)


def indices(size: int) -> DataLoader:
    return DataLoader(TensorDataset(torch.arange(size)), batch_size=size, shuffle=True)


class Blind(L.LightningModule):
    """A classifier whose training is a random walk."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return 0 * F.cross_entropy(self.net(batch[0]), batch[1])

    def on_train_epoch_end(self) -> None:
        for parameter in self.parameters():
            parameter.data += 0.3 * torch.randn_like(parameter)

    def configure_optimizers(self) -> torch.optim.SGD:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def blobs(size: int) -> DataLoader:
    """Three noisy classes in 8 dimensions, for `Blind`."""
    generator = torch.Generator().manual_seed(0)
    y = torch.randint(3, (size,), generator=generator)
    return DataLoader(TensorDataset(torch.randn(size, 8, generator=generator) + F.one_hot(y, 8), y), 100, shuffle=True)
