"""Seeds random number generators for copies, and gives the user's state back afterwards."""

import os
import pickle
import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import numpy as np
import torch

from gencallbacks._state.attributes import homes_of, reachable

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# `seed_everything` sets them.
_SEED_VARIABLES = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS")
RandomState = dict[str, Any]
# By name: what sets a generator's seed apart from the others', and the generator.
_Generators = dict[str, tuple[int, object]]
_GLOBAL: _Generators = {"torch": (0, torch.default_generator), "numpy": (1, np.random), "python": (2, random)}


class Randomness:
    """A set of random number generators: the global ones, and any that the `owners` hold or have among their globals.

    Owners are modules, datasets, loaders and the like.
    """

    def __init__(self, *owners: object, include_global: bool = True) -> None:
        self._include_global = include_global
        self._own = _generators_in(owners)

    def state(self) -> RandomState:
        """The state of each generator, for `restore`."""
        return {name: _state_of(generator) for name, (_, generator) in self._all().items()}

    def restore(self, state: RandomState) -> None:
        """Put the generators back into a state that `state` returned, in this process or another."""
        for name, (_, generator) in self._all().items():
            if name not in state:
                continue
            # Setting a GPU's generator, even to its own state, makes cuDNN seed a recurrent layer's dropout anew.
            if not (torch.is_tensor(state[name]) and torch.equal(state[name], _state_of(generator))):
                _set_state(generator, state[name])

    def seed(self, seed: int) -> None:
        """Seed every generator, each with another number derived from `seed`."""
        for offset, generator in self._all().values():
            _seed(generator, (seed + 7919 * offset) % 2**32)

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
        after: dict[str, bytes] = {}
        yield lambda: any(after.get(name) != state for name, state in before.items())
        after.update(self._comparable())

    def _comparable(self) -> dict[str, bytes]:
        states = self.state().items()
        return {name: each.numpy().tobytes() if torch.is_tensor(each) else pickle.dumps(each) for name, each in states}

    def _all(self) -> _Generators:
        if not self._include_global:
            return self._own
        devices: list[object] = list(torch.cuda.default_generators) if torch.cuda.is_initialized() else []
        if torch.backends.mps.is_available():
            devices.append(torch.mps)
        # All devices get the same seed, since a twin may train on another GPU than its run.
        on_devices = {f"device {index}": (3, generator) for index, generator in enumerate(devices)}
        return {**_GLOBAL, **self._own, **on_devices}


def _generators_in(owners: Sequence[object]) -> _Generators:
    """The generators that the owners hold, and those among the globals of their classes and functions."""
    found = list(reachable(*owners))
    held = [thing for thing in found if isinstance(thing, _GENERATORS)]
    scopes = [vars(home) for kind in dict.fromkeys(map(type, found)) for home in homes_of(kind)]
    scopes += [thing.__globals__ for thing in found if isinstance(thing, FunctionType)]
    named = {f"held {index}": generator for index, generator in enumerate(held)}
    for scope in {id(scope): scope for scope in scopes}.values():
        for name, value in list(scope.items()):
            if issubclass(type(value), _GENERATORS) and not any(value is each for each in named.values()):
                named[f"{scope.get('__name__')}.{name}"] = value
    return {
        name: (zlib.crc32(name.encode()), generator)
        for name, generator in named.items()
        if generator is not torch.default_generator and not isinstance(generator, random.SystemRandom)
    }


def _state_of(generator: object) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return _method(generator, "get_state", "getstate", "get_rng_state")()


def _set_state(generator: object, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        _method(generator, "set_state", "setstate", "set_rng_state")(state)


def _seed(generator: object, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        _method(generator, "manual_seed", "seed")(seed)


def _method(generator: object, *names: str) -> Callable[..., object]:
    """The first of these methods that the generator has. torch, NumPy and `random` each name them differently."""
    return next(getattr(generator, name) for name in names if hasattr(generator, name))
