"""Would more data help? The held-out loss at each training size, and a prediction for twice the data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from gencallbacks._analyse.gap import sides
from gencallbacks._analyse.grids import Grids
from gencallbacks._analyse.outside import design_effect
from gencallbacks._analyse.quantities import measured, unavailable
from gencallbacks._analyse.runs import Runs
from gencallbacks._estimators.intervals import Estimate, around, grid_variances, rule_of_three
from gencallbacks._estimators.jackknife import Grid
from gencallbacks._estimators.power_law import extrapolate
from gencallbacks._report.parts import SizePoint
from gencallbacks._report.quantity import Quantity
from gencallbacks._store.records import ModelRecord, Record

_LEAST_SIZES = 3
# Published curves stray from the fit beyond four times the largest size.
_FARTHEST = 4
# What no amount of data takes from the spread between trainings: 0.14 points of error, or 1% of another loss.
_ERROR_FLOOR, _LOSS_FLOOR = 0.0014, 0.01
# A curve is no power law if it misses the fit beyond chance, and by more than this share of its whole fall.
_MISFIT, _SHARE_OF_FALL = 10, 0.1
_ASK = "it needs the smaller trainings of `learning_curve=True`."
_ONE_SIZE = "it needs a second training size. Give a validation loader or `test_loader`, or pass `learning_curve=True`."
_LEAKS = "the outside check failed, so the runs' held-out examples do not stand for new data."
_OVERLAPS = "your held-out data has examples of your training data, and a larger training set has more of them."
_DIVERGED = "a training of another size diverged, so the curve would flatter the learner."
_NO_POWER_LAW = "the losses do not fall as a power of the training size, so they cannot be carried on."
_PREDICTED = "A fit of a + b n^g to the smaller sizes. It holds for data of the same kind and your present settings."


@dataclass(frozen=True)
class LearningCurve:
    """The report's `learning_curve`, `gain_from_data` and `predicted_gain`."""

    gain: Quantity
    predicted_gain: Quantity
    points: list[SizePoint] = field(default_factory=list)


def learning_curve(
    runs: Runs, own: ModelRecord | None, size: int, *, leaks: bool, overlaps: bool = False, grids: Grids | None = None
) -> LearningCurve:
    """The curve of a study whose training data has `size` examples or groups.

    `leaks` says that its outside check failed, and `overlaps` that the user's held-out data has training examples.
    With `grids`, the loss is how far their metric falls short of a perfect one.
    """
    if not runs.enough:
        return _missing("too few runs are finished." if runs.request.runs else "it needs retrained copies.")
    if any(each.diverged for each in runs.other_sizes):
        return _missing(_DIVERGED)
    if overlaps:
        return _missing(_OVERLAPS)
    losses = _on_outside(runs, own, size)
    is_outside = losses is not None
    if losses is None:
        if not runs.other_sizes or leaks:
            return _missing(_LEAKS if runs.other_sizes else _ONE_SIZE)
        losses = _on_pool(runs)
    if len(losses.sizes) < 2:
        return _missing(_ONE_SIZE)
    if grids is not None:
        losses = _in_metric(losses, grids, runs, own, is_outside)
    if losses is None:
        return _missing("the metric is not known at every size.")
    each = np.eye(len(losses.sizes))
    points = [SizePoint(int(n), losses.level(each[i]), False) for i, n in enumerate(losses.sizes)]
    between = f"The held-out loss at n = {points[-2].n} minus that at n = {points[-1].n}, on the same examples."
    gain = measured(losses.change(losses.estimate(each[-2] - each[-1])), "loss", between)
    if len(points) < _LEAST_SIZES or points[0].n == runs.n:
        waiting = len(runs.request.other_sizes) > len(runs.other_sizes)
        reason = "the smaller trainings are not finished." if waiting else _ASK
        return LearningCurve(gain, unavailable(reason, "loss"), points)
    target = min(2 * size, _FARTHEST * points[-1].n)
    level, further = losses.predict(target)
    return LearningCurve(gain, further, [*points, SizePoint(target, level, True)])


def _missing(reason: str) -> LearningCurve:
    return LearningCurve(unavailable(reason, "loss"), unavailable(reason, "loss"))


