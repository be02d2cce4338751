"""Atomic, checksummed files. No pickle: reading a study never runs code."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

T = TypeVar("T")


class Damaged(Exception):
    """A file that does not hold what was written."""


class OnDisk(Mapping[str, np.ndarray]):
    """One dict of arrays in a file that has been checked. Each is read when it is asked for, and not kept."""

    def __init__(self, path: Path, group: str, keys: Iterable[str]) -> None:
        self._path, self._group, self._keys = path, group, dict.fromkeys(keys)

    def __getitem__(self, key: str) -> np.ndarray:
        if key not in self._keys:
            raise KeyError(key)
        with safe_open(self._path, framework="np") as file:
            return file.get_tensor(f"{self._group}/{key}")

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def write_atomically(path: Path, content: bytes) -> None:
    """Leave either the old file or the whole new one, whatever stops the process."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, (json.dumps(content, indent=1, allow_nan=False) + "\n").encode())


def write_record(path: Path, record: Any, study: str) -> None:
    """Store a dataclass: its arrays and dicts of arrays as tensors, the rest as JSON in the header."""
    tensors, plain = {}, {}
    for name, value in ((f.name, getattr(record, f.name)) for f in fields(record)):
        if isinstance(value, np.ndarray):
            tensors[name] = value
        elif isinstance(value, Mapping):
            tensors.update({f"{name}/{key}": array for key, array in value.items()})
        else:
            plain[name] = value
    tensors = {name: np.array(array, order="C") for name, array in tensors.items()}
    header = json.dumps(plain, sort_keys=True)
    write_atomically(path, save(tensors, {"study": study, "fields": header, "sha256": checksum(tensors, header)}))


def read_record(path: Path, kind: type[T], study: str) -> T:
    try:
        with safe_open(path, framework="np") as file:
            metadata = file.metadata()
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        if metadata["sha256"] != checksum(tensors, metadata["fields"]):
            raise Damaged("its checksum does not match")
        if metadata["study"] != study:
            raise Damaged("it belongs to another study")
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise Damaged("it cannot be read") from error
    values = json.loads(metadata["fields"])
    for name, array in tensors.items():
        group, slash, key = name.partition("/")
        if slash:
            values.setdefault(group, {})[key] = array
        else:
            values[name] = array
    return from_fields(kind, values)


def from_fields(kind: type[T], values: Mapping[str, Any]) -> T:
    """Build a dataclass, without the fields that a later version has added."""
    known = {each.name for each in fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in values.items() if name in known})


def checksum(tensors: dict[str, np.ndarray], header: str = "") -> str:
    digest = hashlib.sha256(header.encode())
    for name, array in sorted(tensors.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
