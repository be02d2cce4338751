"""A small classifier, its data, and short ways to fit and measure it."""

import json
from pathlib import Path

import lightning.pytorch as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from experiments.learners import QUIET
from gencallbacks import GeneralizationCallback
from gencallbacks._store.store import Store
from tests.support.reporting import heard, is_copy, tell

ROOT = Path(__file__).parents[2]


def blobs(size=64, seed=0, classes=3):
    """Noisy classes in 8 dimensions."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(classes, (size,), generator=generator)
    return TensorDataset(torch.randn(size, 8, generator=generator) + F.one_hot(y, 8), y)


def loader(size=64, seed=0, **options):
    return DataLoader(blobs(size, seed), **{"batch_size": 16, "shuffle": "sampler" not in options, **options})


class Net(L.LightningModule):
    def __init__(self, lr=0.02, net=None):
        super().__init__()
        self.lr = lr
        self.net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3)) if net is None else net

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr)


class Blobs(L.LightningDataModule):
    def train_dataloader(self):
        return loader()


def seeded(kind=Net, *args, **kwargs):
    torch.manual_seed(0)
    return kind(*args, **kwargs)


def around(build, **kwargs):
    """A Net around the network that `build` makes, from a fixed seed."""
    return Net(net=seeded(build), **kwargs)


def small(**options):
    return GeneralizationCallback(
        **{"runs": 4, "twins": 1, "checkpoints": 0, "strict": True, "match": "epochs", **options}
    )


def fit(module, callbacks, train=None, val=None, *, datamodule=None, ckpt_path=None, namespace=L, **options):
    trainer = namespace.Trainer(callbacks=list(callbacks), **{**QUIET, "max_epochs": 2, **options})
    if datamodule is None:
        trainer.fit(module, loader() if train is None else train, val, ckpt_path=ckpt_path)
    else:
        trainer.fit(module, datamodule=datamodule, ckpt_path=ckpt_path)
    return trainer


def measure(module=None, train=None, val=None, *, others=(), trainer=None, datamodule=None, **options):
    """Fit with a small study, and give its callback."""
    callback = small(**options)
    fit(
        seeded() if module is None else module,
        [*others, callback],
        train,
        val,
        datamodule=datamodule,
        **(trainer or {}),
    )
    return callback


def runs_of(out):
    return [record for record in Store(out).read_all()[1] if record.job.kind == "run"]


def files_of(out):
    return {str(file): (file.stat().st_mtime_ns, file.read_bytes()) for file in Path(out).rglob("*") if file.is_file()}


def strict_json(path):
    def reject(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(Path(path).read_text(), parse_constant=reject)


def same_weights(first, second):
    first, second = (each if isinstance(each, dict) else each.state_dict() for each in (first, second))
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def error_rate(module, dataset):
    x, y = dataset.tensors
    with torch.no_grad():
        return float(np.mean((module.eval()(x).argmax(1) != y).numpy()))


class Spy(L.Callback):
    """Tells what `look` sees when each fit ends."""

    def __init__(self, look):
        self.look = look

    def on_train_end(self, trainer, module):
        tell((is_copy(trainer), self.look(trainer, module)))


def seen_by_copies(look, module=None, train=None, val=None, *, others=(), **options):
    """What `look` sees in the user's fit, and in the four runs and the twin."""
    with heard() as fits:
        measure(module, train, val, others=[*others, Spy(look)], **options)
    user = [copy for copy, _ in fits].index(False)
    return fits[user][1], [seen for _, seen in fits[user + 1 :][-5:]]
