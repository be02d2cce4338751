"""The linear map that carries one model's activations into another's."""

import numpy as np

_RIDGE = 1e-5
_ROWS_PER_DIRECTION = 4


def ridge_map(source: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The matrix and offset with which `source @ matrix + offset` is closest to `target`. Both are [rows, channels].

    The matrix is drawn towards the identity, by 1e-5 of the mean variance. With few rows per channel it is drawn
    harder: a map that could reproduce any target would leave no trace of the source. Rows with NaN or infinity are
    left out.

    >>> source = np.random.default_rng(0).normal(size=(100, 2))
    >>> matrix, offset = ridge_map(source, 3 * source[:, ::-1] + 1)
    >>> np.allclose(matrix, [[0, 3], [3, 0]], atol=1e-3), np.allclose(offset, 1, atol=1e-3)
    (True, True)
    """
    finite = np.isfinite(source).all(axis=1) & np.isfinite(target).all(axis=1)
    x, matrix = source[finite].astype(np.float64), np.eye(source.shape[1])
    if not len(x):
        return matrix, np.zeros(len(matrix))
    change, mean = target[finite] - x, x.mean(axis=0)
    x -= mean
    # Both products have the same eigenvalues, but for zeros, and the smaller is faster.
    wide = len(x) < len(matrix)
    variances, directions = np.linalg.eigh(x @ x.T if wide else x.T @ x)
    if (ridge := _RIDGE * variances.sum() / len(matrix)) <= 0:
        return matrix, change.mean(axis=0)
    variances = variances.clip(min=0)
    while (variances / (variances + ridge)).sum() > len(x) / _ROWS_PER_DIRECTION:
        ridge *= 2
    inverse = (directions / (variances + ridge)) @ directions.T
    slopes = x.T @ (inverse @ (change - change.mean(axis=0))) if wide else inverse @ (x.T @ change)
    return matrix + slopes, change.mean(axis=0) - mean @ slopes
