"""The table of analyses: every number of the whole network that is not a bound.

To add one, write a function from `Inputs` to a `Quantity`, and give it an entry whose key starts with "predictors/".
It then appears in `Report.predictors`, and from there in the terminal, the page, the loggers and the sweeps' tables.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import numpy as np

from gencallbacks._analyse import contraction, predictions, transport
from gencallbacks._analyse.gap import mean_loss, sides
from gencallbacks._analyse.inputs import (
    CLASSIFIER,
    GRADIENTS,
    LAYERS,
    LOSS_RANGE,
    TWINS,
    WEIGHTS,
    Inputs,
    Need,
    arrays,
    first_unmet,
)
from gencallbacks._analyse.quantities import measured, over_runs, unavailable
from gencallbacks._analyse.runs import Runs
from gencallbacks._report.quantity import Quantity, RestatesGap


@dataclass(frozen=True)
class Analysis:
    """An entry of the table.

    Attributes:
        compute: A function from `Inputs` to the quantity. It is called only if the needs are met.
        restates_gap: "yes" if it is computed from the training and held-out losses themselves, so that it follows the
            gap by construction; "partly" if they are among its inputs; otherwise "no".
        needs: What the study must have, besides enough runs. The first that it lacks makes the quantity unavailable.
        unit: The unit of the quantity when it is unavailable.
        on_curve: Whether it is computed at each checkpoint too. It then needs a field in `CurvePoint`.
    """

    compute: Callable[..., Quantity]
    _: KW_ONLY
    restates_gap: RestatesGap
    needs: tuple[Need, ...] = ()
    unit: str = ""
    on_curve: bool = False

    def evaluate(self, inputs: Inputs, **options: int) -> Quantity:
        """The quantity, or an unavailable one that says what the study lacks."""
        return first_unmet(self.needs, inputs, self.unit) or self.compute(inputs, **options)


def _gap(inputs: Inputs) -> Quantity:
    note = "Each example's mean loss in runs without it minus that in runs with it, averaged over the examples."
    return measured(inputs.gap, "loss", note if inputs.runs.epoch is None else "")


def _heldout_loss(inputs: Inputs) -> Quantity:
    return mean_loss(sides(inputs.runs.loss, inputs.runs.coins)[1], inputs.runs.coins, inputs.runs.reported_range)


def _critical_eta(inputs: Inputs) -> Quantity:
    return contraction.critical_eta(inputs.chain.information, inputs.loss, H=inputs.H, n=inputs.runs.n)


def _parameters(inputs: Inputs) -> Quantity:
    count = Quantity(value=inputs.runs.parameters, status="ok", note="Trained ones; exact, so no interval.")
    return count if count.value else unavailable("the learner has no layers.")


def _weight_norm(inputs: Inputs) -> Quantity:
    return over_runs(_final_norms(inputs.runs)[0], "weights")


def _distance(inputs: Inputs) -> Quantity:
    return over_runs(_final_norms(inputs.runs)[1], "weights", "From the initial weights.")


def _final_norms(runs: Runs) -> np.ndarray:
    """[3, runs]: the norm of the trained weights, of their distance from the start and of their last step."""
    names = [f"trajectory/{layer}" for layer in runs.layers]
    if not names or not runs.has(*names):
        return np.full((3, 1), np.nan)
    by_layer = [[run.final[name][-1] for name in names] for run in runs.runs]
    return np.linalg.norm(np.array(by_layer, dtype=np.float64), axis=1).T


def _log_spectral_product(inputs: Inputs) -> Quantity:
    values = [array[0] for array in inputs.runs.each("spectral")]
    reason = inputs.runs.failure("spectral")
    if len(values) < 2 and reason:
        return unavailable(reason)
    return over_runs(values, "", "log10 of the product of the matrices' spectral norms.")


def _margin(inputs: Inputs) -> Quantity:
    train_scores, _ = sides(inputs.runs.stack("score"), inputs.runs.coins)
    labelled, _ = sides(np.broadcast_to(inputs.runs.weight > 0, inputs.runs.loss.shape), inputs.runs.coins)
    note = "The 10th percentile of the training examples' scores."
    return over_runs(np.nanquantile(np.where(labelled, train_scores, np.nan), 0.1, axis=1), "", note)


_GRADIENT_NORMS = Need(
    lambda inputs: transport.has_checked_gradients(inputs.runs),
    "the score has no finite gradient at the trained weights, or an earlier version stored the runs.",
    arrays=("gradient_norm",),
)
_PROJECTIONS = arrays(
    "projection",
    reason="the score has no finite gradient at the initial weights, or an earlier version stored the runs.",
    unit="weights",
)
_SIGNAL = Need(
    lambda inputs: LOSS_RANGE.is_met(inputs) and inputs.bounded_gap.low > 0 and not inputs.chain.information.is_noise,
    "it needs a gap that is clearly above 0, a loss range, and information that is not noise.",
)

# By the key under which each is logged. Entries that share a random stream draw from it in this order.
ANALYSES = {
    "gap": Analysis(_gap, restates_gap="yes", unit="loss", on_curve=True),
    "train_loss": Analysis(lambda i: i.train_loss, restates_gap="partly", unit="loss", on_curve=True),
    "heldout_loss": Analysis(_heldout_loss, restates_gap="yes", unit="loss", on_curve=True),
    # The information in the weights is at least that in the loss, and is read from the held-out scores too.
    "information": Analysis(lambda i: i.chain.information, restates_gap="partly", unit="nats", on_curve=True),
    "information_in_outputs": Analysis(lambda i: i.chain.in_outputs, restates_gap="partly", unit="nats", on_curve=True),
    "information_in_loss": Analysis(lambda i: i.in_loss, restates_gap="yes", unit="nats", on_curve=True),
    "eta": Analysis(lambda i: i.chain.eta, restates_gap="partly", on_curve=True),
    "critical_eta": Analysis(_critical_eta, restates_gap="partly", needs=(_SIGNAL,)),
    "transport/lower": Analysis(
        transport.lower, restates_gap="partly", needs=(LAYERS, GRADIENTS, _PROJECTIONS), on_curve=True
    ),
    "transport/upper": Analysis(transport.upper, restates_gap="no", needs=(LAYERS, TWINS), on_curve=True),
    "transport/K": Analysis(
        transport.lipschitz_constant, restates_gap="no", needs=(LAYERS, GRADIENTS, _GRADIENT_NORMS)
    ),
    "transport/R": Analysis(transport.diameter, restates_gap="no", needs=(LAYERS, WEIGHTS)),
    "transport/clouds": Analysis(transport.between_clouds, restates_gap="no", needs=(LAYERS, WEIGHTS)),
    "transport/predictions/lower": Analysis(predictions.lower, restates_gap="partly", needs=predictions.NEEDS),
    "transport/predictions/plug_in": Analysis(predictions.plug_in, restates_gap="partly", needs=predictions.NEEDS),
    "transport/predictions/twins": Analysis(predictions.twins, restates_gap="no", needs=predictions.NEEDS),
    "predictors/parameters": Analysis(_parameters, restates_gap="no"),
    "predictors/weight_norm": Analysis(_weight_norm, restates_gap="no"),
    "predictors/distance": Analysis(_distance, restates_gap="no"),
    "predictors/log_spectral_product": Analysis(_log_spectral_product, restates_gap="no"),
    "predictors/margin": Analysis(_margin, restates_gap="no", needs=(CLASSIFIER,)),
}
