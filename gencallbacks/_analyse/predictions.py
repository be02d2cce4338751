"""Transport in function space: how far training on an example moves a classifier's predicted probabilities.

The metric is their total variation at that example. The *soft error*, 1 minus the probability of the true class, then
has K = 1, so its gap is at most the cost. No estimate of the cost reads a label.
"""

from dataclasses import replace

import numpy as np

from gencallbacks._analyse.gap import gap
from gencallbacks._analyse.inputs import CLASSIFIER, Inputs, arrays
from gencallbacks._analyse.quantities import estimate_of, measured, unavailable
from gencallbacks._analyse.runs import Runs
from gencallbacks._analyse.status import BoundedLoss, unavailable_bound, with_status
from gencallbacks._estimators.intervals import Estimate, mean_of_grid, mean_of_skewed, rule_of_three
from gencallbacks._estimators.pairing import mutual_variance
from gencallbacks._estimators.transport import dual_terms, plug_in_terms, total_variation
from gencallbacks._groups import by_pair
from gencallbacks._plan import TWINS_FOR_PREDICTIONS
from gencallbacks._report.quantity import Bound, Quantity

NEEDS = (CLASSIFIER, arrays("probabilities", reason="the runs did not record their predicted probabilities."))
_LOSS = "soft error"
_ESTIMATES = ("lower", "plug_in", "twins")
# Each example takes a linear programme.
_MOST_PAIRS = 2000
_BLOCK = 2**20


def lower(inputs: Inputs) -> Quantity:
    """A lower estimate of the cost, from a 1-Lipschitz function that the other runs choose."""
    probabilities, trained = _predictions(inputs.runs)
    blocks = np.array_split(np.arange(trained.shape[1]), min(probabilities.size // _BLOCK + 1, trained.shape[1]))
    terms = np.hstack([dual_terms(probabilities[:, block].astype(np.float64), trained[:, block]) for block in blocks])
    found = measured(_mean(_by_pair(terms, inputs.runs).mean(axis=-1)), "loss", "Its expectation is at most the cost.")
    if found.is_clearly_positive:
        return found
    return replace(found, status="noise", note=f"Not distinguishable from 0. {found.note}")


def plug_in(inputs: Inputs) -> Quantity:
    """An upper estimate: the exact cost between the runs with each example and those without it."""
    terms = _by_pair(plug_in_terms(*_predictions(inputs.runs)), inputs.runs).mean(axis=-1)
    coins = inputs.runs.coins[:, : terms.shape[1]]
    varies = coins.min(axis=0) != coins.max(axis=0)
    if varies.sum() < 2:
        return unavailable("too few examples were both trained on and held out.", "loss")
    note = "Its expectation is at least the cost, and falls towards that with more runs."
    estimate = _mean(terms[:, varies])
    return measured(estimate._replace(low=max(estimate.low, 0)), "loss", note)


def twins(inputs: Inputs) -> Quantity:
    """The paper's own bound, with one metric for all examples: the largest change of a prediction over the pool."""
    runs, changes = inputs.runs, []
    by_number = {run.job.run: run for run in runs.runs}
    for twin in runs.twins:
        if twin.job.run in by_number and "probabilities" in twin.final:
            own, theirs = twin.final["probabilities"], by_number[twin.job.run].final["probabilities"]
            if len(own) < len(runs.labelled_rows):
                return unavailable("the whole pool's probabilities are too many to be stored. Lower `n`.", "loss")
            changes.append(total_variation(own, theirs).max())
    if len(changes) < TWINS_FOR_PREDICTIONS:
        return unavailable(f"it needs {TWINS_FOR_PREDICTIONS} finished twins. Raise `twins`.", "loss")
    if not any(changes):
        return unavailable("no twin changed a prediction, which does not show a cost of 0. Raise `twins`.", "loss")
    note = f"The largest change of a prediction in the pool when one example is exchanged, over {len(changes)} twins."
    return measured(mean_of_skewed(np.array(changes), 1.0), "loss", note)


def bound(inputs: Inputs) -> Bound:
    """The plug-in estimate, as a bound on the gap of the soft error. Its interval spans the bracket."""
    runs, found = inputs.runs, {key: inputs.results[f"transport/predictions/{key}"] for key in _ESTIMATES}
    if found["plug_in"].value is None:
        return unavailable_bound(found["plug_in"].reason or "", _LOSS)
    probabilities, _ = _predictions(runs)
    rows = np.arange(probabilities.shape[1])
    soft = _by_pair(1 - probabilities[:, rows, runs.pool["labels"][rows].clip(0)].astype(np.float64), runs)
    loss = BoundedLoss(_LOSS, inputs.loss.B, gap(soft, runs.coins[:, : soft.shape[1]], runs.loss_range))
    least, most = estimate_of(found["lower"]), estimate_of(found["plug_in"])
    estimate = Estimate(most.value, float(np.clip(least.low, 0, most.low)), most.high)
    used = {"K": 1.0, **{key: each.value for key, each in found.items() if each.value is not None}}
    note = (
        "How far training on an example moves its predicted probabilities. It bounds the gap of every expected cost "
        "in [0, 1] at once. The interval runs from the lower estimate's lower end to the plug-in's upper end."
    )
    return with_status(estimate, loss, used, note, proven=True)


def _predictions(runs: Runs) -> tuple[np.ndarray, np.ndarray]:
    """The probabilities [runs, rows, classes] of the first pairs' rows, and whether each run trained on each row."""
    classes = runs.runs[0].final["probabilities"].shape[1]
    pairs = min(_MOST_PAIRS, max(_BLOCK * runs.n // (len(runs.group_of_row) * classes), 1))
    most = int(np.sum(runs.group_of_row < 2 * pairs))
    probabilities = np.stack([run.final["probabilities"][:most] for run in runs.runs])
    return probabilities, runs.trained_rows[:, : probabilities.shape[1]]


def _by_pair(values: np.ndarray, runs: Runs) -> np.ndarray:
    """Values [runs, rows] as [runs, pairs, 2], weighted as the losses are."""
    rows = values.shape[1]
    members = int(runs.group_of_row[rows - 1]) + 1
    sizes = None if runs.sizes is None else runs.sizes[:members]
    return by_pair(values, runs.labelled_rows[:rows], sizes) * runs.weight[: members // 2]


def _mean(terms: np.ndarray) -> Estimate:
    """The mean of terms [runs, pairs]. If they never vary, a few pairs that were not seen could still differ."""
    estimate = mean_of_grid(terms, mutual_variance(terms))
    return estimate._replace(high=estimate.high or rule_of_three(terms.shape[1]))
