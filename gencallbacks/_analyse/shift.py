"""The shift check. Halfway through the first epoch, training examples still to come are as new as held-out ones.

So the model must score the two alike. If it does not, they differ in law, and that difference is part of its gap.
"""

import numpy as np
from scipy.stats import ks_2samp

from gencallbacks._report.parts import Check
from gencallbacks._store.records import ModelRecord

_NAME = "shift"
_LEVEL = 0.005
# The share of examples by which the two distributions must be apart to matter.
_LEAST_DISTANCE = 0.05
_LEAST_EXAMPLES = 16
_ROUNDING = 1e-4


def shift_check(record: ModelRecord) -> Check:
    """Whether the scores of the two agree, by Kolmogorov and Smirnov's test."""
    sides = [record.halfway.get(name, np.empty(0)) for name in ("unvisited", "heldout")]
    if min(map(len, sides)) < _LEAST_EXAMPLES or not all(np.isfinite(side).all() for side in sides):
        reason = record.why_no_halfway or "there are too few examples with a score."
        return Check(
            _NAME, None, f"The check that your held-out data is like your training data was not made: {reason}"
        )
    # Equal scores that differ by rounding alone would count as all higher, or all lower.
    step = _ROUNDING * float(np.median(np.abs(np.concatenate(sides)))) or 1e-12
    test = ks_2samp(*(np.round(side.astype(np.float64) / step) for side in sides), method="asymp")
    if test.pvalue > _LEVEL or test.statistic < _LEAST_DISTANCE:
        return Check(
            _NAME, True, f"Your {record.against} data scores like training examples that are not yet trained on."
        )
    return Check(
        _NAME,
        False,
        f"Your {record.against} data is not like your training data: halfway through the first epoch, your model "
        f"scored it {'worse' if test.statistic_sign < 0 else 'better'} than training examples still to come. "
        "So its gap is not overfitting alone. Likely causes: another source, period or mix of classes; other "
        "preprocessing; more wrong labels in one of them; dependent rows (pass `groups`); or a module that was "
        "fitted before.",
    )
