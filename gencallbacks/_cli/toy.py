"""`gencallbacks toy`: the threshold learner's estimates beside its closed forms."""

import json

from gencallbacks._analyse import threshold
from gencallbacks._errors import SetupError
from gencallbacks._validation import whole_number

_LARGEST_N = 10_000


def toy(n: int, a: float, as_json: bool) -> None:
    if whole_number("--n", n, 1) > _LARGEST_N:
        raise SetupError(f"`--n` can be at most {_LARGEST_N}, or too few pools would be simulated. Lower it.")
    if not 0 < a < 1:
        raise SetupError(f"`--a` is a threshold on [0, 1], so it must lie strictly between 0 and 1, not {a}.")
    transport, gap, pools = threshold.simulate(n, a)
    exact, shortcut = threshold.exact_transport(n, a), threshold.shortcut_transport(n, a)
    if as_json:
        estimates = {}
        for name, estimate in (("transport", transport), ("gap", gap)):
            estimates.update({name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high})
        closed = {"transport_exact": exact, "transport_shortcut": shortcut, "gap_exact": exact / 2}
        print(json.dumps({"n": n, "a": a, "pools": pools, **estimates, **closed}, indent=1))
        return
    print(f"Threshold learner, n = {n}, a = {a}, over {pools:,} pools\n")
    print(f"{'':21}{'estimate':12}{'95% interval':26}closed form")
    for name, estimate, truth in (("transport cost", transport, exact), ("gap", gap, exact / 2)):
        print(f"{name:21}{estimate.value:<12.4g}{f'{estimate.low:.4g} to {estimate.high:.4g}':26}{truth:.4g}")
    print(f"{'point-mass shortcut':59}{shortcut:.4g}\n")
    print("The shortcut takes W given an example z as a point mass at z. That is right only for")
    print("n = 1: the other n - 1 examples still decide W, so the true cost falls with n.")
