"""Mutual information between two discrete variables, by counting."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_matrix
from scipy.special import xlogy

from gencallbacks._estimators.redraws import Redraws, unpacked

_BITS = unpacked(np.arange(256, dtype=np.uint8)).astype(np.float64)
# The samples that are counted at once, which keeps the work in the processor's cache.
_BATCH = 2**16


def bins_of(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """The number of edges below each value, in bytes. For a few dozen edges this is faster than `searchsorted`.

    >>> bins_of(np.array([0.0, 1.0, 2.5]), np.array([0.0, 2.0])).tolist()
    [0, 1, 2]
    """
    bins = np.zeros(values.shape, dtype=np.int8)
    for edge in edges:
        bins += (values > edge).view(np.int8)
    return bins


def counting_terms(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """One term per sample, whose mean is the plug-in estimate of the mutual information I(X;Y).

    `x` and `y` are [N] small, non-negative whole numbers. A term is log p(x, y) / (p(x) p(y)).

    >>> round(float(counting_terms(np.array([0, 0, 1, 1]), np.array([2, 2, 0, 0])).mean()), 4)
    0.6931
    """
    rows, columns, cell = int(x.max()) + 1, int(y.max()) + 1, x.astype(np.int64)
    cell *= columns
    np.add(cell, y, out=cell, casting="unsafe")
    table = np.bincount(cell, minlength=rows * columns).reshape(rows, columns)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log(table * len(x) / np.outer(table.sum(axis=1), table.sum(axis=0))).ravel()[cell]


def ones_by_value(values: np.ndarray, redraws: Redraws, size: int) -> np.ndarray:
    """[draws, size]: how many coins are 1 where `values`, whole numbers below `size` in the coins' shape, have each."""
    cells = values.astype(np.int64) * 256
    tables = [np.bincount((cells + pack).ravel(), minlength=256 * size).reshape(size, 256) for pack in redraws.packs]
    return np.concatenate([(table @ _BITS).T for table in tables])[: redraws.count]


def counting_means(ones: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """The plug-in information between a bit and a value, from how often the bit is 1 among each value's `totals`.

    >>> counting_means(np.array([[2, 0], [1, 1]]), np.array([2, 2])).round(4)
    array([0.6931, 0.    ])
    """
    table = np.stack([totals - ones, ones], axis=-2).astype(np.float64)
    expected = np.maximum(table.sum(axis=-1, keepdims=True) * totals, 1)
    return xlogy(table, table * totals.sum() / expected).sum(axis=(-2, -1)) / totals.sum()


def counting_by_column(values: np.ndarray, draws: Redraws) -> Iterator[np.ndarray]:
    """The plug-in information between each column of whole numbers [N, columns] and that column of each draw.

    It comes in blocks of columns, each [draws, columns of the block].

    >>> bits = Redraws.of(np.array([[0, 0], [1, 1]]))
    >>> next(counting_by_column(np.array([[4, 4], [7, 4]]), bits)).round(4)
    array([[0.6931, 0.    ]])
    """
    size, step = len(values), max(_BATCH // len(values), 1)
    x_log_x = xlogy(np.arange(size + 1), np.arange(size + 1))

    def entropy(ones: np.ndarray, total: np.ndarray | int) -> np.ndarray:
        """`total` times the entropy of a bit that is 1 in `ones` of `total` samples."""
        return x_log_x[total] - x_log_x.take(ones) - x_log_x.take(total - ones)

    for start in range(0, values.shape[1], step):
        block = values[:, start : start + step]
        samples_of_cell, cells_of_column = _cells(block)
        totals, found = np.diff(samples_of_cell.indptr)[:, None], np.empty((draws.count, block.shape[1]))
        for first, pack in zip(range(0, draws.count, 8), draws.packs[:, :, start : start + step], strict=True):
            ones = samples_of_cell @ unpacked(pack.ravel())[:, : draws.count - first]
            left = cells_of_column @ entropy(ones, totals)
            found[first : first + 8] = (entropy(cells_of_column @ ones, size) - left).T
        yield np.maximum(found, 0) / size


def _cells(values: np.ndarray) -> tuple[csr_matrix, csr_matrix]:
    """The matrices that sum over the flat samples of each cell, a value within a column, and over a column's cells."""
    size, columns = values.shape
    order = np.argsort(values.T, axis=1)
    is_first = np.ones((columns, size), dtype=bool)
    is_first[:, 1:] = np.diff(np.take_along_axis(values.T, order, axis=1)) != 0
    starts = np.append(np.flatnonzero(is_first), values.size)
    samples, cells = (order * columns + np.arange(columns)[:, None]).ravel(), np.arange(len(starts) - 1)
    return (
        csr_matrix((np.ones(len(samples), np.int32), samples, starts), (len(cells), len(samples))),
        csr_matrix((np.ones(len(cells), np.int32), cells, np.append(0, is_first.sum(axis=1).cumsum()))),
    )
