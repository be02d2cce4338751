"""Upper limits on a model's risk from examples that its training never touched. Each fails with probability delta."""

import math

from scipy.optimize import brentq
from scipy.special import betaincinv

from gencallbacks._estimators.inequalities import kl


def for_errors(errors: int, examples: int, delta: float) -> float:
    """Clopper and Pearson's exact limit for the error rate.

    >>> round(for_errors(0, 100, 0.05), 4)
    0.0295
    """
    return 1.0 if errors == examples else float(betaincinv(errors + 1, examples - errors, 1 - delta))


def for_bounded_loss(mean: float, examples: int, delta: float) -> float:
    """The largest risk with kl(mean, risk) <= log(1 / delta) / examples, for a loss in [0, 1] (Hoeffding, 1963).

    >>> round(for_bounded_loss(0.0, 100, 0.05), 4)
    0.0295
    """
    budget, top = math.log(1 / delta) / examples, 1 - 1e-12
    if mean >= top or kl(mean, top) <= budget:
        return 1.0
    return float(brentq(lambda risk: kl(mean, risk) - budget, mean, top, xtol=1e-12))
