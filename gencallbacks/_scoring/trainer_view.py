"""What a step that is scored may read of the user's Trainer, in a form that can go to a worker."""

from collections.abc import Collection
from functools import cached_property
from types import SimpleNamespace

import torch
from pytorch_lightning import LightningModule, Trainer

from gencallbacks._compat.namespaces import lightning_silenced, local_environment, namespace_of, plain_attributes
from gencallbacks._compat.private import datamodule_of

_OBJECTS = ("optimizers", "lr_scheduler_configs", "train_dataloader", "val_dataloaders")


class TrainerView:
    """A Trainer's numbers, data and optimisers as they are now. All else is that of a Trainer that has done nothing.

    Args:
        trainer: None for a module that has had none.
        device: Where the module is scored.
        on_cpu: The submodules that stay on the CPU.
    """

    def __init__(
        self, trainer: Trainer | None, module: LightningModule, device: torch.device, on_cpu: Collection[str]
    ) -> None:
        self._namespace = namespace_of(type(module))
        self.strategy, self.on_cpu = SimpleNamespace(root_device=device), on_cpu
        self.optimizers: list[torch.optim.Optimizer] = []
        self.datamodule = None if trainer is None else datamodule_of(trainer)
        self.train_dataloader = self.val_dataloaders = None
        if trainer is None:
            return
        vars(self).update(plain_attributes(trainer))
        vars(self).update({name: getattr(trainer, name) for name in _OBJECTS})
        self.callback_metrics, self.logged_metrics = dict(trainer.callback_metrics), dict(trainer.logged_metrics)
        if trainer.train_dataloader is not None:
            self.estimated_stepping_batches = trainer.estimated_stepping_batches

    @cached_property
    def _idle(self) -> Trainer:
        with lightning_silenced():
            environment = local_environment(self._namespace)
            return self._namespace.Trainer(accelerator="cpu", devices=1, barebones=True, plugins=[environment])

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._idle, name)
