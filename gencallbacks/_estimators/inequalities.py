"""Bounds on the expected gap that serve for comparison. Losses lie in [0, 1], and informations are per pair."""

import math
from collections.abc import Callable

from scipy.optimize import brentq
from scipy.special import rel_entr


def kl(p: float, q: float) -> float:
    """The KL divergence between two Bernoulli distributions."""
    return float(rel_entr(p, q) + rel_entr(1 - p, 1 - q))


def e_cmi(train: float, information: float) -> float:
    """kl(Lt, (Lt + Lh) / 2) <= I(both losses; U), solved for Lh - Lt (Hellstroem and Durisi, 2022).

    >>> round(e_cmi(0.0, -math.log(0.9)), 6)
    0.2
    """
    return _largest_gap(lambda heldout: kl(train, (train + heldout) / 2), train, information)


def variance(second_moment: float, information: float) -> float:
    """I + sqrt(I^2 + 2 I E dL^2), with I = I(dL; U) (after Wang and Mao, 2024).

    >>> variance(1.0, 0.25)
    1.0
    """
    return information + math.sqrt(information**2 + 2 * information * second_moment)


def binary_js(train: float, information: float) -> float:
    """(kl(Lt, m) + kl(Lh, m)) / 2 <= I(one loss; U), m = (Lt + Lh) / 2, solved for Lh - Lt (Dong et al., 2025).

    >>> binary_js(0.0, math.log(2))
    1.0
    """

    def divergence(heldout: float) -> float:
        return (kl(train, (train + heldout) / 2) + kl(heldout, (train + heldout) / 2)) / 2

    return _largest_gap(divergence, train, information)


def vc(dimension: int, n: int) -> float:
    """sqrt(2 d log(e n / d) / n): the worst case for the 0-1 error and a VC dimension d <= n.

    >>> round(vc(100, 100), 4)
    1.4142
    """
    return math.sqrt(2 * dimension * math.log(math.e * n / dimension) / n)


def _largest_gap(rising: Callable[[float], float], train: float, information: float) -> float:
    """The gap at which `rising(held-out loss)` reaches the information, or the largest possible gap."""
    if rising(1.0) <= information:
        return 1.0 - train
    return float(brentq(lambda heldout: rising(heldout) - information, train, 1.0, xtol=1e-14)) - train
