"""Ross's estimator as one call on raw samples, for comparisons with other libraries."""

import numpy as np

from gencallbacks._estimators.knn import distances, ranks, ross_distance_terms, ross_sorted_terms


def ross(labels: np.ndarray, values: np.ndarray, *, k: int = 3, rank: bool = True, seed: int = 0) -> float:
    """I(label; value) in nats, for discrete labels [N] and continuous values [N] or [N, d].

    With `rank`, each column is first replaced by its ranks. Without, values [N] must be free of ties.
    """
    rng, values = np.random.default_rng(seed), np.asarray(values, dtype=np.float64)
    if rank:
        values = np.apply_along_axis(ranks, 0, values, rng)
    if values.ndim > 1:
        return float(ross_distance_terms(labels, distances(values), k=k, rng=rng).mean())
    order = np.argsort(values)
    return float(ross_sorted_terms(np.asarray(labels)[order], values[order], k=k).mean())
