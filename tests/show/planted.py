"""A user's script that is full of private things: `python -m tests.show.planted RUNS SHARE`.

It needs a process of its own, since W&B records only the streams that it found when it was imported.
"""

import sys
import warnings
from pathlib import Path

import lightning.pytorch as L
import numpy as np
import torch
import wandb
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from gencallbacks import GeneralizationCallback
from tests.support.training import Net, fit, seeded

# The first two are in no study's folder either, since they are never read.
UNREAD = ["pw-ignored", "pw-nested"]
SETTINGS = ["pw-in-url", "pw-plain", "pw-added-later", "73519046", "0.62831853", "48151623", "90210555", "WardSeven"]
CLASSES = ["diagnosis_flu", "diagnosis_gout", "diagnosis_mumps"]
FILES, ERROR, FOLDER = "Jane_Doe", "record of John_Roe", "trial_acme"
LOGGED, PRINTED = "logged-anyway", "the user's own line"


class WardSeven(Net):
    def __init__(self, title=LOGGED, dsn="pw-ignored"):
        super().__init__(net=nn.Sequential(nn.Flatten(), nn.Linear(192, 16), nn.ReLU(), nn.Linear(16, 3)))
        self.save_hyperparameters(ignore=["dsn"])
        self.hparams.title, self.dsn, self.account = "pw-added-later", dsn, 73519046
        self.net[2].dose = 0.62831853


class Unreadable(Dataset):
    """Its last example raises, which the checks before the fit do not reach."""

    def __len__(self):
        return 400

    def __getitem__(self, index):
        if index == 399:
            raise KeyError(ERROR)
        return torch.rand(3, 8, 8, generator=torch.Generator().manual_seed(index)), index % 3


class Scans(L.LightningDataModule):
    def __init__(self, source="postgresql://me:pw-in-url@db.invalid/x", x="pw-plain", ids=(48151623, 1), more=None):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.pin = 90210555

    def train_dataloader(self):
        return DataLoader(ImageFolder("scans/train", ToTensor()), 16, shuffle=True)

    def val_dataloader(self):
        return DataLoader(ImageFolder("scans/val", ToTensor()), 64)


class Refusing(CSVLogger):
    def log_metrics(self, metrics, step=None):
        if any(key.startswith("generalization/") for key in metrics):
            raise ValueError("\x1b]0;title\x07")


def write_scans():
    """Two classes are easy, and one is noise that looks like either. So it is named as the worst, and has suspects."""
    rng = np.random.default_rng(0)
    for index in range(300):
        label = min(index % 5 // 2, 2)
        folder = Path("scans", "train" if index < 200 else "val", CLASSES[label])
        folder.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(100, size=(8, 8, 3), dtype=np.uint8)
        pixels[..., label if label < 2 else rng.integers(2)] += 150
        Image.fromarray(pixels).save(folder / f"{FILES}_{index}.png")


def main(runs, share_examples):
    write_scans()
    loggers = [WandbLogger(save_dir="sent", offline=True), TensorBoardLogger("sent/board"), CSVLogger("sent/csv")]
    # In the second fit the held-out data raises, and the error's text goes into the report.
    for name, test_loader in (("sound", None), ("failing", DataLoader(Unreadable(), 8))):
        options = {"twins": 1, "checkpoints": 2, "engine": "lightning"} if runs else {}
        out = Path(FOLDER, name).absolute()
        callback = GeneralizationCallback(
            runs=runs, out=out, test_loader=test_loader, share_examples=share_examples, **options
        )
        fit(seeded(WardSeven), [callback], datamodule=Scans(more={"a": ["pw-nested"]}), logger=loggers, max_epochs=4)
    warn_about(Path(FOLDER).absolute())
    print(PRINTED)
    wandb.finish()


def warn_about(folder):
    """A logger that fails gets a warning that names the study's folder."""
    warnings.simplefilter("always")
    callback = GeneralizationCallback(runs=0, out=folder / "warned")
    fit(seeded(WardSeven), [callback], datamodule=Scans(), logger=Refusing("unused"), max_epochs=1)


if __name__ == "__main__":
    Path("sent").mkdir()
    main(int(sys.argv[1]), sys.argv[2] == "True")
