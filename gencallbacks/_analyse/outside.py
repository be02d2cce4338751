"""The outside check: runs must do as well on the user's held-out data as on the half of the pool that they left out.

If they do better on the pool, its held-out examples are not really unseen, and every figure of the study is too low.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from gencallbacks._analyse.runs import Runs, clip
from gencallbacks._groups import sums
from gencallbacks._report.parts import Check
from gencallbacks._report.selections import has_failed
from gencallbacks._store.records import ModelRecord

_NAME = "outside"
_LEAST_RUNS = 2
# A failure overrides the whole report, so it takes more than the usual 5%.
_LEVEL = 0.005
# A smaller difference changes no reading of the gap.
_SHARE_OF_GAP = 0.1
_SHARE_OF_RANGE = 0.01
# What is by convention a small effect. Two collections of real data seldom agree exactly.
_SHARE_OF_SPREAD = 0.2
_LEAK = (
    "So the pool's held-out examples are not really unseen, or your held-out data is of another kind, and the gap and "
    "the bounds are too low for new data. Likely causes: rows of one patient or speaker, overlapping windows or "
    "near-duplicates (pass `groups`, one id per example), a module that was fitted before (start from a new one), or "
    "wrong labels that were corrected in the training data alone."
)
_EASIER = (
    "So the study does not describe that data. Likely causes: it overlaps the training data, or it is easier or has "
    "fewer wrong labels. For a full report, hold out a random part of your training data instead."
)


class _Comparison(NamedTuple):
    """The mean of some value on the pool's held-out examples and on the outside ones.

    `is_clear` says that they differ beyond chance, and `spread` is the standard deviation between examples.
    """

    inside: float
    outside: float
    is_clear: bool
    spread: float


def outside_check(runs: Runs, gap: float | None) -> Check:
    """Whether the two held-out losses agree, or differ too little to matter."""
    name, request = f"outside/{runs.request.outside}", runs.request
    if runs.withheld:
        return _not_made("the runs' figures are withheld.")
    if not runs.enough:
        return _not_made("too few runs are finished." if request.runs else "it needs retrained copies.")
    if not request.outside:
        return _not_made(request.why_no_outside or "this study was stored without held-out data.")
    count = len(runs.each(name))
    if count < _LEAST_RUNS:
        return _not_made(f"it needs {_LEAST_RUNS} runs that were scored on this held-out data, and there are {count}.")
    runs, outside = _scored_outside(runs)
    if outside.shape[1] < 2 or not np.isfinite(outside).all() or not _heldout_rows(runs).any(axis=1).all():
        return _not_made("the held-out data gives too few finite losses.")
    losses, (low, high) = _compare(runs, clip(runs.rows("loss"), runs.clip_range), outside), runs.clip_range or (0, 0)
    difference = losses.outside - losses.inside
    matters = abs(difference) > max(_SHARE_OF_GAP * abs(gap or 0), _SHARE_OF_RANGE * (high - low))
    if not matters or not (losses.is_clear or (difference > 0 and _confidence_differs(runs))):
        note = f"The runs do about as well on {outside.shape[1]} of your held-out examples as on those of the pool."
        return Check(_NAME, True, note)
    what, style = ("an error", ".1%") if request.classification else ("a loss", ".3g")
    what = what if runs.fixed_range else "a clipped loss"
    found = (
        f"The study failed its outside check: the same runs have {what} of {losses.inside:{style}} on the examples "
        f"that they held out, and {losses.outside:{style}} on your held-out data"
    )
    found += "." if losses.is_clear else ", where the sizes of their margins are clearly other ones too."
    return Check(_NAME, False, f"{found} {_LEAK if difference > 0 else _EASIER}")


def overlaps(runs: Runs, own: ModelRecord | None, checks: Sequence[Check]) -> bool:
    """Whether the user's held-out data has examples of their training data.

    Equal values alone do not show that, since discrete data repeats. The runs must also do too well on it.
    """
    by_index = own is not None and bool(own.dependent) and own.design_effect == 1
    if by_index or not (runs.request.outside_repeats_rows and has_failed(checks, _NAME)):
        return by_index
    scored, outside = _scored_outside(runs)
    losses = _compare(scored, clip(scored.rows("loss"), scored.clip_range), outside)
    return losses.outside < losses.inside


def design_effect(runs: Runs, values: np.ndarray | None = None) -> float:
    """By how much the pool's groups widen the variance of a mean over rows of these values, by default the losses.

    It is 1 for independent rows. The user's held-out data has no ids, and is taken to be grouped in the same way.
    """
    if runs.sizes is None or not runs.runs:
        return 1.0
    values, heldout = clip(runs.rows("loss"), runs.clip_range) if values is None else values, _heldout_rows(runs)
    deviations = (values - (values * heldout).sum() / max(heldout.sum(), 1)) * heldout
    if not deviations.any():
        return float((runs.sizes**2).sum() / runs.sizes.sum())
    return max(float((sums(deviations, runs.sizes) ** 2).sum() / (deviations**2).sum()), 1.0)


def _scored_outside(runs: Runs) -> tuple[Runs, np.ndarray]:
    """The runs that were scored on the user's present held-out data, and their losses there, [runs, examples]."""
    name = f"outside/{runs.request.outside}"
    scored = replace(runs, runs=[run for run in runs.runs if name in run.final])
    return scored, clip(scored.stack(name), scored.clip_range)


def _confidence_differs(runs: Runs) -> bool:
    """Whether a classifier is clearly more or less sure on the outside. That shows a leak sooner than its errors do."""
    name = f"confidence/{runs.request.outside}"
    if not runs.has(name):
        return False
    inside, outside = np.abs(runs.rows("score")), runs.stack(name)
    # A class that is masked out gives a margin without end.
    most = np.quantile(outside, 0.99)
    found = _compare(runs, np.minimum(inside, most), np.minimum(outside, most))
    return found.is_clear and abs(found.outside - found.inside) > _SHARE_OF_SPREAD * found.spread


def _compare(runs: Runs, by_row: np.ndarray, outside: np.ndarray) -> _Comparison:
    """Compare values [runs, rows] of the pool, where they are held out, with values [runs, examples] of the outside."""
    heldout = _heldout_rows(runs)
    known = heldout.any(axis=0)
    inside, by_example = (by_row * heldout).sum(axis=0)[known] / heldout.sum(axis=0)[known], outside.mean(axis=0)
    spread = float(np.concatenate([inside, by_example]).std(ddof=1))
    # A side whose values never vary would otherwise seem to be known exactly.
    pooled = spread**2 * (1 / len(inside) + 1 / len(by_example))
    apart = inside.var() / len(inside) + by_example.var() / len(by_example)
    by_run = outside.mean(axis=1) - (by_row * heldout).sum(axis=1) / heldout.sum(axis=1)
    variance = design_effect(runs, by_row) * max(pooled, apart) + by_run.var(ddof=1) / len(by_run)
    is_clear = abs(by_example.mean() - inside.mean()) > ndtri(1 - _LEVEL / 2) * np.sqrt(variance)
    return _Comparison(float(inside.mean()), float(by_example.mean()), bool(is_clear), spread)


def _heldout_rows(runs: Runs) -> np.ndarray:
    return ~runs.trained_rows & runs.labelled_rows


def _not_made(reason: str) -> Check:
    return Check(_NAME, None, f"The outside check for duplicated or related examples was not made: {reason}")
