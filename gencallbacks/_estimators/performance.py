"""The metrics that `metric=` takes by name. Each equals scikit-learn's, with the macro average for many classes.

An interval evaluates a metric thousands of times, and scikit-learn's checks of its input would be most of that time.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np


@dataclass(frozen=True)
class Predictions:
    """One model's predictions on some examples, with their targets.

    Attributes:
        targets: [examples] class numbers, or else [examples, outputs].
        values: [examples, classes] probabilities, or else [examples, outputs]. None if there were too many to store.
        predicted: [examples], the predicted classes. None if the targets are no classes.
        classes: The number of classes, or 0.
    """

    targets: np.ndarray
    values: np.ndarray | None
    predicted: np.ndarray | None = None
    classes: int = 0

    @classmethod
    def of(cls, arrays: Mapping[str, np.ndarray]) -> "Predictions | None":
        """From the arrays by the names that they are stored under. None if there are none, or some are not finite."""
        values, targets = arrays.get("probabilities", arrays.get("predictions")), arrays.get("targets")
        if targets is None or (values is not None and not np.isfinite(values).all()):
            return None
        if targets.dtype.kind == "f":
            return cls(targets, values)
        predicted = arrays["predicted"] if "predicted" in arrays or values is None else values.argmax(axis=1)
        seen = max(targets.max(initial=1), predicted.max(initial=1)) + 1
        classes = int(seen if values is None else max(seen, values.shape[1]))
        return cls(targets.astype(np.int64), values, predicted.astype(np.int64), classes)

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, rows: np.ndarray) -> "Predictions":
        """Those in these rows."""
        return replace(self, **{name: array[rows] for name, array in self.arrays().items()})

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    @property
    def has_labels(self) -> bool:
        """Whether the targets are classes, or labels of 0 and 1 of which an example may have several."""
        return bool(self.classes) or bool(((self.targets == 0) | (self.targets == 1)).all())


@dataclass(frozen=True)
class MetricFunction:
    """A metric, and what its intervals and displays need to know of it.

    Attributes:
        name: What `metric=` and the report call it.
        title: What a sentence calls it.
        compute: Gives NaN where it is not defined. None for a user's function of which only the results are stored.
        needs: What the examples must have.
        limits: Its lowest and its highest possible value.
        unit: "share" for one that is shown as a percentage.
        identity: Tells apart users' functions of one name.
    """

    name: str
    title: str
    compute: Callable[[Predictions], float] | None
    needs: Literal["classes", "labels", "probabilities", "numbers", "nothing"] = "nothing"
    higher_is_better: bool = True
    limits: tuple[float, float] = (0.0, 1.0)
    unit: str = ""
    identity: str = ""

    @property
    def perfect(self) -> float | None:
        """Its value for a model that makes no mistake, if that is known."""
        best = self.limits[self.higher_is_better]
        return best if math.isfinite(best) else None

    def as_loss(self, values: np.ndarray) -> np.ndarray:
        """How far some of its values fall short of the perfect one."""
        return (values - (self.perfect or 0)) * (-1 if self.higher_is_better else 1)

    def from_loss(self, losses: np.ndarray) -> np.ndarray:
        return losses * (-1 if self.higher_is_better else 1) + (self.perfect or 0)

    @property
    def loss_limits(self) -> tuple[float, float]:
        low, high = sorted(self.as_loss(np.array(self.limits)).tolist())
        return low, high

    def why_not(self, sample: Predictions) -> str:
        """Why it cannot be computed on such predictions. Empty if it can."""
        if self.needs == "classes" and not sample.classes:
            return f"{self.name} needs one class label for each example."
        if self.needs in ("labels", "probabilities") and not sample.has_labels:
            return f"{self.name} needs class labels, and the targets are other numbers."
        if self.needs == "probabilities" and sample.values is None:
            return f"{self.name} needs every class's probability, and those are too many to store. Lower `n`."
        if self.needs == "numbers" and sample.classes:
            return f"{self.name} is for a regression, and the targets are classes."
        return ""


def _counts(sample: Predictions) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each class or label, the examples that are rightly predicted to have it, predicted to, and that have it."""
    if sample.predicted is None:
        assert sample.values is not None
        chosen, present = sample.values > 0.5, sample.targets == 1
        return (chosen & present).sum(axis=0), chosen.sum(axis=0), present.sum(axis=0)
    count = partial(np.bincount, minlength=sample.classes)
    return count(sample.targets[sample.predicted == sample.targets]), count(sample.predicted), count(sample.targets)


