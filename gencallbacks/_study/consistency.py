"""Checks that runs which the user launches are one learner, each on its own training set."""

import re
from argparse import Namespace
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
from pytorch_lightning import LightningModule, Trainer

from gencallbacks._compat.private import COMPILED
from gencallbacks._errors import SetupError
from gencallbacks._loaders.spec import Indexed, is_indexed, read_loader, unwrap_subsets
from gencallbacks._state.randomness import Randomness
from gencallbacks._state.values import digest as digest_of_values
from gencallbacks._state.weights import tensors, uncompiled_name
from gencallbacks._store.records import SharedStart
from gencallbacks._study.fingerprint import digest, optimiser_settings
from gencallbacks._workers.network import fetching

_COMPARED = 64


def learner_identity(trainer: Trainer, module: LightningModule) -> dict[str, str]:
    """The fingerprint's parts for the learner. The module's attributes are left out: they may hold the run's number."""
    parts = [getattr(part, COMPILED, part) for part in module.modules()]
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors(module).items()}
    leaves = [repr(p) for p in parts if type(p).__module__.startswith("torch.nn") and not list(p.children())]
    frozen = {
        uncompiled_name(name): weight.detach() for name, weight in module.named_parameters() if not weight.requires_grad
    }
    return {
        "code": code_of(module),
        "module": digest(tuple(map(type, parts)), shapes, leaves, changeable_globals=False),
        "frozen weights": digest(frozen),
        "optimiser": digest(optimiser_settings(trainer), changeable_globals=False),
    }


def code_of(module: LightningModule) -> str:
    return digest(type(getattr(module, COMPILED, module)), changeable_globals=False)


def _as_mapping(thing: Any) -> Mapping[object, object] | None:
    """A mapping or a `wandb.config` as a mapping, and None for anything else."""
    if type(thing).__module__.startswith("wandb") and type(thing).__name__ == "Config":
        return dict(thing)
    return thing if isinstance(thing, Mapping) else None


def comparable_attributes(module: LightningModule) -> list[list[Any]]:
    """A module's hyperparameters and plain attributes, as [name, value]. The digits in text and paths are left out."""
    settings = {name: value for name, value in vars(module).items() if not name.startswith("_") and name != "training"}
    settings.update({f"hparams.{name}": value for name, value in module.hparams.items()})
    for name, value in list(settings.items()):
        inner = _as_mapping(value) or (vars(value) if isinstance(value, Namespace) or is_dataclass(value) else {})
        settings.update({f"{name}.{key}": part for key, part in inner.items()})
    plain = {name: value for name, value in settings.items() if isinstance(value, bool | int | float | str | PurePath)}
    return [[name, _comparable(value)] for name, value in plain.items()]


def _comparable(value: object) -> int | str:
    if isinstance(value, str | PurePath):
        return re.sub(r"\d", "", str(value))
    return value if type(value) is int else repr(value)


def check_settings(first: SharedStart, settings: list[list[Any]], number: int) -> None:
    """Refuse a run whose settings differ from the first run's, other than by counting along with the run."""
    theirs = {name: value for name, value in first.settings}  # noqa: C416 (the pairs are lists)
    for name, value in settings:
        other = theirs.get(name, value)
        counts = isinstance(value, int) and isinstance(other, int) and value - other == number - first.number
        if value != other and not counts:
            raise SetupError(
                f"This run's module differs from the study's first in `{name}`. All runs must be the same learner: "
                "give each setting its own `out`, and keep what differs by run out of the module's attributes."
            )


def differing_setting(first: SharedStart, settings: list[list[Any]], runs: int, changing: Collection[str]) -> str:
    """The name of a setting in which a module is none of a study's so many runs. Empty if there is none."""
    theirs = {name: value for name, value in first.settings if name not in changing}
    for name, value in settings:
        other = theirs.get(name, value)
        counts = type(value) is int and type(other) is int and 0 <= first.number + value - other < runs
        if value != other and not counts:
            return name
    return ""


def check_loader(loader: object, whole: Indexed, expected: np.ndarray, name: str) -> None:
    """Refuse a run that trains on anything but its subset of the whole, which would give plausible, wrong figures."""
    dataset = getattr(loader, "dataset", None)
    if not is_indexed(dataset):
        return
    indices = np.arange(len(dataset))
    with suppress(SetupError):
        indices = read_loader(loader).indices
    dataset, indices = unwrap_subsets(dataset, indices, lambda inner: inner is whole)
    if dataset is whole:
        same = np.array_equal(np.sort(indices), np.sort(expected))
    else:
        # Behind a wrapper of the user's own, the examples themselves must be compared.
        rows = zip(indices[:_COMPARED], expected, strict=False)
        same = len(indices) == len(expected) and all(
            _seeded(dataset, ours) == _seeded(whole, its) for ours, its in rows
        )
    if not same:
        raise SetupError(
            f"The Trainer's data is not the training set of {name}. Train on `study.subset(i)`, whole, with the same "
            "i as in `study.recorder(i)`. Transforms belong in the dataset that you give to `Study`."
        )


@fetching
def _seeded(dataset: Indexed, index: int) -> str:
    """The digest of one example, with a fixed draw of its augmentation."""
    randomness = Randomness(dataset)
    with randomness.preserved():
        randomness.seed(0)
        return digest_of_values([dataset[int(index)]])
