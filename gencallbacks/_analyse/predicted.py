"""Reads the stored predictions of runs and of the user's model."""

import numpy as np

from gencallbacks._analyse.runs import Runs, membership
from gencallbacks._estimators.performance import Predictions
from gencallbacks._store.arrays import Arrays
from gencallbacks._store.records import ModelRecord, Record


def on_pool(runs: Runs, record: Record) -> Predictions | None:
    """A training's predictions on the rows of the pairs that it was measured on. None if it stored none."""
    rows = int(np.sum(runs.group_of_row < 2 * len(record.coins)))
    found = {name: record.final[name] for name in ("probabilities", "predictions", "targets") if name in record.final}
    found = {name: array[:rows] for name, array in found.items() if len(array) >= rows}
    name = next((name for name in ("rows/predicted", "predicted") if name in record.final), None)
    if name is not None and "labels" in runs.pool:
        found.update(predicted=record.final[name].ravel()[:rows], targets=runs.pool["labels"][:rows])
    return Predictions.of(found)


def side_of_pool(runs: Runs, record: Record, trained: bool) -> np.ndarray:
    """The rows with a label among those that a training has `trained` on, or among those that it has held out."""
    groups = runs.group_of_row[runs.group_of_row < 2 * len(record.coins)]
    return np.flatnonzero((membership(record.coins).ravel()[groups] == trained) & runs.labelled_rows[: len(groups)])


def on_outside(arrays: Arrays, digest: str) -> Predictions | None:
    """The predictions among some `outside_arrays`."""
    return Predictions.of({name.partition("/")[0]: arrays[name] for name in arrays if name.partition("/")[2] == digest})


def of_model(record: ModelRecord, side: str) -> Predictions | None:
    """Those of the weights that the user ships, on the "train" or the "heldout" side."""
    prefix = f"{side}_"
    return Predictions.of(
        {name.removeprefix(prefix): record.shipped[name] for name in record.shipped if name.startswith(prefix)}
    )


def any_predictions(runs: Runs, record: ModelRecord | None) -> Predictions | None:
    """The user's model's on its training examples, or else the first run's on the pool. Both show the task."""
    found = None if record is None else of_model(record, "train")
    if found is not None or not runs.runs:
        return found
    found = on_pool(runs, runs.runs[0])
    if found is not None:
        return found.take(np.flatnonzero(runs.labelled_rows[: len(found)]))
    return found
