"""A datamodule that splits at random, BatchNorm, torchmetrics, a plateau schedule, early stopping and checkpoints."""

from typing import Any

import lightning.pytorch as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy

from gencallbacks import GeneralizationCallback


class Digits(L.LightningDataModule):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def setup(self, stage: str) -> None:
        x, y = (torch.tensor(array[: self.size]) for array in load_digits(return_X_y=True))
        parts = [TensorDataset(*part) for part in zip(x.float().chunk(2), y.chunk(2), strict=True)]
        self.train, self.val = random_split(ConcatDataset(parts), [0.8, 0.2])

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train, batch_size=32, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.val, batch_size=128)


class Model(L.LightningModule):
    def __init__(self, lr: float = 0.01) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10))
        self.train_accuracy, self.val_accuracy = MulticlassAccuracy(10), MulticlassAccuracy(10)

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        logits = self.net(batch[0])
        self.train_accuracy(logits, batch[1])
        self.log("train_accuracy", self.train_accuracy, on_step=False, on_epoch=True)
        return nn.functional.cross_entropy(logits, batch[1])

    def validation_step(self, batch: list[torch.Tensor], batch_idx: int) -> None:
        logits = self.net(batch[0])
        self.val_accuracy(logits, batch[1])
        self.log_dict({"val_loss": nn.functional.cross_entropy(logits, batch[1]), "val_accuracy": self.val_accuracy})

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), lr=self.hparams.lr)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"}}


def main(size: int = 1797, epochs: int = 30) -> L.Trainer:
    L.seed_everything(0)
    callbacks = [EarlyStopping("val_loss"), ModelCheckpoint("checkpoints", monitor="val_loss")]
    callbacks.append(GeneralizationCallback())
    trainer = L.Trainer(max_epochs=epochs, callbacks=callbacks, logger=False)
    trainer.fit(Model(), datamodule=Digits(size))
    return trainer


if __name__ == "__main__":
    main()
