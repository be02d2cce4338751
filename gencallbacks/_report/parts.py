"""The parts of a report: layers, checkpoints, examples, classes, the user's own model and the checks."""

from dataclasses import dataclass, field

from gencallbacks._report.quantity import (
    NOT_MEASURED,
    NOT_STORED,
    Bound,
    Certificate,
    Exposure,
    Metric,
    ModelGap,
    Quantity,
)

# The level of an example that shows in the model's outputs.
OUTPUTS = "outputs"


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

    lower: Quantity = NOT_STORED
    plug_in: Quantity = NOT_STORED
    twins: Quantity = NOT_STORED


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
    safe_eta: Quantity = NOT_MEASURED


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
    cumulative_information: Quantity = NOT_MEASURED
    swapped_loss: Quantity = NOT_MEASURED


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
    information_in_outputs: Quantity = NOT_STORED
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


@dataclass(frozen=True)
class ModelLayer:
    """One layer of the user's own model, with its eta and the information that is left after it; see `Layer`."""

    name: str
    eta: Quantity
    information: Quantity = NOT_STORED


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

    outputs: Exposure = Exposure(**vars(NOT_STORED))
    weights: Exposure = Exposure(**vars(NOT_STORED))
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
    information_in_outputs: Quantity = NOT_STORED
    eta: Quantity
    layers: list[ModelLayer]
    privacy: Privacy = field(default_factory=Privacy)
    bounds: dict[str, Bound]
    certificate: Certificate
    gain_from_epochs: Quantity = NOT_STORED
    since_epoch: int | None = None
    metric: Metric = Metric()
    constant_loss: float | None = None


@dataclass(frozen=True)
class Check:
    """A test of something that the figures assume. `passed` is None if it could not be made, and `note` says why."""

    name: str
    passed: bool | None
    note: str

    def __post_init__(self) -> None:
        # A comparison of arrays gives NumPy's boolean, for which `is False` never holds.
        object.__setattr__(self, "passed", None if self.passed is None else bool(self.passed))
