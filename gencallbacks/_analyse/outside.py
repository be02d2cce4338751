"""The outside check: runs must do as well on the user's held-out data as on the half of the pool that they left out.

If they do better on the pool, its held-out examples are not really unseen, and every figure of the study is too low.
"""

import numpy as np
from scipy.special import ndtri

from gencallbacks._analyse.runs import Runs, clip
from gencallbacks._groups import sums
from gencallbacks._report import Check

_NAME = "outside"
_LEAST_RUNS = 2
# A failure overrides the whole report, so it takes more than the usual 5%.
_LEVEL = 0.005
# A smaller difference changes no reading of the gap.
_SHARE_OF_GAP = 0.1
_SHARE_OF_RANGE = 0.01
_LEAK = (
    "So the pool's held-out examples are not really unseen, or your held-out data is of another kind, and the gap and "
    "the bounds are too low for new data. Likely causes: rows of one patient or speaker, overlapping windows or "
    "near-duplicates (pass `groups`, one id per example), or a module that was fitted before (start from a new one)."
)
_EASIER = (
    "So the study does not describe that data. Likely causes: it overlaps the training data, the training data is "
    "scored with its augmentation (pass `unaugmented_dataset`), or it is easier or has fewer wrong labels."
)


def outside_check(runs: Runs, gap: float | None) -> Check:
    """Whether the two held-out losses agree, or differ too little to matter."""
    name, request = f"outside/{runs.request.outside}", runs.request
    scored = [index for index, run in enumerate(runs.runs) if name in run.final]
    if not runs.enough:
        return _not_made("too few runs are finished." if request.runs else "it needs retrained copies.")
    if not request.outside:
        return _not_made(request.why_no_outside or "this study was stored without held-out data.")
    if len(scored) < _LEAST_RUNS:
        return _not_made(
            f"it needs {_LEAST_RUNS} runs that were scored on this held-out data, and there are {len(scored)}."
        )
    outside = clip(np.array(runs.each(name), dtype=np.float64), runs.clip_range)
    loss, heldout = clip(runs.rows("loss")[scored], runs.clip_range), _heldout_rows(runs)[scored]
    if outside.shape[1] < 2 or not np.isfinite(outside).all() or not heldout.any(axis=1).all():
        return _not_made("the held-out data gives too few finite losses.")
    known = heldout.any(axis=0)
    inside = (loss * heldout).sum(axis=0)[known] / heldout.sum(axis=0)[known]
    by_example, effect = outside.mean(axis=0), design_effect(runs)
    # A side whose losses never vary would otherwise seem to be known exactly.
    pooled = np.concatenate([inside, by_example]).var(ddof=1) * (1 / len(inside) + 1 / len(by_example))
    apart = inside.var() / len(inside) + by_example.var() / len(by_example)
    by_run = outside.mean(axis=1) - (loss * heldout).sum(axis=1) / heldout.sum(axis=1)
    margin = ndtri(1 - _LEVEL / 2) * np.sqrt(effect * max(pooled, apart) + by_run.var(ddof=1) / len(by_run))
    low, high = runs.clip_range or (0, 0)
    difference = by_example.mean() - inside.mean()
    if abs(difference) <= max(margin, _SHARE_OF_GAP * abs(gap or 0), _SHARE_OF_RANGE * (high - low)):
        note = f"The runs do about as well on {len(by_example)} of your held-out examples as on those of the pool."
        return Check(_NAME, True, note)
    what, style = ("an error", ".1%") if request.classification else ("a loss", ".3g")
    found = (
        f"The study failed its outside check: the same runs have {what} of {inside.mean():{style}} on the examples "
        f"that they held out, and {by_example.mean():{style}} on your held-out data."
    )
    return Check(_NAME, False, f"{found} {_LEAK if difference > 0 else _EASIER}")


def design_effect(runs: Runs) -> float:
    """By how much the pool's groups widen the variance of a mean over rows. It is 1 for independent rows.

    The user's held-out data has no ids, and is taken to be grouped in the same way.
    """
    if runs.sizes is None or not runs.enough:
        return 1.0
    loss, heldout = clip(runs.rows("loss"), runs.clip_range), _heldout_rows(runs)
    deviations = (loss - (loss * heldout).sum() / max(heldout.sum(), 1)) * heldout
    if not deviations.any():
        return float((runs.sizes**2).sum() / runs.sizes.sum())
    return max(float((sums(deviations, runs.sizes) ** 2).sum() / (deviations**2).sum()), 1.0)


def _heldout_rows(runs: Runs) -> np.ndarray:
    return ~runs.trained_rows & runs.labelled_rows


def _not_made(reason: str) -> Check:
    return Check(_NAME, None, f"The outside check, which finds leaks between examples, was not made: {reason}")
