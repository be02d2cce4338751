"""Reads the data of a plain learner, which may be arrays, tensors, sparse matrices, DataFrames or lists."""

from typing import Any, TypeVar

import numpy as np
import torch
from scipy import sparse

from gencallbacks._errors import SetupError
from gencallbacks._state.values import digest as digest_of_values
from gencallbacks._state.weights import as_array

T = TypeVar("T")
# The examples and any targets. Each part is an array, a tensor, a sparse matrix, a DataFrame or a list.
Parts = list[Any]


def digest_of_data(data: Parts) -> str:
    """Of the values alone, by which `compare` knows two studies' data to be the same."""
    return digest_of_values(_values(p) if not sparse.issparse(p) else (p.data, p.indices, p.indptr) for p in data)


def has_only_values(data: object) -> bool:
    """Whether data has nothing like a table's column names, a dict's keys or an object's attributes."""
    if isinstance(data, list | tuple):
        return all(map(has_only_values, data))
    if isinstance(data, np.ndarray):
        return data.dtype.names is None
    return np.isscalar(data) or isinstance(data, torch.Tensor) or sparse.issparse(data)


def row_digests(data: Parts) -> list[str]:
    parts = [[(r.data, r.indices) for r in p] if sparse.issparse(p) else _values(p) for p in data]
    return [digest_of_values(row) for row in zip(*parts, strict=True)]


def _values(part: object) -> Any:
    return part.to_numpy() if hasattr(part, "to_numpy") else part


def without_tensor(values: T) -> T | np.ndarray:
    """A tensor of any device and precision as an array, and anything else as it is."""
    return as_array(values) if isinstance(values, torch.Tensor) else values


def count_examples(data: Any) -> int:
    if not hasattr(data, "shape") and not hasattr(data, "__len__"):
        raise SetupError(f"The data must be an array, a DataFrame or a list, not a {type(data).__name__}.")
    return int(data.shape[0]) if hasattr(data, "shape") else len(data)
