"""A stored study as a candidate in a ranking: its held-out losses, and what shows which examples they are of."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gencallbacks._analyse import predicted
from gencallbacks._analyse.gap import sides
from gencallbacks._analyse.grids import Grids
from gencallbacks._analyse.metric import FOR_UNEVEN_CLASSES, are_uneven
from gencallbacks._analyse.outside import design_effect, overlaps
from gencallbacks._analyse.runs import LossRange, Runs, clip, membership
from gencallbacks._errors import SetupError
from gencallbacks._estimators.difference import Losses
from gencallbacks._estimators.jackknife import BLOCKS, Grid
from gencallbacks._estimators.pairing import balanced_terms
from gencallbacks._estimators.performance import METRICS, MetricFunction
from gencallbacks._metric_names import LOSS
from gencallbacks._plan import MIN_RUNS, Plan
from gencallbacks._report.ranking import Basis
from gencallbacks._report.report import FORMAT, Report
from gencallbacks._report.selections import has_failed
from gencallbacks._store.arrays import checksum
from gencallbacks._store.records import ModelRecord
from gencallbacks._store.store import Store

# So many examples must have the same index and label in two studies, before their data counts as the same.
_LEAST_SHARED = 20


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """One study, as far as a ranking needs it.

    Attributes:
        report: Its report, without the examples.
        losses: Its held-out losses, on each basis for which they are stored. With a `metric`, how far that falls short.
        metric: What it is ranked by, if that is not its loss.
        mean_losses: The mean of its own held-out loss on each basis, whatever it is ranked by.
        lacking: The name of a metric that it should be ranked by, if not all studies have that.
        digests: For each basis, digests of the data. Two studies that have one in common have the same data.
        pool: The index in the user's data of each example of the pool, in the pool's order.
        labels: Their labels, if they have any.
        targets: For each basis, the numbers of a regression's examples and their targets, as its loss sees them.
        size: The number of examples that the pool was drawn from.
        limits: The range that the user fixed, to which the `losses` are clipped.
        first_release: Whether the first release read its losses, which left out their constants.
        loss_form: What its loss computes, if that is known.
    """

    report: Report
    losses: dict[Basis, Losses] = field(default_factory=dict)
    metric: MetricFunction | None = None
    mean_losses: dict[Basis, float] = field(default_factory=dict)
    lacking: str = ""
    digests: dict[Basis, set[str]] = field(default_factory=dict)
    pool: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=int))
    labels: np.ndarray | None = None
    targets: dict[Basis, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    size: int = 0
    limits: LossRange | None = None
    first_release: bool = False
    loss_form: str = ""

    def loss_on(self, basis: Basis) -> float | None:
        """The loss by which it is ranked."""
        if basis != "report":
            return self.losses[basis].mean if basis in self.losses else None
        if self.metric is None:
            return self.report.heldout_loss.value
        own = self.report.metric
        return (
            None
            if own.value is None or own.name != self.metric.name
            else float(self.metric.as_loss(np.array(own.value)))
        )

    def mean_loss_on(self, basis: Basis) -> float | None:
        """Its own held-out loss."""
        return (
            self.mean_losses.get(basis)
            if self.metric is not None and basis != "report"
            else replace(self, metric=None).loss_on(basis)
        )

    @property
    def failed_outside(self) -> bool:
        return has_failed(self.report.checks, "outside")

    @property
    def leaks(self) -> bool:
        """Whether the runs do better on the pool than on new data, which favours a learner that memorises."""
        inside, outside = self.mean_loss_on("pool"), self.mean_loss_on("outside")
        return self.failed_outside and (inside is None or outside is None or outside > inside)

    def has_data_of(self, other: "Candidate", basis: Basis) -> bool:
        """Whether digests show that both have the same data."""
        return not self.digests.get(basis, set()).isdisjoint(other.digests.get(basis, set()) - {""})

    def has_labels_of(self, other: "Candidate") -> bool:
        """Whether the pools overlap with the same labels, as they do if they are of one dataset, however prepared."""
        if self.labels is None or other.labels is None or self.size != other.size:
            return False
        _, mine, theirs = np.intersect1d(self.pool, other.pool, return_indices=True)
        labels = self.labels[mine]
        return len(labels) >= _LEAST_SHARED and np.ptp(labels) > 0 and np.array_equal(labels, other.labels[theirs])

    def has_other_targets(self, other: "Candidate", basis: Basis) -> bool:
        """Whether the same examples have other targets in the two, as they do if one step rescales them."""
        if basis not in self.targets or basis not in other.targets:
            return False
        (our_ids, ours), (their_ids, theirs) = self.targets[basis], other.targets[basis]
        _, mine, yours = np.intersect1d(our_ids, their_ids, return_indices=True)
        # The allowance is for half precision.
        return ours.shape[1] != theirs.shape[1] or not np.allclose(ours[mine], theirs[yours], 1e-2, 1e-2 * ours.std())


def read_candidates(studies: Sequence[tuple[Report, Store | None]], metric: str = "") -> list[Candidate]:
    """The studies, all judged by the named `metric`, or else by the one that most of those with a metric have."""
    own = Counter(filter(None, (_own_metric(report) for report, _ in studies)))
    name = metric or max(own, key=own.__getitem__, default=LOSS)
    if name == LOSS:
        return [read_candidate(report, store) for report, store in studies]
    found = [read_candidate(report, store, _grids_of(name, store, bool(metric))) for report, store in studies]
    lacking = [each for each in found if _lacks_its_metric(each)]
    if not lacking and len({each.metric and each.metric.identity for each in found}) == 1:
        return found
    if metric:
        raise SetupError(
            f"{metric} cannot be computed from the predictions in {lacking[0].report.path}. Drop the metric."
        )
    return [replace(read_candidate(report, store), lacking=name) for report, store in studies]


def _own_metric(report: Report) -> str:
    if report.format < FORMAT and are_uneven([each.examples for each in report.classes]):
        return FOR_UNEVEN_CLASSES
    return "" if report.metric.is_loss else report.metric.name


def _grids_of(name: str, store: Store | None, is_named: bool) -> Grids | None:
    results = None if store is None or is_named else store.read_functions()
    if results is not None and results.metric == name:
        return Grids.of_stored(results)
    return Grids(METRICS[name]) if name in METRICS else None


def _lacks_its_metric(study: Candidate) -> bool:
    """Whether it has a held-out loss, but not the metric."""
    bases: list[Basis] = [*study.mean_losses] or ["report"]
    has_loss = any(study.mean_loss_on(basis) is not None for basis in bases)
    return study.metric is None or (has_loss and all(study.loss_on(basis) is None for basis in bases))


def read_candidate(report: Report, store: Store | None, grids: Grids | None = None) -> Candidate:
    """The study with this report, judged by its loss or by a metric. Without its store, it has only the report.

    Losses are clipped only to a range that the user fixed. Any other range is the study's own, and would hide the
    large losses of each study to another degree.
    """
    found = Candidate(
        report=replace(report, examples=report.examples[:0]), metric=None if grids is None else grids.metric
    )
    if store is None:
        return found
    runs, record = Runs.read(store), store.read_model()
    given, outside = runs.request.loss_range, runs.request.outside
    limits: LossRange | None = None if given is None else (given[0], given[1])
    losses: dict[Basis, Losses | None] = {"model": None if record is None else _of_model(record, runs, limits)}
    digests: dict[Basis, set[str]] = {"outside": {outside}, "model": {record.heldout_digest} if record else set()}
    digests["model"].add(outside)
    stored = store.read_pool() if runs.enough else None
    if stored is not None:
        manifest, grouped = store.manifest, runs.sizes is not None
        pool = Plan(manifest.size, manifest.n, MIN_RUNS, 0, 0, manifest.seed).pool().ravel()
        pool = pool if grouped else runs.pool.get("source", pool)
        layout, start = (manifest.size, manifest.n, manifest.seed), _start(store, report)
        losses["pool"] = _of_pool(runs, pool, limits, layout, start)
        losses["outside"] = _of_outside(runs, limits, layout, start)
        if overlaps(runs, record, report.checks):
            # Ranking on such data would favour a learner that memorises.
            del digests["outside"]
        # The same rows in other groups, or in none, leak to another degree. Only the pool's order tells them apart.
        digests["pool"] = {stored.digest, "" if grouped else manifest.fingerprint.get("data", "")}
        labels = runs.pool.get("labels") if runs.request.classification and not grouped else None
        found = replace(found, pool=pool, labels=labels, size=manifest.size, first_release=stored.drops_constants)
        found = replace(found, targets=_targets(runs))
    usable = {basis: x for basis, x in losses.items() if x is not None and len(x.ids) > 1 and np.isfinite(x.mean)}
    found = replace(found, limits=limits, digests=digests, loss_form=runs.request.loss_form)
    if grids is None:
        return replace(found, losses=usable)
    judged = {basis: _in_metric(each, _grid_on(basis, grids, runs, record, each)) for basis, each in usable.items()}
    means = {basis: each.mean for basis, each in usable.items()}
    return replace(found, losses={basis: each for basis, each in judged.items() if each}, mean_losses=means)


def _targets(runs: Runs) -> dict[Basis, tuple[np.ndarray, np.ndarray]]:
    first, found = runs.runs[0], dict[Basis, tuple[np.ndarray, np.ndarray]]()
    sample = predicted.on_pool(runs, first)
    if sample is not None and not sample.classes and "pool" in runs.pool:
        found["pool"] = runs.source_rows[: len(sample)], sample.targets
    sample = predicted.on_outside(first.final, runs.request.outside)
    if sample is not None and not sample.classes:
        found["outside"] = np.arange(len(sample)), sample.targets
    return found


def _grid_on(basis: Basis, grids: Grids, runs: Runs, record: ModelRecord | None, plain: Losses) -> Grid | None:
    if basis == "model":
        return None if record is None else grids.of_model(record, "heldout", plain.design_effect)
    if basis == "pool":
        grid = grids.on_pool(runs, runs.runs)
    else:
        grid = grids.on_outside(runs, {run.job.run: run.final for run in runs.runs}, plain.design_effect)
    return grid if grid is not None and len(grid.numbers) >= MIN_RUNS else None


def _in_metric(plain: Losses, grid: Grid | None) -> Losses | None:
    """The same trainings, with blocks of examples in place of examples."""
    if grid is None:
        return None
    return Losses(
        by_example=grid.losses.mean(axis=0),
        ids=np.arange(BLOCKS),
        grid=grid.losses,
        layout=plain.layout and (plain.layout, grid.numbers),
        start=plain.start,
        step=grid.step,
        design_effect=grid.widening,
    )


def _of_pool(runs: Runs, pool: np.ndarray, limits: LossRange | None, layout: Hashable, start: Hashable) -> Losses:
    """The losses of the examples that the runs held out, weighted as in the report's `heldout_loss`."""
    loss, heldout = clip(runs.stack("loss"), limits) * runs.weight, ~membership(runs.coins)
    grid, usable = balanced_terms(sides(loss, runs.coins)[1], runs.coins), heldout.sum(axis=0) > 0
    if grid.shape[1] < runs.n:
        usable &= usable.all(axis=1, keepdims=True)
    return Losses(
        by_example=(loss * heldout).sum(axis=0)[usable] / heldout.sum(axis=0)[usable],
        ids=pool[usable.ravel()],
        grid=grid,
        layout=(layout, *(run.job.run for run in runs.runs)),
        start=start,
        are_errors=runs.request.classification,
    )


