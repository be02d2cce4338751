"""Seeding our own work, and leaving the user's random state exactly as it was."""

import os
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_DEPTH = 8
_WIDTH = 64


class Randomness:
    """The global generators, and any that the given datasets, loaders or transforms keep for themselves."""

    def __init__(self, *owners: Any, include_global: bool = True) -> None:
        self._include_global = include_global
        self._own = list(_generators_in(owners, _DEPTH, set()))

    def state(self) -> list[Any]:
        return [_state_of(generator) for generator in self._all()]

    def restore(self, state: list[Any]) -> None:
        for generator, value in zip(self._all(), state, strict=False):
            _set_state(generator, value)

    def seed(self, seed: int) -> None:
        for offset, generator in enumerate(self._all()):
            _seed(generator, (seed + 7919 * offset) % 2**32)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        state, variables = self.state(), {name: os.environ.get(name) for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS")}
        try:
            yield
        finally:
            self.restore(state)
            for name, value in variables.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value

    def _all(self) -> list[Any]:
        if not self._include_global:
            return self._own
        # Devices come last: one can be initialised between `state` and `restore`.
        devices: list[Any] = list(torch.cuda.default_generators) if torch.cuda.is_initialized() else []
        if torch.backends.mps.is_available():
            devices.append(torch.mps)
        return [torch.default_generator, np.random, random, *self._own, *devices]


def _generators_in(thing: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    if id(thing) in seen or depth < 0 or isinstance(thing, type | ModuleType | torch.Tensor | random.SystemRandom):
        return
    seen.add(id(thing))
    if isinstance(thing, _GENERATORS):
        if thing is not torch.default_generator:
            yield thing
        return
    if isinstance(thing, FunctionType):
        named = [thing.__globals__.get(name) for name in thing.__code__.co_names]
        inner: Any = [*filled_cells(thing).values(), *(value for value in named if isinstance(value, _GENERATORS))]
    elif isinstance(thing, list | tuple | dict):
        inner = islice(thing.values() if isinstance(thing, dict) else thing, _WIDTH)
    else:
        attributes = getattr(thing, "__dict__", None)
        inner = [v for k, v in attributes.items() if "trainer" not in k] if isinstance(attributes, Mapping) else []
    for part in inner:
        yield from _generators_in(part, depth - 1, seen)


def filled_cells(function: FunctionType) -> dict[int, Any]:
    """What a function closes over, by the position of the cell."""
    contents = {}
    for index, cell in enumerate(function.__closure__ or ()):
        try:
            contents[index] = cell.cell_contents
        except ValueError:
            continue
    return contents


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return next(getattr(generator, n) for n in ("get_state", "getstate", "get_rng_state") if hasattr(generator, n))()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        next(getattr(generator, n) for n in ("set_state", "setstate", "set_rng_state") if hasattr(generator, n))(state)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif hasattr(generator, "manual_seed"):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)
