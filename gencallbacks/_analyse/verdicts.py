"""The bounds of a report, each with the status that says how far it can be trusted."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from gencallbacks import bounds
from gencallbacks._analyse.quantities import estimate_of, theorems_information
from gencallbacks._analyse.transport import LossTransport
from gencallbacks._estimators.intervals import Estimate
from gencallbacks._report import Bound, Quantity, Status, Transport

KEYS = (
    "contraction",
    "no_contraction",
    "loss_information",
    "contraction_weights",
    "transport_weights",
    "transport_loss",
)
_ONE = Estimate(1.0, 1.0, 1.0)
_MEANING = {
    "noise": "What it rests on is not distinguishable from noise: read it as at most `high`, not as its value.",
    "saturated": "The information is at the estimator's ceiling, so the formula's true value may be far larger.",
    "violated": "It is below the observed gap, beyond both intervals.",
    "vacuous": "It is beyond the range of the loss, so it says nothing.",
    "unproven": "No theorem covers this value.",
}


@dataclass(frozen=True)
class Target:
    """A bounded loss: its name, the width B of its range, its observed gap and its information I_loss."""

    name: str
    B: float
    gap: Estimate
    information: Quantity


@dataclass(frozen=True, kw_only=True)
class Ingredients:
    n: int
    H: int
    eta: Quantity
    assumed_eta: float | None
    information: Quantity
    transport: Transport
    K_is_given: bool
    loss_transport: LossTransport
    loss: Target
    lipschitz: Target


def all_bounds(parts: Ingredients) -> dict[str, Bound]:
    found = {
        **information_bounds(parts.loss, parts.information, parts.eta, H=parts.H, n=parts.n),
        "contraction_weights": _contraction_weights(parts),
        "transport_weights": _transport_weights(parts),
        "transport_loss": _transport_loss(parts.loss_transport, parts.lipschitz),
    }
    if parts.assumed_eta is not None:
        assumed, note = Estimate(*[parts.assumed_eta] * 3), "As `contraction`, with your eta."
        KR = 2 * parts.loss.B
        found["contraction_assumed"] = _formula(parts.information, parts.H, parts.n, parts.loss, assumed, KR, note)
    return found


def information_bounds(target: Target, information: Quantity, eta: Quantity, *, H: int, n: int) -> dict[str, Bound]:
    """The bounds that need no weights."""
    source = "eta could not be measured and is taken as 1" if eta.value is None else "the measured eta"
    note = "The paper's formula with K*R = 2B and"
    return {
        "contraction": _formula(information, H, n, target, _or_one(eta), 2 * target.B, f"{note} {source}."),
        "no_contraction": _formula(information, H, n, target, _ONE, 2 * target.B, f"{note} eta = 1."),
        "loss_information": _loss_information(target, n),
    }


def missing(reason: str, loss: str, gap: float | None = None) -> Bound:
    return Bound(unit="loss", note=f"Missing: {reason}", loss=loss, gap=gap)


def _or_one(eta: Quantity) -> Estimate:
    return _ONE if eta.value is None else estimate_of(eta)


def _formula(known: Quantity, H: int, n: int, target: Target, eta: Estimate, KR: float, note: str) -> Bound:
    def formula(eta: float, information: float) -> float:
        return bounds.contraction(H=H, eta=eta, K=1.0, R=KR, information=information, n=n) if eta else 0.0

    information = _clamped(known)
    estimate = _apply(formula, eta, information)
    needed = max(theorems_information(target.information, known).value, 0)
    theorem = bounds.loss_information(information=needed, n=n, B=target.B)
    inputs = {"H": H, "eta": eta.value, "KR": KR, "information": information.value, "n": n}
    bound = judged(estimate, target, inputs, note, known.status, estimate.value >= theorem)
    if bound.status == "violated":
        return replace(bound, note=f"{bound.note} I(S_n;W) is a lower estimate, so this does not refute the paper.")
    if bound.status == "ok":
        return replace(bound, note=f"{bound.note} It is at or above the loss-difference bound, which is a theorem.")
    return bound


def _loss_information(target: Target, n: int) -> Bound:
    information = _clamped(target.information)
    estimate = _apply(lambda nats: bounds.loss_information(information=nats, n=n, B=target.B), information)
    inputs = {"H": 0, "eta": 1.0, "KR": 2 * target.B, "B": target.B, "information": information.value, "n": n}
    note = "B sqrt(2 I_loss / n), a theorem (Wang and Mao 2023). It needs the held-out losses: a check, not news."
    # n log 2 is the most that I_loss can be, so reaching it hides nothing.
    basis: Status = "noise" if target.information.status == "noise" else "ok"
    return judged(estimate, target, inputs, note, basis, proven=True)


def _contraction_weights(parts: Ingredients) -> Bound:
    K, R, target = parts.transport.K.value, parts.transport.R.value, parts.lipschitz
    if K is None or R is None:
        return missing("it needs K and R. `gencallbacks report` takes --K and --R.", target.name, target.gap.value)
    KR, note = max(K * R, 2 * target.B), "The paper's formula with max(K*R, 2B)."
    bound = _formula(parts.information, parts.H, parts.n, target, _or_one(parts.eta), KR, note)
    return replace(bound, inputs={**bound.inputs, "K": K, "R": R})


def _transport_weights(parts: Ingredients) -> Bound:
    K, upper, target = parts.transport.K.value, parts.transport.upper, parts.lipschitz
    if K is None or upper.value is None:
        return missing("it needs K and the upper transport cost; see their notes.", target.name, target.gap.value)
    estimate = _apply(lambda cost: bounds.transport(K=K, cost=cost), estimate_of(upper))
    note = "K times the upper transport cost." + ("" if parts.K_is_given else " K is a lower estimate.")
    if upper.high is None:
        # One twin has no interval, so it cannot be beyond one.
        bound = judged(replace(estimate, high=float("inf")), target, {"K": K, "cost": upper.value}, note, "ok", False)
        return replace(bound, low=None, high=None, note=f"{bound.note} One twin gives no interval.")
    return judged(estimate, target, {"K": K, "cost": upper.value}, note, "ok", parts.K_is_given)


def _transport_loss(transport: LossTransport, target: Target) -> Bound:
    cost = transport.cost
    if cost.value is None or transport.gap is None:
        return Bound(unit="loss", note=cost.note, loss=target.name)
    # The inequality is exact against these examples' own gap, so that is the gap to be judged by.
    own = replace(target, gap=Estimate(transport.gap, transport.gap - 1e-12, transport.gap))
    inputs = {"K": 1.0, "cost": cost.value, "examples": transport.examples, "skipped": transport.skipped}
    return replace(judged(estimate_of(cost), own, inputs, cost.note, cost.status, True), null=cost.null)


def judged(
    estimate: Estimate, target: Target, inputs: dict[str, float], note: str, basis: Status, proven: bool
) -> Bound:
    checks: list[tuple[Status, bool]] = [
        ("noise", basis == "noise"),
        ("saturated", basis == "saturated"),
        ("violated", estimate.high < target.gap.low),
        ("vacuous", estimate.value > target.B),
        ("unproven", not proven),
        ("ok", True),
    ]
    status = next(status for status, applies in checks if applies)
    return Bound(
        value=estimate.value,
        low=estimate.low,
        high=estimate.high,
        unit="loss",
        status=status,
        note=f"{note} {_MEANING.get(status, '')}".strip(),
        loss=target.name,
        gap=target.gap.value,
        inputs=inputs,
    )


def _clamped(information: Quantity) -> Estimate:
    return _apply(lambda nats: max(nats, 0.0), estimate_of(information))


def _apply(rising: Callable[..., float], *inputs: Estimate) -> Estimate:
    """Carry values and both ends through a function that rises in every input."""
    return Estimate(*(rising(*(getattr(each, end) for each in inputs)) for end in ("value", "low", "high")))
