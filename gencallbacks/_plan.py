"""The resampling plan: which examples a study uses, and which of them each training gets.

The *pool* is 2n training examples, arranged in n *pairs*. A *run* tosses one *coin* per pair, trains on the member that
it picks, and holds the other out. A *twin* is a run trained again with one coin flipped, and a *repeat* is a run
trained again with another seed. The *rerun* is the first run trained again with nothing changed, which shows how far a
training strays if it is not deterministic.

For the learning curve, a *smaller* training gets a half or a quarter of a run's examples, and the *whole* one the pool.

With `groups`, whole groups of examples take the place of examples in all of this.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from gencallbacks._errors import SetupError
from gencallbacks._groups import check_length
from gencallbacks._validation import whole_number

MIN_RUNS = 4
PROBE_PAIRS = 4000
CHECKPOINTS = 4
OUTSIDE_EXAMPLES = 2000
# The held-out examples that a false-positive rate of 0.1% needs.
AUDITED_EXAMPLES = 3000
# The twins that the transport cost in function space needs. Their largest changes are skewed.
TWINS_FOR_PREDICTIONS = 32
# One example's gradient is dear for a model with more weights.
LARGE_MODEL = 2**21
# Far beyond any real study. Merely listing the jobs of a mistyped count would use up the memory.
MOST_COUNT = 1_000_000
_POOL, _COINS, _SEED, _FLIP, _SHARED, _OTHER_SIZE = range(6)


@dataclass(frozen=True)
class Job:
    """One training of a study.

    Attributes:
        kind: What the training is for. The module's docstring defines the kinds.
        run: The run's number, from 1. For a twin or repeat, that of the run that it follows.
        number: Tells apart several twins, or several repeats, of one run. A smaller training has n halved so often.
    """

    kind: Literal["run", "twin", "repeat", "rerun", "smaller", "whole"]
    run: int = 0
    number: int = 0

    @property
    def name(self) -> str:
        """The job's name in the store, such as "run-003" or "twin-003-0"."""
        return f"run-{self.run:03d}" if self.kind == "run" else f"{self.kind}-{self.run:03d}-{self.number}"

    @property
    def share(self) -> float:
        """The size of its training set, as a multiple of n."""
        return {"smaller": 0.5**self.number, "whole": 2}.get(self.kind, 1)


FIRST_RUN = Job("run", 1)
RERUN = Job("rerun", 1)
WHOLE = Job("whole", 1)
SMALLER = tuple(Job("smaller", run, halvings) for halvings in (1, 2) for run in range(1, MIN_RUNS + 1))
_LEAST_N_FOR_CURVE = 8


def is_essential(job: Job) -> bool:
    """Whether there is no report without this job."""
    return job.kind == "run" and job.run <= MIN_RUNS


@dataclass(frozen=True, kw_only=True)
class Design:
    """The user's choices for a study, checked. It becomes a `Plan` once the size of the data is known."""

    runs: int
    n: int | None
    twins: int
    repeats: int
    seed: int
    probe_pairs: int = PROBE_PAIRS
    checkpoints: int | Sequence[int] = CHECKPOINTS
    learning_curve: bool | None = None

    def __post_init__(self) -> None:
        whole_number("probe_pairs", self.probe_pairs, 2)
        either = "Give a number of checkpoints, or a list of epochs."
        if isinstance(self.checkpoints, list | tuple | range):
            for epoch in self.checkpoints:
                whole_number("checkpoints", epoch, 1, either)
        else:
            whole_number("checkpoints", self.checkpoints, 0, either, most=MOST_COUNT)
        if whole_number("runs", self.runs, 0, most=MOST_COUNT):
            self._check_runs()
        for name in ("twins", "repeats"):
            whole_number(name, getattr(self, name), 0, most=MOST_COUNT)
        whole_number("seed", self.seed, 0)
        if self.n is not None:
            whole_number("n", self.n, 1, "Leave it out to use half of the training data.")
        if self.learning_curve is not None and not isinstance(self.learning_curve, bool):
            raise SetupError(f"`learning_curve` must be True or False, not {self.learning_curve!r}.")
        if self.learning_curve and not self.runs:
            raise SetupError("`learning_curve` retrains your model on less data, and `runs=0` forbids that. Drop one.")

    def _check_runs(self) -> None:
        whole_number("runs", self.runs, MIN_RUNS, "With fewer runs nothing can be told from noise.")

    def identity(self) -> tuple[int, tuple[int, ...] | int]:
        """The part of the fingerprint that a `Plan` does not hold: `probe_pairs` and `checkpoints`."""
        listed = self.checkpoints
        return int(self.probe_pairs), tuple(sorted(map(int, listed))) if isinstance(listed, Sequence) else int(listed)

    def epochs(self, last: int) -> list[int]:
        """The epochs before the end at which runs are measured: evenly spaced on a log scale, by default from 1/8.

        >>> Design(runs=4, n=None, twins=0, repeats=0, seed=0).epochs(20)
        [2, 5, 10]
        """
        if isinstance(self.checkpoints, Sequence):
            return sorted(set(map(int, self.checkpoints)))
        count = int(self.checkpoints) - 1
        span = max(8, 2 * count)
        return sorted({math.floor(last / span ** (step / count) + 1e-9) for step in range(1, count + 1)} - {0})

    def plan(self, size: int, groups: np.ndarray | None = None, found: bool = False) -> "Plan":
        """The plan for `size` training examples, each in one of `groups` if there are any.

        If the user has not given the groups but they were `found`, their `n` is in examples.
        Raises `SetupError` if they are too few for n pairs.
        """
        self._check_runs()
        unit, examples = "example", size
        if groups is not None:
            check_length(groups, size)
            ids, groups = np.unique(groups, return_inverse=True)
            size, unit = len(ids), "group"
        n = size // 2 if self.n is None else max(self.n * size // examples, 1) if found else self.n
        if size < 2:
            raise SetupError(
                f"The training data has {size} {unit}(s), and a study needs at least 2. Give it more data."
            )
        if 2 * n > size:
            raise SetupError(
                f"`n={n}` is more than half of the {size} training {unit}s, and each run needs n {unit}s to train "
                f"on and n to hold out. Use `n={size // 2}` or less, or more data."
            )
        if self.learning_curve and n < _LEAST_N_FOR_CURVE:
            raise SetupError(
                f"`learning_curve` trains on a quarter of the n = {n} {unit}s of a run, which is too few. It needs "
                f"n = {_LEAST_N_FOR_CURVE} or more."
            )
        counts = int(n), int(self.runs), int(self.twins), int(self.repeats), int(self.seed)
        return Plan(size, *counts, groups, other_sizes=SMALLER if self.learning_curve else ())


