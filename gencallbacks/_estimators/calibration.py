"""Turns raw witnesses into the cascade's features, with the help of what other runs make of the same example."""

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata

# Values that agree in so many leading bits count as equal. The rest depends on how batches round.
_BITS = 16


def normal_scores(values: np.ndarray) -> np.ndarray:
    """Values [..., examples, k] by their ranks among the examples, on the scale of a standard normal variable.

    >>> normal_scores(np.array([[5.0], [1e9], [-3.0]])).ravel().round(2).tolist()
    [0.0, 0.67, -0.67]
    """
    mantissa, exponent = np.frexp(np.nan_to_num(values.astype(np.float64), posinf=1e300, neginf=-1e300))
    ranks = rankdata(np.ldexp(np.round(mantissa * 2**_BITS), exponent - _BITS), axis=-2)
    return ndtri(ranks / (values.shape[-2] + 1))


def side_means(values: np.ndarray, member: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For values [runs, examples, k], each example's means in the *other* runs with it, and in those without it.

    Each side has half a count at the mean of both, so that an empty one has a mean too.
    """
    # A run is left out by a weight of 0. Subtracting its row from a total would leave its coin in the rounding.
    others, trained = 1 - np.eye(len(values)), member[..., None].astype(np.float64)
    both = np.tensordot(others, values, 1) / (len(values) - 1)
    with_it, without_it = (
        (np.tensordot(others, values * side, 1) + both / 2) / (np.tensordot(others, side, 1) + 0.5)
        for side in (trained, 1 - trained)
    )
    return with_it, without_it


def among_runs(values: np.ndarray, member: np.ndarray) -> np.ndarray:
    """The features [runs * examples, 4 k] of several runs' witnesses [runs, examples, k].

    They are the normal score, its distance from the middle of the example's two sides, how far those are apart, and the
    product of the last two.
    """
    scores = normal_scores(values)
    with_it, without_it = side_means(scores, member)
    centred, shift = scores - (with_it + without_it) / 2, with_it - without_it
    return np.concatenate([scores, centred, shift, centred * shift], axis=-1).reshape(member.size, -1)


def beside_runs(own: np.ndarray, theirs: np.ndarray, unseen: np.ndarray) -> np.ndarray:
    """The features [examples, 3 k] of one model's witnesses [examples, k], given those of runs [runs, examples, k].

    They are the normal score, its mean in the runs for which the example is `unseen`, and the difference.
    """
    scores, counted = normal_scores(own), unseen[..., None]
    usual = (normal_scores(theirs) * counted).sum(axis=0) / np.maximum(counted.sum(axis=0), 1)
    return np.hstack([scores, usual, scores - usual])
