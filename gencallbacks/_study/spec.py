"""The description of a study that all three entry points make, before anything is trained or written."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gencallbacks._course import Course
from gencallbacks._errors import SetupError
from gencallbacks._measure.budget import Budget
from gencallbacks._measure.measurements import stored_size
from gencallbacks._plan import AUDITED_EXAMPLES, OUTSIDE_EXAMPLES, TWINS_FOR_PREDICTIONS, Plan
from gencallbacks._store.identity import Fingerprint, study_folder
from gencallbacks._store.records import Manifest, Request
from gencallbacks._store.store import Store
from gencallbacks._study.options import Options
from gencallbacks._study.readable_settings import Scalar
from gencallbacks._validation import local_path

_HEADER_BYTES = 8192
_PAGE_BYTES = 5_500_000
# In examples.safetensors and examples.csv.
_BYTES_PER_PAIR = 400


def store_for(options: Options, fingerprint: Fingerprint, root: str | Path = ".") -> Store:
    """The user's `out`, or else the study's own folder under `<root>/generalization`."""
    if options.out:
        return Store(options.out)
    root = local_path("default_root_dir", root, "Set the callback's `out` to a local folder for the study.")
    return Store(root / "generalization" / study_folder(fingerprint))


def check_loss_range(options: Options, classification: bool, loss_argument: str = "loss_fn") -> None:
    if classification and options.loss_range not in (None, (0.0, 1.0)):
        remedy = f"Drop it, or add a `{loss_argument}`."
        raise SetupError(f"A classifier is measured by its 0-1 error, so `loss_range` has no use. {remedy}")


@dataclass(frozen=True, kw_only=True)
class StudySpec:
    """One study.

    Attributes:
        loss: The name of the loss that the gap is measured in.
        classification: Whether that is a classifier's 0-1 error.
        settings: The learner's settings in readable form.
        notes: What limits the study, for the report.
        layer_sizes: The number of weights in each layer.
        epochs: How long a training is. The checkpoints are spread over it.
        stop_after: The batches after which the user's fit was stopped from outside, as copies then are too.
        budget: What its measurements can afford.
        equal_steps: See `Manifest`, as for `validate_every` and `course`.
        loss_form: See `Request`, as for `left_out`.
        outside: The digest of the held-out examples that runs are checked against, and why there are none.
        outside_repeats_rows: Whether some of those are known to equal examples of the pool.
    """

    options: Options
    plan: Plan
    fingerprint: Fingerprint
    store: Store
    loss: str
    classification: bool
    settings: Mapping[str, Scalar]
    notes: Sequence[str] = ()
    layer_sizes: Mapping[str, int] = field(default_factory=dict)
    epochs: int = 1000
    stop_after: int | None = None
    budget: Budget = field(default_factory=Budget)
    equal_steps: bool = False
    validate_every: int | None = None
    course: Course = field(default_factory=Course)
    loss_form: str = ""
    left_out: str = ""
    outside: tuple[str, str] = ("", "")
    outside_repeats_rows: bool = False

    def check(self, loss_argument: str = "loss_fn") -> None:
        """Refuse, without writing anything, a study that makes no sense or that its folder cannot take."""
        check_loss_range(self.options, self.classification, loss_argument)
        self.store.check(self.fingerprint, self.disk_bytes())

    def manifest(self) -> Manifest:
        probed = min(int(self.options.probe_pairs), self.plan.n)
        return Manifest(
            fingerprint=dict(self.fingerprint),
            **{name: getattr(self.plan, name) for name in ("size", "n", "twins", "repeats", "seed")},
            stop_after=self.stop_after,
            probe_pairs=probed,
            curve_pairs=min(Manifest.curve_pairs, probed),
            checkpoints=self.options.epochs(self.epochs),
            budget_pairs=self.budget.pairs,
            lean=self.budget.lean,
            equal_steps=self.equal_steps,
            validate_every=self.validate_every,
            course=self.course.rows(),
        )

    def request(self) -> Request:
        options = self.options
        return Request(
            runs=self.plan.runs,
            loss=self.loss,
            classification=self.classification,
            loss_range=None if options.loss_range is None else list(options.loss_range),
            eta=list(options.eta) if isinstance(options.eta, tuple) else options.eta,
            vc_dimension=options.vc_dimension,
            K=options.K,
            notes=list(self.notes),
            settings=dict(self.settings),
            unit=self.plan.unit,
            outside=self.outside[0],
            why_no_outside=self.outside[1],
            outside_repeats_rows=self.outside_repeats_rows,
            other_sizes=[job.name for job in self.plan.other_sizes],
            loss_form=self.loss_form,
            left_out=self.left_out,
            metric=options.metric_name,
        )

    def disk_bytes(self) -> int:
        """A generous estimate of the finished folder's size. It holds the user's own weights too."""
        plan, sizes = self.plan, list(self.layer_sizes.values())
        layers, checkpoints = len(sizes), len(self.options.epochs(1000))
        weights = 4 * sum(map(stored_size, sizes)) + _HEADER_BYTES + plan.n
        pairs = len(plan.pool_positions()) // 2
        witnessed = min(plan.n, self.options.probe_pairs)
        outside = (OUTSIDE_EXAMPLES + AUDITED_EXAMPLES * (layers + 2)) * bool(self.outside[0])
        scores = 56 * pairs + 4 * outside + layers * (24 * witnessed + 4096)
        # The number of classes is not known here, so ten stand for it.
        predictions = 80 * (pairs + (OUTSIDE_EXAMPLES + 800 * checkpoints) // 2)
        curves = checkpoints * (24 * min(plan.n, Manifest.curve_pairs) * (layers + 1) + 4096 * layers)
        runs = (len(plan.jobs_of_size_n()) + 2 * plan.twins * checkpoints) * weights
        runs += (plan.runs + 2) * (scores + curves) + len(plan.other_sizes) * (scores + _HEADER_BYTES)
        runs += (plan.runs + plan.twins * (plan.twins >= TWINS_FOR_PREDICTIONS)) * predictions
        return math.ceil(4 * sum(sizes) + runs + 8 * plan.size + _PAGE_BYTES + _BYTES_PER_PAIR * pairs)
