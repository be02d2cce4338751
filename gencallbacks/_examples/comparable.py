"""Finds the reasons for which a model's training and held-out examples differ, although it has memorised nothing.

Any such difference would pass for information, and the audit would take it for membership.
"""

from dataclasses import replace

import numpy as np

from gencallbacks._examples.examples import Examples
from gencallbacks._examples.heldout_transforms import WithHeldoutTransforms
from gencallbacks._loaders.spec import unwrap_subsets
from gencallbacks._state.memory import failure_ignored
from gencallbacks._state.values import digest

PADDED = "an example's score depends on the padding of its batch, which would pass for information. Mask the padding."
_AUGMENTED = "your training data is augmented in a way that your held-out data is not. Pass `unaugmented_dataset`."
_HELDOUT_AUGMENTED = (
    "your held-out data is augmented in a way that your training data is not. Pass a plain `test_loader`."
)
_OTHER_CLASSES = (
    "your held-out data has another mix of classes than your training data, which would pass for information. Pass a "
    "`test_loader` with the same mix."
)
_COMPARED = 8
_LEVEL, _DRAWS = 0.005, 999
# The share of examples by which two mixes must be further apart than chance makes them, to matter.
_LEAST_DISTANCE = 0.03


def other_randomness(train: Examples, heldout: Examples | None, augmented: bool) -> str:
    """Why the random transforms of the two differ. Empty if there are none, or the same ones, as masks of tokens are.

    `augmented` says whether `train` has any. `heldout` is None for a stream.
    """
    if heldout is None or not heldout.is_random():
        return _AUGMENTED if augmented else ""
    if augmented and _is_drawn_alike(train, heldout):
        return ""
    return _HELDOUT_AUGMENTED


def other_classes(train: np.ndarray, heldout: np.ndarray) -> str:
    """Why these labels are not of one law, by a permutation test on their total variation. Empty if they may be."""
    classes = 1 + int(max(train.max(), heldout.max()))
    counts = np.bincount(heldout, minlength=classes)
    both = np.bincount(train, minlength=classes) + counts
    drawn = np.vstack([counts, np.random.default_rng(0).multivariate_hypergeometric(both, len(heldout), _DRAWS)])
    distance, *by_chance = np.abs(drawn / len(heldout) - (both - drawn) / len(train)).sum(axis=1) / 2
    least = max(np.quantile(by_chance, 1 - _LEVEL), np.median(by_chance) + _LEAST_DISTANCE)
    return _OTHER_CLASSES if distance > least else ""


def _is_drawn_alike(train: Examples, heldout: Examples) -> bool:
    """Whether the two are of one dataset or of two that are prepared alike, and are collated in the same way."""
    first, second = (unwrap_subsets(each.dataset, each.indices)[0] for each in (train, heldout))
    uncollated = (replace(each, collate=lambda items: items, collated_alone=True) for each in (train, heldout))
    if (
        first is not second
        and not isinstance(first, WithHeldoutTransforms)
        and any(each.is_random() for each in uncollated)
    ):
        return False
    theirs = replace(train, collate=heldout.collate, collated_alone=heldout.collated_alone)
    with failure_ignored():
        return digest(map(train.item, range(_COMPARED))) == digest(map(theirs.item, range(_COMPARED)))
    return False
