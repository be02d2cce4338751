"""The direct estimate: can a layer's raw weights tell which training set they came from?"""

import numpy as np
from scipy.special import digamma

from gencallbacks._analyse.quantities import measured, unavailable
from gencallbacks._analyse.runs import Runs
from gencallbacks._estimators.intervals import mean_of_samples
from gencallbacks._estimators.knn import distances, ross_distance_nulls, ross_distance_terms
from gencallbacks._report.quantity import Quantity

_NEIGHBOURS = 3
# With one repeat there are only 105 ways to pair eight runs, so the usual 99 nulls would often draw the true one.
_NULLS = 199


def direct(runs: Runs, layer: str, rng: np.random.Generator) -> Quantity:
    """The information between a layer's weights and which training set was used, from the runs that were repeated."""
    repeated = {repeat.job.run for repeat in runs.repeats}
    trainings = [run for run in (*runs.runs, *runs.repeats) if run.job.run in repeated]
    labels = np.array([run.job.run for run in trainings])
    sizes = np.unique(labels, return_counts=True)[1]
    if np.sum(sizes > 1) < 2:
        return unavailable("it needs runs that share a training set. Set `repeats` to 1 or more.", "nats")
    if not all(run.weights for run in trainings):
        return unavailable(runs.failure("weights"), "nats")
    distance = distances(np.stack([run.weights[layer] for run in trainings]))
    terms = ross_distance_terms(labels, distance, k=_NEIGHBOURS, rng=rng)
    nulls = ross_distance_nulls(labels, distance, _NULLS, k=_NEIGHBOURS, rng=rng)
    sizes = sizes[sizes > 1]
    note = f"From the raw weights of {len(trainings)} runs on {len(sizes)} training sets. No bound uses it."
    ceiling = float(digamma(sizes.sum()) - np.average(digamma(sizes), weights=sizes))
    return measured(mean_of_samples(terms), "nats", note, nulls=nulls, ceiling=ceiling)
