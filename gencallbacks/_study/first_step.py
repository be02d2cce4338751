"""The part of the fingerprint that holds the loss of a copy's first step.

It tells apart learners whose code looks the same, such as those that read a setting from a file. A GPU rounds otherwise
than a CPU or another GPU, and draws other dropout masks. So beside a GPU, the loss without dropout counts, within a
tolerance.
"""

import math
from collections.abc import Iterable
from contextlib import suppress

import torch

from gencallbacks._errors import SetupError
from gencallbacks._store.identity import Fingerprint
from gencallbacks._store.store import Store

PART = "first step"
# TF32 keeps three digits.
_TOLERANCE = 2e-3


def first_step(device: torch.device, loss: str, steady_loss: str) -> str:
    """The part, from `Tried.loss` and `Tried.steady_loss`."""
    return f"{device.type},{loss},{steady_loss}"


def as_stored(fingerprint: Fingerprint, stores: Iterable[Store]) -> Fingerprint:
    """The fingerprint of a stored study that differs only by its device's rounding and draws, or else this one."""
    for store in stores:
        with suppress(SetupError):
            if store.differences(fingerprint) == [PART] and _agree(store.manifest.fingerprint[PART], fingerprint[PART]):
                return store.manifest.fingerprint
    return fingerprint


def _agree(first: str, second: str) -> bool:
    ours, theirs = first.split(","), second.split(",")
    if len(ours) != len(theirs) or ours[0] == theirs[0] == "cpu":
        return False
    return bool(ours[2] and theirs[2]) and math.isclose(float(ours[2]), float(theirs[2]), rel_tol=_TOLERANCE)
