"""Atomic, checksummed files. No pickle: reading a study never runs code."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO, TypeVar

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from gencallbacks._store.arrays import Arrays, LazyArrays, checksum
from gencallbacks._store.codec import decode, encode, without_unsound_arrays

T = TypeVar("T")
# A lazy record keeps its smallest arrays in memory, up to this size in all. Opening the file is most of their cost.
_KEPT_BYTES = 2**19


class Damaged(Exception):
    """A file that does not hold what was written."""


def write_atomically(path: Path, content: bytes) -> None:
    """Leave either the old file or the whole new one, whatever stops the process."""
    with replacing(path) as file:
        file.write(content)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """The same for content that the block writes bit by bit."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with unfinished.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, object]) -> None:
    write_atomically(path, (json.dumps(content, indent=1, allow_nan=False) + "\n").encode())


def write_record(path: Path, record: object, study_name: str) -> None:
    """Store a dataclass from `records.py` as a safetensors file that belongs to the named study."""
    fields, arrays = encode(record)
    header, arrays = json.dumps(fields, sort_keys=True), {name: np.array(a, order="C") for name, a in arrays.items()}
    write_atomically(path, save(arrays, {"study": study_name, "fields": header, "sha256": checksum(arrays, header)}))


def read_record(path: Path, kind: type[T], study_name: str, lazy: bool = False) -> T:
    """Read and check what `write_record` wrote, or raise `Damaged`. `lazy` leaves large arrays on the disk."""
    try:
        with safe_open(path, framework="np") as file:
            metadata = file.metadata()
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        if metadata["sha256"] != checksum(arrays, metadata["fields"]):
            raise Damaged("its checksum does not match")
        if metadata["study"] != study_name:
            raise Damaged("it belongs to another study")
        header, names = without_unsound_arrays(json.loads(metadata["fields"]), arrays)
        load = partial(_read_array, path, _smallest(arrays)) if lazy else arrays.__getitem__
        return decode(kind, header, LazyArrays(load, names))
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise Damaged("it cannot be read") from error


def _smallest(arrays: Arrays) -> Arrays:
    """The arrays that a lazy record keeps. Weights are never among them."""
    names = sorted(
        (name for name in arrays if {"weights", "state"}.isdisjoint(name.split("/"))),
        key=lambda name: arrays[name].nbytes,
    )
    sizes = accumulate(arrays[name].nbytes for name in names)
    return {name: arrays[name] for name, size in zip(names, sizes, strict=True) if size <= _KEPT_BYTES}


def _read_array(path: Path, kept: Arrays, name: str) -> np.ndarray:
    if name in kept:
        return kept[name].copy()
    with safe_open(path, framework="np") as file:
        return file.get_tensor(name)