@dataclass(frozen=True)
class Plan:
    """Every random choice of a study, as a function of the seed.

    `size` is the number of training examples, and `n` that of pairs. What a job does never depends on `runs`, so a
    stored study can be extended with more of them. If there are `groups`, they number each example's group from 0, and
    `size` and `n` count those. `other_sizes` are the learning curve's jobs, which can be added later too.
    """

    size: int
    n: int
    runs: int
    twins: int
    repeats: int
    seed: int
    groups: np.ndarray | None = field(default=None, compare=False, repr=False)
    rerun: bool = False
    other_sizes: tuple[Job, ...] = ()

    @property
    def unit(self) -> str:
        """What `size` and `n` count."""
        return "examples" if self.groups is None else "groups"

    def identity(self) -> tuple[np.ndarray, ...]:
        """What groups add to the fingerprint."""
        return () if self.groups is None else (self.groups,)

    def jobs(self) -> list[Job]:
        """All trainings, the most valuable first."""
        return [*self.jobs_of_size_n(), *self.other_sizes]

    def jobs_of_size_n(self) -> list[Job]:
        """The trainings without those of the learning curve, which must not change how these are grouped."""
        return [
            *(Job("run", run) for run in range(1, self.runs + 1)),
            *(Job("twin", 1 + twin % self.runs, twin // self.runs) for twin in range(self.twins)),
            *([RERUN] if self.rerun and self.twins else []),
            *(Job("repeat", run, number) for number in range(self.repeats) for run in range(1, MIN_RUNS + 1)),
        ]

    def pool(self) -> np.ndarray:
        """The pool's positions in the training data, or its groups, [n, 2]. Each row is a pair."""
        return self._pool.copy()

    def pool_positions(self) -> np.ndarray:
        """The positions of all of the pool's examples, pair by pair and group by group: the *flat pool*."""
        return self._positions(self._pool.ravel())

    def pool_sizes(self) -> np.ndarray | None:
        """The sizes of the groups in the flat pool, or None without groups."""
        return None if self.groups is None else np.bincount(self.groups)[self._pool.ravel()]

    def _positions(self, units: np.ndarray) -> np.ndarray:
        return units.copy() if self.groups is None else np.concatenate([self._members[unit] for unit in units])

    @cached_property
    def _members(self) -> list[np.ndarray]:
        assert self.groups is not None
        return np.split(np.argsort(self.groups, kind="stable"), np.cumsum(np.bincount(self.groups))[:-1])

    @cached_property
    def _pool(self) -> np.ndarray:
        return np.argsort(self._bits(self.size, _POOL), kind="stable")[: 2 * self.n].reshape(self.n, 2)

    def coins(self, job: Job) -> np.ndarray:
        """Which member of each pair the job trains on, [n]."""
        coins = (self._bits(self.n, _COINS, job.run) >> np.uint64(63)).astype(np.uint8)
        if job.kind == "twin":
            coins[self.flipped(job)] ^= 1
        return coins

    def signature(self) -> np.ndarray:
        """Coins that no job has, [n]. They are stored, and show later that the seed and n are still the same."""
        return self.coins(Job("run", 0))

    def flipped(self, twin: Job) -> int:
        """The pair whose coin a twin flips."""
        return int(self._bits(1, _FLIP, twin.run, twin.number)[0]) % self.n

    def subset(self, job: Job) -> np.ndarray:
        """The positions of the job's training examples.

        They are in the order of the pairs, so a twin's new example takes the place of the one that it replaces.
        """
        if job.kind == "whole":
            return self.pool_positions()
        picked = self._pool[np.arange(self.n), self.coins(job)]
        if job.kind == "smaller":
            # Each run begins at another place, so that together they cover all pairs.
            picked = np.roll(picked, -((job.run - 1) * self.n // MIN_RUNS))[: int(self.n * job.share)]
        return self._positions(picked)

    def seed_of(self, job: Job) -> int:
        """The seed of data order and dropout. A twin shares its run's."""
        if job.share != 1:
            return int(self._bits(1, _OTHER_SIZE, job.run, job.number)[0]) >> 33
        repeat = 1 + job.number if job.kind == "repeat" else 0
        return int(self._bits(1, _SEED, job.run, repeat)[0]) >> 33

    @property
    def shared_seed(self) -> int:
        """The seed of the random numbers in a trial whose copies must all draw alike."""
        return int(self._bits(1, _SHARED)[0]) >> 33

    def _bits(self, count: int, *purpose: int) -> np.ndarray:
        """`count` random 64-bit integers, from a stream of their own for each `purpose`."""
        # NumPy promises a stable stream only for raw bits, and a study must resume under any version.
        return np.random.PCG64(np.random.SeedSequence(self.seed, spawn_key=purpose)).random_raw(count)
