"""Logistic regression on MNIST 4 against 9: a convex learner, on which the transport bound says something.

Usage: python -m experiments.logistic DATA
"""

import contextlib
import io
import logging
import sys
import tempfile
import warnings

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from experiments.learners import QUIET
from gencallbacks import GeneralizationCallback
from gencallbacks._cli.main import main as command
from gencallbacks.data import Images

N = 1800


class Logistic(L.LightningModule):
    """It has no bias, so on inputs of length 1 its score is 1-Lipschitz in the weights: K = 1."""

    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(784, 1, bias=False)
        nn.init.zeros_(self.linear.weight)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return F.binary_cross_entropy_with_logits(self.linear(batch[0])[:, 0], batch[1])

    def configure_optimizers(self) -> torch.optim.SGD:
        return torch.optim.SGD(self.parameters(), lr=4, weight_decay=1e-3)


def unit_digits(root: str) -> DataLoader:
    """2N images of length 1. They are centred on the mean of the test images, so that none depends on the others."""
    data = Images("mnist", root, 2 * N, classes=[4, 9])
    data.setup("fit")
    (x, y), centre = data.train_dataloader().dataset.tensors, data.test_dataloader().dataset.tensors[0].mean(dim=0)
    return DataLoader(TensorDataset(F.normalize((x - centre).flatten(1)), y.float()), 200, shuffle=True)


def main(root: str) -> None:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as out:
        callback = GeneralizationCallback(runs=16, twins=16, checkpoints=0, strict=True, out=out)
        with contextlib.redirect_stdout(io.StringIO()):
            L.Trainer(callbacks=[callback], max_epochs=20, **QUIET).fit(Logistic(), unit_digits(root))
        command(["report", out, "--K", "1"])


if __name__ == "__main__":
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    main(sys.argv[1])
