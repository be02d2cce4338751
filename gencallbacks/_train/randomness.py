"""Seeds random number generators for copies, and gives the user's state back afterwards."""

import os
import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import numpy as np
import torch

from gencallbacks._train.attributes import reachable
from gencallbacks._train.bytecode import custom_methods

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# `seed_everything` sets them.
_SEED_VARIABLES = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS")


class Randomness:
    """A set of random number generators: the global ones, and any that the `owners` hold or name in their code.

    Owners are modules, datasets, loaders and the like.
    """

    def __init__(self, *owners: Any, include_global: bool = True) -> None:
        self._include_global = include_global
        self._own = _generators_in(owners)

    def state(self) -> list[Any]:
        """The state of each generator, for `restore`."""
        return [_state_of(generator) for generator in self._all()]

    def restore(self, state: list[Any]) -> None:
        """Put the generators back into a state that `state` returned."""
        for generator, value in zip(self._all(), state, strict=False):
            # Setting a GPU's generator, even to its own state, makes cuDNN seed a recurrent layer's dropout anew.
            if not (torch.is_tensor(value) and torch.equal(value, _state_of(generator))):
                _set_state(generator, value)

    def seed(self, seed: int) -> None:
        """Seed every generator, each with another number derived from `seed`."""
        for offset, generator in enumerate(self._all()):
            # All devices get the same seed, since a twin may train on another GPU than its run.
            _seed(generator, (seed + 7919 * min(offset, 3 + len(self._own))) % 2**32)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Undo, when the block ends, whatever it has drawn or seeded."""
        state, variables = self.state(), {name: os.environ[name] for name in _SEED_VARIABLES if name in os.environ}
        try:
            yield
        finally:
            self.restore(state)
            for name in _SEED_VARIABLES:
                os.environ.pop(name, None)
            os.environ.update(variables)

    @contextmanager
    def watched(self) -> Iterator[Callable[[], bool]]:
        """Gives a function that tells, after the block, whether it has drawn from any of the generators."""
        before = self._comparable()
        after: list[bytes] = []
        yield lambda: after[: len(before)] != before
        after += self._comparable()

    def _comparable(self) -> list[bytes]:
        return [each.numpy().tobytes() if torch.is_tensor(each) else pickle.dumps(each) for each in self.state()]

    def _all(self) -> list[Any]:
        if not self._include_global:
            return self._own
        # Devices come last: one can be initialised between `state` and `restore`.
        devices: list[Any] = list(torch.cuda.default_generators) if torch.cuda.is_initialized() else []
        if torch.backends.mps.is_available():
            devices.append(torch.mps)
        return [torch.default_generator, np.random, random, *self._own, *devices]


def _generators_in(owners: Any) -> list[Any]:
    """The generators that the owners hold, and those that their code reads from a global variable."""
    found = list(reachable(*owners))
    functions = [thing for thing in found if isinstance(thing, FunctionType)]
    functions += [method for kind in dict.fromkeys(map(type, found)) for method in custom_methods(kind)]
    found += [function.__globals__.get(name) for function in functions for name in function.__code__.co_names]
    generators = {id(thing): thing for thing in found if isinstance(thing, _GENERATORS)}
    generators.pop(id(torch.default_generator), None)
    return [generator for generator in generators.values() if not isinstance(generator, random.SystemRandom)]


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return _method(generator, "get_state", "getstate", "get_rng_state")()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        _method(generator, "set_state", "setstate", "set_rng_state")(state)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        _method(generator, "manual_seed", "seed")(seed)


def _method(generator: Any, *names: str) -> Any:
    """The first of these methods that the generator has. torch, NumPy and `random` each name them differently."""
    return next(getattr(generator, name) for name in names if hasattr(generator, name))
