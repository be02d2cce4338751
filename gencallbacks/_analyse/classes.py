"""A classifier's held-out error and gap in each class."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import stdtrit

from gencallbacks._analyse.examples import class_names
from gencallbacks._analyse.quantities import measured
from gencallbacks._analyse.runs import Runs
from gencallbacks._estimators.intervals import LEVEL, Estimate
from gencallbacks._report.parts import ClassReport

# A class with fewer examples, or groups, would get an interval that covers nearly everything.
_LEAST_UNITS = 5
# Rare errors may not show at all. As in Agresti and Coull's interval, the variance is that of two more of them.
_UNSEEN_ERRORS = 2


@dataclass(frozen=True)
class _Means:
    """One mean per class, with its standard error and that error's degrees of freedom."""

    value: np.ndarray
    error: np.ndarray
    freedom: np.ndarray

    def margin(self, tail: float) -> np.ndarray:
        """The distance from each mean beyond which the truth lies, on one side, with the probability `tail`."""
        return stdtrit(self.freedom, 1 - tail) * self.error

    def estimates(self, least: float) -> list[Estimate]:
        """Each mean with its 95% interval, kept between `least` and 1."""
        margin = self.margin(LEVEL / 2)
        ends = np.clip([self.value, self.value - margin, self.value + margin], least, 1)
        return [Estimate(*each) for each in ends.T.tolist()]


@dataclass(frozen=True)
class _Rows:
    """Rows of the pool. `classes` numbers their classes from 0, and `units` their groups, or else the rows."""

    classes: np.ndarray
    units: np.ndarray

    def means(self, values: np.ndarray, run_effects: np.ndarray) -> _Means:
        """Each class's mean of `values` [rows], which the runs have moved by `run_effects` [runs, rows].

        The variance is that between units plus that between runs. Degrees of freedom are Satterthwaite's.
        """
        sizes, runs = np.bincount(self.classes), len(run_effects)
        mean = np.bincount(self.classes, values) / sizes
        cell_class, cell = self.cells()
        units = np.bincount(cell_class)
        deviations = np.bincount(cell, values - mean[self.classes])
        unit_part = np.bincount(cell_class, deviations**2) / sizes**2 * units / np.maximum(units - 1, 1)
        by_run = np.array([np.bincount(self.classes, effects) for effects in run_effects]) / sizes
        # Each row's two means absorb part of what sets a run apart, as in `balanced_terms`.
        run_part = (by_run**2).sum(axis=0) * runs / (runs - 1) * ((runs - 1) / (runs - 2)) ** 2
        variance = unit_part + run_part + _UNSEEN_ERRORS / units**2
        doubt = unit_part**2 / np.maximum(units - 1, 1) + run_part**2 / (runs - 1)
        return _Means(mean, np.sqrt(variance), variance**2 / np.maximum(doubt, variance**2 / 1e6))

    def cells(self) -> tuple[np.ndarray, np.ndarray]:
        """A cell is the part of one unit that is in one class. Gives each cell's class, and each row's cell."""
        width = int(self.units.max()) + 1
        keys, cell = np.unique(self.classes * width + self.units, return_inverse=True)
        return keys // width, cell


def classes(runs: Runs) -> list[ClassReport]:
    """The figures of each class that has enough examples, in the order of the class numbers.

    As in the whole gap, an example counts if some runs trained on it and some held it out.
    """
    if not runs.request.classification or "labels" not in runs.pool:
        return []
    used = runs.labelled_rows & runs.trained_rows.any(axis=0) & ~runs.trained_rows.all(axis=0)
    if not used.any():
        return []
    numbers, of_row = np.unique(runs.pool["labels"][used], return_inverse=True)
    rows = _Rows(of_row, runs.group_of_row[used])
    trained, loss = runs.trained_rows[:, used], runs.rows("loss")[:, used]
    (without, effects_without), (with_it, effects_with) = _side(loss, ~trained), _side(loss, trained)
    heldout, gap = rows.means(without, effects_without), rows.means(without - with_it, effects_without - effects_with)
    units = np.bincount(rows.cells()[0])
    listed = np.flatnonzero(units >= _LEAST_UNITS)
    # A class that by chance is nearly all wrong varies little, so none is tested with less spread than all rows have.
    tested = replace(heldout, error=np.maximum(heldout.error, without.std() / np.sqrt(units)))
    # Of many classes one is always the worst, so each is tested at the level divided by their number.
    worse = tested.value - tested.margin(LEVEL / max(len(listed), 1)) > without.mean()
    names, sizes = class_names(numbers, runs.classes, len(numbers)), np.bincount(of_row)
    errors, gaps = heldout.estimates(0), gap.estimates(-1)
    return [
        ClassReport(
            index=int(numbers[each]),
            label=str(names[each]),
            examples=int(sizes[each]),
            heldout_loss=measured(errors[each], "loss"),
            gap=measured(gaps[each], "loss"),
            worse=bool(worse[each]),
        )
        for each in listed
    ]


def _side(loss: np.ndarray, side: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's mean loss over the runs in which `side` is true, and how far each run has moved that mean."""
    mean = loss.mean(axis=0, where=side)
    return mean, (loss - mean) * side / side.sum(axis=0)
