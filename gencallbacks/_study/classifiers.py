"""Reads scores and probabilities from a classifier that follows scikit-learn's conventions."""

from collections.abc import Sized
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax

_NO_CLASS = -1e30


class Estimator(Protocol):
    """A fitted model in scikit-learn's style. Only a classifier has `classes_`."""

    classes_: np.ndarray

    def predict(self, X: object, /) -> ArrayLike: ...


def class_numbers(classes: np.ndarray, labels: ArrayLike) -> np.ndarray:
    """The place of each label among the classes, which need not be sorted.

    >>> class_numbers(np.array(["b", "c", "a"]), ["a", "b"])
    array([2, 0])
    """
    order = np.argsort(classes)
    return order[np.searchsorted(classes, np.ravel(labels), sorter=order)]


def classified(model: Estimator, X: object, y: ArrayLike, classes: np.ndarray) -> dict[str, np.ndarray]:
    """Each example's error, classes, score (its own class's margin over the best other) and lead (the best one's)."""
    labels, predicted = class_numbers(classes, y), class_numbers(classes, model.predict(X))
    values = np.eye(len(classes))[predicted]
    for method in ("decision_function", "predict_proba"):
        raw = _by_class(model, method, X, classes, predicted)
        if raw is not None:
            # A class that this run never saw gets the lowest value that it gave.
            values = np.where(np.isnan(raw), min(np.nanmin(raw), 0), raw)
            break
    true = np.eye(len(classes), dtype=bool)[labels]
    score = values[true] - np.where(true, _NO_CLASS, values).max(axis=1)
    top = np.sort(values, axis=1)[:, -2:]
    loss, lead = (predicted != labels).astype(float), top[:, -1] - top[:, 0]
    return {"score": score, "loss": loss, "predicted": predicted, "label": labels, "lead": lead}


def probabilities(model: Estimator, X: Sized, classes: np.ndarray) -> np.ndarray:
    """[examples, classes]: the model's own, or the softmax of its decision function, or else 1 for its prediction.

    In float32 the confident ones would round to 1, and tie.
    """
    found = np.zeros((X.shape[0] if hasattr(X, "shape") else len(X), len(classes)))
    if hasattr(model, "predict_proba"):
        found[:, class_numbers(classes, model.classes_)] = model.predict_proba(X)
        return found
    predicted = class_numbers(classes, model.predict(X))
    raw = _by_class(model, "decision_function", X, classes, predicted)
    if raw is not None:
        return softmax(np.nan_to_num(raw, nan=-np.inf), axis=1)
    found[np.arange(len(found)), predicted] = 1
    return found


def _by_class(
    model: Estimator, method: str, X: object, classes: np.ndarray, predicted: np.ndarray
) -> np.ndarray | None:
    """What a method gives for each class, with NaN for those that the model never saw. None if it gives no such."""
    if not hasattr(model, method) or not len(getattr(model, "classes_", [])):
        return None
    own, raw = class_numbers(classes, model.classes_), np.asarray(getattr(model, method)(X), dtype=float)
    raw = np.stack([np.zeros_like(raw), raw], axis=1) if raw.ndim == 1 else raw
    # A one-against-one machine's columns are pairs of classes, and with three classes there are three.
    if raw.shape[1] != len(own) or np.mean(own[raw.argmax(axis=1)] == predicted) <= 0.95:
        return None
    found = np.full((len(raw), len(classes)), np.nan)
    found[:, own] = raw
    return found