@dataclass(frozen=True)
class _Losses:
    """The unclipped losses of trainings of several sizes, all on the same examples.

    Attributes:
        grids: [trainings, examples] for each size, smallest first.
        note: Which examples those are.
        is_error: Whether the loss is the 0-1 error, or a metric whose range is as narrow.
        design_effect: By how much groups of examples widen a variance.
        all_heldout: The losses of the largest size's one model on a set of which the examples are a random part.
        limits: The range of a metric, whose pseudo-values do not show it.
        step: The most that one more example could change a metric.
    """

    grids: Mapping[int, np.ndarray]
    note: str
    is_error: bool
    design_effect: float = 1
    all_heldout: np.ndarray | None = None
    limits: tuple[float, float] | None = None
    step: float = 0

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.array(list(self.grids))

    @property
    def means(self) -> np.ndarray:
        return self._over_examples[0]

    def estimate(self, weights: np.ndarray) -> Estimate:
        """A weighted sum of the sizes' mean losses. Its interval counts the examples and the trainings."""
        sizes, examples = self._by_example.shape
        counts = np.array([len(grid) for grid in self.grids.values()])
        by_examples = max(float(weights @ self._over_examples[1] @ weights), 0) * self.design_effect
        by_examples = max(by_examples, self.step**2)
        by_trainings = float(weights**2 @ (self._between_trainings / counts))
        variance = by_examples + by_trainings
        if not variance:
            value, margin = float(weights @ self.means), rule_of_three(examples) * self.is_error
            return Estimate(value, value - margin, value + margin)
        doubt = by_examples**2 / (examples - 1) + by_trainings**2 / (counts.sum() - sizes)
        return around(float(weights @ self.means), variance, variance**2 / doubt)

    def level(self, weights: np.ndarray) -> Quantity:
        return measured(self._in_range(self.estimate(weights)), "loss", self.note)

    def predict(self, size: int) -> tuple[Quantity, Quantity]:
        """The loss at a larger size, and how far that is below the last measured one."""
        floor = _ERROR_FLOOR if self.is_error else _LOSS_FLOOR * float(np.abs(self.means).min()) or 1e-12
        fit = extrapolate(self.sizes, self.means, floor**2 + self._pooled([each[0] for each in self._spreads]), size)
        if fit.misfit > _MISFIT and np.abs(fit.residuals).max() > _SHARE_OF_FALL * np.ptp(self.means):
            return unavailable(_NO_POWER_LAW, "loss"), unavailable(_NO_POWER_LAW, "loss")

        def with_any_exponent(less: np.ndarray) -> Estimate:
            ends = np.array([self.estimate(weights - less) for weights in fit.plausible])
            return Estimate(float((fit.weights - less) @ self.means), ends[:, 1].min(), ends[:, 2].max())

        last = np.eye(len(self.sizes))[-1]
        change, most = with_any_exponent(last), self.means[-1] - self._range[0]
        gain = Estimate(*np.minimum([-change.value, -change.high, -change.low], most))
        level = self._in_range(with_any_exponent(0 * last))
        return measured(level, "loss", _PREDICTED), measured(self.change(gain), "loss", _PREDICTED)

    def change(self, estimate: Estimate) -> Estimate:
        """A difference of two losses, kept to what is possible."""
        width = self._range[1] - self._range[0]
        return Estimate(*np.clip(estimate, -width, width))

    @cached_property
    def _range(self) -> tuple[float, float]:
        if self.limits is not None:
            return self.limits
        return 0 if min(grid.min() for grid in self.grids.values()) >= 0 else -np.inf, 1 if self.is_error else np.inf

    def _in_range(self, estimate: Estimate) -> Estimate:
        return Estimate(*np.clip(estimate, *self._range))

    @cached_property
    def _by_example(self) -> np.ndarray:
        return np.array([grid.mean(axis=0) for grid in self.grids.values()])

    @cached_property
    def _over_examples(self) -> tuple[np.ndarray, np.ndarray]:
        """Each size's mean loss, and the covariance that the draw of the examples gives them.

        If the last model shows the examples to be easier than all of the held-out ones, every size is corrected for
        that by regression. The last point is then that model's loss as the report gives it elsewhere.
        """
        means, covariance, examples = self._by_example.mean(axis=1), np.cov(self._by_example), self._by_example.shape[1]
        if self.all_heldout is None:
            return means, covariance / examples
        slopes = covariance[-1] / covariance[-1, -1] if covariance[-1, -1] else np.ones(len(means))
        unexplained = covariance - np.outer(slopes, slopes) * covariance[-1, -1]
        shared = np.outer(slopes, slopes) * self.all_heldout.var(ddof=1) / len(self.all_heldout)
        return means + slopes * (self.all_heldout.mean() - means[-1]), unexplained / examples + shared

    @cached_property
    def _spreads(self) -> list[tuple[float, float]]:
        """At each size the variance of one training's mean loss, and the part that more examples would remove."""
        parts = [(len(grid), grid_variances(grid)) for grid in self.grids.values()]
        return [(count * by_run, count * in_both) for count, (by_run, _, in_both) in parts]

    def _pooled(self, variances: list[float]) -> np.ndarray:
        """One estimate from all sizes' few trainings, of a variance that falls as 1 / n."""
        freedom = [len(grid) - 1 for grid in self.grids.values()]
        return max(float(np.average(variances * self.sizes, weights=freedom)), 0) / self.sizes

    @cached_property
    def _between_trainings(self) -> np.ndarray:
        """At each size, the variance of one training's loss on endless examples.

        Luck in the optimiser need not fall with n, so no size gets less than it shows, and a lone model gets as much
        as the size before it.
        """
        own = [whole - removable for whole, removable in self._spreads]
        found = np.maximum(self._pooled(own), own)
        return np.append(found[:-1], found[-2]) if len(self.grids[self.sizes[-1]]) == 1 else found


