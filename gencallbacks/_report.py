"""The report: frozen dataclasses that mirror `report.json` key for key."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from math import ceil
from typing import Any, ClassVar, Literal, NamedTuple

FORMAT = 2
FILES = FILE, PAGE_FILE, EXAMPLES_FILE, SUSPECTS_FILE = "report.json", "report.html", "examples.csv", "suspects.csv"
NOT_STITCHED = "the runs were stored by a version that did not measure it."
_OMITTED_IF_NONE = ("null", "ceiling", "reason", "picture", "suggested_label", "path")
_NOT_COUNTED = "an earlier version wrote this report."

Status = Literal["unavailable", "noise", "saturated", "violated", "vacuous", "unproven", "ok"]
Role = Literal["headline", "curve", "listed", "comparison"]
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
        "The formula gives {value}, less than the observed gap, so it fails here with these estimates.",
    ),
    "unproven": Doubt(
        "Read it as a prediction, not as a bound.",
        "A prediction: below the loss-difference bound, from an input that may be too low, or after a failed check",
        "The formula predicts a gap of {value} or less, which is below the loss-difference bound.",
    ),
    "saturated": Doubt(
        "The information is at the estimator's ceiling, so the formula's true value may be far larger.",
        "At the estimator's ceiling; the truth may be far larger",
        "That is all the estimator can see, so the formula's true value may be far above {value}.",
    ),
    "noise": Doubt(
        "What it rests on is not distinguishable from noise: read it as at most `high`, not as its value.",
        "Cannot be told from noise; do not quote the value",
        "So the formula can only be said to be {value}.",
    ),
    "vacuous": Doubt(
        "It is beyond the range of the loss, so it says nothing.",
        "Beyond the range of the loss, so it says nothing",
        "The formula gives {value}, more than the loss can vary, so it says nothing here.",
    ),
}


def rare_outcomes(runs: int) -> str:
    """The sentence on what so few runs cannot show. By the rule of three, that is an outcome of probability 3 / runs.

    >>> rare_outcomes(16)
    'All 16 runs could miss something that happens in 19% of trainings.'
    """
    return f"All {runs} runs could miss something that happens in {ceil(300 / runs)}% of trainings."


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

    @property
    def is_noise(self) -> bool:
        """Whether chance alone could have given `value`, which should then not be quoted."""
        return self.status == "noise"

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


@dataclass(frozen=True, kw_only=True)
class ModelGap(Quantity):
    """The gap of the user's own model, trained on `n` examples, `against` their "validation" or "test" data."""

    n: int | None = None
    against: str | None = None
    train_loss: float | None = None
    heldout_loss: float | None = None


@dataclass(frozen=True, kw_only=True)
class Bound(Quantity):
    """An upper bound on the expected gap: a `Quantity` that also says what it bounds and what went into it.

    Its status can also be "violated" (below the observed gap, beyond both intervals), "vacuous" (beyond the range
    of the loss) or "unproven" (below the loss-difference bound, or from a constant or cost that may be too low). If it
    is "noise", read it as "at most `high`". Even an "ok" bound is an estimate from a few runs, and no guarantee.

    Attributes:
        loss: The name of the loss whose gap it bounds. For a classifier, bounds that need a smooth loss are about
            the "ramp" loss in place of the 0-1 error.
        gap: The observed gap of that loss, which is the number to compare `value` with.
        inputs: The numbers that went into the formula, by name.
        role: Where it is shown. Every bound is on the page and in the loggers. A "comparison" is only there; a
            "listed" one is also in the terminal; a "curve" one is also measured at each checkpoint; and a
            "headline" also stands out in summaries.
        restates_gap: "yes" if it is computed from the training and held-out losses themselves, so that it follows
            the gap by construction; "partly" if they are among its inputs; otherwise "no".
    """

    loss: str = ""
    gap: float | None = None
    inputs: dict[str, float] = field(default_factory=dict)
    role: Role = "listed"
    restates_gap: RestatesGap | None = None


@dataclass(frozen=True)
class Bracket:
    """A lower and an upper estimate of the transport cost: how far one training example moves the weights.

    They bracket the cost given the pool, which on average is at least the paper's Opt. Buffers are left out.
    """

    lower: Quantity
    upper: Quantity


