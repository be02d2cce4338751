"""How records are laid out in a file of format 1: arrays by flat names, and all other fields in a header."""

from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any, TypeVar

import numpy as np

from gencallbacks._plan import Job
from gencallbacks._store.arrays import Arrays, LazyArrays, under
from gencallbacks._store.records import END, Record

T = TypeVar("T")


def encode(record: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and the arrays of a dataclass from `records.py`."""
    values = {each.name: getattr(record, each.name) for each in fields(record)}
    if isinstance(record, Record):
        values.update({**asdict(values.pop("job")), **values.pop("final")})
        values.update({f"earlier/{'end' if e == END else e}": arrays for e, arrays in values.pop("by_epoch").items()})
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    for name, group in values.items():
        arrays.update({f"{name}/{key}": group[key] for key in group} if isinstance(group, Mapping) else {})
    return {name: value for name, value in values.items() if not isinstance(value, np.ndarray | Mapping)}, arrays


def decode(kind: type[T], header: Mapping[str, Any], arrays: Arrays) -> T:
    """Build a dataclass from `records.py`. Fields that a later version has added are skipped."""
    known, groups = {each.name for each in fields(kind)}, {key: key.partition("/")[0] for key in arrays}  # type: ignore[arg-type]
    values = {name: value for name, value in header.items() if name in known}
    for name in known.intersection(groups.values()):
        values[name] = arrays[name] if name in arrays else under(arrays, f"{name}/")
    if issubclass(kind, Record):
        epochs = {key.split("/")[1] for key, group in groups.items() if group == "earlier"}
        values["job"] = Job(header["kind"], header["run"], header["number"])
        values["final"] = LazyArrays(arrays.__getitem__, [k for k, g in groups.items() if g not in {"earlier", *known}])
        values["by_epoch"] = {END if e == "end" else int(e): under(arrays, f"earlier/{e}/") for e in epochs}
    return kind(**values)
