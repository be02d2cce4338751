"""Norms of weights that are used as cheap predictors of the gap."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse.linalg import svds

_EXACT_SIDE = 256


def log_spectral_product(weights: Sequence[np.ndarray]) -> np.ndarray:
    """The sum of log10 of each matrix's largest singular value, [1]. A kernel counts as the matrix [out, rest].

    >>> log_spectral_product([np.diag([10.0, 2.0]), np.ones(5), 100 * np.eye(3)])
    array([3.])
    """
    matrices = [weight.reshape(len(weight), -1) for weight in weights if weight.ndim > 1]
    with np.errstate(divide="ignore"):
        return np.array([np.log10(list(map(_largest_singular_value, matrices))).sum() if matrices else np.nan])


def _largest_singular_value(matrix: np.ndarray) -> float:
    wide = (matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T).astype(np.float64)
    if len(wide) > _EXACT_SIDE and wide.any():
        start = np.random.default_rng(0).normal(size=len(wide))
        return float(svds(wide, k=1, tol=1e-3, v0=start, return_singular_vectors=False)[0])
    return float(np.sqrt(np.linalg.eigvalsh(wide @ wide.T)[-1]))
