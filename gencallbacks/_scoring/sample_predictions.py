"""A sample of a module's predictions, by which the user's metric is checked before any training."""

from dataclasses import replace

import numpy as np

from gencallbacks._estimators.performance import Predictions
from gencallbacks._examples.examples import Examples
from gencallbacks._scoring.eval_module import EvalModule
from gencallbacks._scoring.predictions import MOST_OUTPUTS
from gencallbacks._scoring.scorers import Scorer
from gencallbacks._store.pool_arrays import MOST_PREDICTED, prediction_arrays

WHY_NO_PREDICTIONS = (
    "none can be read. They are the two sides of one loss function of torch, such as `F.mse_loss`, or of a "
    f"subtraction. A regression may have {MOST_OUTPUTS} numbers for an example, and {MOST_PREDICTED:,} in all. Pass a "
    "`loss_fn` that makes one such call, or compute your metric with `measure`."
)
_SAMPLED = 64


def sample_predictions(evaluator: EvalModule, scorer: Scorer, examples: Examples) -> Predictions | None:
    """The predictions on a few of the examples, as they will be stored for all. None if there will be none."""
    some = examples.sample.take(np.arange(min(len(examples.sample), _SAMPLED)))
    arrays = prediction_arrays(scorer.score(evaluator, some, scorer.with_predictions(len(examples))))
    found = Predictions.of(arrays)
    return None if found is None else replace(found, classes=scorer.classes or found.classes)
