"""The report: frozen dataclasses that mirror `report.json` key for key."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from gencallbacks._rows import Rows

if TYPE_CHECKING:
    from pandas import DataFrame

FORMAT = 2
FILE, PAGE_FILE, EXAMPLES_FILE, SUSPECTS_FILE = "report.json", "report.html", "examples.csv", "suspects.csv"
# The columns of `examples` and of the audit's `exposed`, which would make report.json as large as the data.
ROWS_FILE = "examples.safetensors"
# It names the examples that a model gives away, so it is not among the files that are sent to a logger.
EXPOSED_FILE = "exposed.csv"
# The level of an example that shows in the model's outputs.
OUTPUTS = "outputs"
_OMITTED_IF_NONE = (
    *("null", "ceiling", "reason", "out_of_fold", "earlier_method"),
    *("picture", "suggested_label", "path", "text"),
)
_INFORMATIONS = ("information", "information_in_outputs")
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
_NOT_STORED = Quantity(note=f"Missing: {_NOT_COUNTED}", reason=_NOT_COUNTED)
_NOT_MEASURED = Quantity(note=f"Missing: {_RETIRED}", reason=_RETIRED)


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
class PredictionCost:
    """The transport cost in function space: how far training on an example moves a classifier's predictions.

    The distance is the total variation. The cost at the example itself lies between `lower` and `plug_in`. `twins` is
    the mean of the largest change at any example of the pool when one is exchanged, and needs 32 twins.
    """

    lower: Quantity = _NOT_STORED
    plug_in: Quantity = _NOT_STORED
    twins: Quantity = _NOT_STORED


@dataclass(frozen=True)
class Transport(Bracket):
    """The whole network's transport cost, with the constants of the bounds that use it.

    `K` is the largest gradient norm of an example's score, and `R` the largest distance between two runs' weights.
    `clouds` is the cost computed directly between sets of runs, which is informative only in a few dimensions.
    `predictions` is the cost in function space, which needs no K.
    """

    K: Quantity
    R: Quantity
    clouds: Quantity
    predictions: PredictionCost = PredictionCost()


@dataclass(frozen=True)
class Contraction:
    """`eta`: the share of the information about the training set that a layer hands on, as a geometric mean.

    Below `critical_eta` the formula would fall under the gap. Only reports of the earlier method have a `safe_eta`.
    """

    eta: Quantity
    critical_eta: Quantity
    safe_eta: Quantity = _NOT_MEASURED


@dataclass(frozen=True, kw_only=True)
class Layer:
    """One layer's quantities.

    Attributes:
        name: The name of its module, or of the group that the user made.
        information: The information about the training set that is left after it: what the later layers and the
            outputs show together. That of the last layer is `information_in_outputs`.
        eta: That, as a share of the information before it. Below 1, membership shows at this layer and not after it.
        direct: The information in its raw weights about which training set was used. It needs `repeats`.
        transport: How far one training example moves its weights, given the pool.
        distance: How far training moved its weights from the initial ones.
        cumulative_information: Only in reports of the earlier method.
        swapped_loss: Only in reports of the earlier method.
    """

    name: str
    information: Quantity
    eta: Quantity
    direct: Quantity
    transport: Bracket
    distance: Quantity
    cumulative_information: Quantity = _NOT_MEASURED
    swapped_loss: Quantity = _NOT_MEASURED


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
    information_in_outputs: Quantity = _NOT_STORED
    information_in_loss: Quantity
    eta: Quantity
    transport: Bracket
    layer_information: list[Quantity]
    bounds: dict[str, Bound]
    above_last: Quantity = Quantity(unit="loss")
    metric: Metric = Metric()


@dataclass(frozen=True)
class SizePoint:
    """The held-out loss and `metric` of a training on `n` examples. It is `predicted` if no training had that size."""

    n: int
    heldout_loss: Quantity
    predicted: bool
    metric: Quantity = Quantity()


@dataclass(frozen=True, kw_only=True)
class Example:
    """What the runs with one example, and those without it, show about it.

    `picture` is a PNG file in base64, for the examples that the page shows. A *suspect* is an example whose label the
    runs without it contradict, on average. Only a suspect has a `suggested_label`, and the `path` of its file if known.
    `text` is what your `describe` gave, for suspects and for the examples that the page shows.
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
    text: str | None = None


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
    """One layer of the user's own model, with its eta and the information that is left after it; see `Layer`."""

    name: str
    eta: Quantity
    information: Quantity = _NOT_STORED


