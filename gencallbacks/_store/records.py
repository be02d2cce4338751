"""What the store holds. docs/reference/store.md describes the format; a new field needs a default."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from gencallbacks._plan import Job
from gencallbacks._store.arrays import Arrays, under

# In place of an epoch: the trained run, measured as a checkpoint is, for the last point of a curve.
END = -1
# Every earlier format opens, and only this one is written.
FORMAT = 2
# A setting that Lightning logs is in `Request.settings` twice: by its name, and with this before its name.
LOGGED = "logged:"


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The identity of a study: its fingerprint and its plan. It is written once."""

    fingerprint: dict[str, str]
    size: int
    n: int
    twins: int
    repeats: int
    seed: int
    stop_after: int | None = None
    # Witnesses use the first pairs, which are a random sample. So do all measurements at the `checkpoints`, in epochs.
    probe_pairs: int = 4000
    curve_pairs: int = 400
    checkpoints: list[int] = field(default_factory=list)
    # The fewer pairs that get witnesses, if `probe_pairs` would be over the budget.
    budget_pairs: int | None = None
    # Whether the training is too short to pay for witnesses at the checkpoints, and for many single gradients.
    lean: bool = False
    # Whether copies take as many steps as the user's fit, and not as many epochs.
    equal_steps: bool = False
    # The batches between two validations of a fit that validates by time. 0 if it never did.
    validate_every: int | None = None
    # The `Course.rows` of the fit that began the study.
    course: list[list[float]] = field(default_factory=list)

    @property
    def witnessed_pairs(self) -> int:
        return self.budget_pairs or self.probe_pairs


