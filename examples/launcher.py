"""A study with your own launcher, which starts this script once per run.

Usage: for i in $(seq 0 7); do python examples/launcher.py $i; done; gencallbacks report digits-study
"""

import sys

import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

from gencallbacks import Study
from gencallbacks.models import MLP


def main(i: int, epochs: int = 20) -> None:
    # Every run must build the same initial weights. The recorder then gives each a seed of its own.
    pl.seed_everything(0)
    x, y = load_digits(return_X_y=True)
    study = Study("digits-study", TensorDataset(torch.tensor(x / 8 - 1, dtype=torch.float32), torch.tensor(y)), runs=8)
    if not study.done(i):
        trainer = pl.Trainer(max_epochs=epochs, callbacks=[study.recorder(i)], logger=False, enable_checkpointing=False)
        trainer.fit(MLP(inputs=64, lr=5e-3), DataLoader(study.subset(i), 64, shuffle=True))


if __name__ == "__main__":
    main(int(sys.argv[1]))
