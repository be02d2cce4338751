"""95% intervals and tests against a null."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

LEVEL = 0.05


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


def mean_of_samples(samples: np.ndarray) -> Estimate:
    """Student's interval for the mean of at least two independent samples."""
    return _around(float(samples.mean()), float(samples.var(ddof=1)) / len(samples), len(samples) - 1)


def mean_of_grid(terms: np.ndarray, extra_variance: float = 0.0) -> Estimate:
    """The mean of terms [runs, pairs], where both the runs and the pairs are random draws.

    The variance is that of the run means plus that of the pair means, less the interaction that both contain, and
    never below either. Degrees of freedom are Satterthwaite's. Nothing is resampled: under a nearest-neighbour
    estimator, duplicates would be each other's neighbours.
    """
    runs, pairs = terms.shape
    value = float(terms.mean())
    by_run, by_pair = terms.mean(axis=1), terms.mean(axis=0)
    run_part = float(by_run.var(ddof=1)) / runs if runs > 1 else 0.0
    pair_part = float(by_pair.var(ddof=1)) / pairs if pairs > 1 else 0.0
    residual = terms - by_run[:, None] - by_pair + value
    shared = float((residual**2).sum()) / max((runs - 1) * (pairs - 1), 1) / terms.size
    variance = max(run_part + pair_part - shared, run_part, pair_part) + extra_variance
    doubt = run_part**2 / max(runs - 1, 1) + pair_part**2 / max(pairs - 1, 1)
    return _around(value, variance, variance**2 / doubt if doubt else np.inf)


def p_value(observed: float, nulls: np.ndarray) -> float:
    """The one-sided Monte Carlo p-value. A null that equals the observation up to rounding counts against it."""
    return (1 + int(np.sum(nulls >= observed - 1e-9 * abs(observed)))) / (1 + len(nulls))


def _around(value: float, variance: float, freedom: float) -> Estimate:
    margin = float(stdtrit(min(max(freedom, 1), 1e6), 1 - LEVEL / 2) * np.sqrt(variance))
    return Estimate(value, value - margin, value + margin)
