"""Two published membership attacks on a classifier's outputs, as baselines for the audit.

LiRA: Carlini et al., "Membership Inference Attacks From First Principles" (2022). RMIA: Zarifzadeh, Liu and Shokri,
"Low-Cost High-Power Membership Inference Attacks" (2024). Both read log(p / (1 - p)) for the probability p of the true
class: the `target` model's [examples], and the reference `copies`' [copies, examples]. A higher result means "member".
"""

import numpy as np
from scipy.special import expit
from scipy.stats import norm


def lira_offline(target: np.ndarray, copies: np.ndarray, unseen: np.ndarray, *, pooled: bool) -> np.ndarray:
    """The one-sided test: by how many standard deviations the target is above the copies without the example."""
    mean, deviation = _gaussian(copies, unseen, pooled)
    return (target - mean) / deviation


def lira_online(target: np.ndarray, copies: np.ndarray, unseen: np.ndarray, *, pooled: bool) -> np.ndarray:
    """The log likelihood ratio between a Gaussian for the copies with the example and one for those without it."""
    with_it, without_it = (norm.logpdf(target, *_gaussian(copies, side, pooled)) for side in (~unseen, unseen))
    return with_it - without_it


def ratio_offline(target: np.ndarray, copies: np.ndarray, unseen: np.ndarray, a: float) -> np.ndarray:
    """RMIA's Pr(x | target) / Pr(x), where a copy with the example is taken to give `a` Pr_out + 1 - `a`."""
    return expit(target) / ((1 + a) / 2 * _mean(expit(copies), unseen) + (1 - a) / 2)


def ratio_online(target: np.ndarray, copies: np.ndarray, unseen: np.ndarray) -> np.ndarray:
    """The same ratio, with Pr(x) halfway between the copies with the example and those without it."""
    return 2 * expit(target) / (_mean(expit(copies), unseen) + _mean(expit(copies), ~unseen))


def rmia(ratios: np.ndarray, population: np.ndarray) -> np.ndarray:
    """The share of the population's ratios that each ratio exceeds, which is the test with gamma = 1."""
    return np.searchsorted(np.sort(population), ratios) / len(population)


def _mean(values: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """Each example's mean over the counted copies, or over all copies if none counts."""
    counted = counted | ~counted.any(axis=0)
    return (values * counted).sum(axis=0) / counted.sum(axis=0)


def _gaussian(values: np.ndarray, counted: np.ndarray, pooled: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each example's mean and standard deviation. One with fewer than two copies gets the pooled deviation."""
    mean = _mean(values, counted)
    squares, freedom = ((values - mean) ** 2 * counted).sum(axis=0), np.maximum(counted.sum(axis=0) - 1, 0)
    shared = np.full_like(mean, squares.sum() / freedom.sum())
    return mean, np.sqrt(shared if pooled else np.divide(squares, freedom, out=shared, where=freedom > 0))
