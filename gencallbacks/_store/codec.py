"""How records are laid out in a file: arrays by flat names, and all other fields in a header."""

import re
from collections.abc import Collection, Mapping
from dataclasses import asdict, fields
from functools import partial
from typing import Any, TypeVar

import numpy as np

from gencallbacks._plan import Job
from gencallbacks._store.arrays import Arrays, LazyArrays, under
from gencallbacks._store.records import END, Record

T = TypeVar("T")
# The header's list of the complex arrays. safetensors cannot hold all of those, so they are stored as pairs of reals.
_COMPLEX = "complex"


def encode(record: Any) -> tuple[dict[str, object], dict[str, np.ndarray]]:
    """The header and the arrays of a dataclass from `records.py`."""
    values = {each.name: getattr(record, each.name) for each in fields(record)}
    if isinstance(record, Record):
        values.update({**asdict(values.pop("job")), **values.pop("final")})
        values.update({f"earlier/{'end' if e == END else e}": arrays for e, arrays in values.pop("by_epoch").items()})
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    for name, group in values.items():
        arrays.update({f"{name}/{key}": group[key] for key in group} if isinstance(group, Mapping) else {})
    header = {name: value for name, value in values.items() if not isinstance(value, np.ndarray | Mapping)}
    pairs = {name: np.stack([a.real, a.imag], axis=-1) for name, a in arrays.items() if np.iscomplexobj(a)}
    if pairs:
        header[_COMPLEX] = sorted(pairs)
    return header, {**arrays, **pairs}


def decode(kind: type[T], header: Mapping[str, Any], arrays: Arrays) -> T:
    """Build a dataclass from `records.py`. Fields that a later version has added are skipped."""
    if _COMPLEX in header:
        arrays = LazyArrays(partial(_restored, arrays, header[_COMPLEX]), arrays)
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


def without_unsound_arrays(header: Mapping[str, object], arrays: Arrays) -> tuple[Mapping[str, object], list[str]]:
    """A file's header and the names of its arrays, less what an earlier version measured wrongly.

    It stored a layer's complex weights as they were, and measured only their real parts.
    """
    if not any(np.iscomplexobj(array) for name, array in arrays.items() if name.startswith("weights/")):
        return header, list(arrays)
    unsound = ("weights", "witness", "gradient_norm", "spectral")
    reason = "an earlier version left out the weights' imaginary parts. Train the study again in another `out`."
    names = [name for name in arrays if re.sub("^earlier/[^/]+/", "", name).partition("/")[0] not in unsound]
    return {**header, "failures": [[name, reason] for name in unsound]}, names


def _restored(arrays: Arrays, complex_names: Collection[str], name: str) -> np.ndarray:
    """An array as it was before it was stored."""
    array = arrays[name]
    return array.view(np.promote_types(array.dtype, np.complex64))[..., 0] if name in complex_names else array