def _mean_rate(sample: Predictions, of_predicted: float) -> float:
    """The recall with `of_predicted` 0, the precision with 1 and F1 with 0.5. Of two classes only the second counts."""
    hits, chosen, present = _counts(sample)
    counted = np.array([False, True]) if sample.classes == 2 else (chosen + present > 0) | (not sample.classes)
    if not present[counted].any():
        return math.nan
    totals = of_predicted * chosen + (1 - of_predicted) * present
    return float(np.mean((hits / np.maximum(totals, 0.5))[counted]))


def _accuracy(sample: Predictions) -> float:
    return float(np.mean(sample.predicted == sample.targets))


def _balanced_accuracy(sample: Predictions) -> float:
    hits, _, present = _counts(sample)
    seen = present > 0
    return float(np.mean(hits[seen] / present[seen])) if seen.sum() > 1 else math.nan


def _matthews(sample: Predictions) -> float:
    hits, chosen, present = (counts / len(sample) for counts in _counts(sample))
    spread = (1 - chosen @ chosen) * (1 - present @ present)
    return float((hits.sum() - chosen @ present) / math.sqrt(spread)) if spread > 0 else 0.0


def _curves(sample: Predictions) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each class or label, the examples with it and without it at each distinct probability, the highest first."""
    assert sample.values is not None
    for column in [1] if sample.classes == 2 else range(sample.values.shape[1]):
        has_it = sample.targets == column if sample.classes else sample.targets[:, column] == 1
        if has_it.any() and not has_it.all():
            places = np.unique(-sample.values[:, column], return_inverse=True)[1]
            yield np.bincount(places, has_it), np.bincount(places, ~has_it)


def _auroc(sample: Predictions) -> float:
    areas = [others @ (own.cumsum() - own / 2) / (own.sum() * others.sum()) for own, others in _curves(sample)]
    return float(np.mean(areas)) if areas else math.nan


def _average_precision(sample: Predictions) -> float:
    areas = [own @ (own.cumsum() / (own + others).cumsum()) / own.sum() for own, others in _curves(sample)]
    return float(np.mean(areas)) if areas else math.nan


def _errors(sample: Predictions) -> np.ndarray:
    assert sample.values is not None
    return sample.values.astype(np.float64) - sample.targets


def _mae(sample: Predictions) -> float:
    return float(np.abs(_errors(sample)).mean())


def _mse(sample: Predictions) -> float:
    return float(np.mean(_errors(sample) ** 2))


def _rmse(sample: Predictions) -> float:
    return float(np.sqrt(np.mean(_errors(sample) ** 2, axis=0)).mean())


def _r2(sample: Predictions) -> float:
    spread = sample.targets.var(axis=0, dtype=np.float64)
    return float(1 - np.mean(np.mean(_errors(sample) ** 2, axis=0) / spread)) if spread.all() else math.nan


_of_errors = partial(MetricFunction, needs="numbers", higher_is_better=False, limits=(0.0, math.inf))
METRICS = {
    each.name: each
    for each in (
        MetricFunction("accuracy", "accuracy", _accuracy, "classes", unit="share"),
        MetricFunction("balanced_accuracy", "balanced accuracy", _balanced_accuracy, "classes", unit="share"),
        MetricFunction("precision", "precision", partial(_mean_rate, of_predicted=1), "labels", unit="share"),
        MetricFunction("recall", "recall", partial(_mean_rate, of_predicted=0), "labels", unit="share"),
        MetricFunction("f1", "F1 score", partial(_mean_rate, of_predicted=0.5), "labels"),
        MetricFunction("mcc", "Matthews correlation", _matthews, "classes", limits=(-1.0, 1.0)),
        MetricFunction("auroc", "AUROC", _auroc, "probabilities"),
        MetricFunction("average_precision", "average precision", _average_precision, "probabilities"),
        _of_errors("mae", "mean absolute error", _mae),
        _of_errors("mse", "mean squared error", _mse),
        _of_errors("rmse", "root mean squared error", _rmse),
        MetricFunction("r2", "R2", _r2, "numbers", limits=(-math.inf, 1.0)),
    )
}
