"""The table of bounds, and the bounds of Zhang, Liu and Tao (2018). Those of other papers are in `other_bounds`.

To add one, write a function from `Inputs` to a `Bound`, ending in `with_status`, and give it an entry. The entry's
`role` and `restates_gap` travel in the report, so no display needs to know its key.
"""

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np

from gencallbacks import bounds as formulas
from gencallbacks._analyse import contraction, other_bounds, predictions
from gencallbacks._analyse.inputs import LOSS_RANGE, LOSS_TRANSPORT, Inputs, Need, arrays, first_unmet
from gencallbacks._analyse.quantities import estimate_of, non_negative
from gencallbacks._analyse.runs import Runs
from gencallbacks._analyse.status import BoundedLoss, unavailable_bound, with_status
from gencallbacks._analyse.transport import (
    FEW_TWINS,
    has_checked_gradients,
    lipschitz_constant,
    local_terms,
    loss_transport,
)
from gencallbacks._estimators.intervals import Estimate, mean_of_skewed
from gencallbacks._report.quantity import DOUBTS, Bound, RestatesGap, Role, Status, rare_outcomes
from gencallbacks._store.records import FunctionResults

# A gradient in half precision can pass an exact K by this factor.
_ROUNDING = 1.01


@dataclass(frozen=True)
class BoundEntry:
    """An entry of the table.

    Attributes:
        compute: A function from `Inputs` to the bound. It is called only if the needs are met.
        role: Where it is shown, and whether it is computed at each checkpoint; see `Bound`.
        restates_gap: Whether it follows the gap by construction; see `Bound`.
        needs: What the study must have, besides enough runs and a loss range. The first that it lacks makes the
            bound unavailable.
        only_if: Whether it applies to this kind of study, or to the constants that the user gave. If not, the report
            has no entry.
    """

    compute: Callable[[Inputs], Bound]
    _: KW_ONLY
    role: Role
    restates_gap: RestatesGap
    needs: tuple[Need, ...] = ()
    only_if: Callable[[Inputs], object] = lambda inputs: True

    def evaluate(self, inputs: Inputs) -> Bound:
        """The bound, or an unavailable one that says what the study lacks."""
        lack = first_unmet((LOSS_RANGE, *self.needs), inputs)
        if lack is None:
            bound = self.compute(inputs)
        else:
            bound = unavailable_bound(lack.reason or "", inputs.runs.request.loss, inputs.results["gap"].value)
        if bound.status == "ok" and self.restates_gap != "no":
            bound = replace(bound, note=f"{bound.note} {rare_outcomes(len(inputs.runs.runs))}")
        return replace(bound, role=self.role, restates_gap=self.restates_gap)


def _contraction(inputs: Inputs) -> Bound:
    return contraction.with_measured_eta(inputs.chain, inputs.loss, inputs.runs.n)


def _no_contraction(inputs: Inputs) -> Bound:
    return contraction.without_contraction(inputs.chain, inputs.loss, inputs.runs.n)


def _contraction_assumed(inputs: Inputs) -> Bound:
    note = "The paper's formula with K*R = 2B and your eta."
    return contraction.with_eta(inputs.assumed_eta or 1.0, inputs.chain, inputs.loss, inputs.runs.n, note)


def _contraction_weights(inputs: Inputs) -> Bound:
    K, R, loss = inputs.results["transport/K"].value, inputs.results["transport/R"].value, inputs.lipschitz_loss
    if K is None or R is None:
        reason = "it needs K and R. `gencallbacks report` takes --K and --R."
        return unavailable_bound(reason, loss.name, loss.gap.value)
    bound = contraction.with_measured_eta(inputs.chain, loss, inputs.runs.n, KR=K * R)
    doubt = DOUBTS[bound.status].note if bound.status in DOUBTS else ""
    note = f"As `contraction`, with max(K*R, 2B) for K*R. {doubt}".strip()
    return replace(bound, inputs={**bound.inputs, "K": K, "R": R}, note=note)


