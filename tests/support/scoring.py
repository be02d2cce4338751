"""A module with any loss, and the shortest way to its scores."""

import lightning.pytorch as L
import numpy as np
from torch.utils.data import TensorDataset, default_collate

from gencallbacks._examples.examples import Examples
from gencallbacks._scoring.choose import choose_scorer
from gencallbacks._scoring.eval_module import evaluating
from tests.support.training import QUIET, Net, blobs

X, Y = blobs(20).tensors


class WithLoss(Net):
    def __init__(self, loss):
        super().__init__()
        self.loss = loss

    validation_step = L.LightningModule.validation_step

    def training_step(self, batch, batch_idx):
        return self.loss(self, *batch) if isinstance(batch, list) else self.loss(self, batch)


def scored(module, dataset=None, collate=default_collate, loss_fn=None):
    dataset = TensorDataset(X, Y) if dataset is None else dataset
    examples = Examples(dataset, np.arange(len(dataset)), collate, 8)
    with evaluating(module, L.Trainer(**QUIET)) as model:
        scorer = choose_scorer(model, examples, loss_fn)
        return scorer, {**scorer.score(model, examples), "notes": " ".join(scorer.notes(model, examples))}


def margins(logits, labels):
    return [
        float(row[y] - max(v for c, v in enumerate(row) if c != y))
        for row, y in zip(logits.detach(), labels, strict=True)
    ]
