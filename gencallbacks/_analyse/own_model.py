"""The report on the user's own model, from its scores on its training data and on held-out data alone.

If the held-out data has the law of the training data, I(S;W) >= N * I(Z;W) for one of the N training examples Z. That
is at least N times the divergence between the scores of trained and of unseen examples.
"""

from dataclasses import replace

import numpy as np

from gencallbacks import bounds as formulas
from gencallbacks._analyse.contraction import etas_of
from gencallbacks._analyse.gap import gap_of_losses
from gencallbacks._analyse.quantities import estimate_of, measured, non_negative, unavailable
from gencallbacks._analyse.runs import LossRange, clip, loss_range_of
from gencallbacks._analyse.status import BoundedLoss, unavailable_bound, with_status
from gencallbacks._estimators import certificates
from gencallbacks._estimators.density_ratio import Divergence
from gencallbacks._estimators.intervals import NULLS, Estimate, rule_of_three
from gencallbacks._report import Bound, Certificate, ModelGap, ModelLayer, ModelReport, Quantity
from gencallbacks._store.records import ModelRecord, Request

DELTA = 0.05
_LEAST_EXAMPLES = 20
_AFTER_FAILURE = "a check failed, and any difference between the training and held-out data would pass for information."
_STORED_EARLIER = "an earlier version stored this study. Run its script again with another `out`."


def model_report(record: ModelRecord, request: Request, *, design_effect: float, failed: bool) -> ModelReport:
    """All figures on the user's model. `failed` says that a check has found the held-out data to be different."""
    fixed = loss_range_of(request, None)
    sides = _sides(record, "loss") or record.last_losses
    note = " ".join(filter(None, ["The interval counts examples only.", _steered(record), record.note]))
    gap = ModelGap(**vars(unavailable(record.note, "loss")))
    if sides is not None:
        gap = gap_of_losses(*sides, fixed, design_effect, note)
    chain = [record.shipped["chain"]] if "chain" in record.shipped else []
    etas = etas_of(chain, len(record.layers), record.chain_note or _STORED_EARLIER.removesuffix("."))
    information = unavailable(_AFTER_FAILURE, "nats") if failed else model_information(record, fixed)
    contraction, plain = (model_bound(record, information, request.loss, fixed, eta) for eta in (etas.overall, None))
    bounds = {
        "contraction": replace(contraction, role="headline", restates_gap="partly"),
        "no_contraction": replace(plain, restates_gap="partly"),
    }
    return ModelReport(
        n=record.n,
        against=record.against,
        weights=record.weights,
        gap=replace(gap, n=record.n, against=record.against),
        information=information,
        eta=etas.overall,
        layers=[ModelLayer(name, eta) for name, eta in zip(record.layers, etas.layers, strict=True)],
        bounds=bounds,
        certificate=_certificate(record, request.classification, fixed),
    )


def model_information(record: ModelRecord, fixed: LossRange | None, nulls: int = NULLS) -> Quantity:
    """A lower estimate of I(S;W), from the model's scores or, if that is more, from its losses."""
    if (scores := _sides(record, "score")) is None:
        return unavailable(_STORED_EARLIER if record.last_losses else record.note, "nats")
    if reason := record.dependent or record.incomparable:
        return unavailable(reason, "nats")
    if min(map(len, scores)) < _LEAST_EXAMPLES:
        return unavailable(f"it needs {_LEAST_EXAMPLES} training examples and as many held-out ones.", "nats")
    if (found := _information(*scores, record, nulls)).is_noise:
        return found
    # The loss is a function of the score, so it cannot hold more. Its two bins may well show more, though.
    in_loss = _information_in_loss(record, fixed, nulls)
    return max(found, in_loss, key=lambda each: (not each.is_noise, each.value))


