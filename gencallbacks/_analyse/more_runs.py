"""Which answers more runs would change, and how many it would take."""

import math
from collections.abc import Sequence

import numpy as np

from gencallbacks._analyse.gap import sides
from gencallbacks._analyse.runs import Runs
from gencallbacks._estimators.intervals import LEVEL, around, grid_variances
from gencallbacks._estimators.pairing import balanced_terms, mutual_variance
from gencallbacks._report.quantity import Quantity
from gencallbacks._report.report import Report

# A study that is more than so many times as large is not worth advising.
_MOST_GROWTH = 8
# An effect that only just reaches its margin is missed half of the time.
_MARGINS = 1.25
# The audit's published figures have so many.
_RUNS_FOR_AN_AUDIT = 16


def more_runs(report: Report, runs: Runs, moments: Sequence[Runs]) -> dict[str, int]:
    """`Report.more_runs`. `moments` are the runs at each point of the report's curve."""
    if not runs.enough or any(check.passed is False for check in report.checks):
        return {}
    found: dict[str, int | None] = {}
    # With another metric the verdict does not rest on the losses.
    if report.metric.is_loss and _includes_zero(report.gap) and (report.gap.value or 0) > 0:
        train, heldout = sides(runs.loss, runs.coins)
        terms = balanced_terms(heldout - train, runs.coins)
        found["gap"] = runs_to_settle(terms, mutual_variance(terms))
    if (
        report.metric.is_loss
        and len(moments) > 1
        and all(_includes_zero(point.above_last) for point in report.curve[:-1])
    ):
        before, last = (sides(then.loss, then.coins)[1] for then in moments[-2:])
        found["epochs"] = runs_to_settle(before - last, tests=len(moments) - 1)
    privacy = None if report.model is None else report.model.privacy
    if (
        privacy is not None
        and privacy.runs
        and runs.request.runs < _RUNS_FOR_AN_AUDIT
        and privacy.weights.status == "ok"
    ):
        found["audit"] = _RUNS_FOR_AN_AUDIT
    return {answer: count for answer, count in found.items() if count is not None and count > runs.request.runs}


def runs_to_settle(terms: np.ndarray, fixed: float = 0, tests: int = 1) -> int | None:
    """The runs with which the mean of terms [runs, pairs] would be clear of 0, if its true value is the estimate.

    More runs shrink only their own part of the variance. None if the pairs' part and the `fixed` one are too large.
    The interval is one of so many `tests`.
    """
    runs, mean = len(terms), abs(float(terms.mean()))
    run_part, pair_part, shared = grid_variances(terms)
    for count in range(4 * math.ceil((runs + 1) / 4), _MOST_GROWTH * runs + 1, 4):
        variance = run_part * runs / count + max(pair_part - shared, 0) + fixed
        if mean > _MARGINS * around(0, variance, count - 1, LEVEL / tests).high > 0:
            return count
    return None


def _includes_zero(quantity: Quantity) -> bool:
    return quantity.low is not None and quantity.high is not None and quantity.low <= 0 <= quantity.high