def _loss_information(inputs: Inputs) -> Bound:
    loss, n, nats = inputs.loss, inputs.runs.n, non_negative(inputs.in_loss)
    estimate = Estimate(*(formulas.loss_information(information=end, n=n, B=loss.B) for end in nats))
    used = {"H": 0, "eta": 1.0, "KR": 2 * loss.B, "B": loss.B, "information": nats.value, "n": n}
    note = (
        "The loss-difference bound B sqrt(2 I_loss / n) (Wang and Mao 2023), as estimated from these runs. It comes "
        "from the same losses as the gap, so reaching the gap confirms nothing."
    )
    # It does not inherit "saturated": n log 2 is the most that I_loss can be, so reaching it hides nothing.
    basis: Status = "noise" if inputs.in_loss.is_noise else "ok"
    return with_status(estimate, loss, used, note, proven=True, basis=basis)


def _transport_weights(inputs: Inputs) -> Bound:
    K, cost, loss = inputs.results["transport/K"].value, inputs.results["transport/upper"], inputs.lipschitz_loss
    if K is None or cost.value is None:
        return unavailable_bound("it needs K and the upper transport cost; see their notes.", loss.name, loss.gap.value)
    estimate = Estimate(*(formulas.transport(K=K, cost=end) for end in estimate_of(cost)))
    doubts = [*_doubts_on_K(inputs), *_doubts_on_distances(inputs.runs)]
    note, used = " ".join(["K times the upper transport cost.", *doubts]), {"K": K, "cost": cost.value}
    if cost.high is None:
        # There is no interval, so the bound cannot be called violated.
        bound = with_status(estimate._replace(high=float("inf")), loss, used, note, proven=False, basis=cost.status)
        return replace(bound, low=None, high=None, note=f"{bound.note} An interval needs {FEW_TWINS} twins.")
    return with_status(estimate, loss, used, note, proven=not doubts, basis=cost.status)


def _transport_local(inputs: Inputs) -> Bound:
    terms, loss = local_terms(inputs.runs), inputs.lipschitz_loss
    if not (np.isfinite(terms).all() and terms.any()):
        reason = "the twins have not moved, or the gradients of the examples that they dropped are 0 or not finite."
        return unavailable_bound(reason, loss.name, loss.gap.value)
    note = (
        f"The mean over {len(terms)} twins of the distance times the dropped example's own K, its gradient norm at the "
        "twin. It is a bound if scores are concave in the weights, as a linear model's are, which is not checked."
    )
    doubts = _doubts_on_distances(inputs.runs)
    # A term stands for a difference of two losses, which is at most B.
    estimate = mean_of_skewed(terms, loss.B)
    basis = inputs.results["transport/upper"].status
    return with_status(estimate, loss, {"twins": len(terms)}, " ".join([note, *doubts]), proven=False, basis=basis)


def _doubts_on_K(inputs: Inputs) -> Iterator[str]:
    """The reasons that K may be too low, as sentences."""
    runs = inputs.runs
    if inputs.given_K is None:
        yield "K is a lower estimate."
    elif has_checked_gradients(runs):
        seen = lipschitz_constant(inputs).value or 0
        if seen > _ROUNDING * inputs.given_K:
            yield f"Your K is too low: the gradient of an example's score has the norm {seen:.3g}."
    if not runs.weight.all():
        yield "Losses are scaled up to make up for examples without a label, and K is not."


def _doubts_on_distances(runs: Runs) -> Iterator[str]:
    """The reason that distances between runs may be too low, if there is one."""
    left_out = runs.outside_distances
    if left_out:
        named = left_out[0] + (f" and {len(left_out) - 1} more" if len(left_out) > 1 else "")
        yield f"The cost leaves out buffers and weights outside the layers, which the loss may depend on: {named}."


