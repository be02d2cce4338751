"""The formula of Zhang, Liu and Tao (2018) on a measured chain, for a study's runs and for the user's own model.

With the measured eta and K*R = 2B it telescopes to B sqrt(2 i_H), which is Pinsker's bound on the outputs. i_H is at
least the information in the loss, so that formula cannot fall below the gap.
"""

from gencallbacks import bounds as formulas
from gencallbacks._analyse.chain import Chain
from gencallbacks._analyse.quantities import estimate_of, measured
from gencallbacks._analyse.status import BoundedLoss, with_status
from gencallbacks._estimators.intervals import Estimate
from gencallbacks._report.quantity import Bound, Quantity

_CONSTANT = "2B is the constant for the information about one example's membership."
_TELESCOPES = (
    "It equals B sqrt(2 information_in_outputs / n), which cannot be below the gap, so reaching that is no test."
)


def with_measured_eta(chain: Chain, loss: BoundedLoss, n: int, KR: float = 0.0) -> Bound:
    """The formula with the chain's eta, or with 1 if it has none. K*R counts as at least 2B."""
    H, KR = max(len(chain.etas), 1), max(KR, 2 * loss.B)
    if chain.eta.value is None:
        return with_eta(1.0, chain, loss, n, "The paper's formula with eta = 1, since none could be measured.", KR)
    # eta^H times the information is that in the outputs, whose own interval is narrower than those of the two.
    estimate = _formula(estimate_of(chain.in_outputs), H=H, eta=1.0, KR=KR, n=n)
    used = {"H": H, "eta": chain.eta.value, "KR": KR, "information": estimate_of(chain.information).value, "n": n}
    note = f"The paper's formula with K*R = 2B and the measured eta. {_TELESCOPES}"
    return with_status(estimate, loss, used, note, proven=True, basis=chain.in_outputs.status)


def with_eta(eta: float, chain: Chain, loss: BoundedLoss, n: int, note: str, KR: float = 0.0) -> Bound:
    """The formula with a given eta. It is proven only as far as it leaves the information that the outputs show."""
    H, KR, nats = max(len(chain.etas), 1), max(KR, 2 * loss.B), estimate_of(chain.information)
    # Where the outputs' information is noise, it may be anything up to its upper end.
    outputs = estimate_of(chain.in_outputs)
    shown = min(outputs.high if chain.in_outputs.is_noise else outputs.value, nats.value)
    proven = eta**H * nats.value >= (1 - 1e-9) * shown
    used = {"H": H, "eta": eta, "KR": KR, "information": nats.value, "n": n}
    estimate = _formula(nats, H=H, eta=eta, KR=KR, n=n)
    return with_status(estimate, loss, used, note, proven=proven, basis=chain.information.status)


def without_contraction(chain: Chain, loss: BoundedLoss, n: int) -> Bound:
    return with_eta(1.0, chain, loss, n, f"The paper's formula with K*R = 2B and eta = 1. {_CONSTANT}")


def critical_eta(information: Quantity, loss: BoundedLoss, *, H: int, n: int) -> Quantity:
    """The eta at which the formula equals the observed gap, for an information that is clear of 0."""
    whole = estimate_of(information)
    value, low, high = (n * max(end, 0) ** 2 / (2 * loss.B**2) for end in loss.gap)
    shares = value / whole.value, low / whole.high, high / whole.low
    note = "Below this eta the formula falls under the observed gap."
    return measured(Estimate(*(min(share, 1) ** (1 / H) for share in shares)), "", note)


def _formula(nats: Estimate, *, H: int, eta: float, KR: float, n: int) -> Estimate:
    return Estimate(*(formulas.contraction(H=H, eta=eta, K=1.0, R=KR, information=end, n=n) for end in nats))