def _of_outside(runs: Runs, limits: LossRange | None, layout: Hashable, start: Hashable) -> Losses | None:
    name = f"outside/{runs.request.outside}"
    scored = replace(runs, runs=[run for run in runs.runs if name in run.final])
    if not scored.enough:
        return None
    grid = clip(scored.stack(name), limits)
    return Losses(
        by_example=grid.mean(axis=0),
        ids=np.arange(grid.shape[1]),
        grid=grid,
        layout=(layout, name, grid.shape, *(run.job.run for run in scored.runs)),
        start=start,
        are_errors=runs.request.classification,
        design_effect=design_effect(runs),
    )


def _of_model(record: ModelRecord, runs: Runs, limits: LossRange | None) -> Losses | None:
    """The losses of the weights that the user ships."""
    loss = record.shipped.get("heldout_loss", record.heldout_loss)
    if loss is None:
        return None
    loss = clip(loss.astype(np.float64), limits)
    return Losses(
        by_example=loss,
        ids=record.shipped.get("heldout_index", np.arange(len(loss))),
        grid=loss[None],
        are_errors=runs.request.classification,
        design_effect=design_effect(runs) if runs.enough else record.design_effect,
    )


def _start(store: Store, report: Report) -> str | None:
    """What identifies the random start that all runs share. None if there is none."""
    parts, names = store.manifest.fingerprint, [name for name in report.settings if name.startswith("model.")]
    if "initial weights" in parts:
        return parts["initial weights"]
    shared = store.read_start()
    if shared is not None:
        return checksum(shared.state)
    # A scikit-learn estimator fixes its randomness by `random_state`. A function may do so in any way.
    return parts.get("module") if not names or any(name.endswith("random_state") for name in names) else None
