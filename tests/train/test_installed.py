"""A package is trained in the same way from a checkout and from site-packages."""

import importlib
import sys
import uuid

import lightning.pytorch as L
import pytest
from torch.utils.data import DataLoader

from gencallbacks._state.attributes import DataAttributes
from gencallbacks._state.randomness import Randomness
from gencallbacks._train.hooks import callbacks_for_copies
from tests.support.in_copies import in_copies
from tests.support.training import QUIET, loader, same_weights, seeded

SOURCE = """
import logging

import numpy as np
from torch.utils.data import Dataset

from tests.support.training import Net

RNG = np.random.default_rng()


class Logs(Net):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", 0.0)


class KeepsFirst(Net):
    first = None

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            self.first = self.first or {name: tensor.clone() for name, tensor in self.state_dict().items()}

    def on_train_end(self):
        self.load_state_dict(self.first or self.state_dict())


class Counter:
    def __init__(self):
        self.count = 0


class Transform(Counter):
    def __call__(self, x):
        return x


class File(Counter):
    def __enter__(self): ...

    def __exit__(self, *error): ...


class Handler(Counter, logging.Handler): ...


class Duck(Counter):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return RNG.random()


class Noisy(Duck, Dataset): ...
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Writes the source as a new package into a folder of the given name, and imports it."""
    names = []

    def install(folder):
        names.append(name := f"package_{uuid.uuid4().hex}")
        (tmp_path / folder / name).mkdir(parents=True)
        (tmp_path / folder / name / "__init__.py").write_text(SOURCE)
        monkeypatch.syspath_prepend(tmp_path / folder)
        return importlib.import_module(name)

    yield install
    for name in names:
        del sys.modules[name]


@pytest.fixture(params=["checkout", "site-packages"], ids=["checkout", "installed"])
def package(request, install):
    return install(request.param)


def test_copies_get_checkpoints_only_if_a_hook_could_read_them(package):
    trainer = L.Trainer(**{**QUIET, "enable_checkpointing": True})
    assert callbacks_for_copies(trainer, package.KeepsFirst(), ()) == [trainer.checkpoint_callback]
    assert callbacks_for_copies(trainer, package.Logs(), ()) == []


def test_copies_of_a_module_that_keeps_its_first_epoch_keep_theirs(package):
    def weights(trainer, module):
        return module.state_dict()

    kept = in_copies(weights, seeded(package.KeepsFirst), val=loader(seed=1), max_epochs=3)
    for ours, plain in zip(kept, in_copies(weights, max_epochs=1), strict=True):
        assert same_weights(ours, plain)


@pytest.mark.parametrize("kind", ["Noisy", "Duck"])
def test_a_dataset_and_its_helpers_are_restored_but_not_its_files_and_loggers(package, install, kind):
    dataset, library = getattr(package, kind)(), install("site-packages")
    restored = [package.Counter(), library.Transform()]
    left = [package.File(), package.Handler(), library.Counter()]
    dataset.parts = [*restored, *left]
    snapshot = DataAttributes(DataLoader(dataset))
    for each in (dataset, *dataset.parts):
        each.count = 1
    assert snapshot.changed()
    snapshot.restore()
    assert [each.count for each in (dataset, *restored)] == [0, 0, 0]
    assert [each.count for each in left] == [1, 1, 1]


def test_a_datasets_global_generator_is_seeded(package):
    dataset, draws = package.Noisy(), []
    for _ in range(2):
        Randomness(dataset).seed(0)
        draws.append(dataset[0])
    assert draws[0] == draws[1]
