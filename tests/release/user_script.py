"""A user's script, written against the release. Never change it: later versions must run it as it is.

`python user_script.py RUNS NAME...` makes each named study in a folder of that name.
"""

import os
import runpy
import sys
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gencallbacks

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
CONFIG = """
model:
  class_path: gencallbacks.models.MLP
  init_args: {inputs: 48, widths: [6], classes: 2, lr: 0.02}
data:
  class_path: gencallbacks.data.Images
  init_args: {source: folder, root: images, image_size: 4, batch_size: 8}
trainer: {max_epochs: 2, accelerator: cpu, enable_progress_bar: false, enable_model_summary: false}
generalization: {twins: 0, checkpoints: 0, engine: lightning}
"""


class Net(pl.LightningModule):
    """A classifier with one hidden layer."""

    def __init__(self, lr=0.05):
        """Build the layers."""
        super().__init__()
        self.lr = lr
        self.net = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Dropout(0.1), nn.Linear(6, 2))

    def forward(self, x):
        """The logits."""
        return self.net(x)

    def training_step(self, batch, batch_idx):
        """The cross-entropy, with smoothed labels after the first epoch."""
        return F.cross_entropy(self(batch[0]), batch[1], label_smoothing=0.125 if self.current_epoch else 0.0)

    def validation_step(self, batch, batch_idx):
        """Log the loss that early stopping watches."""
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        """Adam, with a decaying learning rate."""
        optimizer = torch.optim.Adam(self.parameters(), lr=self.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]


def blobs(size=24, seed=0):
    """Two noisy classes."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.arange(size) % 2
    return TensorDataset(torch.randn(size, 4, generator=generator) + y[:, None], y)


def seeded_net():
    """The same initial weights on each start."""
    torch.manual_seed(0)
    return Net()


def cross_entropies(module, batch):
    """One loss per example."""
    return F.cross_entropy(module(batch[0]), batch[1], reduction="none")


def least_squares(X, y):
    """A linear model's coefficients."""
    return np.linalg.lstsq(X, y, rcond=None)[0]


def squared_errors(model, X, y):
    """One loss per example."""
    return (X @ model - y) ** 2


def command(*arguments):
    """`python -m gencallbacks` in this process. Gives the exit status."""
    before, sys.argv = sys.argv, ["gencallbacks", *arguments]
    try:
        runpy.run_module("gencallbacks", run_name="__main__")
    except SystemExit as stop:
        return stop.code or 0
    finally:
        sys.argv = before
    return 0


def callback(runs):
    """The callback with `out`."""
    study = gencallbacks.GeneralizationCallback(runs, twins=0, out="out", strict=True, engine="lightning")
    pl.Trainer(max_epochs=2, callbacks=[study], **QUIET).fit(seeded_net(), DataLoader(blobs(), 8, shuffle=True))


def early_stopping(runs, max_epochs=3, patience=1, **options):
    """The callback with its default folder, early stopping, a `loss_fn` and twins."""
    study = gencallbacks.GeneralizationCallback(
        runs, twins=2, loss_fn=cross_entropies, checkpoints=0, strict=True, engine="lightning", **options
    )
    callbacks = [pl.callbacks.EarlyStopping("val_loss", patience=patience), study]
    trainer = pl.Trainer(max_epochs=max_epochs, callbacks=callbacks, **QUIET)
    trainer.fit(seeded_net(), DataLoader(blobs(), 8, shuffle=True), DataLoader(blobs(8, seed=1), 8))
    return study


def launcher(runs, only=None, max_epochs=2):
    """`Study`. With `only`, the other runs are left missing and there is no report."""
    study = gencallbacks.Study("out", blobs(), runs, checkpoints=0, strict=True)
    for i in only or range(len(study)):
        if not study.done(i):
            trainer = pl.Trainer(max_epochs=max_epochs, callbacks=[study.recorder(i)], **QUIET)
            trainer.fit(seeded_net(), DataLoader(study.subset(i), 8, shuffle=True))
    if only is None:
        study.finish(seeded_net())


def estimator(runs, C=1.0, out=None):
    """`measure_learner` with a scikit-learn estimator."""
    X, y = (part.numpy() for part in blobs().tensors)
    gencallbacks.measure_learner(LogisticRegression(C=C), X, y, runs=runs, out=out)


def functions(runs, out=None):
    """`measure_learner` with a pair of functions."""
    X, y = (part.double().numpy() for part in blobs().tensors)
    gencallbacks.measure_learner(least_squares, X, y, loss=squared_errors, runs=runs, out=out)


def config(runs, *overrides, status=0):
    """`gencallbacks run` with a shipped model and datamodule, which must exit with `status`."""
    for index, pixels in enumerate(np.random.RandomState(0).randint(0, 200, (24, 4, 4, 3))):
        folder = Path("images", "ab"[index % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels + 50 * (index % 2)).astype(np.uint8)).save(folder / f"{index}.png")
    Path("config.yaml").write_text(CONFIG)
    assert command("run", "config.yaml", f"--generalization.runs={runs}", *overrides) == status


STUDIES = {
    "callback": callback,
    "early_stopping": early_stopping,
    "launcher_with_runs_missing": lambda runs: launcher(runs, only=[0, 1, 2]),
    "launcher_with_a_run_waiting": lambda runs: launcher(runs, only=[2]),
    "estimator": estimator,
    "estimator_with_out": lambda runs: estimator(runs, out="out"),
    "functions": functions,
    "functions_with_out": lambda runs: functions(runs, out="out"),
    "config": config,
}

if __name__ == "__main__":
    root = Path.cwd()
    (root / "package.txt").write_text(str(Path(gencallbacks.__file__).parents[1]))
    for name in sys.argv[2:]:
        (root / name).mkdir(exist_ok=True)
        os.chdir(root / name)
        STUDIES[name](int(sys.argv[1]))
