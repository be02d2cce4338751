"""Intervals for a metric that is no mean over examples, such as AUROC.

The examples are dealt into blocks, and the metric is computed again without each. That gives every block a
*pseudo-value*. Their mean is the metric, and they vary as a mean's terms do, so every interval for means applies.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import stdtrit

from gencallbacks._estimators.intervals import LEVEL, Estimate, grid_variances, mean_of_grid
from gencallbacks._estimators.performance import MetricFunction, Predictions

BLOCKS = 32
# The parts of what `evaluations` gives.
_CONSTANTS, _WITH_ONE_MORE, _WITHOUT_A_BLOCK = slice(1, 3), slice(3, 6), slice(6, None)
EVALUATIONS = 6 + BLOCKS


def blocks_of(ids: np.ndarray) -> np.ndarray:
    """The block of each example, as a hash of its number. Two studies with the same examples get the same blocks."""
    mixed = ids.astype(np.uint64) + np.uint64(1)
    for _ in range(3):
        mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed >> np.uint64(32)).astype(np.int64) % BLOCKS


def evaluations(compute: Callable[[Predictions], float], sample: Predictions, blocks: np.ndarray | None) -> np.ndarray:
    """A metric on a sample, for two constant guesses, with each of three more examples, and without each block.

    Without `blocks` only the first is computed. What is not computed is NaN.
    """
    found = np.full(EVALUATIONS, np.nan)
    if len(sample) < 2:
        return found
    found[0] = compute(sample)
    if blocks is not None and np.isfinite(found[0]):
        found[_CONSTANTS] = list(map(compute, _constant_guesses(sample)))
        if sample.has_labels:
            found[_WITH_ONE_MORE] = list(map(compute, _with_one_more(sample)))
        elif sample.values is not None:
            found[_WITH_ONE_MORE.start] = compute(_with_the_worst_twice(sample, sample.values))
        rests = (sample.take(np.flatnonzero(blocks != block)) for block in range(BLOCKS))
        found[_WITHOUT_A_BLOCK] = [compute(rest) if len(rest) else np.nan for rest in rests]
    return found


@dataclass(frozen=True)
class Grid:
    """A metric of some trainings as pseudo-values, turned into a loss: lower is better, and perfect is 0 if known.

    Attributes:
        losses: [trainings, blocks].
        numbers: The number of each training.
        constant: The loss of the best constant guess. NaN if the metric is not defined for one.
        worse: The most by which one more example could raise the mean. With few examples of a class, the blocks need
            not show that at all.
        better: The most by which one could lower it.
        widening: The factor on the variance between blocks, if they hold few examples or those are not independent.
        limits: The range of the loss.
    """

    losses: np.ndarray
    numbers: tuple[int, ...]
    constant: float
    worse: float
    better: float
    widening: float
    limits: tuple[float, float]

    @classmethod
    def of(
        cls, metric: MetricFunction, found: dict[int, np.ndarray], blocks: np.ndarray, share: float = 1
    ) -> "Grid | None":
        """From each training's `evaluations`, on this `share` of the examples. None if the metric is never defined."""
        found = {number: each for number, each in found.items() if np.isfinite(each[0])}
        filled = len(np.unique(blocks))
        if not found or filled < 2:
            return None
        table = metric.as_loss(np.array(list(found.values())))
        value = table[:, :1]
        changes = np.where(np.isfinite(table), table - value, 0)
        left_out, one_more = changes[:, _WITHOUT_A_BLOCK], changes[:, _WITH_ONE_MORE]
        wider = stdtrit(filled - 1, 1 - LEVEL / 2) / stdtrit(BLOCKS - 1, 1 - LEVEL / 2)
        return cls(
            losses=value + (BLOCKS - 1) * (left_out.mean(axis=1, keepdims=True) - left_out),
            numbers=tuple(found),
            constant=float(np.fmin.reduce(table[:, _CONSTANTS], axis=1).mean()),
            worse=share * float(one_more.max(axis=1, initial=0).mean()),
            better=share * float(-one_more.min(axis=1, initial=0).mean()),
            widening=float(wider**2 * filled / (filled - 1) * (BLOCKS - 1) / BLOCKS),
            limits=metric.loss_limits,
        )

    @property
    def mean(self) -> float:
        return float(self.losses.mean())

    @property
    def step(self) -> float:
        """The most that one more example could change."""
        return max(self.worse, self.better)

    def estimate(self) -> Estimate:
        """The mean loss. Each end allows for one example of the kind that would move the mean that way most."""
        widened = (self.widening - 1) * grid_variances(self.losses)[1]
        low = mean_of_grid(self.losses, widened + self.better**2).low
        high = mean_of_grid(self.losses, widened + self.worse**2).high
        return Estimate(self.mean, min(max(low, self.limits[0]), self.mean), max(min(high, self.limits[1]), self.mean))

    def minus(self, other: "Grid", level: float = LEVEL) -> Estimate | None:
        """Its mean loss less another's, over the trainings that both have. None if there is none."""
        _, ours, theirs = np.intersect1d(self.numbers, other.numbers, return_indices=True)
        if not len(ours):
            return None
        terms = self.losses[ours] - other.losses[theirs]
        between_blocks = grid_variances(terms)[1]
        variance = max(between_blocks * max(self.widening, other.widening), self.step**2, other.step**2)
        return mean_of_grid(terms, variance - between_blocks, level)


