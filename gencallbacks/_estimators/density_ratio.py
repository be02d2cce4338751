"""A lower estimate of the KL divergence between two samples on a line, by Nguyen, Wainwright and Jordan (2010).

For any function f, KL(P, Q) >= E_P[f] - E_Q[exp f] + 1, with equality at the log ratio of the two densities. Here f is
fitted on some of the samples and used on the others, so a poor fit lowers the estimate and cannot raise it.
"""

import numpy as np

from gencallbacks._estimators.intervals import Estimate, difference_of_means

# Finer at the low end: that is where scores of unseen examples lie and those of trained ones do not.
_QUANTILES = (0.01, 0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75)
_FOLDS = 5
# Each bin is filled up with this many samples that favour neither side.
_SMOOTHING = 4.0


class Divergence:
    """Estimates KL(P, Q) from a mask over the values [N], which is True for those drawn from P.

    The bins and folds do not depend on the mask, so it can be given shuffled ones for a null.

    >>> divergence = Divergence(np.repeat([0.0, 1.0, 1.0, 1.0], 500), np.random.default_rng(0))
    >>> round(divergence.estimate(np.arange(2000) >= 1000).value, 2)  # log 2
    0.69
    """

    def __init__(self, values: np.ndarray, rng: np.random.Generator) -> None:
        edges = np.unique(np.quantile(values, _QUANTILES, method="lower"))
        # A value that many samples share gets a bin of its own, and a value that is an edge by chance does not.
        atoms = np.array([edge for edge in edges if np.sum(values == edge) > 1])
        bins = np.searchsorted(edges, values, side="right") + np.searchsorted(atoms, values, side="left")
        count = bins.max() + 1
        self._cell = rng.permutation(len(values)) % _FOLDS * count + bins
        self._totals = np.bincount(self._cell, minlength=_FOLDS * count).reshape(_FOLDS, count)

    def estimate(self, first: np.ndarray) -> Estimate:
        ratio = self._counts_and_ratios(first)[1].take(self._cell)
        return difference_of_means(np.log(ratio[first]), ratio[~first] - 1)

    def value(self, first: np.ndarray) -> float:
        """The estimate without its interval, which is faster."""
        (of_second, of_first), ratio = self._counts_and_ratios(first)
        return float(np.average(np.log(ratio), weights=of_first) - np.average(ratio - 1, weights=of_second))

    def _counts_and_ratios(self, first: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The samples [2, folds, bins] of Q and of P, and the ratio of the densities as the other folds show it."""
        of_first = np.bincount(self._cell, first, self._totals.size).reshape(self._totals.shape)
        by_fold = np.stack([self._totals - of_first, of_first])
        others = by_fold.sum(axis=1, keepdims=True) - by_fold
        sizes = np.maximum(others.sum(axis=2, keepdims=True), 1)
        second_density, first_density = others / sizes + _SMOOTHING / sizes.sum(axis=0)
        return by_fold, first_density / second_density