@dataclass(frozen=True, kw_only=True)
class Exposure(Quantity):
    """The share of training examples that an attack recognises while it wrongly accuses 1% of the held-out ones.

    Chance alone gives 1%, which is its `null`. `at_one_in_1000` is the same for 0.1%, and needs 3,000 held-out
    examples. A stronger attack may find more, so a low or `noise` figure does not show that a model is private.
    """

    at_one_in_1000: Quantity = _NOT_STORED


@dataclass(frozen=True, kw_only=True)
class Exposed:
    """A training example that the audit flags. It is a row of exposed.csv.

    Attributes:
        index: Its index in the dataset of the user's loader.
        source_index: Its index in the dataset beneath any `Subset`.
        level: Where it first shows, from the outputs back: "outputs", or a layer's name.
        false_positive_rate: The chance that a held-out example looks at least as trained on.
        text: What your `describe` gave for it.
    """

    index: int
    source_index: int
    level: str
    false_positive_rate: float
    text: str | None = None


@dataclass(frozen=True, kw_only=True)
class Privacy:
    """The membership audit: how many of its training examples a model gives away.

    Attributes:
        outputs: To someone who can only query it.
        weights: To someone who has its weights.
        audited: The number of training examples that were tested.
        heldout: The number of held-out examples that they were set against.
        runs: The number of retrained copies that helped the attack.
        exposed: The audited examples that the strongest attack flags at 1% false positives, the clearest first.
    """

    outputs: Exposure = Exposure(**vars(_NOT_STORED))
    weights: Exposure = Exposure(**vars(_NOT_STORED))
    audited: int = 0
    heldout: int = 0
    runs: int = 0
    exposed: list[Exposed] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class ModelReport:
    """The figures of the user's own model, at its full size. None of them needs retraining.

    Attributes:
        n: The number of its training examples.
        against: Its held-out data: "validation", "test", or None if there is none.
        weights: Which are measured: the "checkpoint" that a monitoring `ModelCheckpoint` kept, or else the "last"; or
            those "given" to `measure_model`.
        metric: How well it does on the held-out data, with its value on the training data beside it.
        constant_loss: The held-out loss of the best guess that ignores the input, if that is known.
        gap: Its loss on the held-out data minus that on its training data, which are given too.
        information: A lower estimate of the information that it holds about its training set, in nats.
        information_in_outputs: The part of that which its outputs show.
        eta: The share of the information that a layer hands on, as a geometric mean.
        layers: Each layer's eta, and the information that is left after it.
        privacy: How many of its training examples it gives away, and which.
        bounds: The paper's formula with that eta, "contraction", and with eta = 1, "no_contraction".
        certificate: An upper limit on its loss on data like the held-out data.
        gain_from_epochs: How far the held-out loss of its last weights is below that after `since_epoch` epochs.
    """

    n: int
    against: str | None
    weights: str
    gap: ModelGap
    information: Quantity
    information_in_outputs: Quantity = _NOT_STORED
    eta: Quantity
    layers: list[ModelLayer]
    privacy: Privacy = field(default_factory=Privacy)
    bounds: dict[str, Bound]
    certificate: Certificate
    gain_from_epochs: Quantity = _NOT_STORED
    since_epoch: int | None = None
    metric: Metric = Metric()
    constant_loss: float | None = None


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
    before its `value`. In a notebook, a report displays its verdict.

    Attributes:
        format: The version of the layout of `report.json`.
        n: The size of each run's training set. It is 0 in a report on your own model alone, which has only `model`.
        runs: The number of runs that the estimates rest on.
        diverged: The number of further runs, which ended in NaN or infinity.
        loss: The name of the loss.
        loss_range: [low, high], to which the bounds clip the runs' losses. None if no range is known.
        clipped: The share of losses that lie outside of it.
        loss_range_is_fixed: Whether it clips the reported losses and gaps too, as a range that you give does.
        metric: How well the runs do on the examples that they held out, with their value on their own beside it.
        constant_loss: The `heldout_loss` of the best guess that ignores the input, if that is known.
        gap: `heldout_loss` minus `train_loss`.
        train_loss: Each example's mean loss in the runs that trained on it, averaged over the examples that some runs
            trained on and some held out.
        heldout_loss: The same examples' mean loss in the runs that held them out.
        model_gap: The gap of your own model's last weights, against your validation or test data.
        information: A lower estimate of the information that the weights hold about the training set, in nats.
        information_in_outputs: The part of that information which an example's loss and score show.
        information_in_loss: What the difference between the two losses of a pair shows. It sees both examples, so it
            can be above the other two.
        contraction: `eta`, the share of the information that a layer hands on, and the eta that would give the gap.
        transport: Estimates of how far one training example moves the weights, and the `predictions`.
        layers: For each layer in forward order, the information that is left after it, its eta and its transport cost.
        bounds: Each `Bound` on the expected gap, by key, such as "contraction".
        replay: With `replay=True`, whether a copy trained on all of your data reproduced your model. Else None.
        notes: Whatever limits the estimates, in words.
        classification: Whether the learner is a classifier, whose loss is the 0-1 error.
        finished: Whether every planned training is stored. If not, running the study again goes on with it.
        twins: The number of runs that were trained again with one example swapped.
        repeats: The number of runs that were trained again with another seed.
        match: Whether the runs took as many "epochs" as your fit, or as many "steps". None if you trained them.
        engine: The name of the engine that trained the runs.
        engine_note: Why no other engine was chosen.
        settings: The hyperparameters and the study's own settings. They may be private, and no logger gets them.
        logged_settings: The hyperparameters that Lightning gives to a logger. No other setting is on the page.
        fingerprint: Digests of the model, data and training, which tell studies apart.
        ladder: Several distances between an example's losses in runs with it and without it. Each bounds the gap.
        predictors: Further numbers that may go with the gap, such as the norm of the weights, by name.
        curve: The main quantities at each checkpoint epoch.
        examples: For each example of the pool, how much it is memorised and what runs without it predict. It
            behaves as a list of `Example`, and its `columns` are NumPy arrays by name.
        unit: What `n` counts: "examples", or "groups" if you gave those.
        checks: Tests of what the figures assume. "outside" fails if the runs do better or worse on your held-out data
            than on the examples that they held out; no bound is then "ok". "shift" fails if your held-out data is not
            like your training data. "course" is there only if it fails: the copies are then another learner than yours.
        model: The report on your own model, as you ship it. None for a `Study` and for `measure_learner`.
        wrong_labels: For a classifier, an estimate of how many of the pool's labels are wrong.
        classes: For a classifier, the held-out error and the gap in each class that has at least five examples.
        learning_curve: The held-out loss by training size, smallest first. With `learning_curve=True` the last point
            is a prediction for twice your data.
        gain_from_data: How far the held-out loss fell between the two largest measured sizes, by default a doubling.
        predicted_gain: How far it is predicted to fall from the largest measured size to the predicted one.
        more_runs: The answers that more runs would change, with the number of runs that each needs: whether there is a
            "gap", whether the last "epochs" matter, and how much the "audit" finds.
        planned_runs: The number of runs that were asked for.
        measured: The mean over the runs of each number that your `measure` gave, by name.
        path: The study's folder, if the report was read from one or written to one. It is not in `report.json`.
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
    information_in_outputs: Quantity = _NOT_STORED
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
    match: str | None = None
    loss_range_is_fixed: bool = True
    engine: str = ""
    engine_note: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    logged_settings: dict[str, Any] = field(default_factory=dict)
    fingerprint: dict[str, str] = field(default_factory=dict)
    ladder: dict[str, Quantity] = field(default_factory=dict)
    predictors: dict[str, Quantity] = field(default_factory=dict)
    curve: list[CurvePoint] = field(default_factory=list)
    examples: Rows[Example] = field(default_factory=lambda: Rows(Example, {}))
    unit: str = "examples"
    checks: list[Check] = field(default_factory=list)
    model: ModelReport | None = None
    wrong_labels: LabelCount = LabelCount(**vars(_NOT_STORED))
    classes: list[ClassReport] = field(default_factory=list)
    learning_curve: list[SizePoint] = field(default_factory=list)
    gain_from_data: Quantity = Quantity(unit="loss")
    predicted_gain: Quantity = Quantity(unit="loss")
    more_runs: dict[str, int] = field(default_factory=dict)
    metric: Metric = Metric()
    constant_loss: float | None = None
    planned_runs: int | None = None
    measured: dict[str, Quantity] = field(default_factory=dict)
    path: Path | None = field(default=None, compare=False)

    # Assigned in gencallbacks/__init__.py, since the displays import this module and not the reverse.
    _repr_html_: ClassVar[Callable[["Report"], str]]

    def __post_init__(self) -> None:
        object.__setattr__(self, "examples", Rows.of(Example, self.examples))

    def to_dict(self) -> dict[str, Any]:
        """The whole report as JSON data: the content of `report.json`, and the rows that are stored beside it."""
        # `asdict` copies every value deeply, which is slow for tens of thousands of examples.
        content = asdict(replace(self, examples=self.examples[:0], path=None), dict_factory=_without_unset_keys)
        return {**content, "examples": [_without_unset_keys(vars(example).items()) for example in self.examples]}

    def to_frame(self, table: str = "figures") -> "DataFrame":
        """One of the report's tables, with plain numbers and texts in its cells.

        A figure takes the columns `<name>`, `<name>_low`, `<name>_high` and `<name>_status`.

        Args:
            table: "figures", "bounds", "layers", "model_layers", "examples", "suspects", "exposed", "classes", "curve",
                "learning_curve" or "checks".
        """
        from gencallbacks._frames import frame_of

        return frame_of(self, table)

    def __repr__(self) -> str:
        return f"Report(n={self.n}, runs={self.runs}, loss={self.loss!r}, gap={self.gap.value}, ...)"


