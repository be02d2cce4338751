"""A long list of small dataclasses that is kept as columns, so that a pool of millions costs no object per example."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any, TypeVar, overload

import numpy as np

T = TypeVar("T")
_AT_ONCE = 10_000
_DTYPES: dict[object, type] = {int: np.int64, float: np.float64, float | None: np.float64}


class Rows(Sequence[T]):
    """Behaves as a list of instances of `kind` that cannot be changed. Each is built when it is read.

    Attributes:
        columns: An array for each field. None is NaN among numbers, and texts are Python objects.
    """

    def __init__(self, kind: type[T], columns: Mapping[str, np.ndarray | Sequence[object]]) -> None:
        self.kind = kind
        types = {each.name: _DTYPES.get(each.type, object) for each in fields(kind)}  # type: ignore[arg-type]
        size = max(map(len, columns.values()), default=0)
        self.columns: dict[str, np.ndarray] = {
            name: np.asarray(columns.get(name, [None] * size), dtype=dtype) for name, dtype in types.items()
        }

    @classmethod
    def of(cls, kind: type[T], rows: Iterable[T]) -> "Rows[T]":
        if isinstance(rows, Rows):
            return rows
        listed = list(rows)
        return cls(kind, {each.name: [getattr(row, each.name) for row in listed] for each in fields(kind)})  # type: ignore[arg-type]

    def take(self, rows: np.ndarray | slice) -> "Rows[T]":
        """Those at these places."""
        return Rows(self.kind, {name: column[rows].copy() for name, column in self.columns.items()})

    def tuples(self, names: Sequence[str]) -> Iterator[tuple[Any, ...]]:
        """Each row's values of these fields."""
        for start in range(0, len(self), _AT_ONCE):
            yield from zip(*(_values(self.columns[name][start : start + _AT_ONCE]) for name in names), strict=True)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __iter__(self) -> Iterator[T]:
        names = list(self.columns)
        return (self.kind(**dict(zip(names, values, strict=True))) for values in self.tuples(names))

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> "Rows[T]": ...

    def __getitem__(self, index: int | slice) -> "T | Rows[T]":
        return self.take(index) if isinstance(index, slice) else next(iter(self.take(np.array([index]))))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Rows | list):
            return NotImplemented
        return len(self) == len(other) and all(ours == theirs for ours, theirs in zip(self, other, strict=True))

    def __repr__(self) -> str:
        return repr(list(self)) if len(self) <= 10 else f"[{self[0]!r}, and {len(self) - 1:,} more]"


def _values(column: np.ndarray) -> list[Any]:
    values = column.tolist()
    return [None if math.isnan(value) else value for value in values] if column.dtype.kind == "f" else values