def _transport_loss(inputs: Inputs) -> Bound:
    runs, loss = inputs.runs, inputs.lipschitz_loss
    found = loss_transport(runs.lipschitz_loss, runs.coins, loss.B, inputs.stream(LOSS_TRANSPORT))
    if found is None:
        return unavailable_bound("no example was both trained on and held out.", loss.name)
    # The inequality is exact against these examples' own gap, so that is the gap to be judged by.
    loss = replace(loss, gap=Estimate(found.gap, found.gap - 1e-12, found.gap))
    cost = estimate_of(found.cost)
    used = {"K": 1.0, "cost": cost.value, "examples": found.examples, "skipped": found.skipped}
    bound = with_status(cost, loss, used, found.cost.note, proven=True, basis=found.cost.status)
    return replace(bound, null=found.cost.null)


def own_bounds(inputs: Inputs, results: FunctionResults) -> dict[str, Bound]:
    """What the user's `bounds` gave, each set against the report's gap. Nothing shows that their formula is proven."""
    runs, found = inputs.runs, {}
    if runs.enough:
        for name, value, low, high, reason in results.bounds:
            if results.runs != len(runs.runs):
                reason = (
                    f"your function has seen {results.runs} runs, and there are {len(runs.runs)}. Run the script again."
                )
            if reason:
                bound = unavailable_bound(reason, runs.request.loss, inputs.gap.value)
            else:
                width = np.inf if runs.reported_range is None else float(np.ptp(runs.reported_range))
                loss, estimate = BoundedLoss(runs.request.loss, width, inputs.gap), Estimate(value, value, value)
                estimate = estimate if low is None else Estimate(value, low, high)
                bound = replace(
                    with_status(estimate, loss, {}, "From your function.", proven=False), low=low, high=high
                )
            found[name] = replace(bound, role="own")
    return found


_PREDICTIONS = arrays("predicted", reason="it needs a classifier's predicted classes, and no `groups`.")

# By key, in the order in which they are shown.
BOUNDS = {
    "contraction": BoundEntry(_contraction, role="headline", restates_gap="partly"),
    "no_contraction": BoundEntry(_no_contraction, role="curve", restates_gap="partly"),
    "loss_information": BoundEntry(_loss_information, role="curve", restates_gap="yes"),
    "contraction_weights": BoundEntry(_contraction_weights, role="listed", restates_gap="partly"),
    "transport_predictions": BoundEntry(
        predictions.bound,
        role="listed",
        restates_gap="partly",
        needs=predictions.NEEDS,
        only_if=lambda inputs: inputs.runs.request.classification,
    ),
    "transport_weights": BoundEntry(_transport_weights, role="listed", restates_gap="no"),
    "transport_local": BoundEntry(
        _transport_local,
        role="comparison",
        restates_gap="partly",
        # Its terms are more skewed than the distances, so a few twins would mostly give too low a mean.
        only_if=lambda inputs: len(local_terms(inputs.runs)) >= FEW_TWINS,
    ),
    "transport_loss": BoundEntry(_transport_loss, role="listed", restates_gap="yes"),
    "contraction_assumed": BoundEntry(
        _contraction_assumed, role="listed", restates_gap="partly", only_if=lambda inputs: inputs.assumed_eta
    ),
    "f_cmi": BoundEntry(other_bounds.f_cmi, role="comparison", restates_gap="partly", needs=(_PREDICTIONS,)),
    "e_cmi": BoundEntry(other_bounds.e_cmi, role="comparison", restates_gap="yes"),
    "variance": BoundEntry(other_bounds.variance, role="comparison", restates_gap="yes"),
    "binary_js": BoundEntry(other_bounds.binary_js, role="comparison", restates_gap="yes"),
    "vc": BoundEntry(other_bounds.vc, role="listed", restates_gap="no", only_if=lambda inputs: inputs.vc_dimension),
}