def _by_size(runs: Runs) -> dict[int, list[Record]]:
    """The records of each training size, smallest first."""
    found: dict[int, list[Record]] = {}
    for record in sorted([*runs.runs, *runs.other_sizes], key=lambda record: record.job.share):
        found.setdefault(int(runs.n * record.job.share), []).append(record)
    return found


def _on_outside(runs: Runs, own: ModelRecord | None, size: int) -> _Losses | None:
    """The losses on the user's held-out data, if all sizes and a model beyond n have them."""
    name = f"outside/{runs.request.outside}"
    rows = {n: [each.final[name] for each in alike if name in each.final] for n, alike in _by_size(runs).items()}
    all_heldout = None
    if own is not None and own.heldout_loss is not None and name in own.on_outside:
        rows[size], all_heldout = [own.on_outside[name]], own.heldout_loss.astype(np.float64)
    grids = {n: np.array(alike, dtype=np.float64) for n, alike in rows.items()}
    if max(grids) == runs.n or len(grids[runs.n]) < 2:
        return None
    if not all(grid.ndim == 2 and grid.shape[1] > 1 and np.isfinite(grid).all() for grid in grids.values()):
        return None
    note = "On your held-out data, unclipped. The interval counts the examples and the trainings."
    return _Losses(grids, note, runs.request.classification, design_effect(runs), all_heldout)


def _in_metric(losses: _Losses, grids: Grids, runs: Runs, own: ModelRecord | None, is_outside: bool) -> _Losses | None:
    """The same trainings on the same examples, with a metric's pseudo-values in place of their losses."""
    records, found, all_heldout = _by_size(runs), dict[int, Grid](), None
    for n in losses.grids:
        if not is_outside:
            grid = grids.on_pool(runs, records[n])
        elif own is not None and n == losses.sizes[-1] and losses.all_heldout is not None:
            grid = grids.on_outside(runs, {0: own.on_outside}, losses.design_effect)
            whole = None if own.earlier else grids.of_model(own, "heldout", losses.design_effect)
            all_heldout = None if whole is None else whole.losses[0]
        else:
            grid = grids.on_outside(runs, {each.job.run: each.final for each in records[n]}, losses.design_effect)
        if grid is None or len(grid.numbers) < min(len(losses.grids[n]), 2):
            return None
        found[n] = grid
    limits = grids.metric.loss_limits
    return _Losses(
        grids={n: grid.losses for n, grid in found.items()},
        note=losses.note,
        is_error=bool(np.isfinite(limits).all()),
        design_effect=max(grid.widening for grid in found.values()),
        all_heldout=all_heldout,
        limits=limits,
        step=max(grid.step for grid in found.values()),
    )


def _on_pool(runs: Runs) -> _Losses:
    """The losses on the members of the pairs that each training's coins held out."""
    grids = {}
    for n, alike in _by_size(runs).items():
        if n <= runs.n:
            loss = np.array([each.final["loss"] for each in alike], dtype=np.float64) * runs.weight
            grids[n] = sides(loss, np.stack([each.coins for each in alike]))[1]
    note = "On the training examples that each copy held out, unclipped. The interval counts them and the trainings."
    return _Losses(grids, note, runs.request.classification)
