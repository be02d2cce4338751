"""The fingerprint that ties a study's folder to one learner, one dataset and one plan."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gencallbacks._store.records import Manifest, Request

VERSION = 3


@dataclass(frozen=True)
class Digest:
    """One part of a fingerprint.

    Attributes:
        value: The part in today's version.
        in_version_1: The values that a study of version 1 can have for the same part.
        in_version_2: Its value in version 2, which is `value` unless the part holds something that version overlooked.
        settings: Readable settings that a study of version 1 must have instead, where it hashed this package's code.
    """

    value: str
    in_version_1: frozenset[str]
    in_version_2: str
    settings: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of_values(cls, value: str) -> "Digest":
        """A part that every version computes in the same way."""
        return cls(value, frozenset({value}), value)


Fingerprint = Mapping[str, Digest]


def values_of(fingerprint: Fingerprint) -> dict[str, str]:
    return {part: digest.value for part, digest in fingerprint.items()}


def overlooked(fingerprint: Fingerprint) -> dict[str, str]:
    """The values of the parts that hold something which versions 1 and 2 did not see, such as column names."""
    return {part: digest.value for part, digest in fingerprint.items() if digest.value != digest.in_version_2}


def without_earlier_versions(fingerprint: Fingerprint) -> Fingerprint:
    """A fingerprint whose `overlooked` parts match no study of version 1 or 2."""
    today_only = {part: Digest.of_values(value) for part, value in overlooked(fingerprint).items()}
    return {**fingerprint, **today_only}


def study_name(values: Mapping[str, str]) -> str:
    """The name of a study's default folder. Each of its records carries it too."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def differing_parts(fingerprint: Fingerprint, manifest: Manifest, request: Request | None) -> list[str]:
    """The parts in which a stored study is another study. `request` is its latest, if that can be read."""
    settings, seen = (request.settings, request.seen) if request else ({}, {})

    def agrees(part: str, digest: Digest) -> bool:
        stored = manifest.fingerprint.get(part)
        if manifest.fingerprint_version > 2:
            return stored == digest.value
        if seen.get(part, digest.value) != digest.value:
            return False
        if manifest.fingerprint_version == 2:
            return stored == digest.in_version_2
        return stored in digest.in_version_1 or (bool(digest.settings) and digest.settings.items() <= settings.items())

    return [part for part, digest in fingerprint.items() if not agrees(part, digest)]
