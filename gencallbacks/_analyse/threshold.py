"""The threshold learner, whose transport cost and gap have closed forms.

x is uniform on [0, 1] and y = 1[x >= a]. W is the largest x with y = 0, or 0 if there is none.
"""

import numpy as np

from gencallbacks._analyse.gap import sides
from gencallbacks._estimators.intervals import Estimate, mean_of_samples
from gencallbacks._estimators.transport import coupling_costs

_POOLS = 400_000
_EXAMPLES = 40_000_000
_CHUNK = 1_000_000


def exact_transport(n: int, a: float) -> float:
    """Opt = E_z W1(P_W, P_W|z). The expected gap is exactly half of it.

    >>> round(exact_transport(10, 0.6), 8)
    0.01514669
    """
    b = 1 - a
    return 2 * ((1 - b ** (n + 1)) / (n + 1) - (1 - b ** (n + 2)) / (n + 2))


def shortcut_transport(n: int, a: float) -> float:
    """The cost if P_W|z were a point mass at x (at 0 if y = 1): (1 - a) E W + the integral of E|W - x| over [0, a].

    >>> round(shortcut_transport(10, 0.6), 4)
    0.3442
    """
    b = 1 - a
    mean = a - (1 - b ** (n + 1)) / (n + 1)
    return mean - a**2 / 2 + 2 * ((1 - b ** (n + 2)) / (n + 2) - a * b ** (n + 1)) / (n + 1)


def simulate(n: int, a: float) -> tuple[Estimate, Estimate, int]:
    """The upper transport cost and the gap, estimated as in a study, and the number of pools behind them.

    Each pool gets one run and all of its n twins. For this learner the twins' coupling is optimal.
    """
    rng = np.random.default_rng(0)
    pools, step = min(_POOLS, _EXAMPLES // n), max(_CHUNK // n, 1)
    costs, gaps = [], []
    for start in range(0, pools, step):
        x = rng.random((min(step, pools - start), n, 2))
        coins = rng.integers(0, 2, x.shape[:2])
        own, partners = sides(np.where(x < a, x, 0), coins)
        second, w = np.sort(np.pad(own, ((0, 0), (1, 0))), axis=1)[:, -2:].T[..., None]
        twins = np.maximum(np.where(own == w, second, w), partners)
        costs.append(coupling_costs(twins[..., None], w[..., None]).mean(axis=1))
        # The example at w itself is misclassified, but at no cost.
        loss = np.where((x >= w[..., None]) != (x >= a), np.abs(x - w[..., None]), 0)
        train, heldout = sides(loss, coins)
        gaps.append((heldout - train).mean(axis=1))
    return mean_of_samples(np.concatenate(costs)), mean_of_samples(np.concatenate(gaps)), pools
