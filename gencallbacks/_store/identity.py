"""The fingerprint that ties a study's folder to one learner, one dataset and one plan."""

import hashlib
import json
from collections.abc import Mapping

from gencallbacks._store.arrays import Arrays, checksum
from gencallbacks._store.records import FORMAT

# The digest of each part of a study, such as "data" or "optimiser".
Fingerprint = Mapping[str, str]


def study_name(fingerprint: Fingerprint) -> str:
    """The name that each of a study's records carries. Records of every format are checked against it."""
    return hashlib.sha256(json.dumps(dict(fingerprint), sort_keys=True).encode()).hexdigest()[:16]


def study_folder(fingerprint: Fingerprint) -> str:
    """The name of a study's default folder. It depends on the format, so it is never one that cannot go on."""
    return study_name({**fingerprint, "format": str(FORMAT)})


def model_folder(weights: Arrays) -> str:
    """The same for a report on a model alone."""
    return f"model-{checksum(weights, f'format {FORMAT}')[:16]}"
