"""What the runs show about each example of the pool."""

import base64
import io
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image

from gencallbacks._analyse.runs import Runs, clip, ramp
from gencallbacks._analyse.transport import example_costs
from gencallbacks._report.parts import Example
from gencallbacks._report.rows import Rows
from gencallbacks._report.shown_examples import shown_rows, suspect_rows
from gencallbacks._store.records import Pictures
from gencallbacks._texts import by_number, unpacked
from gencallbacks._validation import as_utf8

_DESCRIBED_SUSPECTS = 5000


def examples(runs: Runs, pictures: Pictures) -> Rows[Example]:
    """One entry per example, in the order of the flat pool.

    An example that every run, or none, trained on has no numbers that compare the two sides.
    """
    if "pool" not in runs.pool:
        return Rows(Example, {})
    trained, index = runs.trained_rows, runs.pool["pool"].ravel()
    classifies = runs.has("predicted") or runs.has("rows/predicted")
    guesses = np.where(trained, -1, runs.rows("predicted")).astype(np.int32) if classifies else None
    guess = None if guesses is None else commonest_guess(guesses)
    found = Rows(
        Example,
        {
            "index": index,
            "source_index": runs.source_rows,
            "label": class_names(runs.pool.get("labels"), runs.classes, trained.shape[1]),
            "heldout_prediction": class_names(guess, runs.classes, trained.shape[1]),
            "runs_with": trained.sum(axis=0),
            **{name: _rounded(np.where(runs.labelled_rows, values, np.nan)) for name, values in _numbers(runs).items()},
        },
    )
    if guesses is not None and "labels" in runs.pool:
        _mark_suspects(found.columns, guesses, runs)
    if pictures.images:
        for row in shown_rows(found):
            if str(row) in pictures.images:
                found.columns["picture"][row] = _png(pictures.images[str(row)])
    for row, text in by_number(pictures.described).items():
        found.columns["text"][row] = text
    return found


def rows_to_describe(runs: Runs) -> tuple[list[int], list[int]]:
    """The rows of the flat pool that the page will show, and the first suspects. None if there are too few runs."""
    if not runs.enough:
        return [], []
    found = examples(runs, Pictures())
    return shown_rows(found), suspect_rows(found)[:_DESCRIBED_SUSPECTS].tolist()


def _mark_suspects(columns: Mapping[str, np.ndarray], guesses: np.ndarray, runs: Runs) -> None:
    """Give each example with a negative held-out score its path, and the commonest guess that is not its label."""
    rows = np.flatnonzero(columns["heldout_score"] < 0).tolist()
    others = np.where(guesses[:, rows] == runs.pool["labels"][rows], -1, guesses[:, rows])
    paths = unpacked(runs.pool["paths"]) if rows and "paths" in runs.pool else [""] * guesses.shape[1]
    for row, name in zip(rows, class_names(commonest_guess(others), runs.classes, len(rows)), strict=True):
        if name is not None:
            columns["suggested_label"][row], columns["path"][row] = name, as_utf8(paths[row]) or None


def _numbers(runs: Runs) -> dict[str, np.ndarray]:
    trained, loss, score = runs.trained_rows, clip(runs.rows("loss"), runs.fixed_range), runs.rows("score")
    with_it, without_it = _mean(loss, trained), _mean(loss, ~trained)
    return {
        "loss_with": with_it,
        "loss_without": without_it,
        "memorisation": without_it - with_it,
        "transport": example_costs(ramp(score) if runs.request.classification else loss, trained),
        "heldout_score": _mean(score, ~trained),
    }


def _rounded(values: np.ndarray) -> np.ndarray:
    """The values to six digits. Many are equal, and each distinct one is rounded once."""
    distinct, places = np.unique(values, return_inverse=True)
    return np.array([float(f"{value:.6g}") for value in distinct.tolist()])[places]


def _mean(values: np.ndarray, side: np.ndarray) -> np.ndarray:
    """Each example's mean over the runs in which `side` is true, or NaN if there are none."""
    with np.errstate(invalid="ignore"):
        return np.where(side, values, 0).sum(axis=0) / side.sum(axis=0)


def commonest_guess(guesses: np.ndarray) -> np.ndarray:
    """The class that each column of `guesses` [runs, rows] has most often. A -1 is no guess, and stands for none."""
    votes = np.stack([(guesses == row).sum(axis=0, dtype=np.int32) * (row >= 0) for row in guesses])
    return np.take_along_axis(guesses, votes.argmax(axis=0)[None], axis=0)[0]


def class_names(labels: np.ndarray | None, classes: Sequence[str], size: int) -> list[str | None]:
    """The name of each of `size` class numbers, or the number as text if it has none. None where there is no class."""
    if labels is None:
        return [None] * size
    names = {c: None if c < 0 else classes[c] if c < len(classes) else str(c) for c in np.unique(labels).tolist()}
    return list(map(names.get, labels.ravel().tolist()))


def _png(pixels: np.ndarray) -> str:
    """An image [height, width, channels] as a PNG file in base64."""
    with io.BytesIO() as file:
        Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(file, "PNG")
        return base64.b64encode(file.getvalue()).decode()