@dataclass(frozen=True, kw_only=True)
class Request:
    """What may change between launches of one study: the analysis's settings, the runs wanted, the engine and notes."""

    runs: int
    loss: str
    classification: bool
    loss_range: list[float] | None = None
    eta: float | list[float] | None = None
    vc_dimension: int | None = None
    K: float | None = None
    replay: bool | None = None
    engine: str = ""
    engine_note: str = ""
    settings: dict[str, bool | int | float | str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # What n counts: "examples" or "groups".
    unit: str = "examples"
    # The digest of the held-out examples on which runs are scored too, or else the reason that there are none.
    outside: str = ""
    why_no_outside: str = ""
    # Whether some of those examples are equal to ones of the pool. Only `measure_learner` looks.
    outside_repeats_rows: bool = False
    # The names of the trainings that the learning curve needs.
    other_sizes: list[str] = field(default_factory=list)
    # What the loss computes; see `_scoring/loss_form.py`.
    loss_form: str = ""
    # What the user's fit had and copies lack, and the kinds of difference from that fit which were found harmless.
    left_out: str = ""
    excused: list[str] = field(default_factory=list)
    # The user's `metric`, if it is a name.
    metric: str = ""

    @property
    def named_settings(self) -> dict[str, bool | int | float | str]:
        """Every setting, once."""
        return {name: value for name, value in self.settings.items() if not name.startswith(LOGGED)}

    @property
    def logged_settings(self) -> dict[str, bool | int | float | str]:
        """The settings that Lightning logs, with the values that it logs."""
        return {name.removeprefix(LOGGED): value for name, value in self.settings.items() if name.startswith(LOGGED)}


@dataclass(frozen=True, kw_only=True)
class Record:
    """One finished training, and what was measured on it.

    Attributes:
        job: Which training it is.
        coins: [n]. For each pair of the pool, the member (0 or 1) that it trained on.
        diverged: Whether it ended in NaN or infinity, in which case nothing was measured.
        pool_digest: That of the `Pool` on which it was measured.
        layers: The names of its layers, in forward order.
        parameters: The number of their weights.
        outside_layers: The names of its buffers, and of trained weights that are in no layer.
        notes: What its training showed that limits the study. Only the first run looks.
        final: The measurements of the trained model, by name: "score" and "loss" [n, 2], "trajectory/<layer>", and
            whatever `_measure/measurements.py` adds, such as "weights/<layer>" and "witnesses/<layer>".
        by_epoch: The measurements at the checkpoints, on the curve's pairs.
        epochs: The epochs that the trajectories' rows belong to.
        failures: For each measurement that failed, the name of its main array and the reason, as a sentence.
        course: The `Course.rows` of a run of the callback.
        changed_settings: The attributes that changed while a run of a `Study` trained.
    """

    job: Job
    coins: np.ndarray
    diverged: bool = False
    pool_digest: str = ""
    layers: list[str] = field(default_factory=list)
    parameters: int = 0
    outside_layers: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    final: Arrays = field(default_factory=dict)
    by_epoch: Mapping[int, Arrays] = field(default_factory=dict)
    epochs: list[int] = field(default_factory=list)
    failures: list[list[str]] = field(default_factory=list)
    course: list[list[float]] = field(default_factory=list)
    changed_settings: list[str] = field(default_factory=list)

    @property
    def weights(self) -> Arrays:
        """Each layer's flat weights, or their sketch."""
        return under(self.final, "weights/")

    @property
    def witnesses(self) -> Arrays:
        """Each layer's witnesses, [3, pairs, 2]."""
        return under(self.final, "witnesses/")


@dataclass(frozen=True, kw_only=True)
class Pool:
    """The examples that all runs share.

    Attributes:
        signature: That of the plan which drew them.
        columns: Their "pool" indices in the training data, their "source" indices in what the user's Subsets wrap, and
            their "labels", each [n, 2]; see `_store/pool_arrays.py`.
        digest: Of all of their batches.
        classes: The names of the classes.
        drops_constants: Whether the first release read the runs' losses, which left out their constants.
    """

    signature: np.ndarray
    columns: Arrays = field(default_factory=dict)
    digest: str = ""
    classes: list[str] = field(default_factory=list)
    drops_constants: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelRecord:
    """What was measured on the user's own model.

    Attributes:
        n: The number of its training examples.
        against: Its held-out data, "validation" or "test".
        train_loss: The losses of its last weights on training examples.
        heldout_loss: Those on held-out examples.
        heldout_digest: Identifies the held-out data, however many of its examples were scored. Empty for a stream.
        note: Why there are no losses, or what limits them.
        weights: Which weights the user ships: "last", "checkpoint", or "given" to `measure_model`.
        earlier: Whether those are other weights than the last.
        shipped: Their "train_loss", "heldout_loss", "train_score", "heldout_score" and "heldout_index", and after
            "train_" and "heldout_" their `prediction_arrays`.
        layers: The names of the layers.
        paired: For the information, their witnesses on as many "train/" as "heldout/" examples. Each side has
            "outputs", "labelled" and "witnesses/<layer>", and the first may have "index" and "source_index".
        audited: The same for the audit, if that has other examples.
        audit_digest: Identifies the audit's held-out examples, if a study's runs have witnesses on them too. Its
            training examples are then the first of the pool.
        why_no_witnesses: Why the two sides have only their outputs, if that is so.
        labelled: The share of its training examples whose labels the loss does not ignore.
        design_effect: The most by which the user's groups can widen the variance of a mean over rows.
        dependent: Why the held-out examples are no independent draws that training never touched, if they are not.
        incomparable: Why the two sides' scores would differ even if nothing were memorised, if they would.
        steering: What the held-out data steered, if anything.
        candidates: The number by which a certificate divides its delta. 0 if there can be none.
        halfway: The scores of "unvisited" training examples and of "heldout" ones, halfway through the first epoch.
        why_no_halfway: Why there are none, if there are none.
        notes: What the report must say about the model.
        on_outside: The `outside_arrays` of its last weights: their losses on the examples that runs are scored on too.
        midway_on_outside: The same after `midway_epoch` epochs.
        no_gap: Why the two sides' losses cannot be subtracted, if they cannot.
        described: The user's texts for the audited training examples, by index; see `texts.numbered`.
    """

    n: int
    against: str | None = None
    train_loss: np.ndarray | None = None
    heldout_loss: np.ndarray | None = None
    heldout_digest: str = ""
    note: str = ""
    weights: str = "last"
    earlier: bool = False
    shipped: Arrays = field(default_factory=dict)
    layers: list[str] = field(default_factory=list)
    paired: Arrays = field(default_factory=dict)
    audited: Arrays = field(default_factory=dict)
    audit_digest: str = ""
    why_no_witnesses: str = ""
    labelled: float = 1.0
    design_effect: float = 1.0
    dependent: str = ""
    incomparable: str = ""
    steering: str = ""
    candidates: int = 1
    halfway: Arrays = field(default_factory=dict)
    why_no_halfway: str = "an earlier version stored this study."
    notes: list[str] = field(default_factory=list)
    on_outside: Arrays = field(default_factory=dict)
    midway_epoch: int = 0
    midway_on_outside: Arrays = field(default_factory=dict)
    no_gap: str = ""
    described: Arrays = field(default_factory=dict)

    @property
    def last_losses(self) -> tuple[np.ndarray, np.ndarray] | None:
        return None if self.train_loss is None or self.heldout_loss is None else (self.train_loss, self.heldout_loss)


@dataclass(frozen=True)
class SharedStart:
    """The initial weights that the runs of a `Study` share, and the number and settings of the run that gave them."""

    state: Arrays = field(default_factory=dict)
    number: int = 0
    settings: list[list] = field(default_factory=list)


@dataclass(frozen=True)
class Pictures:
    """What stands for the examples that a report lists, by their row in the flat pool.

    Attributes:
        images: Small pictures, [height, width, channels].
        described: The user's texts; see `texts.numbered`.
    """

    images: Arrays = field(default_factory=dict)
    described: Arrays = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class FunctionResults:
    """What the user's own `metric` and `bounds` gave. A function cannot be stored, so a later analysis reads this.

    Attributes:
        metric: The name of that function. Empty if there is none.
        title: See `MetricFunction`, as for `higher_is_better`, `limits` and `identity`.
        evaluations: Its `jackknife.evaluations`, by a digest of the predictions.
        bounds: For each bound its name, value, lower and upper end, and the reason if it has no value.
        runs: The number of runs that they were computed from.
    """

    metric: str = ""
    title: str = ""
    higher_is_better: bool = True
    limits: list[float] = field(default_factory=list)
    identity: str = ""
    evaluations: Arrays = field(default_factory=dict)
    bounds: list[list] = field(default_factory=list)
    runs: int = 0
