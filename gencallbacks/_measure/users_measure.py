"""Runs the user's `measure` on a trained copy."""

from collections.abc import Callable, Mapping

import numpy as np
import torch

from gencallbacks._errors import SetupError
from gencallbacks._examples.examples import Examples
from gencallbacks._loaders.spec import subset_of
from gencallbacks._plan import Job, Plan
from gencallbacks._scoring.averagers import WeightAveragers, copy_to_score
from gencallbacks._scoring.eval_module import EvalModule
from gencallbacks._state.weights import as_array, lay_out_convolutions
from gencallbacks._user_functions import call_with, checked_name, name_of

_MOST_NUMBERS = 2**23


def measure_module(
    measure: Callable[..., object], evaluator: EvalModule, pool: Examples, plan: Plan, job: Job
) -> dict[str, np.ndarray]:
    """The results for the evaluator's weights, which are those of this job. The function may change its module."""
    module = copy_to_score(evaluator.module, WeightAveragers())[0]
    lay_out_convolutions(module, torch.contiguous_format)
    trained = np.isin(plan.pool_positions(), plan.subset(job))
    evaluator.seed(plan.seed_of(job))
    with torch.enable_grad():
        return measured_arrays(measure, module, subset_of(pool.dataset, pool.indices[trained]))


def measured_arrays(measure: Callable[..., object], model: object, data: object) -> dict[str, np.ndarray]:
    """What `measure` gives for a model and its training data, as "measured/<name>"."""
    result = call_with(measure, model, data)
    named = result if isinstance(result, Mapping) else {name_of(measure, "measure"): result}
    found = {}
    for name, value in named.items():
        array = as_array(value) if isinstance(value, torch.Tensor) else np.asarray(value)
        if array.dtype.kind not in "biuf" or array.size > _MOST_NUMBERS:
            raise SetupError(
                f"`measure` must return a number, an array of at most {_MOST_NUMBERS:,}, or a dict of those, and "
                f"{name!r} is {type(value).__name__} of size {array.size}."
            )
        found[f"measured/{checked_name('measure', name)}"] = array.astype(np.float64)
    return found
