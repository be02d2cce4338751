"""What the runs show about each example of the pool."""

import base64
import io
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from PIL import Image

from gencallbacks._analyse.ensemble import Ensemble, membership
from gencallbacks._estimators.transport import w1_on_line
from gencallbacks._report import Example, most_memorised, probably_mislabelled


def examples(ensemble: Ensemble, pictures: Mapping[str, np.ndarray]) -> list[Example]:
    """In the order of the flat pool. An example that every run, or none, trained on lacks a side."""
    reference, runs = ensemble.reference, len(ensemble.runs)
    if reference.pool is None:
        return []
    trained = membership(ensemble.coins).reshape(runs, -1)
    loss, score, smooth = (each.reshape(runs, -1) for each in (ensemble.loss, ensemble.score, ensemble.lipschitz_loss))
    order = np.argsort(smooth, axis=0)
    with_it, without_it = _mean(loss, trained), _mean(loss, ~trained)
    numbers = {
        "loss_with": with_it,
        "loss_without": without_it,
        "memorisation": without_it - with_it,
        "transport": w1_on_line(*(np.take_along_axis(each, order, axis=0) for each in (smooth, trained))),
        "heldout_score": _mean(score, ~trained),
    }
    columns = {
        "index": reference.pool.ravel().tolist(),
        "source_index": (reference.pool if reference.source is None else reference.source).ravel().tolist(),
        "label": _named(reference.labels, reference.classes, trained.shape[1]),
        "heldout_prediction": _named(_commonest(ensemble, trained), reference.classes, trained.shape[1]),
        "runs_with": trained.sum(axis=0).tolist(),
        **{name: [None if v != v else float(f"{v:.6g}") for v in values.tolist()] for name, values in numbers.items()},
    }
    found = [Example(**dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]
    for row in shown_rows(found):
        if str(row) in pictures:
            found[row] = replace(found[row], picture=_png(pictures[str(row)]))
    return found


def shown_rows(found: list[Example]) -> list[int]:
    shown = set(map(id, [*most_memorised(found), *probably_mislabelled(found)]))
    return [row for row, example in enumerate(found) if id(example) in shown]


def _mean(values: np.ndarray, side: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.where(side, values, 0).sum(axis=0) / side.sum(axis=0)


def _commonest(ensemble: Ensemble, trained: np.ndarray) -> np.ndarray | None:
    """The class that the runs without an example give it most often, or -1."""
    if (predicted := ensemble.stack("predicted")) is None:
        return None
    guesses = np.where(trained, -1, predicted.reshape(trained.shape)).astype(np.int64)
    votes = np.stack([(guesses == row).sum(axis=0) * (row >= 0) for row in guesses])
    return np.take_along_axis(guesses, votes.argmax(axis=0)[None], axis=0)[0]


def _named(labels: np.ndarray | None, classes: list[str], size: int) -> list[str | None]:
    if labels is None:
        return [None] * size
    return [None if c < 0 else classes[c] if c < len(classes) else str(c) for c in labels.ravel().tolist()]


def _png(pixels: np.ndarray) -> str:
    with io.BytesIO() as file:
        Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(file, "PNG")
        return base64.b64encode(file.getvalue()).decode()
