"""Estimates how many of the pool's labels are wrong. docs/labels.md explains the method and its limits.

A run that held an example out never saw its label. So the examples on which such runs are surest can be chosen without
looking at their labels. A good learner is nearly always right on those *clear* examples, and the share of their labels
that it contradicts is the share that is wrong.
"""

from dataclasses import replace

import numpy as np

from gencallbacks._analyse.examples import commonest_guess
from gencallbacks._analyse.quantities import unavailable
from gencallbacks._analyse.runs import Runs
from gencallbacks._estimators.intervals import Estimate, share_of_draws
from gencallbacks._report.quantity import LabelCount

_CLEAR_SHARE = 1 / 3
# Within a smaller class the surest third is too much a matter of chance. Such classes are ranked together.
_LEAST_CLASS = 15
# Their wrong labels can then be missed, so there is no upper limit if they hold more than this share of the examples.
_MOST_IN_SMALL_CLASSES = 0.05
# A learner is too weak if it contradicts more labels than this, or more than half as many as a constant guess does.
_MOST_CONTRADICTED = 1 / 3
# The learner's error on clear examples is taken to be at most this share of its error on all.
_ERROR_ON_CLEAR = 1 / 4
# An upper limit above this share of the labels says more about the learner than about them.
_USEFUL_LIMIT = 0.05
_METHOD = (
    "The share of labels that runs without the example contradict, among the third of each class on which they are "
    "surest, times the number of labels. The lower end allows for the learner's own errors. Wrong labels that only "
    "ambiguous examples have are not counted, nor is a consistent mistake that the runs have learnt."
)
_TOO_WEAK = "the held-out error is too high to tell them from the learner's own errors."
_LIKE_A_CONSTANT = "the learner is not much better than a constant guess of the commonest class."
_TOO_FEW = "there are too few examples."
_TOO_FEW_IN_A_CLASS = "the classes have too few examples."
_TIED = "the learner is equally sure of too many examples."
_UNCLEAR = "they cannot be told from the learner's own errors."
_NONE_FOUND = "The learner's own errors could explain them all: read it as at most `high`."


def wrong_labels(runs: Runs, *, outside_failed: bool = False) -> LabelCount:
    """The number of wrong labels in the pool. It is "noise" if the learner's own errors could explain all of them."""
    if not runs.request.classification:
        return _missing("the learner is no classifier.")
    if not runs.enough:
        return _missing("too few runs are finished." if runs.request.runs else "it needs retrained copies.")
    if "labels" not in runs.pool:
        return _missing("the labels were not stored.")
    name = "lead" if runs.sizes is None else "rows/lead"
    runs = replace(runs, runs=[run for run in runs.runs if name in run.final])
    if not runs.enough:
        return _missing("an earlier version stored these runs. Train the study again in another `out`.")
    judged = runs.labelled_rows & ~runs.trained_rows.all(axis=0)
    if not judged.any():
        return _missing("no run held out an example that has a label.")
    count = _count(runs, judged)
    if count.is_noise and outside_failed:
        return _missing("the outside check failed, and a leak would hide them.")
    return count


def _count(runs: Runs, judged: np.ndarray) -> LabelCount:
    """The estimate from the `judged` rows, which have a label and were held out at least once."""
    labels, trained = runs.pool["labels"][judged], runs.trained_rows[:, judged]
    guesses, leads = runs.rows("predicted")[:, judged].astype(np.int32), runs.rows("lead")[:, judged]
    guess = commonest_guess(np.where(trained, -1, guesses))
    contradicted = guess != labels
    overall, constant_guess = float(contradicted.mean()), 1 - np.bincount(labels).max() / len(labels)
    if overall > _MOST_CONTRADICTED:
        return _missing(_TOO_WEAK)
    if overall > constant_guess / 2:
        return _missing(_LIKE_A_CONSTANT)
    # The 1 in the divisor puts an example on which several runs agree before one that a single run is sure of.
    sureness = np.where(guesses == guess, leads, -leads).sum(axis=0, where=~trained) / (1 + (~trained).sum(axis=0))
    clear = _surest(sureness, guess, _CLEAR_SHARE)
    following, groups = _surest(sureness, guess, 2 * _CLEAR_SHARE) & ~clear, runs.group_of_row[judged]
    share, low, high = _share_of(contradicted, clear, groups)
    # Wrong labels would be as common among the next surest examples. An exception that the learner missed is not.
    if low > _share_of(contradicted, following, groups).high:
        return _missing(_UNCLEAR)
    # A learner that errs even on its training examples errs in the same way in every run, and is sure of it.
    underfitting = float(((guesses != labels) & trained).sum() / max(trained.sum(), 1)) - share
    # A tree or a few neighbours are as sure as can be of most examples, which does not show the clear ones.
    tied = np.mean(leads == leads.max()) > _CLEAR_SHARE
    own_errors = low if tied else max(_ERROR_ON_CLEAR * (overall - share), underfitting, 0)
    low, total = max(low - own_errors, 0), int(runs.labelled_rows.sum())
    if low * total < 1 and high > _USEFUL_LIMIT:
        return _missing(_TOO_FEW if share <= _USEFUL_LIMIT / 2 else _TIED if tied else _UNCLEAR)
    if low * total < 1 and np.mean(np.bincount(guess)[guess] < _LEAST_CLASS) > _MOST_IN_SMALL_CLASSES:
        return _missing(_TOO_FEW_IN_A_CLASS)
    found = LabelCount(value=share * total, low=low * total, high=high * total, status="ok", note=_METHOD, among=total)
    return found if low * total >= 1 else replace(found, low=0.0, status="noise", note=f"{_NONE_FOUND} {_METHOD}")


def _surest(sureness: np.ndarray, guess: np.ndarray, share: float) -> np.ndarray:
    """The surest share of each guessed class, as a mask. Wrong labels can make the runs less sure of a whole class."""
    stratum = np.where(np.bincount(guess)[guess] >= _LEAST_CLASS, guess, -1)
    order = np.lexsort((-sureness, stratum))
    _, starts, sizes = np.unique(stratum[order], return_index=True, return_counts=True)
    chosen = np.zeros(len(guess), dtype=bool)
    chosen[order] = np.arange(len(order)) - starts.repeat(sizes) < share * sizes.repeat(sizes)
    return chosen


def _share_of(contradicted: np.ndarray, chosen: np.ndarray, groups: np.ndarray) -> Estimate:
    """The share of the chosen examples that are contradicted. Groups that are wrong together widen its interval."""
    if not chosen.any():
        return Estimate(0, 0, 1)
    share = float(contradicted[chosen].mean())
    # If nothing varies, a group's labels may still all be wrong together.
    deviations = contradicted[chosen] - share if 0 < share < 1 else np.ones(chosen.sum())
    design_effect = max((np.bincount(groups[chosen], deviations) ** 2).sum() / (deviations**2).sum(), 1)
    return share_of_draws(share, chosen.sum() / design_effect)


def _missing(reason: str) -> LabelCount:
    return LabelCount(**vars(unavailable(reason)))
