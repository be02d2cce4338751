"""A sample of a module's predictions, by which the user's metric is checked before any training."""

from dataclasses import replace

import numpy as np

from gencallbacks._estimators.performance import Predictions
from gencallbacks._record.compared import MOST_OUTPUTS
from gencallbacks._record.eval_module import EvalModule
from gencallbacks._record.examples import Examples
from gencallbacks._record.pool_arrays import MOST_PREDICTED, prediction_arrays
from gencallbacks._record.scorers import Scorer

WHY_NO_PREDICTIONS = (
    "none can be read. They are the two sides of one loss function of torch, such as `F.mse_loss`, or of a "
    f"subtraction. A regression may have {MOST_OUTPUTS} numbers for an example, and {MOST_PREDICTED:,} in all. Pass a "
    "`loss_fn` that makes one such call, or compute your metric with `measure`."
)
_SAMPLED = 64


def sample_predictions(host: EvalModule, scorer: Scorer, examples: Examples) -> Predictions | None:
    """The predictions on a few of the examples, as they will be stored for all. None if there will be none."""
    some = examples.sample.take(np.arange(min(len(examples.sample), _SAMPLED)))
    arrays = prediction_arrays(scorer.score(host, some, scorer.with_predictions(len(examples))))
    found = Predictions.of(arrays)
    return None if found is None else replace(found, classes=scorer.classes or found.classes)
