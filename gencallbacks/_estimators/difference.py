"""The difference between two learners' mean losses, with all the chance that is in it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from gencallbacks._estimators.intervals import LEVEL, Estimate, around, grid_variances

# All runs of a study start from the same weights, so it cannot measure what other ones would change. Where two studies
# start differently, so many times each of two variances is added for that. docs/choosing.md explains them.
_START_VARIANCE = 2.0
# Runs differ as a whole only if their means vary over so many times as much as their single losses would make them.
_BEYOND_CHANCE = 2.0
# Errors on which two classifiers differ are added to those that were seen, or a handful would seem to be decisive.
_UNSEEN_ERRORS = 2


@dataclass(frozen=True, kw_only=True)
class Losses:
    """One learner's losses on examples that it has not trained on.

    Attributes:
        by_example: [examples]. Each one's mean loss over the runs.
        ids: [examples]. Examples of two learners are paired if they have the same number here. A false match costs
            precision and not validity, since the losses of unrelated examples do not vary together.
        grid: [runs, columns], with the mean of `by_example`. A column is an example, or a pair of them.
        layout: Equal for two learners whose grids are about the same training sets and columns.
        start: Equal for two learners whose runs begin with the same weights.
        are_errors: Whether the losses are a classifier's 0 or 1.
        step: For a metric's pseudo-values, the most that one more example could change their mean.
        design_effect: The factor by which groups of examples widen the variance of their mean.
    """

    by_example: np.ndarray
    ids: np.ndarray
    grid: np.ndarray
    layout: Hashable = None
    start: Hashable = None
    are_errors: bool = False
    step: float = 0.0
    design_effect: float = 1.0

    @property
    def mean(self) -> float:
        return float(self.by_example.mean())


def difference(first: Sequence[Losses], second: Sequence[Losses], comparisons: int = 1) -> Estimate:
    """The first learner's mean loss minus the second's. Each has one `Losses` per pool, in the same order.

    The interval counts the examples, the runs and, where they differ, the initial weights. Only the runs' part shrinks
    with more pools, since those may have the same examples and initial weights. By Bonferroni's inequality, that many
    `comparisons` hold together with probability 95%.

    >>> hard = np.random.default_rng(0).normal(size=100)
    >>> a, b = (Losses(by_example=x, ids=np.arange(100), grid=x[None]) for x in (hard + 0.01, hard))
    >>> [round(end, 6) for end in difference([a], [b])]
    [0.01, 0.01, 0.01]
    """
    pools = list(zip(first, second, strict=True))
    values = np.array([a.mean - b.mean for a, b in pools])
    examples, runs, luck = np.mean([_variances(a, b) for a, b in pools], axis=0)
    variance = examples + runs / len(pools) + luck
    fewest_runs = min(len(each.grid) for each in (*first, *second))
    fewest_examples = min(len(each.ids) for each in (*first, *second))
    # Satterthwaite's degrees of freedom. The last two parts are estimated from the same runs.
    doubt = examples**2 / max(fewest_examples - 1, 1)
    doubt += (runs / len(pools) + luck) ** 2 / max((fewest_runs - 1) * len(pools), 1)
    freedom = variance**2 / doubt if doubt else np.inf
    between_pools = values.var(ddof=1) / len(pools) if len(pools) > 1 else 0.0
    return around(float(values.mean()), max(variance, between_pools), freedom, LEVEL / comparisons)


def _variances(a: Losses, b: Losses) -> tuple[float, float, float]:
    """The variance of the difference as the examples show it, that of the runs, and that of a lucky start."""
    if a.layout is not None and a.layout == b.layout:
        parts = [(len(a.grid), *grid_variances(a.grid - b.grid))]
    else:
        parts = [(len(each.grid), *grid_variances(each.grid)) for each in (a, b)]
    _, runs, _, in_both = np.sum(parts, axis=0)
    examples, luck = max(_variance_over_examples(a, b) - in_both, 0.0) * max(a.design_effect, b.design_effect), 0.0
    if a.start != b.start:
        # Initial weights decide some examples in every run, and may make a whole training go better or worse.
        examples *= 1 + _START_VARIANCE
        luck = _START_VARIANCE * sum(count * max(own - _BEYOND_CHANCE * both, 0.0) for count, own, _, both in parts)
    examples = max(examples, a.step**2, b.step**2)
    if a.are_errors:
        examples += _UNSEEN_ERRORS / min(len(a.ids), len(b.ids)) ** 2
    return examples, max(runs, in_both), luck


def _variance_over_examples(a: Losses, b: Losses) -> float:
    """The sum of the squares of what each example adds to the difference. A shared one adds its own difference."""
    places = np.unique(np.concatenate([a.ids, b.ids]), return_inverse=True)[1]
    first, second = ((x.by_example - x.mean) / np.sqrt(len(x.ids) * (len(x.ids) - 1)) for x in (a, b))
    return float((np.bincount(places, np.concatenate([first, -second])) ** 2).sum())
