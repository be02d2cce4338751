"""A linear map to fewer dimensions that keeps Euclidean distances."""

import numpy as np


def sketch(points: np.ndarray, width: int) -> np.ndarray:
    """Count sketch of the rows of [N, d] to [N, width]. The same d and width always give the same map.

    Each coordinate gets a random sign and a random one of `width` slots. Squared distances are unbiased, and a
    distance has a relative standard deviation of at most about 1 / sqrt(2 width).
    """
    size = points.shape[1]
    bits = np.random.PCG64(np.random.SeedSequence([size, width])).random_raw(size)
    slot = ((bits >> np.uint64(1)) % np.uint64(width)).astype(np.int64)
    sign = (bits & np.uint64(1)).astype(np.float32) * 2 - 1
    return np.stack([np.bincount(slot, row * sign, width) for row in points]).astype(points.dtype)
