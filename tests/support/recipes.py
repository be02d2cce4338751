"""Small trainings with what ordinary recipes have: augmentation, metrics, and hooks that log."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics.classification import MulticlassAccuracy

from tests.support.training import Net, blobs


class Jittered(Dataset):
    def __init__(self, plain=None):
        self.plain = blobs(72) if plain is None else plain

    def __len__(self):
        return len(self.plain)

    def __getitem__(self, index):
        return self.plain[index][0] + 0.3 * torch.randn(8), self.plain[index][1]


def jittered(**options):
    return DataLoader(Jittered(), 16, shuffle=True, **options)


class Changed(Net):
    """`change(module, loss, batch, batch_idx)` gives the loss in training."""

    def __init__(self, change=None, dropout=0.0):
        super().__init__(net=nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(dropout), nn.Linear(16, 3)))
        self.change = change

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        return self.change(self, loss, batch, batch_idx) if self.change and self.training else loss

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.2, momentum=0.9)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.8), "interval": "step"}]


class Logging(Changed):
    """It keeps metrics, and logs them from its steps."""

    def __init__(self):
        super().__init__()
        self.accuracy = MulticlassAccuracy(3)

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(logits := self(batch[0]), batch[1])
        self.log("accuracy", 100 * self.accuracy(logits, batch[1]))
        self.log("loss", loss.item())
        return {"loss": loss, "logits": logits}

    def validation_step(self, batch, batch_idx):
        self.log("val_accuracy", self.accuracy(self(batch[0]), batch[1]))
