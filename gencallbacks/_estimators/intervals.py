"""95% intervals and tests against a null."""

from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, stdtrit

LEVEL = 0.05
NULLS = 99
# The fewest that can give p = 0.05.
FEW_NULLS = 19
_RUN_BLOCKS = 8
_DRAWS = 2000


class Estimate(NamedTuple):
    """A value and the two ends of its 95% interval."""

    value: float
    low: float
    high: float


def mean_of_samples(samples: np.ndarray) -> Estimate:
    """Student's interval for the mean of at least two independent samples."""
    return around(float(samples.mean()), float(samples.var(ddof=1)) / len(samples), len(samples) - 1)


def mean_of_skewed(samples: np.ndarray, most: float) -> Estimate:
    """The mean of samples between 0 and `most`, whose rare large values make Student's interval too low.

    The interval is that of Learned-Miller and Thomas (2019). The samples get random weights, and so does one more that
    was not drawn: for the lower end it is 0, and for the upper end `most`.
    """
    weights = np.random.default_rng(0).dirichlet(np.ones(len(samples) + 1), _DRAWS)
    drawn, value = weights[:, 1:] @ samples, float(samples.mean())
    high = np.quantile(drawn + weights[:, 0] * max(most, samples.max()), 1 - LEVEL / 2)
    return Estimate(value, float(np.quantile(drawn, LEVEL / 2)), max(float(high), value))


def share_of_draws(share: float, draws: float) -> Estimate:
    """Clopper and Pearson's interval for a share, of a number of draws that need not be whole.

    >>> [round(end, 4) for end in share_of_draws(0.0, 100)]
    [0.0, 0.0, 0.0362]
    """
    hits, misses = share * draws, (1 - share) * draws
    low = float(betaincinv(hits, misses + 1, LEVEL / 2)) if hits else 0.0
    return Estimate(share, low, float(betaincinv(hits + 1, misses, 1 - LEVEL / 2)) if misses else 1.0)


def mean_of_grid(terms: np.ndarray, extra_variance: float = 0.0, level: float = LEVEL) -> Estimate:
    """The mean of terms [runs, pairs], where both the runs and the pairs are random draws.

    The variance is that of the run means plus that of the pair means, less the interaction that both contain, and
    never below either. Degrees of freedom are Satterthwaite's. Nothing is resampled: under a nearest-neighbour
    estimator, duplicates would be each other's neighbours.
    """
    runs, pairs = terms.shape
    run_part, pair_part, shared = grid_variances(terms)
    variance = max(run_part + pair_part - shared, run_part, pair_part) + extra_variance
    doubt = run_part**2 / max(runs - 1, 1) + pair_part**2 / max(pairs - 1, 1)
    return around(float(terms.mean()), variance, variance**2 / doubt if doubt else np.inf, level)


def grid_variances(terms: np.ndarray) -> tuple[float, float, float]:
    """The variance of the mean of terms [runs, pairs] as the runs show it, as the pairs do, and the part in both."""
    runs, pairs = terms.shape
    by_run, by_pair = terms.mean(axis=1), terms.mean(axis=0)
    run_part = float(by_run.var(ddof=1)) / runs if runs > 1 else 0.0
    pair_part = float(by_pair.var(ddof=1)) / pairs if pairs > 1 else 0.0
    residual = terms - by_run[:, None] - by_pair + terms.mean()
    return run_part, pair_part, float((residual**2).sum()) / max((runs - 1) * (pairs - 1), 1) / terms.size


def jackknife_masks(runs: int) -> list[np.ndarray]:
    """Masks over the runs that each leave one block out. How an estimate varies among them gives its variance."""
    blocks = min(runs, _RUN_BLOCKS)
    return [np.arange(runs) % blocks != block for block in range(blocks)]


def over_pairs(by_pair: np.ndarray, jackknife: np.ndarray) -> Estimate:
    """The mean of the pairs' values that are not NaN. `jackknife` is that mean without each block of runs."""
    return mean_of_grid(by_pair[None, ~np.isnan(by_pair)], (len(jackknife) - 1) * float(jackknife.var()))


def rule_of_three(draws: int) -> float:
    """The largest probability, at 95% confidence, of something that this many draws did not show once."""
    return min(3 / draws, 1)


def p_value(observed: float, nulls: np.ndarray) -> float:
    """The one-sided Monte Carlo p-value. A null that equals the observation up to rounding counts against it."""
    return (1 + int(np.sum(nulls >= observed - 1e-9 * abs(observed)))) / (1 + len(nulls))


def around(value: float, variance: float, freedom: float, level: float = LEVEL) -> Estimate:
    """Student's interval around a value, for its variance and degrees of freedom."""
    margin = float(stdtrit(min(max(freedom, 1), 1e6), 1 - level / 2) * np.sqrt(variance))
    return Estimate(value, value - margin, value + margin)
