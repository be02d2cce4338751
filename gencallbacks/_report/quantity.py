"""A measured number with its interval and its status, and the kinds of such numbers."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

_NOT_COUNTED = "an earlier version wrote this report."
_RETIRED = "only the earlier method measured it. See the changelog for what takes its place."
# The reasons that the report's layout depends on. They quote nothing of the user's.
FIXED_REASONS = (_NOT_COUNTED, _RETIRED)
Status = Literal["unavailable", "noise", "saturated", "violated", "vacuous", "unproven", "ok"]
Role = Literal["headline", "curve", "listed", "comparison", "own"]
RestatesGap = Literal["no", "partly", "yes"]
ON_CURVE: tuple[Role, ...] = ("headline", "curve")


class Doubt(NamedTuple):
    """What a status means, in the words of a bound's note, of the page's legend and of the verdict on the formula."""

    note: str
    legend: str
    verdict: str


# The statuses of a number that was measured and should not be taken at face value, the gravest first.
DOUBTS: dict[Status, Doubt] = {
    "violated": Doubt(
        "It is below the observed gap, beyond both intervals.",
        "Below the observed gap, so no bound here",
        "That is less than the gap, so it fails here with these estimates.",
    ),
    "unproven": Doubt(
        "Read it as a prediction, not as a bound.",
        "A prediction: from an assumed eta or a formula of yours, from an input that may be too low, or after a failed "
        "check",
        "That is a prediction, and no proven bound here.",
    ),
    "saturated": Doubt(
        "The information is at the estimator's ceiling, so the formula's true value may be far larger.",
        "At the estimator's ceiling; the truth may be far larger",
        "That is all the estimator can see, so its true value may be far larger.",
    ),
    "noise": Doubt(
        "What it rests on is not distinguishable from noise: read it as at most `high`, not as its value.",
        "Cannot be told from noise; do not quote the value",
        "Only that limit is known, since the outputs show no detectable information.",
    ),
    "vacuous": Doubt(
        "It is beyond the range of the loss, so it says nothing.",
        "Beyond the range of the loss, so it says nothing",
        "That is more than the loss can vary, so it says nothing here.",
    ),
}


def rare_outcomes(runs: int) -> str:
    """The sentence on what so few runs cannot show: an outcome that all of them miss one time in twenty.

    >>> rare_outcomes(16)
    'With 16 runs, an outcome that fewer than 17% of trainings have may not have come up.'
    """
    share = 1 - 0.05 ** (1 / runs)
    return f"With {runs} runs, an outcome that fewer than {share:.0%} of trainings have may not have come up."


@dataclass(frozen=True, kw_only=True)
class Quantity:
    """A measured number, with its 95% interval and a status that says how far to trust it.

    Attributes:
        value: The estimate. None if it could not be measured or is infinite; `note` says which.
        low: The lower end of the interval, or None if there is no interval.
        high: The upper end of the interval, or None if there is none or it is infinite.
        unit: "loss", "nats" (information), "weights" (a distance between weights), or "" for a plain number.
        status: "ok"; "unavailable" if it could not be measured; "noise" if it was tested against chance, and
            either chance alone could have given it or its interval includes 0; or "saturated" if it is at the
            estimator's ceiling, so that the truth may be far larger. A `Bound` has three more.
        note: How it was measured and what limits it, in words.
        null: What the same estimator gives on average when there is nothing to find, if that was tested.
        ceiling: The most that the estimator can give, if it has such a limit.
        reason: What the study lacks to measure it, if it lacks something.
        out_of_fold: For an information, a second reading that checks the kNN estimate: how much better than chance
            a classifier guesses which examples were trained on, on examples that it was not fitted to.
        earlier_method: True if a release before 0.2.0 stored it, and it meant something else then. Its `note` says
            what. Do not compare it with today's figure of that name.

    Example:
        >>> information = Quantity(value=3.0, low=0.0, high=12.0, unit="nats", status="noise")
        >>> information.is_noise, information.detected_value
        (True, None)
    """

    value: float | None = None
    low: float | None = None
    high: float | None = None
    unit: str = ""
    status: Status = "unavailable"
    note: str = ""
    null: float | None = None
    ceiling: float | None = None
    reason: str | None = None
    out_of_fold: float | None = None
    earlier_method: bool | None = None

    @property
    def is_noise(self) -> bool:
        """Whether chance alone could have given `value`, which should then not be quoted."""
        return self.status == "noise"

    @property
    def is_retired(self) -> bool:
        """Whether it only holds the place of a figure that reports of the earlier method have."""
        return self.reason == _RETIRED

    @property
    def is_clearly_positive(self) -> bool:
        """Whether it is not noise and its whole interval is above 0. Only then may a display announce it as found."""
        return not self.is_noise and self.low is not None and self.low > 0

    @property
    def detected_value(self) -> float | None:
        """`value`, or None if it is noise. For places that show no status, where noise would pass for a result."""
        return None if self.is_noise else self.value

    @property
    def is_upper_limit(self) -> bool:
        """Whether this is a bound that is noise, of which only "at most `high`" can be said."""
        return isinstance(self, Bound) and self.is_noise

    @property
    def shown_value(self) -> float | None:
        """The number that charts and tables show beside the status: `value`, or `high` for an upper limit."""
        return self.high if self.is_upper_limit else self.value


# For a figure that a stored report lacks, and for one that only stored reports have.
NOT_STORED = Quantity(note=f"Missing: {_NOT_COUNTED}", reason=_NOT_COUNTED)
NOT_MEASURED = Quantity(note=f"Missing: {_RETIRED}", reason=_RETIRED)


@dataclass(frozen=True, kw_only=True)
class ModelGap(Quantity):
    """The gap of the user's own model, trained on `n` examples, `against` their "validation" or "test" data."""

    n: int | None = None
    against: str | None = None
    train_loss: float | None = None
    heldout_loss: float | None = None


