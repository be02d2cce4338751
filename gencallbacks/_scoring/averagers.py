"""The callbacks and optimisers that hold weights of their own for a module, such as an average of its weights."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import ClassVar

import torch
from pytorch_lightning import LightningModule, Trainer

from gencallbacks._compat.namespaces import Callback, is_a
from gencallbacks._compat.private import callbacks_of
from gencallbacks._errors import log
from gencallbacks._state.attributes import walk
from gencallbacks._train.copying import copy_module, remove_wandb_hooks, without_finalizer
from gencallbacks._train.hooks import is_ours

_DEPTH = 4


@dataclass(frozen=True)
class WeightAveragers:
    """What may give one module other weights when its validation starts. They belong to it alone, and may be changed.

    Attributes:
        callbacks: Those that hold tensors and have one of `HOOKS`.
        optimizers: Those with methods beyond torch's, such as `eval`, by their place in the Trainer's list.
    """

    HOOKS: ClassVar = ("on_validation_start", "on_validation_epoch_start", "on_validation_batch_start")
    callbacks: Sequence[object] = ()
    optimizers: Mapping[int, object] = field(default_factory=dict)

    @classmethod
    def of(cls, trainer: Trainer) -> "WeightAveragers":
        """A Trainer's own objects. Those of the user's Trainer must be copied before they are used."""
        plain = set(dir(torch.optim.Optimizer))
        optimizers = {
            place: optimizer
            for place, optimizer in enumerate(trainer.optimizers)
            if any(name not in plain and not name.startswith("_") for name in dir(type(optimizer)))
        }
        return cls([each for each in callbacks_of(trainer) if _has_hook(each) and _holds_tensors(each)], optimizers)


def copy_to_score(module: LightningModule, theirs: WeightAveragers) -> tuple[LightningModule, WeightAveragers]:
    """A deep copy of the user's module, with copies of what holds weights for it."""
    # Copying an optimiser itself would lose all attributes but torch's own.
    parts: list[object] = [*(SimpleNamespace(**vars(each)) for each in theirs.optimizers.values()), *theirs.callbacks]
    try:
        copied, parts = copy_module(module, parts)
    except Exception:
        if not parts:
            raise
        log.warning("A callback or optimiser cannot be copied, so the module is scored without it.", exc_info=True)
        copied, parts, theirs = copy_module(module)[0], [], WeightAveragers()
    optimizers = {place: object.__new__(type(optimizer)) for place, optimizer in theirs.optimizers.items()}
    for optimizer, attributes in zip(optimizers.values(), parts, strict=False):
        vars(optimizer).update(vars(attributes))
    return without_finalizer(remove_wandb_hooks(copied)), WeightAveragers(parts[len(optimizers) :], optimizers)


def _has_hook(callback: object) -> bool:
    bases = [kind for kind in type(callback).__mro__ if kind not in Callback.__mro__]
    shows = is_a(callback, "callbacks.ProgressBar")
    return not (shows or is_ours(callback)) and any(
        hook in vars(kind) for kind in bases for hook in WeightAveragers.HOOKS
    )


def _holds_tensors(callback: object) -> bool:
    def parts(thing: object) -> Iterable[object]:
        if isinstance(thing, dict | list | tuple):
            return thing.values() if isinstance(thing, dict) else thing
        return () if is_a(thing, "Trainer", "LightningModule") else getattr(thing, "__dict__", {}).values()

    return any(isinstance(part, torch.Tensor | torch.nn.Module) for part in walk([callback], parts, set(), _DEPTH))