def model_bound(
    record: ModelRecord, information: Quantity, loss_name: str, fixed: LossRange | None, eta: Quantity | None
) -> Bound:
    """The paper's formula at the model's full size. Without an `eta`, or if that is missing, it is taken as 1."""
    if information.value is None or (sides := _sides(record, "loss")) is None:
        return unavailable_bound(information.reason or "", loss_name)
    low, high = fixed or (min(map(np.min, sides)), max(map(np.max, sides)))
    B, H, n = float(high - low), max(len(record.layers), 1), _size(record)
    gap = estimate_of(gap_of_losses(clip(sides[0], fixed), clip(sides[1], fixed), fixed, record.design_effect, ""))
    etas = Estimate(1.0, 1.0, 1.0) if eta is None or eta.value is None else estimate_of(eta)

    def formula(eta: float, nats: float) -> float:
        return formulas.contraction(H=H, eta=eta, K=1.0, R=B, information=nats, n=n) if eta else 0.0

    nats = non_negative(information)
    estimate, in_loss = Estimate(*map(formula, etas, nats)), _information_in_loss(record, fixed, nulls=0)
    # As in a study, the formula is trusted only where it reaches the same bound on the loss alone.
    proven = fixed is not None and estimate.value >= max(formula(1.0, non_negative(in_loss).value), gap.value)
    used = {"H": H, "eta": etas.value, "KR": B, "information": nats.value, "n": n}
    note = f"The paper's formula with K*R = B and {'eta = 1' if etas.low == 1 else 'the measured eta'}, for your model."
    note += "" if fixed else " B is the range of the losses that were seen, since you gave no `loss_range`."
    loss = BoundedLoss(loss_name, B, gap, in_loss)
    return with_status(estimate, loss, used, note, proven=proven, basis=information.status)


def _information_in_loss(record: ModelRecord, fixed: LossRange | None, nulls: int) -> Quantity:
    train, heldout = (-clip(record.shipped[f"{side}_loss"].astype(np.float64), fixed) for side in ("train", "heldout"))
    return _information(train, heldout, record, nulls)


def _information(train: np.ndarray, heldout: np.ndarray, record: ModelRecord, nulls: int) -> Quantity:
    """N times the divergence between these values of trained and unseen examples. The null shuffles the two sides."""
    rng, n = np.random.default_rng(0), _size(record)
    divergence = Divergence(np.concatenate([train, heldout]), rng)
    trained = np.arange(len(train) + len(heldout)) < len(train)
    found = divergence.estimate(trained)
    by_chance = np.array([divergence.value(trained[rng.permutation(len(trained))]) for _ in range(nulls)])
    # Even if the two sides look alike, a few examples that were not scored could differ.
    unseen = rule_of_three(min(len(train), len(heldout)))
    estimate = Estimate(n * found.value, n * found.low, n * max(found.high, unseen))
    note = f"I(S;W) of your model, from {len(train)} training and {len(heldout)} held-out examples. A lower estimate."
    return measured(estimate, "nats", note, nulls=n * by_chance if nulls else None)


def _certificate(record: ModelRecord, classification: bool, fixed: LossRange | None) -> Certificate:
    """An upper limit on the model's risk, on data like the held-out data."""
    sides, reason = _sides(record, "loss"), ""
    if sides is None:
        reason = _STORED_EARLIER if record.last_losses else record.note
    elif not record.candidates:
        reason = f"your {record.against} data steered the training, through {record.steering}. Pass a `test_loader`."
    elif record.dependent:
        reason = record.dependent
    elif fixed is None:
        reason = "it needs a loss with a range that was fixed beforehand. Pass `loss_range`."
    if reason or sides is None or fixed is None:
        return Certificate(**vars(unavailable(reason, "loss")), delta=DELTA)
    (low, high), losses, delta = fixed, sides[1], DELTA / record.candidates
    if classification:
        value = certificates.for_errors(round(losses.sum()), len(losses), delta)
    else:
        mean = float((clip(losses, fixed).mean() - low) / (high - low))
        value = low + (high - low) * certificates.for_bounded_loss(min(max(mean, 0), 1), len(losses), delta)
    what = "error rate" if classification else "mean loss, clipped to `loss_range`,"
    chosen = f" It allows for the choice that {record.steering} made by them." if record.candidates > 1 else ""
    note = (
        f"With probability {1 - DELTA:.0%}, your model's {what} on data like your {record.against} data is at most "
        f"this, if these {len(losses)} examples are independent and you chose nothing else by them.{chosen}"
    )
    return Certificate(value=value, unit="loss", status="ok", note=note, delta=DELTA)


def _size(record: ModelRecord) -> int:
    """N, the number of training examples that the scored ones stand for."""
    return max(round(record.n * record.labelled), 1)


def _steered(record: ModelRecord) -> str:
    note = f"Your {record.against} data steered {record.steering}, so the gap looks a little smaller than it is."
    return note if record.steering else ""


def _sides(record: ModelRecord, name: str) -> tuple[np.ndarray, np.ndarray] | None:
    """The shipped model's "loss" or "score" on the training and on the held-out examples."""
    if f"heldout_{name}" not in record.shipped:
        return None
    return record.shipped[f"train_{name}"].astype(np.float64), record.shipped[f"heldout_{name}"].astype(np.float64)
