"""Bounds on the expected generalization gap, as plain formulas. Information is in nats.

These functions compute what is written and no more. Each inequality holds for the true values of its inputs. A
report has only estimates of them, and its `status` says how far to trust a result.
"""

import math

__all__ = ["contraction", "loss_information", "transport"]


def contraction(*, H: int, eta: float, K: float, R: float, information: float, n: int) -> float:
    """exp(-(H/2) log(1/eta)) * sqrt(K^2 R^2 I(S_n;W) / (2n)).

    From Zhang, Liu and Tao, "An Optimal Transport View on Generalization" (2018).

    For a loss whose range has the width B, the paper's best constant is K*R = B. A report uses twice that, 2B, which is
    the constant for its information: that about the training set given the pool.

    Args:
        H: The number of layers.
        eta: The mean factor by which a layer shrinks information, in (0, 1]. With a report's measured eta, the result
            is a bound on the outputs alone, which cannot be below the report's gap.
        K: The Lipschitz constant of the loss in the weights.
        R: The diameter of the weight space.
        information: I(S_n;W) for the whole training set. Infinity gives infinity: no guarantee.
        n: The size of the training set.

    >>> round(contraction(H=4, eta=0.9, K=1.0, R=2.0, information=300.0, n=2000), 4)
    0.4437
    """
    if not 0 < eta <= 1:
        raise ValueError(f"`eta` must lie in (0, 1], not {eta!r}.")
    _at_least(0, H=H, K=K, R=R, information=information)
    _at_least(1, n=n)
    if math.inf in (K, R, information):
        return math.inf
    return math.exp(-H / 2 * math.log(1 / eta)) * K * R * math.sqrt(information / (2 * n))


def loss_information(*, information: float, n: int, B: float = 1.0) -> float:
    """B * sqrt(2 I_loss / n): the loss-difference bound of Wang and Mao (2023).

    Args:
        information: n times the information that the loss difference within a pair holds about the pair's coin.
        n: The size of the training set.
        B: The width of the loss's range.

    >>> loss_information(information=10.0, n=2000)
    0.1
    """
    _at_least(0, B=B)
    return contraction(H=0, eta=1.0, K=1.0, R=2 * B, information=information, n=n)


def transport(*, K: float, cost: float) -> float:
    """K * Opt, for a loss that is K-Lipschitz in the weights (Zhang, Liu and Tao, 2018).

    >>> transport(K=2.0, cost=0.25)
    0.5
    """
    _at_least(0, K=K, cost=cost)
    return math.inf if math.inf in (K, cost) else K * cost


def _at_least(least: int, **values: float) -> None:
    for name, value in values.items():
        if not value >= least:
            hint = " Clamp a negative estimate at 0 first." if name == "information" else ""
            raise ValueError(f"`{name}` must be at least {least}, not {value!r}.{hint}")
