"""Two-process DDP on the CPU. The ranks share the runs, and rank 0 shows the one report."""

import lightning.pytorch as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

from gencallbacks import GeneralizationCallback


class Model(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
        self.accuracy = MulticlassAccuracy(10)

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        logits = self.net(batch[0] / 16)
        self.accuracy(logits, batch[1])
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        return nn.functional.cross_entropy(logits, batch[1])

    def validation_step(self, batch: list[torch.Tensor], batch_idx: int) -> None:
        self.log("val_loss", nn.functional.cross_entropy(self.net(batch[0] / 16), batch[1]), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def main(size: int = 1201, epochs: int = 15, strategy: str = "ddp") -> L.Trainer:
    L.seed_everything(0)
    x, y = (torch.tensor(array) for array in load_digits(return_X_y=True))
    train, val = TensorDataset(x[:size].float(), y[:size]), TensorDataset(x[-301:].float(), y[-301:])
    callbacks = [L.callbacks.ModelCheckpoint("checkpoints")]
    callbacks.append(GeneralizationCallback())
    trainer = L.Trainer(
        max_epochs=epochs, accelerator="cpu", devices=2, strategy=strategy, callbacks=callbacks, logger=False
    )
    trainer.fit(Model(), DataLoader(train, 16, shuffle=True), DataLoader(val, 64))
    return trainer


if __name__ == "__main__":
    main()
