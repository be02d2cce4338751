"""The information about the training set in the weights, in the outputs, and after each layer between them.

M says whether an example was trained on. F_H is its loss and score, and F_(l-1) is F_l with the witnesses of layer l.
Then i_l = I(M; F_l) falls with l, and layer l keeps the share eta_l = i_l / i_(l-1). The coins are independent, so
n i_0 is a lower estimate of I(S_n;W), given the initial weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gencallbacks._analyse.information import NOT_DETECTABLE
from gencallbacks._analyse.quantities import measured, unavailable
from gencallbacks._analyse.runs import LossRange, Runs, membership
from gencallbacks._estimators.calibration import among_runs
from gencallbacks._estimators.cascade import cascade
from gencallbacks._estimators.intervals import Estimate, rule_of_three
from gencallbacks._estimators.membership import Level, in_bounded_loss, levels, share_kept
from gencallbacks._report.quantity import Quantity

_LOWER = "A lower estimate, by nearest neighbours. The interval is that of the estimate, not of the truth."
_NOTHING_TO_SHARE = "no information about the training set is detectable, so no layer keeps a share of it."
_LITTLE_LEFT = "It cannot be told from 0, so only `high` counts."


@dataclass(frozen=True)
class Chain:
    """The informations in nats for the whole training set, and the etas.

    Attributes:
        information: In the weights, n i_0.
        in_outputs: n i_H.
        eta: The geometric mean of the layers' etas.
        left: n i_l for each layer, in forward order.
        etas: Each layer's eta.
    """

    information: Quantity
    in_outputs: Quantity
    eta: Quantity
    left: list[Quantity]
    etas: list[Quantity]

    @classmethod
    def missing(cls, reason: str, layers: int) -> "Chain":
        nats, share = unavailable(reason, "nats"), unavailable(reason)
        return cls(nats, nats, share, [nats] * layers, [share] * layers)

    @classmethod
    def of(cls, found: Sequence[Level], n: int, layers: int, why_no_witnesses: str) -> "Chain":
        """From the cascade's levels, from the outputs back. If there is only one, the last argument says why."""
        in_outputs = _nats(found[0], n, "What an example's loss and score tell about whether it was trained on.")
        if len(found) == 1:
            whole = _nats(found[0], n, "I(S_n;W), as far as the outputs show it.")
            return replace(cls.missing(why_no_witnesses, layers), information=whole, in_outputs=in_outputs)
        forward = found[::-1]
        information = _nats(forward[0], n, "I(S_n;W), given the initial weights.")
        left = [_nats(level, n, "What the later layers and the outputs show.") for level in forward[1:]]
        if information.is_noise:
            none = unavailable(_NOTHING_TO_SHARE)
            return cls(information, in_outputs, none, left, [none] * layers)
        note = "The information after this layer, as a share of that before it."
        etas = [
            _share(share_kept(after, before), nats, note)
            for before, after, nats in zip(forward, forward[1:], left, strict=False)
        ]
        overall = Estimate(*(end ** (1 / layers) for end in share_kept(forward[-1], forward[0])))
        note = "The share of the information that a layer hands on, as the geometric mean over all layers."
        return cls(information, in_outputs, _share(overall, in_outputs, note), left, etas)


def chain_of_runs(runs: Runs, floor: Estimate, rng: np.random.Generator, why_no_witnesses: str) -> Chain:
    """The chain of a study's runs. `floor` is what `information_in_gap` gives."""
    witnessed = bool(runs.layers) and not runs.has_only_scores and all(run.witnesses for run in runs.runs)
    pairs = min(runs.coins.shape[1], runs.witnessed_pairs)
    member = membership(runs.coins[:, :pairs]).reshape(len(runs.runs), -1)
    layers = (among_runs(runs.witnesses(name, pairs), member) for name in reversed(runs.layers if witnessed else ()))
    pair = np.tile(np.arange(2 * pairs) // 2, len(member))
    odds = cascade(among_runs(runs.outputs(pairs), member), layers, member.ravel(), pair, rng)
    found = levels([each.reshape(member.shape) for each in odds], member, floor, rng)
    return Chain.of(found, runs.n, len(runs.layers), why_no_witnesses)


def information_in_gap(train: float, gap: Estimate, loss_range: LossRange | None) -> Estimate:
    """The nats per example that a gap above this training loss shows. Without a range it shows none."""
    if loss_range is None:
        return Estimate(0.0, 0.0, 0.0)
    low, width = loss_range[0], loss_range[1] - loss_range[0]
    return in_bounded_loss((train - low) / width, Estimate(*(end / width for end in gap)))


def _nats(level: Level, n: int, meaning: str) -> Quantity:
    ceiling, (value, low, high) = float(n * np.log(2)), (n * end for end in level.estimate)
    # Even if no pair told anything, a few could have, and each holds up to log 2.
    high = max(high, ceiling * rule_of_three(level.terms.shape[1]))
    found = measured(Estimate(value, low, high), "nats", f"{meaning} {_LOWER}", ceiling=ceiling)
    found = replace(found, out_of_fold=n * level.out_of_fold.value)
    return found if low > 0 else replace(found, status="noise", note=f"{NOT_DETECTABLE} {meaning} {_LOWER}")


def _share(estimate: Estimate, left: Quantity, note: str) -> Quantity:
    found = measured(estimate, "", note)
    return replace(found, status="noise", note=f"{_LITTLE_LEFT} {note}") if left.is_noise or not found.low else found