def quantities(report: Report) -> Iterator[tuple[str, Quantity]]:
    """The quantities of the whole network, by the names under which they are logged."""
    for name in ("gap", "train_loss", "heldout_loss", "model_gap", *_INFORMATIONS, "information_in_loss"):
        yield name, getattr(report, name)
    if not report.metric.is_loss:
        yield "metric", report.metric
    if report.learning_curve:
        yield from ((name, getattr(report, name)) for name in ("gain_from_data", "predicted_gain"))
    yield from ((name, each) for name, each in vars(report.contraction).items() if not each.is_retired)
    yield from ((f"transport/{name}", getattr(report.transport, name)) for name in ("lower", "upper", "K", "R"))
    if report.classification:
        yield from ((f"transport/predictions/{key}", each) for key, each in vars(report.transport.predictions).items())
    yield from ((f"bounds/{name}", bound) for name, bound in report.bounds.items())
    yield from ((f"predictors/{name}", quantity) for name, quantity in report.predictors.items())
    yield from ((f"measured/{name}", quantity) for name, quantity in report.measured.items())
    if report.classification:
        yield "wrong_labels", report.wrong_labels
    if (model := report.model) is not None:
        if not model.metric.is_loss:
            yield "model/metric", model.metric
        yield from ((f"model/{name}", getattr(model, name)) for name in ("gap", *_INFORMATIONS, "eta", "certificate"))
        for name, found in (("outputs", model.privacy.outputs), ("weights", model.privacy.weights)):
            yield f"model/privacy/{name}", found
            yield f"model/privacy/{name}_at_one_in_1000", found.at_one_in_1000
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
    kept = {key: value for key, value in items if value is not None or key not in _OMITTED_IF_NONE}
    return {key: value for key, value in kept.items() if type(value) is not dict or value.get("reason") != _RETIRED}
