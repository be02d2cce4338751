"""What the entries of the two tables are computed from, and how an entry says which part of that it needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from gencallbacks._analyse.chain import Chain, chain_of_runs, information_in_gap
from gencallbacks._analyse.gap import gap, mean_loss, sides
from gencallbacks._analyse.information import information_in_loss
from gencallbacks._analyse.quantities import estimate_of, unavailable
from gencallbacks._analyse.runs import Runs
from gencallbacks._analyse.status import BoundedLoss
from gencallbacks._estimators.intervals import FEW_NULLS, NULLS, Estimate
from gencallbacks._plan import LARGE_MODEL, MIN_RUNS
from gencallbacks._report.quantity import Quantity
from gencallbacks._validation import checked_constant, checked_eta, whole_number

# Each part of the analysis draws from a random stream of its own, so that a change to one moves no other's numbers.
# A new part takes the next number. The numbers are part of the seeds, so never reorder them.
INFORMATION, WEIGHT_TRANSPORT, CASCADE, LOSS_TRANSPORT, DIRECT, COMPARISON, LADDER = range(7)
_CURVE = 100
_NO_LAYERS = "the model has no layer that training changes."
_TOO_SHORT = "the runs are too short to pay for measuring that. A `probe_pairs` of your own lifts the limit."
_NO_WITNESSES = (
    "the runs have no witnesses: the loss has no gradient by the weights, or an earlier version stored them."
)


@dataclass(frozen=True)
class Assumptions:
    """Constants that the user vouches for. `K` and `R` replace the measured ones, and `metric` the study's."""

    eta: float | list[float] | None = None
    K: float | None = None
    R: float | None = None
    vc_dimension: int | None = None
    metric: str = ""

    def __post_init__(self) -> None:
        checked_eta(self.eta)
        if self.vc_dimension is not None:
            whole_number("vc_dimension", self.vc_dimension, 1)
        checked_constant("K", self.K)
        checked_constant("R", self.R)


@dataclass
class Inputs:
    """The argument of every analysis and bound: the runs, and the estimates that several entries share.

    Attributes:
        runs: The runs, at the end of training or at a checkpoint.
        assumptions: The user's constants.
        results: What the analyses gave, by key. An analysis can read those above it in the table, and a bound all.
    """

    runs: Runs
    assumptions: Assumptions
    results: dict[str, Quantity] = field(default_factory=dict)
    _streams: dict[int, np.random.Generator] = field(default_factory=dict)
    _chain: Chain | None = None

    def stream(self, part: int) -> np.random.Generator:
        """The random generator of one part of the analysis. At a checkpoint, all parts share one."""
        seed = [part] if self.runs.epoch is None else [_CURVE, self.runs.epoch]
        return self._streams.setdefault(seed[0], np.random.default_rng([self.runs.seed, *seed]))

    @property
    def nulls(self) -> int:
        """How often a test redraws the coins. Checkpoints use fewer, to save time."""
        return NULLS if self.runs.epoch is None else FEW_NULLS

    @property
    def H(self) -> int:
        """The number of layers in the contraction bound."""
        return max(len(self.runs.layers), 1)

    @property
    def assumed_eta(self) -> float | None:
        """The user's eta, or the geometric mean of their values per layer."""
        given = self.runs.request.eta if self.assumptions.eta is None else self.assumptions.eta
        eta = checked_eta(given, self.runs.layers if self.runs.enough else None)
        return float(np.exp(np.log(eta).mean())) if isinstance(eta, tuple) else eta

    @property
    def given_K(self) -> float | None:
        """The K that the user vouches for, now or when the study was made."""
        return self.assumptions.K or self.runs.request.K

    @property
    def vc_dimension(self) -> int | None:
        return self.assumptions.vc_dimension or self.runs.request.vc_dimension

    @cached_property
    def gap(self) -> Estimate:
        return gap(self.runs.loss, self.runs.coins, self.runs.reported_range)

    @cached_property
    def bounded_gap(self) -> Estimate:
        runs = self.runs
        return self.gap if runs.fixed_range else gap(runs.bounded_loss, runs.coins, runs.loss_range)

    @property
    def train_loss(self) -> Quantity:
        return mean_loss(sides(self.runs.loss, self.runs.coins)[0], self.runs.coins, self.runs.reported_range)

    @property
    def chain(self) -> Chain:
        # Not a `cached_property`: before Python 3.12 that has one lock, for which the threads of all epochs would wait.
        if self._chain is None:
            runs = self.runs
            train = mean_loss(sides(runs.bounded_loss, runs.coins)[0], runs.coins, runs.loss_range)
            floor = information_in_gap(estimate_of(train).value, self.bounded_gap, runs.loss_range)
            reason = runs.failure("witnesses") or (_NO_WITNESSES if runs.layers else _NO_LAYERS)
            if runs.layers and runs.has_only_scores:
                reason = _TOO_SHORT
            self._chain = chain_of_runs(runs, floor, self.stream(CASCADE), reason)
        return self._chain

    @cached_property
    def in_loss(self) -> Quantity:
        runs = self.runs
        return information_in_loss(runs.bounded_loss, runs.coins, runs.n, self.stream(INFORMATION), self.nulls)

    @cached_property
    def loss(self) -> BoundedLoss:
        """The study's loss, for an entry that needs `LOSS_RANGE`."""
        assert self.runs.loss_range is not None, "This entry must declare LOSS_RANGE among its needs."
        low, high = self.runs.loss_range
        name = self.runs.request.loss
        return BoundedLoss(name if self.runs.fixed_range else f"clipped {name}", high - low, self.bounded_gap)

    @cached_property
    def lipschitz_loss(self) -> BoundedLoss:
        """The same, or for a classifier the ramp loss, since the 0-1 error has no Lipschitz constant."""
        if not self.runs.request.classification:
            return self.loss
        return BoundedLoss("ramp", self.loss.B, gap(self.runs.lipschitz_loss, self.runs.coins, self.runs.loss_range))


