"""Extrapolates a learning curve with loss = a + b n^g, as Hoiem et al. (2021) do."""

from typing import NamedTuple

import numpy as np

# The paper stops at -1. Least squares with few examples per feature falls faster, and would be carried on too far.
_EXPONENTS = np.arange(-400, 0) / 100
_USUAL_EXPONENT, _PENALTY = -0.5, 5
# The 95% point of chi-squared with one degree of freedom.
_PLAUSIBLE = 3.84


class Extrapolation(NamedTuple):
    """A fitted curve. For a given exponent its value at any size is a weighted sum of the measured losses.

    Attributes:
        weights: [sizes]. Those for the size that was asked for, with the best exponent.
        plausible: [exponents, sizes]. The same with every exponent that the measurements leave open.
        residuals: [sizes]. The measured losses minus the fitted ones.
        misfit: The sum of their squares, each over its variance.
    """

    weights: np.ndarray
    plausible: np.ndarray
    residuals: np.ndarray
    misfit: float


def extrapolate(sizes: np.ndarray, losses: np.ndarray, variances: np.ndarray, size: float) -> Extrapolation:
    """Fit the losses at three or more sizes, whose single trainings have these variances, and go on to `size`.

    So few points barely fix the exponent, so it is drawn towards that of a curve without a floor.

    >>> sizes = np.array([100, 400, 1600])
    >>> losses = 0.1 + 4 / np.sqrt(sizes)
    >>> round(float(extrapolate(sizes, losses, np.full(3, 1e-7), 6400).weights @ losses), 6)
    0.15
    """
    powers = (np.append(sizes, size) / sizes.max()) ** _EXPONENTS[:, None]
    design, scale = np.stack([np.ones_like(powers), powers], axis=-1), variances**-0.5
    # [exponents, sizes + 1, sizes]: from the measured losses to the fitted ones.
    hats = design @ np.linalg.pinv(design[:, :-1] * scale[:, None]) * scale
    residuals = losses - hats[:, :-1] @ losses
    misfits = (residuals**2 / variances).sum(axis=1)
    best = int(np.argmin(misfits + _PENALTY * np.abs(_EXPONENTS - _without_a_floor(sizes, losses))))
    plausible = hats[misfits <= max(misfits.min() + _PLAUSIBLE, misfits[best]), -1]
    return Extrapolation(hats[best, -1], plausible, residuals[best], float(misfits[best]))


def _without_a_floor(sizes: np.ndarray, losses: np.ndarray) -> float:
    """The exponent of b n^g at the three largest sizes.

    The paper draws every fit towards -0.5. That gives a weak learner's slow curve a high floor, and so too little gain.
    """
    if losses[-3:].min() <= 0:
        return _USUAL_EXPONENT
    return float(np.polyfit(np.log(sizes[-3:]), np.log(losses[-3:]), 1)[0])
