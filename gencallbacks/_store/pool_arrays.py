"""The arrays in which a run's scores on the pool and on the outside are stored. docs/reference/store.md lists them."""

from collections.abc import Mapping, Sequence

import numpy as np

from gencallbacks._groups import by_pair, sums
from gencallbacks._texts import packed

BY_PAIR = ("score", "loss", "log_odds")
_PREDICTED_PAIRS = 2000
# The most predicted numbers that are stored of all examples, and else of some.
MOST_PREDICTED, _MOST_OF_SOME = 2**23, 2**20
_PREDICTIONS = ("probabilities", "predictions", "targets")


def run_arrays(scores: Mapping[str, np.ndarray], sizes: np.ndarray | None) -> dict[str, np.ndarray]:
    """A scorer's results by pair. With groups of these `sizes`, each row's own are kept too."""
    means = {name: by_pair(scores[name], scores["labelled"], sizes) for name in BY_PAIR if name in scores}
    kept = {name: scores[name] for name in ("score", "loss", "predicted", "lead") if name in scores}
    return {**means, **_rows(kept, sizes), **{name: scores[name] for name in _PREDICTIONS if name in scores}}


def prediction_arrays(scores: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """What a metric needs of a scorer's results, by row."""
    found = {name: scores[name] for name in ("predicted", *_PREDICTIONS) if name in scores}
    return {**found, "targets": scores["label"]} if "label" in scores else found


def pool_columns(
    scores: Mapping[str, np.ndarray], indices: Mapping[str, np.ndarray], sizes: np.ndarray | None
) -> dict[str, np.ndarray]:
    """What describes the pool: the `indices` of its rows, and the labels among some model's scores."""
    found = _rows({**indices, **({"labels": scores["label"]} if "label" in scores else {})}, sizes)
    labelled = scores.get("labelled")
    if labelled is not None and not labelled.all():
        found["labelled"] = (labelled if sizes is None else sums(labelled, sizes) > 0).reshape(-1, 2)
        found.update(_rows({"labelled": labelled}, sizes))
    return found if sizes is None else {**found, "sizes": sizes.reshape(-1, 2)}


def pairs_with_probabilities(pairs: int, rows: int, classes: int) -> int:
    """For how many of a pool's first pairs the predicted probabilities are stored."""
    if rows * classes <= MOST_PREDICTED:
        return pairs
    return max(min(pairs, _PREDICTED_PAIRS, _MOST_OF_SOME * pairs // (rows * classes)), 1)


def path_arrays(paths: Sequence[str], sizes: np.ndarray | None) -> dict[str, np.ndarray]:
    """The paths of the files of the pool's rows, if any is known."""
    return {"paths" if sizes is None else "rows/paths": packed(paths)} if any(paths) else {}


def outside_arrays(scores: Mapping[str, np.ndarray], digest: str) -> dict[str, np.ndarray]:
    """The losses and predictions on the held-out examples with this digest, and the sizes of a classifier's margins."""
    kept, found = (
        scores.get("labelled", slice(None)),
        {"outside": np.ravel(scores["loss"]), **prediction_arrays(scores)},
    )
    if "predicted" in scores:
        found["confidence"] = np.abs(scores["score"])
    return {f"{name}/{digest}": values[kept] for name, values in found.items()}


def _rows(arrays: Mapping[str, np.ndarray], sizes: np.ndarray | None) -> dict[str, np.ndarray]:
    if sizes is None:
        return {name: values.reshape(-1, 2) for name, values in arrays.items()}
    return {f"rows/{name}": values for name, values in arrays.items()}
