"""Fine-tuning a pretrained ResNet-18 on CIFAR-10, and a study of a linear head on it. Needs `timm`.

Retraining the whole network many times would be slow, so `runs=0` reports on the one model that you trained. A head on
frozen features trains in a moment, so it gets a whole study.

Usage: python examples/finetune.py [DIR], where DIR has `train` and `test`, each with one folder of images for each of
ten classes. Without it, torchvision downloads CIFAR-10.
"""

import math
import sys
from typing import Any

import pytorch_lightning as pl
import timm
import torch
from torch import nn

from gencallbacks import GeneralizationCallback, Report
from gencallbacks.data import Features, Images
from gencallbacks.models import Logistic

NETWORK = "resnet18.a1_in1k"
# Small enough for a CPU. The network was trained on 224.
SIDE = 64


class FineTuner(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = timm.create_model(NETWORK, pretrained=True, num_classes=10)

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(self.net(nn.functional.interpolate(images, SIDE, mode="bilinear")), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def fit(module: pl.LightningModule, data: Images, epochs: int, **options: Any) -> Report | None:
    data.setup("fit")
    callback = GeneralizationCallback(test_loader=data.test_dataloader(), **options)
    pl.Trainer(max_epochs=epochs, callbacks=[callback], logger=False, enable_checkpointing=False).fit(module, data)
    return callback.report


def fine_tune(size: int = 2000, epochs: int = 3, **source: Any) -> Report | None:
    pl.seed_everything(0)
    return fit(FineTuner(), Images(size=size, test_size=2000, **source), epochs, runs=0)


def study_head(size: int = 4000, epochs: int = 20, runs: int = 16, **source: Any) -> Report | None:
    pl.seed_everything(0)
    # The features come from the network as it was downloaded. The fine-tuned one has seen what the runs hold out.
    features = Features(network=NETWORK, side=SIDE, size=size, test_size=2000, batch_size=200, **source)
    # The head scales each input to length 1, and a margin is the difference of two logits, so K is known.
    head, K = Logistic(inputs=512, classes=10), math.sqrt(2)
    return fit(head, features, epochs, runs=runs, twins=4 * runs, checkpoints=0, K=K)


if __name__ == "__main__":
    source = {"source": "folder", "root": sys.argv[1]} if sys.argv[1:] else {"source": "cifar10"}
    fine_tune(**source)
    study_head(**source)
