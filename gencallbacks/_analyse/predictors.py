"""The usual cheap predictors of the gap, which need no resampling. Each is a mean over the runs."""

import numpy as np

from gencallbacks._analyse.ensemble import Ensemble
from gencallbacks._analyse.gap import sides
from gencallbacks._analyse.quantities import over_runs, unavailable
from gencallbacks._report import Quantity


def predictors(ensemble: Ensemble) -> dict[str, Quantity]:
    unknown = np.full((1, 3), np.nan)
    ends = [[run.trajectory.get(name, unknown)[-1] for name in ensemble.layers] or unknown for run in ensemble.runs]
    norm, distance, _ = np.linalg.norm(np.array(ends, dtype=np.float64), axis=1).T
    spectral = [run.spectral[0] for run in ensemble.runs if run.spectral is not None]
    count = Quantity(value=ensemble.reference.parameters, status="ok", note="Trained ones; exact, so no interval.")
    margins = np.quantile(sides(ensemble.score, ensemble.coins)[0], 0.1, axis=1)
    return {
        "parameters": count if count.value else unavailable("the learner has no layers."),
        "weight_norm": over_runs(norm, "weights"),
        "distance": over_runs(distance, "weights", "From the initial weights."),
        "log_spectral_product": over_runs(spectral, "", "log10 of the product of the matrices' spectral norms."),
        "margin": over_runs(margins, "", "The 10th percentile of the training examples' scores.")
        if ensemble.request.classification
        else unavailable("the learner is no classifier."),
    }
