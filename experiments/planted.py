"""Learners whose information after each layer, or whose transport cost, has a closed form. Each trains in one step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import lightning.pytorch as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from experiments.learners import channel_capacity

_WIDTH, _STRONG, _WEAK = 500, 100, 0.2
_MARKED = 0.25
MOVE = 0.1


def js(distance: float) -> float:
    """The information between a fair bit and a draw from N(0, 1) or from N(distance, 1)."""
    return channel_capacity(distance / 2)


class _Planted(L.LightningModule):
    """Its training writes straight into the weights."""

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False

    def learn(self, x: Tensor, y: Tensor) -> None:
        raise NotImplementedError

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        if self.training:
            with torch.no_grad():
                self.learn(*batch)
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> None:
        return None


def _linear(weight: Tensor, bias: list[float] | None = None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), bias is not None)
    layer.weight.data = weight
    if bias is not None:
        layer.bias.data = torch.tensor(bias)
    return layer


class Hebbian(_Planted):
    """A fixed diagonal, a sum of the training examples times their signs, and a fixed head.

    The sum holds all directions of an example alike, but the score weighs them by the diagonal.
    """

    def __init__(self) -> None:
        super().__init__()
        scale = torch.where(torch.arange(_WIDTH) < _STRONG, 1.0, _WEAK)
        self.net = nn.Sequential(*map(_linear, (scale.diag(), torch.zeros(1, _WIDTH), torch.tensor([[-0.5], [0.5]]))))

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)

    def learn(self, x: Tensor, y: Tensor) -> None:
        self.net[1].weight += (2.0 * y - 1) @ self.net[0](x)

    @staticmethod
    def truth(n: int) -> list[float]:
        """For large n and many runs."""
        variances = np.where(np.arange(_WIDTH) < _STRONG, 1.0, _WEAK) ** 2
        in_weights = js(np.sqrt(4 * _WIDTH / (2 * n - _WIDTH)))
        in_score = js(np.sqrt(2 * variances.sum() ** 2 / (n * (variances**2).sum())))
        return [in_weights, in_weights, in_score, in_score]


class Marked(_Planted):
    """Its inputs are one-hot. Unit 1 makes the score 1 + N(0, 1) for a training example, and else N(0, 1).

    A quarter of the examples also leave a `mark` in unit 2, which the score ignores. A negative mark ends at the ReLU,
    and a positive one at the head.
    """

    def __init__(self, size: int, mark: float) -> None:
        super().__init__()
        self.mark, self.signs = mark, 2.0 * (torch.arange(size) % 2) - 1
        head = _linear(torch.tensor([[-0.5, 0.0], [0.5, 0.0]]), [5.0, -5.0])
        self.net = nn.Sequential(_linear(torch.zeros(2, size), [10.0, -1.0]), nn.ReLU(), head)

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)

    def on_train_start(self) -> None:
        self.net[0].weight.data += torch.randn_like(self.net[0].weight) * torch.tensor([[1.0], [0.1]])

    def learn(self, x: Tensor, y: Tensor) -> None:
        member = x.sum(dim=0)
        self.net[0].weight[0] += self.signs * member
        self.net[0].weight[1] += self.mark * member * (torch.arange(len(member)) < _MARKED * len(member))

    @staticmethod
    def truth(mark: float) -> list[float]:
        everything = _MARKED * np.log(2) + (1 - _MARKED) * js(1)
        return [everything, everything if mark > 0 else js(1), js(1)]


class Seesaw(_Planted):
    """A probability that is uniform on (0.4, 0.6). Training moves it by `MOVE`: up for half of the examples, and down
    for the others. So the gap is 0, and the transport cost is `MOVE`."""

    def __init__(self, size: int, move: float = MOVE) -> None:
        super().__init__()
        self.move, self.table = move, nn.Embedding(size, 1, _weight=torch.full((size, 1), 0.5))

    def forward(self, x: Tensor) -> Tensor:
        probability = self.table(x)
        return torch.cat([probability, 1 - probability], dim=1).log()

    def on_train_start(self) -> None:
        self.table.weight.data.uniform_(0.4, 0.6)

    def learn(self, x: Tensor, y: Tensor) -> None:
        self.table.weight[x, 0] += self.move * (2 * (x % 2) - 1)


def _loader(x: Tensor, y: Tensor) -> DataLoader:
    return DataLoader(TensorDataset(x, y), 500, shuffle=True)


def gaussians(size: int) -> DataLoader:
    generator = torch.Generator().manual_seed(0)
    return _loader(torch.randn(size, _WIDTH, generator=generator), torch.randint(2, (size,), generator=generator))


def one_hot(size: int) -> DataLoader:
    return _loader(torch.eye(size), torch.arange(size) % 2)


def numbers(size: int) -> DataLoader:
    return _loader(torch.arange(size), torch.zeros(size, dtype=torch.int64))


@dataclass(frozen=True)
class Known:
    """A learner, its data, and the nats per example that are left before its first layer and after each."""

    module: Callable[[], L.LightningModule]
    data: Callable[[], DataLoader]
    truth: list[float]


KNOWN = {
    "Hebbian": Known(Hebbian, partial(gaussians, 2000), Hebbian.truth(1000)),
    "Mark under the ReLU": Known(partial(Marked, 1000, -9), partial(one_hot, 1000), Marked.truth(-9)),
    "Mark in an unused unit": Known(partial(Marked, 1000, 9), partial(one_hot, 1000), Marked.truth(9)),
}
