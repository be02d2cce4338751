"""A study's settings in readable form, by which `compare` and sweeps tell studies apart."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict

import numpy as np
from pytorch_lightning import LightningDataModule, LightningModule, Trainer
from torch import nn
from torch.utils.data import BatchSampler

from gencallbacks._compat.hyperparameters import logged_hyperparameters
from gencallbacks._compat.private import datamodule_of
from gencallbacks._plan import Plan
from gencallbacks._store.records import LOGGED
from gencallbacks._study.part_settings import settings_of_parts
from gencallbacks._train.settings import TrainerSettings
from gencallbacks._validation import as_utf8, plain

Scalar = bool | int | float | str
# Settings that Lightning does not log never leave the machine. A text with such a name is not even stored.
_SECRET = re.compile("key|token|secret|password|credential", re.IGNORECASE)
_LIGHTNINGS = ("training", "prepare_data_per_node", "allow_zero_length_dataloader_with_multiple_devices")


def readable_settings(trainer: Trainer, module: LightningModule) -> dict[str, Scalar]:
    """The Trainer's, module's, datamodule's and optimiser's settings. Read them before a schedule changes any."""
    settings: dict[str, object] = {
        f"trainer.{name}": value for name, value in asdict(TrainerSettings.of(trainer)).items()
    }
    del settings["trainer.num_sanity_val_steps"]
    for section, owner in (("model", module), ("data", datamodule_of(trainer))):
        settings.update({} if owner is None else settings_of(section, owner))
    if not getattr(trainer, "enable_autolog_hparams", True):
        settings = {name: value for name, value in settings.items() if not name.startswith(LOGGED)}
    for optimizer in [each for each in trainer.optimizers if each.param_groups][:1]:
        settings["optimizer"] = type(optimizer).__name__
        group = optimizer.param_groups[0]
        settings.update({f"optimizer.{name}": group.get(name) for name in ("lr", "weight_decay", "momentum")})
    schedules = [type(config.scheduler).__name__ for config in trainer.lr_scheduler_configs]
    return scalar_values({**settings, "scheduler": ", ".join(schedules) or "none"})


def settings_of(section: str, owner: LightningModule | LightningDataModule) -> dict[str, Scalar]:
    """The class, hyperparameters and numeric attributes of a module or datamodule, and a module's parts.

    The hyperparameters that Lightning logs are there once more, under `LOGGED`.
    """
    numbers = {n: v for n, v in vars(owner).items() if isinstance(v, int | float) and n not in _LIGHTNINGS}
    own = {name: value for name, value in owner.hparams.items() if not _is_secret(name, value)}
    named = _under(section, {**numbers, **own}) | _under(LOGGED + section, logged_hyperparameters(owner))
    # The hyperparameters of this package's models say all.
    is_ours = type(owner).__module__ == "gencallbacks.models"
    parts = settings_of_parts(owner) if isinstance(owner, nn.Module) and not is_ours else {}
    return scalar_values({section: type(owner).__name__, **named, **parts})


def scalar_values(settings: Mapping[str, object]) -> dict[str, Scalar]:
    """Those settings that are numbers or short texts."""
    scalars = {name: _scalar(value) for name, value in settings.items()}
    return {name: scalar for name, scalar in scalars.items() if scalar is not None}


def sampler_setting(loader: object) -> dict[str, Scalar]:
    """The class of a loader's sampler, or of its batch sampler if that is the user's own."""
    batches = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader, "sampler", None) if batches is None or type(batches) is BatchSampler else batches
    return {} if sampler is None else {"sampler": type(sampler).__name__}


def plan_settings(plan: Plan, batch_size: int | None) -> dict[str, Scalar]:
    sizes = {plan.unit: plan.size, "n": plan.n, "seed": plan.seed}
    return {**sizes, **({"batch_size": int(batch_size)} if batch_size else {})}


def _is_secret(name: object, value: object) -> bool:
    return isinstance(value, str) and bool(_SECRET.search(str(name)))


def _under(section: str, values: Mapping[str, object]) -> dict[str, object]:
    return {f"{section}.{name}": value for name, value in values.items() if str(name)[:1] != "_"}


def _scalar(value: object) -> Scalar | None:
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.ndim <= 1):
        value = value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        # An OmegaConf list raises for an entry that is missing or cannot be resolved, and that nobody may need.
        with suppress(Exception):
            if all(isinstance(part, int | float | np.integer | np.floating) for part in value):
                return str(plain(list(value)[:80]))[:80]
    if isinstance(value, str):
        return as_utf8(value)[:80]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    return value if isinstance(value, int) else None