@dataclass(frozen=True)
class Transport(Bracket):
    """The whole network's transport cost, with the constants of the bounds that use it.

    `K` is the largest gradient norm of an example's score, and `R` the largest distance between two runs' weights.
    `clouds` is the cost computed directly between sets of runs, which is informative only in a few dimensions.
    """

    K: Quantity
    R: Quantity
    clouds: Quantity


@dataclass(frozen=True)
class Contraction:
    """`eta`, how well a layer keeps its input's Euclidean neighbourhoods on average, and two thresholds for it.

    It stands in for the paper's eta, but is another quantity: a layer that loses no information can have one below 1.
    From `safe_eta` up, the contraction bound is at or above the loss-difference bound, as estimated from these runs.
    Below `critical_eta` it falls under the gap.
    """

    eta: Quantity
    safe_eta: Quantity
    critical_eta: Quantity


@dataclass(frozen=True, kw_only=True)
class Layer:
    """One layer's quantities.

    Attributes:
        name: The name of its module, or of the group that the user made.
        information: What it reveals about the training set when it is swapped into the reference run.
        cumulative_information: What it and all layers before it reveal together, when the reference run's later layers
            are stitched to them. The steps from layer to layer are differences of lower estimates, and no bounds.
        direct: The same as `information`, estimated from its raw weights. It needs `repeats`.
        eta: How well it keeps its input's Euclidean neighbourhoods; see `Contraction`.
        transport: How far one training example moves its weights, given the pool.
        distance: How far training moved its weights from the initial ones.
        swapped_loss: The reference run's loss with this layer taken from another run.
    """

    name: str
    information: Quantity
    cumulative_information: Quantity = Quantity(unit="nats", note=f"Missing: {NOT_STITCHED}", reason=NOT_STITCHED)
    direct: Quantity
    eta: Quantity
    transport: Bracket
    distance: Quantity
    swapped_loss: Quantity


@dataclass(frozen=True, kw_only=True)
class CurvePoint:
    """The main quantities after `epoch` epochs, measured on `pairs` pairs. `stopped` runs had ended before.

    `above_last` is the held-out loss then, minus that of the same runs on the same examples at their end. Its interval
    holds for all epochs at once.
    """

    epoch: int
    stopped: int
    pairs: int
    gap: Quantity
    train_loss: Quantity
    heldout_loss: Quantity
    information: Quantity
    information_in_loss: Quantity
    eta: Quantity
    transport: Bracket
    layer_information: list[Quantity]
    bounds: dict[str, Bound]
    above_last: Quantity = Quantity(unit="loss")


@dataclass(frozen=True)
class SizePoint:
    """The held-out loss of a training on `n` examples. It is `predicted` if no training had that size."""

    n: int
    heldout_loss: Quantity
    predicted: bool


@dataclass(frozen=True, kw_only=True)
class Example:
    """What the runs with one example, and those without it, show about it.

    `picture` is a PNG file in base64, for the examples that the page shows. A *suspect* is an example whose label the
    runs without it contradict, on average. Only a suspect has a `suggested_label`, and the `path` of its file if known.
    """

    index: int
    source_index: int
    label: str | None
    heldout_prediction: str | None
    runs_with: int
    loss_with: float | None
    loss_without: float | None
    memorisation: float | None
    transport: float | None
    heldout_score: float | None
    picture: str | None = None
    suggested_label: str | None = None
    path: str | None = None


EXAMPLE_COLUMNS = [name for name in Example.__dataclass_fields__ if name not in _OMITTED_IF_NONE]


@dataclass(frozen=True, kw_only=True)
class LabelCount(Quantity):
    """An estimate of how many labels are wrong, `among` all those of the pool. If it is noise, only `high` counts."""

    among: int | None = None


@dataclass(frozen=True, kw_only=True)
class ClassReport:
    """A classifier's figures on the examples of one class.

    Attributes:
        index: The number of the class.
        label: Its name, or else that number.
        examples: How many of its examples some runs trained on and some held out.
        heldout_loss: Their error in the runs that held them out.
        gap: That minus their error in the runs that trained on them.
        worse: Whether `heldout_loss` is above that of all examples, beyond chance and the number of classes tried.
    """

    index: int
    label: str
    examples: int
    heldout_loss: Quantity
    gap: Quantity
    worse: bool


@dataclass(frozen=True, kw_only=True)
class Certificate(Quantity):
    """An upper limit on one model's loss on new data. It is wrong with probability `delta` at most."""

    delta: float


@dataclass(frozen=True)
class ModelLayer:
    """One layer of the user's own model, with its eta; see `Contraction`."""

    name: str
    eta: Quantity


