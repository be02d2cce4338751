"""Fresh random coins, which the runs cannot have seen. An estimate on them, a null, shows what chance gives."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gencallbacks._estimators.intervals import NULLS


@dataclass(frozen=True)
class Redraws:
    """`count` draws of the coins, packed eight to a byte, so that one pass reorders or counts eight of them.

    Draw `8 * i + b` is bit `b` of `packs[i]`.

    >>> redraws = Redraws.draw((4, 50), np.random.default_rng(0), 19)
    >>> redraws.packs.shape, np.array(list(redraws)).shape
    ((3, 4, 50), (19, 4, 50))
    """

    packs: np.ndarray
    count: int

    @classmethod
    def draw(cls, shape: tuple[int, ...], rng: np.random.Generator, count: int = NULLS) -> "Redraws":
        """The coins of `count` calls of `rng.integers(0, 2, shape, np.uint8)`, which keeps each byte's highest bit."""
        size, packs = math.prod(shape), np.zeros((-(-count // 8), *shape), dtype=np.uint8)
        for index in range(count):
            coins = _random_bytes(size, rng).reshape(shape) >= 128
            packs[index // 8] |= coins.view(np.uint8) * np.uint8(1 << index % 8)
        return cls(packs, count)

    @classmethod
    def of(cls, coins: np.ndarray) -> "Redraws":
        """The given coins as the only draw, for estimators that take nothing else."""
        return cls(coins.astype(np.uint8)[None], 1)

    def __iter__(self) -> Iterator[np.ndarray]:
        """Each draw, as booleans."""
        for index in range(self.count):
            yield self.packs[index // 8] & np.uint8(1 << index % 8) != 0

    def part(self, runs: list[int] | slice = slice(None), pairs: slice = slice(None)) -> "Redraws":
        """The same draws for some of the runs and pairs."""
        return Redraws(self.packs[:, runs, pairs], self.count)

    def take(self, indices: np.ndarray) -> "Redraws":
        """The coins at these flat indices, from each draw."""
        return Redraws(self.packs.reshape(len(self.packs), -1).take(indices, axis=1), self.count)


def skip_draws(shape: tuple[int, ...], rng: np.random.Generator, count: int) -> None:
    """Move a new `default_rng` to where `count` draws would leave it, without making them."""
    assert isinstance(rng.bit_generator, np.random.PCG64)
    # A draw uses whole words of four bytes, and each step of the generator gives two words.
    steps, odd = divmod(count * -(-math.prod(shape) // 4), 2)
    rng.bit_generator.advance(steps)
    _random_bytes(4 * odd, rng)


def unpacked(pack: np.ndarray) -> np.ndarray:
    """The eight bits of each byte, along a new last axis.

    >>> unpacked(np.array([5], dtype=np.uint8)).tolist()
    [[1, 0, 1, 0, 0, 0, 0, 0]]
    """
    return np.unpackbits(pack.ravel(), bitorder="little").reshape(*pack.shape, 8)


def _random_bytes(size: int, rng: np.random.Generator) -> np.ndarray:
    return rng.integers(0, 2**32, -(-size // 4), dtype=np.uint32).astype("<u4", copy=False).view(np.uint8)[:size]
