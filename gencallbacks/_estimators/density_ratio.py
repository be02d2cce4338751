"""A lower estimate of the KL divergence between two samples on a line, by Nguyen, Wainwright and Jordan (2010).

For any function f, KL(P, Q) >= E_P[f] - E_Q[exp f] + 1, with equality at the log ratio of the two densities. Here f is
fitted on some of the samples and used on the others, so a poor fit lowers the estimate and cannot raise it.
"""

from collections.abc import Callable

import numpy as np

from gencallbacks._estimators.intervals import Estimate, difference_of_means

# Finer at the low end: that is where scores of unseen examples lie and those of trained ones do not.
_QUANTILES = (0.01, 0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75)
_FOLDS = 5
# Each bin is filled up with this many samples that favour neither side.
_SMOOTHING = 4.0


def divergence_estimator(values: np.ndarray, rng: np.random.Generator) -> Callable[[np.ndarray], Estimate]:
    """A function that estimates KL(P, Q) from a mask over the values [N], which is True for those drawn from P.

    The bins and folds do not depend on the mask, so it can be called with shuffled ones for a null.

    >>> estimate = divergence_estimator(np.repeat([0.0, 1.0, 1.0, 1.0], 500), np.random.default_rng(0))
    >>> round(estimate(np.arange(2000) >= 1000).value, 2)  # log 2
    0.69
    """
    edges = np.unique(np.quantile(values, _QUANTILES, method="lower"))
    # A value that many samples share gets a bin of its own, and a value that is an edge by chance does not.
    atoms = np.array([edge for edge in edges if np.sum(values == edge) > 1])
    bins = np.searchsorted(edges, values, side="right") + np.searchsorted(atoms, values, side="left")
    count, fold = bins.max() + 1, rng.permutation(len(values)) % _FOLDS

    def estimate(first: np.ndarray) -> Estimate:
        cells = np.bincount((first * _FOLDS + fold) * count + bins, minlength=2 * _FOLDS * count)
        by_fold = cells.reshape(2, _FOLDS, count)
        others = by_fold.sum(axis=1, keepdims=True) - by_fold
        sizes = np.maximum(others.sum(axis=2, keepdims=True), 1)
        second_density, first_density = others / sizes + _SMOOTHING / sizes.sum(axis=0)
        ratio = (first_density / second_density)[fold, bins]
        return difference_of_means(np.log(ratio[first]), ratio[~first] - 1)

    return estimate