@dataclass(frozen=True)
class Need:
    """Something that an analysis or a bound cannot do without.

    Attributes:
        is_met: Whether the study has it.
        reason: What the report says otherwise, after "Missing: ".
        unit: The unit that the unavailable quantity then has.
        arrays: The arrays behind it. If their measurement failed, the report gives that reason instead.
    """

    is_met: Callable[[Inputs], bool]
    reason: str
    unit: str = ""
    arrays: tuple[str, ...] = ()


def arrays(*names: str, reason: str = "", unit: str = "") -> Need:
    """The need for arrays that every run has recorded under these names."""
    reason = reason or f"the runs did not record {', '.join(names)}."
    return Need(lambda inputs: inputs.runs.has(*names), reason, unit, names)


LOSS_RANGE = Need(
    lambda inputs: inputs.runs.loss_range is not None,
    "the runs' losses give no range. Pass `loss_range=(low, high)`.",
)
CLASSIFIER = Need(lambda inputs: inputs.runs.request.classification, "the learner is no classifier.")
GRADIENTS = Need(
    lambda inputs: not (inputs.runs.has_only_scores or (inputs.runs.lean and inputs.runs.parameters > LARGE_MODEL)),
    _TOO_SHORT,
    "weights",
)
TWINS = Need(
    lambda inputs: bool(inputs.runs.twin_weights()),
    "no twin is finished. It needs `twins` of 1 or more.",
    "weights",
    ("weights",),
)
WEIGHTS = Need(
    lambda inputs: all(run.weights for run in inputs.runs.runs), "no weights were recorded.", "weights", ("weights",)
)
# The report says once that there are no layers. A checkpoint names what it lacks as a result.
LAYERS = Need(
    lambda inputs: bool(inputs.runs.layers) or inputs.runs.epoch is not None,
    _NO_LAYERS,
    "weights",
)


def first_unmet(needs: Sequence[Need], inputs: Inputs, unit: str = "") -> Quantity | None:
    """The unavailable quantity that explains what the study lacks, or None. Everything needs enough runs."""
    if not inputs.runs.request.runs:
        return unavailable("it needs retrained copies, and this report is on your own model alone.", unit)
    if inputs.runs.withheld:
        return unavailable("the copies are another learner than yours. See `checks`.", unit)
    if not inputs.runs.enough:
        count = len(inputs.runs.runs)
        return unavailable(f"it needs {MIN_RUNS} finished runs that did not diverge, and the study has {count}.", unit)
    need = next((need for need in needs if not need.is_met(inputs)), None)
    return None if need is None else unavailable(inputs.runs.failure(*need.arrays) or need.reason, need.unit or unit)
