"""Copies of the user's loaders and datamodule, for use outside of their own fit."""

import copy
from typing import Any

import torch
from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader

from gencallbacks._compat.private import (
    forget_workers,
)
from gencallbacks._loaders.spec import read_loader, subset_of
from gencallbacks._state.stubs import do_nothing, returning


def datamodule_with_loaders(
    datamodule: LightningDataModule, train: object = None, validation: object = None
) -> LightningDataModule:
    """A shallow copy of a datamodule that keeps its hooks, but hands out these loaders.

    Its `setup` does nothing, since a second `random_split` would give another split.
    """
    proxy = copy.copy(datamodule)
    vars(proxy).update(dict.fromkeys(("prepare_data", "setup", "teardown"), do_nothing))
    validation = [] if validation is None else validation
    vars(proxy).update(train_dataloader=returning(train), val_dataloader=returning(validation))
    return proxy


def local_loaders(loaders: object) -> Any:
    """Copies of loaders for use in one process: over all of their data, not one rank's share, with new workers."""
    if isinstance(loaders, list | tuple) and all(isinstance(loader, DataLoader) for loader in loaders):
        return [local_loaders(loader) for loader in loaders]
    if isinstance(loaders, dict):
        return {name: local_loaders(loader) for name, loader in loaders.items()}
    if not isinstance(loaders, DataLoader):
        return loaders
    if not isinstance(loaders.sampler, torch.utils.data.DistributedSampler):
        own = copy.copy(loaders)
        forget_workers(own)
        return own
    spec = read_loader(loaders)
    return DataLoader(subset_of(spec.dataset, spec.indices), batch_size=loaders.batch_size, **spec.options)