@dataclass(frozen=True, kw_only=True)
class Metric(Quantity):
    """The figure by which a model is judged, on held-out data: your `metric`, or else the error or the loss.

    A gain is positive if the metric got better, whichever way that is. Each is there only where it applies.

    Attributes:
        name: Such as "auroc", or the name of your function.
        title: What a sentence calls it.
        is_loss: Whether it is the loss per example that the gap and the bounds are about.
        higher_is_better: Which way is good.
        perfect: Its value for a model without mistakes, if that is known.
        train: Its value on the training examples.
        constant: Its value on the held-out data for the best guess that ignores the input, if that is known.
        gap: How much worse it is on the held-out data than on the training examples.
        gain_from_data: For a study, as `Report.gain_from_data`.
        predicted_gain: For a study, as `Report.predicted_gain`.
        gain_from_epochs: For your model, its gain since `since_epoch`. At a checkpoint, the gain from there to the end.
    """

    name: str = "loss"
    title: str = "loss"
    is_loss: bool = True
    higher_is_better: bool = False
    perfect: float | None = None
    train: float | None = None
    constant: float | None = None
    gap: Quantity = Quantity()
    gain_from_data: Quantity = Quantity()
    predicted_gain: Quantity = Quantity()
    gain_from_epochs: Quantity = Quantity()


@dataclass(frozen=True, kw_only=True)
class Bound(Quantity):
    """An upper bound on the expected gap: a `Quantity` that also says what it bounds and what went into it.

    Its status can also be "violated" (below the observed gap, beyond both intervals), "vacuous" (beyond the range
    of the loss) or "unproven" (from an assumed eta, or from a constant or cost that may be too low). If it
    is "noise", read it as "at most `high`". Even an "ok" bound is an estimate from a few runs, and no guarantee.

    Attributes:
        loss: The name of the loss whose gap it bounds. For a classifier, bounds that need a smooth loss are about
            the "ramp" loss or the "soft error" in place of the 0-1 error.
        gap: The observed gap of that loss, which is the number to compare `value` with.
        inputs: The numbers that went into the formula, by name.
        role: Where it is shown. Every bound is on the page and in the loggers. A "comparison" or a "listed" one is only
            there; a "curve" one is also measured at each checkpoint; and a "headline" also stands out in summaries. An
            "own" one comes from your `bounds`, and stands beside the headline.
        restates_gap: "yes" if it is computed from the training and held-out losses themselves, so that it follows
            the gap by construction; "partly" if they are among its inputs; otherwise "no".

    Example:
        >>> from sklearn.datasets import load_iris
        >>> from sklearn.tree import DecisionTreeClassifier
        >>> from gencallbacks import measure_learner
        >>> report = measure_learner(DecisionTreeClassifier(), *load_iris(return_X_y=True), runs=4, verbose=False)
        >>> bound = report.bounds["loss_information"]
        >>> bound.loss, bound.inputs["n"], bound.high >= bound.gap
        ('0-1 error', 75, True)
    """

    loss: str = ""
    gap: float | None = None
    inputs: dict[str, float] = field(default_factory=dict)
    role: Role = "listed"
    restates_gap: RestatesGap | None = None


@dataclass(frozen=True, kw_only=True)
class LabelCount(Quantity):
    """An estimate of how many labels are wrong, `among` all those of the pool. If it is noise, only `high` counts."""

    among: int | None = None


@dataclass(frozen=True, kw_only=True)
class Certificate(Quantity):
    """An upper limit on one model's loss on new data. It is wrong with probability `delta` at most."""

    delta: float


@dataclass(frozen=True, kw_only=True)
class Exposure(Quantity):
    """The share of training examples that an attack recognises while it wrongly accuses 1% of the held-out ones.

    Chance alone gives 1%, which is its `null`. `at_one_in_1000` is the same for 0.1%, and needs 3,000 held-out
    examples. A stronger attack may find more, so a low or `noise` figure does not show that a model is private.
    """

    at_one_in_1000: Quantity = NOT_STORED
