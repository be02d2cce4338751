"""`load_runs`: a study's runs as plain arrays, for analyses of the user's own."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gencallbacks._analyse import predicted
from gencallbacks._analyse.runs import Runs, clip
from gencallbacks._errors import SetupError
from gencallbacks._store.arrays import LazyArrays, under
from gencallbacks._store.store import Store
from gencallbacks._validation import local_path


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class StudyRuns:
    """The finished runs of a study that did not diverge. The examples are in the order of `Report.examples`.

    Attributes:
        member: [runs, examples], True where the run trained on the example.
        losses: [runs, examples], the report's loss: a classifier's 0-1 error, or else yours.
        scores: [runs, examples], higher is better: a classifier's margin, or else minus the loss.
        predictions: [runs, examples, classes] probabilities, or [runs, examples, outputs] for a regression. None if
            they could not be read, or were too many to store.
        predicted: [runs, examples], a classifier's predicted classes. Otherwise None.
        targets: [examples] class numbers, or [examples, outputs]. None if they could not be read.
        weights: For each layer in forward order, [runs, size]. A layer with over 65,536 weights is a random sketch of
            16,384 numbers, which keeps distances and inner products between runs. Each is read when you ask for it.
        measured: What your `measure` gave, by name, with the runs along the first axis.
        index: [examples], each one's index in the dataset of your loader.
        source_index: [examples], its index in the dataset beneath any `Subset`.
        pair: [examples], the number of its pair. Each run trains on one side of each pair, and holds out the other.
        labelled: [examples], False where the loss ignores the example.
        n: The number of pairs, which is the size of each run's training set. With `groups` it counts those.
        loss_range: (low, high) if the losses are clipped to that, as a classifier's are. Otherwise None.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> from sklearn.tree import DecisionTreeClassifier
        >>> from gencallbacks import measure_learner
        >>> report = measure_learner(DecisionTreeClassifier(), *load_iris(return_X_y=True), runs=4, verbose=False)
        >>> load_runs(report.path).member.sum(axis=1).tolist()  # the examples that each run trained on
        [75, 75, 75, 75]
    """

    member: np.ndarray
    losses: np.ndarray
    scores: np.ndarray
    predictions: np.ndarray | None
    predicted: np.ndarray | None
    targets: np.ndarray | None
    weights: Mapping[str, np.ndarray]
    measured: Mapping[str, np.ndarray]
    index: np.ndarray
    source_index: np.ndarray
    pair: np.ndarray
    labelled: np.ndarray
    n: int
    loss_range: tuple[float, float] | None

    def __repr__(self) -> str:
        runs, examples = self.member.shape
        return f"StudyRuns({runs} runs, {examples} examples, {len(self.weights)} layers)"


def load_runs(out: str | os.PathLike[str]) -> StudyRuns:
    """Read a study's runs from the disk, as NumPy arrays. It needs neither the model nor the data.

    Args:
        out: The study's folder.

    Raises:
        SetupError: If the folder holds no study, or no run of it is finished.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> from sklearn.tree import DecisionTreeClassifier
        >>> from gencallbacks import measure_learner
        >>> report = measure_learner(DecisionTreeClassifier(), *load_iris(return_X_y=True), runs=4, verbose=False)
        >>> runs = load_runs(report.path)
        >>> runs.member.shape, float(runs.losses[runs.member].mean())
        ((4, 150), 0.0)
    """
    store = Store(local_path("out", out, "Copy the study to a local folder, and name that."))
    runs = Runs.read(store)
    if not runs.runs:
        raise SetupError(runs.withheld or f"The study in {store.path} has no finished run that did not diverge.")
    return as_arrays(runs)


def as_arrays(runs: Runs) -> StudyRuns:
    """The arrays of at least one run. The caller may change them."""
    found = [predicted.on_pool(runs, run) for run in runs.runs]
    samples = [sample for sample in found if sample is not None]
    samples = samples if len(samples) == len(runs.runs) else []

    def of_samples(name: str) -> np.ndarray | None:
        arrays = [getattr(sample, name) for sample in samples]
        return np.stack(arrays) if arrays and all(each is not None for each in arrays) else None

    def of_runs(prefix: str) -> LazyArrays:
        names = [name for name in under(runs.runs[0].final, prefix) if runs.has(prefix + name)]
        ordered = [layer for layer in runs.layers if layer in names] if prefix == "weights/" else names
        return LazyArrays(lambda name: _stacked(runs.each(name)), ordered, prefix)

    index = runs.pool.get("pool", np.arange(len(runs.group_of_row)))
    return StudyRuns(
        member=runs.trained_rows.copy(),
        losses=clip(runs.rows("loss"), runs.fixed_range),
        scores=runs.rows("score"),
        predictions=of_samples("values"),
        predicted=of_samples("predicted"),
        targets=samples[0].targets if samples else None,
        weights=of_runs("weights/"),
        measured=of_runs("measured/"),
        index=index.copy(),
        source_index=runs.source_rows.copy(),
        pair=runs.group_of_row // 2,
        labelled=runs.labelled_rows.copy(),
        n=runs.n,
        loss_range=runs.fixed_range,
    )


def _stacked(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """One array, of objects if their shapes differ."""
    return np.stack(arrays) if len({each.shape for each in arrays}) == 1 else np.fromiter(arrays, dtype=object)
