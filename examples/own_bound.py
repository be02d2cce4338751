"""A bound and a measurement of your own, added to a report from your own script."""

import lightning.pytorch as L
import numpy as np
import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

from gencallbacks import GeneralizationCallback, Report, StudyRuns


def total_variation(runs: StudyRuns) -> float:
    """How differently the runs with an example and those without it err on it. For a 0-1 error that bounds the gap."""
    both = runs.member.any(axis=0) & ~runs.member.all(axis=0)
    losses, member = runs.losses[:, both], runs.member[:, both]
    return float(np.abs(losses.mean(axis=0, where=member) - losses.mean(axis=0, where=~member)).mean())


def gradient_norm(module: L.LightningModule, dataset: torch.utils.data.Dataset) -> torch.Tensor:
    """How far a trained copy is from a minimum of the loss on its own training set."""
    images, labels = (part.to(module.device) for part in next(iter(DataLoader(dataset, 1000))))
    torch.nn.functional.cross_entropy(module.net(images), labels).backward()
    return torch.cat([weight.grad.flatten() for weight in module.parameters()]).norm()


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def main(epochs: int = 20) -> Report:
    L.seed_everything(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    callback = GeneralizationCallback(bounds=total_variation, measure=gradient_norm)
    trainer = L.Trainer(max_epochs=epochs, callbacks=[callback], logger=False, enable_checkpointing=False)
    trainer.fit(Classifier(), DataLoader(TensorDataset(images.float() / 16, labels), 64, shuffle=True))
    print(callback.report.to_frame("bounds")[["name", "value", "gap", "status"]])
    return callback.report


if __name__ == "__main__":
    main()
