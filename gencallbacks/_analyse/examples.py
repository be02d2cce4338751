"""What the runs show about each example of the pool."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from gencallbacks._analyse.runs import Runs, clip, ramp
from gencallbacks._analyse.transport import example_costs
from gencallbacks._report import Example, examples_from
from gencallbacks._shown_examples import shown_rows


def examples(runs: Runs, pictures: Mapping[str, np.ndarray]) -> list[Example]:
    """One entry per example, in the order of the flat pool. `pictures` are by row in that order.

    An example that every run, or none, trained on has no numbers that compare the two sides.
    """
    if "pool" not in runs.pool:
        return []
    trained, index = runs.trained_rows, runs.pool["pool"].ravel().tolist()
    found = examples_from(
        {
            "index": index,
            "source_index": runs.pool["source"].ravel().tolist() if "source" in runs.pool else index,
            "label": _class_names(runs.pool.get("labels"), runs.classes, trained.shape[1]),
            "heldout_prediction": _class_names(_heldout_predictions(runs, trained), runs.classes, trained.shape[1]),
            "runs_with": trained.sum(axis=0).tolist(),
            **{name: _rounded(np.where(runs.labelled_rows, values, np.nan)) for name, values in _numbers(runs).items()},
        }
    )
    for row in shown_rows(found) if pictures else ():
        if str(row) in pictures:
            found[row] = replace(found[row], picture=_png(pictures[str(row)]))
    return found


def _numbers(runs: Runs) -> dict[str, np.ndarray]:
    trained, loss, score = runs.trained_rows, clip(runs.rows("loss"), runs.clip_range), runs.rows("score")
    with_it, without_it = _mean(loss, trained), _mean(loss, ~trained)
    return {
        "loss_with": with_it,
        "loss_without": without_it,
        "memorisation": without_it - with_it,
        "transport": example_costs(ramp(score) if runs.request.classification else loss, trained),
        "heldout_score": _mean(score, ~trained),
    }


def _rounded(values: np.ndarray) -> list[float | None]:
    """The values to six digits, with None for NaN. Many are equal, and each distinct one is rounded once."""
    distinct, places = np.unique(values.view(np.int64), return_inverse=True)
    rounded = [None if math.isnan(value) else float(f"{value:.6g}") for value in distinct.view(np.float64).tolist()]
    return np.array(rounded, dtype=object)[places].tolist()


def _mean(values: np.ndarray, side: np.ndarray) -> np.ndarray:
    """Each example's mean over the runs in which `side` is true, or NaN if there are none."""
    with np.errstate(invalid="ignore"):
        return np.where(side, values, 0).sum(axis=0) / side.sum(axis=0)


def _heldout_predictions(runs: Runs, trained: np.ndarray) -> np.ndarray | None:
    """The class that the runs without an example give it most often, or -1."""
    if not runs.has("predicted") and not runs.has("rows/predicted"):
        return None
    guesses = np.where(trained, -1, runs.rows("predicted")).astype(np.int32)
    votes = np.stack([(guesses == row).sum(axis=0, dtype=np.int32) * (row >= 0) for row in guesses])
    return np.take_along_axis(guesses, votes.argmax(axis=0)[None], axis=0)[0]


def _class_names(labels: np.ndarray | None, classes: Sequence[str], size: int) -> list[str | None]:
    if labels is None:
        return [None] * size
    names = {c: None if c < 0 else classes[c] if c < len(classes) else str(c) for c in np.unique(labels).tolist()}
    return list(map(names.get, labels.ravel().tolist()))


def _png(pixels: np.ndarray) -> str:
    """An image [height, width, channels] as a PNG file in base64."""
    with io.BytesIO() as file:
        Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(file, "PNG")
        return base64.b64encode(file.getvalue()).decode()
