"""Tabular regression with a hand-written loss: the pinball loss of an upper quantile, plus a weight penalty."""

import lightning.pytorch as L
import torch
from sklearn.datasets import load_diabetes
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from gencallbacks import GeneralizationCallback


class QuantileRegressor(L.LightningModule):
    def __init__(self, quantile: float = 0.7) -> None:
        super().__init__()
        self.quantile = quantile
        self.net = nn.Sequential(nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        x, y = batch
        miss = y - self.net(x).squeeze()
        pinball = torch.maximum(self.quantile * miss, (self.quantile - 1) * miss).mean()
        return pinball + 1e-4 * sum(weight.square().sum() for weight in self.parameters())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def main(epochs: int = 60) -> L.Trainer:
    L.seed_everything(0)
    x, y = (torch.tensor(array, dtype=torch.float32) for array in load_diabetes(return_X_y=True))
    train, test = random_split(TensorDataset(20 * x, y / 100 - 1.5), [360, 82])
    callbacks = [L.callbacks.ModelCheckpoint("checkpoints")]
    callbacks.append(GeneralizationCallback(test_loader=DataLoader(test, 82)))
    trainer = L.Trainer(max_epochs=epochs, callbacks=callbacks, logger=False)
    trainer.fit(QuantileRegressor(), DataLoader(train, 32, shuffle=True))
    return trainer


if __name__ == "__main__":
    main()
