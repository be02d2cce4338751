"""Does each example's own K tighten the transport bound? Three learners on scikit-learn's tables, standardised."""

import contextlib
import io
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from sklearn import datasets
from sklearn.preprocessing import scale
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from experiments.learners import QUIET
from experiments.tables import Row, markdown
from gencallbacks import GeneralizationCallback

CELLS = [{"learner": "ridge"}, {"learner": "logistic"}, {"learner": "mlp"}]
BOUNDS = ("transport_weights", "transport_local")


class Learner(pl.LightningModule):
    """Full-batch gradient descent with weight decay, on the squared error or, for class labels, the cross-entropy."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        x, y = batch
        return F.mse_loss(self.net(x)[:, 0], y) if y.is_floating_point() else F.cross_entropy(self.net(x), y)

    def configure_optimizers(self) -> torch.optim.SGD:
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5, weight_decay=0.01)


def measure(learner: str, folder: Path) -> list[Row]:
    torch.manual_seed(0)
    x, y = (datasets.load_diabetes if learner == "ridge" else datasets.load_breast_cancer)(return_X_y=True)
    x, y = torch.tensor(scale(x)).float(), torch.tensor(scale(y)).float() if learner == "ridge" else torch.tensor(y)
    if learner == "mlp":
        net: nn.Module = nn.Sequential(nn.Linear(x.shape[1], 32), nn.ReLU(), nn.Linear(32, 2))
    else:
        net = nn.Linear(x.shape[1], 1 if learner == "ridge" else 2)
    callback = GeneralizationCallback(runs=16, twins=128, checkpoints=0, match="epochs", strict=True, out=folder)
    with contextlib.redirect_stdout(io.StringIO()):
        trainer = pl.Trainer(callbacks=[callback], max_epochs=50, **QUIET)
        trainer.fit(Learner(net), DataLoader(TensorDataset(x, y), len(x)))
    report = callback.report
    row = {"learner": learner, "n": report.n, "gap": report.bounds[BOUNDS[0]].gap, "K": report.transport.K.value}
    for key in BOUNDS:
        bound = report.bounds[key]
        row.update(
            {key: bound.value, f"{key}_low": bound.low, f"{key}_high": bound.high, f"{key}_status": bound.status}
        )
    return [row]


def summarise(rows: list[Row]) -> None:
    markdown(list(rows[0]), (row.values() for row in rows))