@dataclass(frozen=True, kw_only=True)
class ModelReport:
    """The figures of the user's own model, at its full size. None of them needs retraining.

    Attributes:
        n: The number of its training examples.
        against: Its held-out data: "validation", "test", or None if there is none.
        weights: Which are measured: the "checkpoint" that a monitoring `ModelCheckpoint` kept, or else the "last"; or
            those "given" to `measure_model`.
        gap: Its loss on the held-out data minus that on its training data, which are given too.
        information: A lower estimate of the information that it holds about its training set, in nats.
        eta: How well its layers keep their input's Euclidean neighbourhoods, on average.
        layers: The same for each layer.
        bounds: The paper's formula with that eta, "contraction", and with eta = 1, "no_contraction".
        certificate: An upper limit on its loss on data like the held-out data.
    """

    n: int
    against: str | None
    weights: str
    gap: ModelGap
    information: Quantity
    eta: Quantity
    layers: list[ModelLayer]
    bounds: dict[str, Bound]
    certificate: Certificate


@dataclass(frozen=True)
class Check:
    """A test of something that the figures assume. `passed` is None if it could not be made, and `note` says why."""

    name: str
    passed: bool | None
    note: str


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """What a study found: the gap between held-out and training loss, what explains it, and bounds on it.

    A study pairs up 2n of your training examples, the pool, and trains several copies of your model, the runs. Each
    run trains on one example of each pair and holds the other out. Every estimate is a `Quantity`; read its `status`
    before its `value`. In a notebook, a report displays itself as a page.

    Attributes:
        format: The version of the layout of `report.json`.
        n: The size of each run's training set. It is 0 in a report on your own model alone, which has only `model`.
        runs: The number of runs that the estimates rest on.
        diverged: The number of further runs, which ended in NaN or infinity.
        loss: The name of the loss.
        loss_range: [low, high], to which the runs' losses are clipped. None if no range is known.
        clipped: The share of losses that the clipping changed.
        gap: `heldout_loss` minus `train_loss`.
        train_loss: Each example's mean loss in the runs that trained on it, averaged over the examples that some runs
            trained on and some held out.
        heldout_loss: The same examples' mean loss in the runs that held them out.
        model_gap: The gap of your own model's last weights, against your validation or test data.
        information: A lower estimate of the information that the weights hold about the training set, in nats.
        information_in_loss: The part of that information which the losses alone reveal.
        contraction: `eta`, how well a layer keeps its input's Euclidean neighbourhoods, and two thresholds for it.
        transport: `lower` and `upper` estimates of how far one training example moves the weights, given the pool.
        layers: Information, eta and transport cost for each layer, in forward order.
        bounds: Each `Bound` on the expected gap, by key, such as "contraction".
        replay: With `replay=True`, whether a copy trained on all of your data reproduced your model. Else None.
        notes: Whatever limits the estimates, in words.
        classification: Whether the learner is a classifier, whose loss is the 0-1 error.
        finished: Whether every planned training is stored. If not, running the study again goes on with it.
        twins: The number of runs that were trained again with one example swapped.
        repeats: The number of runs that were trained again with another seed.
        engine: The name of the engine that trained the runs.
        engine_note: Why no other engine was chosen.
        settings: The hyperparameters and the study's own settings.
        fingerprint: Digests of the model, data and training, which tell studies apart.
        ladder: Several distances between an example's losses in runs with it and without it. Each bounds the gap.
        predictors: Further numbers that may go with the gap, such as the norm of the weights, by name.
        curve: The main quantities at each checkpoint epoch.
        examples: For each example of the pool, how much it is memorised and what runs without it predict.
        unit: What `n` counts: "examples", or "groups" if you gave those.
        checks: Tests of what the figures assume. "outside" fails if the runs do better or worse on your held-out data
            than on the examples that they held out; no bound is then "ok". "shift" fails if your held-out data is not
            like your training data.
        model: The report on your own model, as you ship it. None for a `Study` and for `measure_learner`.
        wrong_labels: For a classifier, an estimate of how many of the pool's labels are wrong.
        classes: For a classifier, the held-out error and the gap in each class that has at least five examples.
        learning_curve: The held-out loss by training size, smallest first. With `learning_curve=True` the last point
            is a prediction for twice your data.
        gain_from_data: How far the held-out loss fell between the two largest measured sizes, by default a doubling.
        predicted_gain: How far it is predicted to fall from the largest measured size to the predicted one.
    """

    format: int = FORMAT
    n: int
    runs: int
    diverged: int
    loss: str
    loss_range: list[float] | None
    clipped: float | None
    gap: Quantity
    train_loss: Quantity
    heldout_loss: Quantity
    model_gap: ModelGap
    information: Quantity
    information_in_loss: Quantity
    contraction: Contraction
    transport: Transport
    layers: list[Layer]
    bounds: dict[str, Bound]
    replay: bool | None
    notes: list[str]
    classification: bool
    finished: bool
    twins: int | None = None
    repeats: int | None = None
    engine: str = ""
    engine_note: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    fingerprint: dict[str, str] = field(default_factory=dict)
    ladder: dict[str, Quantity] = field(default_factory=dict)
    predictors: dict[str, Quantity] = field(default_factory=dict)
    curve: list[CurvePoint] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)
    unit: str = "examples"
    checks: list[Check] = field(default_factory=list)
    model: ModelReport | None = None
    wrong_labels: LabelCount = LabelCount(note=f"Missing: {_NOT_COUNTED}", reason=_NOT_COUNTED)
    classes: list[ClassReport] = field(default_factory=list)
    learning_curve: list[SizePoint] = field(default_factory=list)
    gain_from_data: Quantity = Quantity(unit="loss")
    predicted_gain: Quantity = Quantity(unit="loss")

    # Assigned in gencallbacks/__init__.py, since the displays import this module and not the reverse.
    _repr_html_: ClassVar[Callable[["Report"], str]]

    def to_dict(self) -> dict[str, Any]:
        """The content of `report.json`."""
        # `asdict` copies every value deeply, which is slow for tens of thousands of examples.
        content = asdict(replace(self, examples=[]), dict_factory=_without_unset_keys)
        return {**content, "examples": [_without_unset_keys(vars(example).items()) for example in self.examples]}

    def __repr__(self) -> str:
        return f"Report(n={self.n}, runs={self.runs}, loss={self.loss!r}, gap={self.gap.value}, ...)"


