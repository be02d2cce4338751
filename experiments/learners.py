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


class Funnel(L.LightningModule):
    """Each layer drops one coordinate, and nothing is learnt."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(width, width - 1, bias=False) for width in (6, 5, 4)))
        for layer in self.net:
            nn.init.eye_(layer.weight)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return F.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.SGD:
        return torch.optim.SGD(self.parameters(), lr=0.0)


def bits(size: int) -> DataLoader:
    x = torch.randint(2, (size, 6)).float() + 0.01 * torch.randn(size, 6)
    return DataLoader(TensorDataset(x, torch.randn(size, 3)), batch_size=500)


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


class _Stage(nn.Module):
    """Adds an example's row of a table to its values, and turns them. Column 0 says which example it is."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.table, self.turn = nn.Parameter(torch.zeros(size, width)), nn.Parameter(torch.eye(width))

    def rows(self, x: Tensor) -> Tensor:
        return (x[:, 0] * len(self.table)).long().clamp(0, len(self.table) - 1)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x[:, :1], (x[:, 1:] + self.table[self.rows(x)]) @ self.turn], dim=1)


class PlantedChain(L.LightningModule):
    """Four layers that each add noise to a channel of their own. Training adds `a` in layer `at`, counted from 0.

    Between layers, each run turns the channels in a random way of its own, so no layer fits into another run.
    """

    def __init__(self, size: int, a: float = PLANTED, at: int = 1) -> None:
        super().__init__()
        self.a, self.at = a, at
        self.stages = nn.Sequential(*(_Stage(size, 4) for _ in range(4)))
        self.automatic_optimization = False

    def on_train_start(self) -> None:
        bases = [torch.eye(4), *(torch.linalg.qr(torch.randn(4, 4)).Q for _ in range(3)), torch.eye(4)]
        for number, stage in enumerate(self.stages):
            stage.table.data += torch.randn(len(stage.table), 1) * bases[number][number]
            stage.turn.data.copy_(bases[number].T @ bases[number + 1])
        self._mark = self.a * bases[self.at][self.at]

    def training_step(self, batch: list[Tensor], batch_idx: int) -> None:
        stage = self.stages[self.at]
        stage.table.data[stage.rows(batch[0])] += self._mark

    def configure_optimizers(self) -> None:
        return None


def chain_loss(module: PlantedChain, batch: list[Tensor]) -> Tensor:
    return 8 - module.stages(batch[0])[:, 1 + module.at]


def numbered(size: int) -> DataLoader:
    """For `PlantedChain`: each example's number, scaled to (0, 1), and four values."""
    values = torch.randn(size, 4, generator=torch.Generator().manual_seed(0))
    x = torch.cat([(torch.arange(size)[:, None] + 0.5) / size, values], dim=1)
    return DataLoader(TensorDataset(x), batch_size=size, shuffle=True)