def _constant_guesses(sample: Predictions) -> Iterator[Predictions]:
    """Always the commonest class, or the rarest. For other targets their mean, and their median or every label."""
    if not sample.classes:
        mean = sample.targets.mean(axis=0)
        for guess in (mean, (2 + mean) / 3 if sample.has_labels else np.median(sample.targets, axis=0)):
            yield replace(sample, values=np.tile(guess, (len(sample), 1)))
        return
    shares = np.bincount(sample.targets, minlength=sample.classes) / len(sample)
    commonest, rarest = _commonest_and_rarest(sample)
    for label, chances in ((commonest, shares), (rarest, (2 * np.eye(1, sample.classes, rarest)[0] + shares) / 3)):
        values = None if sample.values is None else np.tile(chances, (len(sample), 1))
        yield replace(sample, values=values, predicted=np.full(len(sample), label))


def _with_one_more(sample: Predictions) -> Iterator[Predictions]:
    """The sample with a missed example of the rarest class, with a false alarm, and with one that is found."""
    common, rare = _commonest_and_rarest(sample) if sample.classes else (0, 1)
    for truth, guess in ((rare, common), (common, rare), (rare, rare)):
        longer = sample.take(np.append(np.arange(len(sample)), 0))
        longer.targets[-1] = truth
        if longer.predicted is not None:
            longer.predicted[-1] = guess
        if longer.values is not None:
            longer.values[-1] = _surest_guess(longer.values, guess, bool(sample.classes))
        yield longer


def _with_the_worst_twice(sample: Predictions, values: np.ndarray) -> Predictions:
    """A regression's sample with its worst example once more. One that lacks the rare large errors looks too sure."""
    worst = np.square(values - sample.targets).sum(axis=1).argmax()
    return sample.take(np.append(np.arange(len(sample)), worst))


def _surest_guess(values: np.ndarray, guess: int, are_classes: bool) -> np.ndarray:
    """Probabilities that are surer of a guess than any of the `values`."""
    if are_classes:
        return 0.99 * np.eye(1, values.shape[1], guess)[0] + 0.01 * values[values[:, guess].argmax()]
    return 0.99 * guess + 0.01 * (values.max(axis=0) if guess else values.min(axis=0))


def _commonest_and_rarest(sample: Predictions) -> tuple[int, int]:
    classes, counts = np.unique(sample.targets, return_counts=True)
    order = classes[np.argsort(counts, kind="stable")]
    return int(order[-1]), int(order[0])