def examples_from(columns: Mapping[str, Sequence[Any]]) -> list[Example]:
    """The examples whose fields have these values."""
    return [
        Example(
            index=index,
            source_index=source,
            label=label,
            heldout_prediction=guess,
            runs_with=runs,
            loss_with=with_it,
            loss_without=without,
            memorisation=gap,
            transport=cost,
            heldout_score=score,
        )
        for index, source, label, guess, runs, with_it, without, gap, cost, score in zip(
            *(columns[name] for name in EXAMPLE_COLUMNS), strict=True
        )
    ]


def quantities(report: Report) -> Iterator[tuple[str, Quantity]]:
    """The quantities of the whole network, by the names under which they are logged."""
    for name in ("gap", "train_loss", "heldout_loss", "model_gap", "information", "information_in_loss"):
        yield name, getattr(report, name)
    if report.learning_curve:
        yield from ((name, getattr(report, name)) for name in ("gain_from_data", "predicted_gain"))
    yield from ((name, getattr(report.contraction, name)) for name in ("eta", "safe_eta", "critical_eta"))
    yield from ((f"transport/{name}", getattr(report.transport, name)) for name in ("lower", "upper", "K", "R"))
    yield from ((f"bounds/{name}", bound) for name, bound in report.bounds.items())
    yield from ((f"predictors/{name}", quantity) for name, quantity in report.predictors.items())
    if report.classification:
        yield "wrong_labels", report.wrong_labels
    if (model := report.model) is not None:
        yield from ((f"model/{name}", getattr(model, name)) for name in ("gap", "information", "eta", "certificate"))
        yield from ((f"model/bounds/{name}", bound) for name, bound in model.bounds.items())


def failed_checks(report: Report) -> list[str]:
    """The notes of the checks that failed."""
    return [check.note for check in report.checks if check.passed is False]


def bound_keys(report: Report, *roles: Role) -> list[str]:
    """The keys of the report's bounds that have one of these roles."""
    return [key for key, bound in report.bounds.items() if bound.role in roles]


def as_data(quantity: Quantity) -> dict[str, Any]:
    """A quantity as report.json has it."""
    return asdict(quantity, dict_factory=_without_unset_keys)


def _without_unset_keys(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {key: value for key, value in items if value is not None or key not in _OMITTED_IF_NONE}
