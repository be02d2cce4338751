"""The report: frozen dataclasses that mirror `report.json` key for key."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from gencallbacks._report.parts import (
    Check,
    ClassReport,
    Contraction,
    CurvePoint,
    Example,
    Layer,
    ModelReport,
    SizePoint,
    Transport,
)
from gencallbacks._report.quantity import _RETIRED, NOT_STORED, Bound, LabelCount, Metric, ModelGap, Quantity
from gencallbacks._report.rows import Rows

if TYPE_CHECKING:
    from pandas import DataFrame

FORMAT = 2
FILE, PAGE_FILE, EXAMPLES_FILE, SUSPECTS_FILE = "report.json", "report.html", "examples.csv", "suspects.csv"
# The columns of `examples` and of the audit's `exposed`, which would make report.json as large as the data.
ROWS_FILE = "examples.safetensors"
# It names the examples that a model gives away, so it is not among the files that are sent to a logger.
EXPOSED_FILE = "exposed.csv"
_OMITTED_IF_NONE = (
    *("null", "ceiling", "reason", "out_of_fold", "earlier_method"),
    *("picture", "suggested_label", "path", "text"),
)


EXAMPLE_COLUMNS = [name for name in Example.__dataclass_fields__ if name not in _OMITTED_IF_NONE]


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

    Example:
        >>> from sklearn.datasets import load_iris
        >>> from sklearn.tree import DecisionTreeClassifier
        >>> from gencallbacks import measure_learner
        >>> report = measure_learner(DecisionTreeClassifier(), *load_iris(return_X_y=True), runs=4, verbose=False)
        >>> report.n, report.gap.status, report.train_loss.value
        (75, 'ok', 0.0)
        >>> len(report.to_frame("examples"))
        150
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
    information_in_outputs: Quantity = NOT_STORED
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
    settings: dict[str, bool | int | float | str] = field(default_factory=dict)
    logged_settings: dict[str, bool | int | float | str] = field(default_factory=dict)
    fingerprint: dict[str, str] = field(default_factory=dict)
    ladder: dict[str, Quantity] = field(default_factory=dict)
    predictors: dict[str, Quantity] = field(default_factory=dict)
    curve: list[CurvePoint] = field(default_factory=list)
    examples: Rows[Example] = field(default_factory=lambda: Rows(Example, {}))
    unit: str = "examples"
    checks: list[Check] = field(default_factory=list)
    model: ModelReport | None = None
    wrong_labels: LabelCount = LabelCount(**vars(NOT_STORED))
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

    __pydantic_config__: ClassVar = {"arbitrary_types_allowed": True}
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
        from gencallbacks._report.frames import frame_of

        return frame_of(self, table)

    def __repr__(self) -> str:
        return f"Report(n={self.n}, runs={self.runs}, loss={self.loss!r}, gap={self.gap.value}, ...)"


def as_data(quantity: Quantity) -> dict[str, object]:
    """A quantity as report.json has it."""
    return asdict(quantity, dict_factory=_without_unset_keys)


def _without_unset_keys(items: Iterable[tuple[str, object]]) -> dict[str, object]:
    kept = {key: value for key, value in items if value is not None or key not in _OMITTED_IF_NONE}
    return {key: value for key, value in kept.items() if type(value) is not dict or value.get("reason") != _RETIRED}
