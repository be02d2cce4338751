"""Distances between two distributions on equally spaced levels from 0 to 1."""

from itertools import product

import numpy as np
from scipy.special import rel_entr


def ladder(P: np.ndarray, Q: np.ndarray) -> dict[str, np.ndarray]:
    """Several distances between distributions [..., levels], each in the form in which it bounds E_Q - E_P.

    gap <= w1 <= tv <= hellinger; tv <= kl <= chi2; w1 <= prokhorov; gap <= bounded_lipschitz.

    >>> rungs = ladder(np.array([0.9, 0.1]), np.array([0.6, 0.4]))
    >>> [round(float(rungs[name]), 3) for name in ("gap", "w1", "tv", "prokhorov")]
    [0.3, 0.3, 0.3, 0.6]
    """
    levels = np.linspace(0, 1, P.shape[-1])
    w1 = np.abs(np.cumsum(P - Q, axis=-1)[..., :-1]).sum(axis=-1) * levels[1]
    with np.errstate(divide="ignore", invalid="ignore"):
        chi2 = np.where(P == Q, 0, (P - Q) ** 2 / Q).sum(axis=-1)
    return {
        "gap": (Q - P) @ levels,
        "w1": w1,
        "tv": np.abs(P - Q).sum(axis=-1) / 2,
        "hellinger": np.linalg.norm(np.sqrt(P) - np.sqrt(Q), axis=-1),
        "kl": np.sqrt(np.maximum(rel_entr(P, Q).sum(axis=-1), 0) / 2),
        "chi2": np.sqrt(np.log1p(chi2) / 2),
        "prokhorov": 2 * _prokhorov(P, Q, levels),
        # A 1-Lipschitz function on [0, 1] can be shifted to lie within [-1, 1], so the limit on its size never binds.
        "bounded_lipschitz": w1,
    }


def _prokhorov(P: np.ndarray, Q: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """The Prokhorov distance: the least e with P(A) <= Q(within e of A) + e for every set A.

    A set widens only when e reaches a distance between levels, so only those need trying.
    """
    sets = np.array(list(product([0.0, 1.0], repeat=len(levels))))
    steps = np.abs(np.arange(len(levels))[:, None] - np.arange(len(levels)))
    excess = [(P @ sets.T - Q @ (sets @ (steps <= reach) > 0).T).max(axis=-1) for reach in range(len(levels))]
    return np.min([np.maximum(radius, each) for radius, each in zip(levels, excess, strict=True)], axis=0)
