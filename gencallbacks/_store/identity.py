"""The fingerprint that ties a study's folder to one learner, one dataset and one plan."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gencallbacks._store.records import Manifest

VERSION = 2


@dataclass(frozen=True)
class Digest:
    """One part of a fingerprint.

    Attributes:
        value: The part in today's version.
        in_version_1: The values that a study of version 1 can have for the same part.
        settings: Readable settings that such a study must have instead, where its value hashed code of this package.
    """

    value: str
    in_version_1: frozenset[str]
    settings: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of_values(cls, value: str) -> "Digest":
        """A part that every version computes in the same way."""
        return cls(value, frozenset({value}))


Fingerprint = Mapping[str, Digest]


def values_of(fingerprint: Fingerprint) -> dict[str, str]:
    return {part: digest.value for part, digest in fingerprint.items()}


def study_name(values: Mapping[str, str]) -> str:
    """The name of a study's default folder. Each of its records carries it too."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def differing_parts(fingerprint: Fingerprint, manifest: Manifest, settings: Mapping[str, Any]) -> list[str]:
    """The parts in which a stored study, with these readable settings, is another study."""

    def agrees(stored: str | None, digest: Digest) -> bool:
        if manifest.fingerprint_version > 1:
            return stored == digest.value
        return stored in digest.in_version_1 or (bool(digest.settings) and digest.settings.items() <= settings.items())

    return [part for part, digest in fingerprint.items() if not agrees(manifest.fingerprint.get(part), digest)]
