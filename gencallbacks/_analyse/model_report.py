"""The report on the user's own model, from its scores on its training data and on held-out data alone.

If the held-out data has the law of the training data, the model's information is at least N times what it tells about
whether one example is among its N training examples.
"""

from dataclasses import replace

import numpy as np

from gencallbacks._analyse import contraction
from gencallbacks._analyse.chain import Chain, information_in_gap
from gencallbacks._analyse.gap import gap_of_losses
from gencallbacks._analyse.model_information import information_and_audit, information_in_outputs, no_audit
from gencallbacks._analyse.quantities import estimate_of, measured, unavailable
from gencallbacks._analyse.runs import LossRange, Runs, clip, loss_range_of
from gencallbacks._analyse.status import BoundedLoss, unavailable_bound
from gencallbacks._estimators import certificates
from gencallbacks._estimators.intervals import Estimate, mean_of_samples
from gencallbacks._report.parts import ModelLayer, ModelReport
from gencallbacks._report.quantity import Bound, Certificate, ModelGap, Quantity
from gencallbacks._store.records import ModelRecord

DELTA = 0.05
_LEAST_EXAMPLES = 20
_AFTER_FAILURE = "a check failed, and any difference between the training and held-out data would pass for information."
_STORED_EARLIER = "an earlier version stored this study. Run its script again with another `out`."


def model_report(record: ModelRecord, runs: Runs, *, design_effect: float, failed: bool) -> ModelReport:
    """All figures on the user's model, whose audit the `runs` help with, if there are any.

    `failed` says that a check has found the held-out data to be different.
    """
    request = runs.request
    fixed = loss_range_of(request, None)
    sides = _sides(record, "loss") or record.last_losses
    note = " ".join(filter(None, ["The interval counts examples only.", _steered(record), record.note]))
    gap = ModelGap(**vars(unavailable(record.no_gap or record.note, "loss")))
    if sides is not None and not record.no_gap:
        gap = gap_of_losses(*sides, fixed, design_effect, note)
    reason = _AFTER_FAILURE if failed else _why_no_information(record)
    if reason:
        chain, privacy = Chain.missing(reason, len(record.layers)), no_audit(reason)
        bounds = [unavailable_bound(reason, request.loss)] * 2
    else:
        train, clipped_gap = _clipped(record, fixed)
        floor = information_in_gap(train, clipped_gap, fixed)
        chain, privacy = information_and_audit(record, runs, _size(record), floor)
        bounds = _bounds(chain, request.loss, fixed, clipped_gap, _size(record))
    return ModelReport(
        n=record.n,
        against=record.against,
        weights=record.weights,
        gap=replace(gap, n=record.n, against=record.against),
        information=chain.information,
        information_in_outputs=chain.in_outputs,
        eta=chain.eta,
        layers=list(map(ModelLayer, record.layers, chain.etas, chain.left)),
        privacy=privacy,
        bounds={
            "contraction": replace(bounds[0], role="headline", restates_gap="partly"),
            "no_contraction": replace(bounds[1], restates_gap="partly"),
        },
        certificate=_certificate(record, request.classification, fixed),
        gain_from_epochs=_gain_from_epochs(record, fixed, design_effect),
        since_epoch=record.midway_epoch or None,
    )


def _gain_from_epochs(record: ModelRecord, fixed: LossRange | None, design_effect: float) -> Quantity:
    """The fall of the held-out loss since an earlier epoch, on the same examples."""
    name = next((name for name in record.midway_on_outside if name.startswith("outside/")), None)
    if name is None or name not in record.on_outside:
        return unavailable("it needs a study, held-out data and at least two epochs.", "loss")
    then, last = (clip(each[name].astype(np.float64), fixed) for each in (record.midway_on_outside, record.on_outside))
    if len(last) < 2 or not np.isfinite(then - last).all():
        return unavailable("the held-out data gives too few finite losses.", "loss")
    value, _, high = mean_of_samples(then - last)
    margin = float(np.sqrt(design_effect)) * (high - value)
    return measured(Estimate(value, value - margin, value + margin), "loss", "The interval counts examples only.")


def outputs_and_bound(record: ModelRecord, loss_name: str, fixed: LossRange | None) -> tuple[Quantity, Bound] | None:
    """The information that a model's scores alone show, and the formula on it. None if there is no information."""
    if _why_no_information(record):
        return None
    train, gap = _clipped(record, fixed)
    chain = information_in_outputs(record, _size(record), information_in_gap(train, gap, fixed))
    return chain.in_outputs, _bounds(chain, loss_name, fixed, gap, _size(record))[1]


def _why_no_information(record: ModelRecord) -> str:
    """Why the two sides cannot be set against each other. Empty if they can."""
    if not record.paired:
        return _STORED_EARLIER if record.last_losses else record.note
    reason = record.dependent or record.incomparable
    if reason:
        return reason
    if min(record.paired[f"{side}/labelled"].sum() for side in ("train", "heldout")) < _LEAST_EXAMPLES:
        return f"it needs {_LEAST_EXAMPLES} training examples and as many held-out ones."
    return ""


def _clipped(record: ModelRecord, fixed: LossRange | None) -> tuple[float, Estimate]:
    """The training loss and the gap that the formula is about."""
    train, heldout = (clip(record.shipped[f"{side}_loss"].astype(np.float64), fixed) for side in ("train", "heldout"))
    return float(train.mean()), estimate_of(gap_of_losses(train, heldout, fixed, record.design_effect, ""))


def _bounds(chain: Chain, loss_name: str, fixed: LossRange | None, gap: Estimate, n: int) -> list[Bound]:
    """The paper's formula at the model's full size, with the measured eta and with eta = 1."""
    if fixed is None:
        return [unavailable_bound("the formula needs a loss with a range. Pass `loss_range`.", loss_name)] * 2
    loss = BoundedLoss(loss_name, fixed[1] - fixed[0], gap)
    return [contraction.with_measured_eta(chain, loss, n), contraction.without_contraction(chain, loss, n)]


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
