"""Turns the user's own `metric`, a torchmetrics metric or a function, into one that the analysis can call.

It is tried on made-up predictions for the same task. That shows which form of them it takes, and which way is good.
"""

import copy
import math
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn

from gencallbacks._errors import SetupError, describe, first_line, log
from gencallbacks._estimators.performance import METRICS, MetricFunction, Predictions
from gencallbacks._metric_names import LOSS
from gencallbacks._user_functions import name_of, parameters_of

UsersMetric = str | Callable[..., object] | None
# A function that names its parameters so asks for the predictions first, as those of torch and torchmetrics do.
_PROBABILITIES = re.compile(r"(y_?)?(pred_?)?(prob[as]?|probas|probabilit(y|ies)|scores?|chances?)", re.IGNORECASE)
_PREDICTIONS = re.compile(r"(y_?)?(preds?|predict(ed|ions?)|hat)(_\w+)?|out(put)?s?|inputs?|p", re.IGNORECASE)
_TARGETS = re.compile(r"y|(y_?)?(true|truth|gt|targets?|labels?|actuals?)(_\w+)?", re.IGNORECASE)
# These would take probabilities without an error, and give a wrong figure.
_LOGITS = re.compile(r"\w*logits?|pred_decision", re.IGNORECASE)
_LOSSES_OF_LOGITS = (F.cross_entropy, F.nll_loss, F.binary_cross_entropy_with_logits)
_CRITERIA_OF_LOGITS = (nn.CrossEntropyLoss, nn.NLLLoss, nn.BCEWithLogitsLoss)
# The sizes of a regression's made-up targets. A metric may count errors below some tolerance, or take an exponential.
_SCALES = (1.0, 1000.0)
_Form = Callable[[Predictions], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class OfLabels:
    """A user's function that gets the user's own labels in place of class numbers, where its arrays can hold them."""

    func: Callable[..., object]
    classes: np.ndarray

    def __call__(self, targets: object, predictions: object) -> object:
        return _as_function(self.func)(self._labels(targets), self._labels(predictions))

    def _labels(self, given: object) -> object:
        return self.classes[given] if isinstance(given, np.ndarray) and given.dtype.kind == "i" else given


def with_labels(metric: UsersMetric, classes: np.ndarray) -> UsersMetric:
    """The metric for data whose labels are these `classes`."""
    return metric if not callable(metric) or isinstance(metric, nn.Module) else OfLabels(metric, classes)


def check_metric(metric: UsersMetric, sample: Predictions | None, why_none: str) -> None:
    """Raise `SetupError` unless the metric can be computed on predictions like these. `why_none` is for no sample."""
    # A torchmetrics object answers `==` with another metric, which is true.
    if metric is None or (isinstance(metric, str) and metric == LOSS):
        return
    if sample is None:
        raise SetupError(f"`metric` needs each example's prediction and target, and {why_none}")
    if not isinstance(metric, str):
        metric_function(metric, sample)
        return
    reason = METRICS[metric].why_not(sample)
    if reason:
        raise SetupError(f"`metric` cannot be used: {reason}")


def metric_function(given: Callable[..., object], sample: Predictions) -> MetricFunction:
    """The user's metric for predictions like these. Raises `SetupError` if it takes none of their forms."""
    function, own = _as_function(given), given.func if isinstance(given, OfLabels) else given
    if sample.has_labels and _takes_logits(own):
        raise SetupError(
            "`metric` cannot be used: it takes logits or margins, and a metric gets probabilities. For the cross "
            "entropy, pass `sklearn.metrics.log_loss`."
        )
    errors: list[Exception] = []
    kinds = (torch.tensor,) if isinstance(given, torchmetrics.Metric) else (np.array, torch.tensor)
    for scale, form, as_array in product(_SCALES[: 1 if sample.has_labels else None], _forms(sample), kinds):
        strict = partial(_call, function, form, as_array)
        made_up, compute = _made_up(sample, scale), partial(_or_nan, strict)
        try:
            good, middling, blind = (strict(made_up[name]) for name in ("good", "middling", "blind"))
        except Exception as error:
            errors.append(error)
            continue
        perfect = compute(made_up["perfect"])
        # A function that takes probabilities for class numbers may raise nothing, and see only the perfect ones.
        misreads = abs(perfect - good) > abs(good - blind)
        if math.isfinite(good + blind) and not math.isclose(good, blind) and not misreads:
            limits = _limits(perfect, compute(made_up["wrong"]), good > blind, sample.has_labels)
            of_classes = _or_nan(partial(_call, function, _labels, as_array), made_up["middling"])
            takes_either = sample.has_labels and abs(of_classes - middling) > 1e-6 and not _asks_for_probabilities(own)
            title = name_of(own, "score") + " on probabilities" * takes_either
            identity = f"{middling:.4g} {blind:.4g}"
            return MetricFunction(name_of(own, "metric"), title, compute, "nothing", good > blind, limits, "", identity)
    cause = first_line(errors[0]) if errors else "it gives the same for good predictions as for random ones"
    raise SetupError(
        f"`metric` cannot be used: {cause.rstrip('.')}. It gets `(y_true, y_pred)`, as in scikit-learn, and must "
        "return one number."
    ) from next(iter(errors), None)


def _as_function(given: Callable[..., object]) -> Callable[..., object]:
    """A function of the targets and the predictions, in that order."""
    if isinstance(given, torchmetrics.Metric):
        # The user's own object keeps its state, and no other rank computes this one.
        metric = copy.deepcopy(given).cpu()
        metric.distributed_available_fn = lambda: False
        return partial(_of_torchmetrics, metric)
    first, second, *_ = *_parameters(given), "", ""
    is_prediction = _PREDICTIONS.fullmatch(first) or _PROBABILITIES.fullmatch(first)
    if is_prediction or (_TARGETS.fullmatch(second) and not _TARGETS.fullmatch(first)):
        return lambda targets, predictions: given(predictions, targets)
    return given


def _parameters(function: Callable[..., object]) -> list[str]:
    return parameters_of(function.forward if isinstance(function, nn.Module) else function)


def _takes_logits(function: Callable[..., object]) -> bool:
    is_torchs = any(getattr(function, "func", function) is each for each in _LOSSES_OF_LOGITS)
    return is_torchs or isinstance(function, _CRITERIA_OF_LOGITS) or any(map(_LOGITS.fullmatch, _parameters(function)))


def _asks_for_probabilities(function: Callable[..., object]) -> bool:
    return isinstance(function, nn.Module) or any(map(_PROBABILITIES.fullmatch, _parameters(function)))


def _of_torchmetrics(metric: torchmetrics.Metric, targets: torch.Tensor, predictions: torch.Tensor) -> object:
    metric.reset()
    metric.update(predictions, targets)
    return metric.compute()


def _forms(sample: Predictions) -> list[_Form]:
    """The ways to hand over targets and predictions, the usual one first."""
    if not sample.classes:
        return [_numbers, _labels_and_probabilities, _labels] if sample.has_labels else [_numbers]
    if sample.values is None:
        return [_labels]
    return [*([_second_class] if sample.classes == 2 else []), _labels_and_probabilities, _labels]


def _numbers(sample: Predictions) -> tuple[np.ndarray, np.ndarray]:
    assert sample.values is not None
    return _flat_if_one(sample.targets), _flat_if_one(sample.values)


def _second_class(sample: Predictions) -> tuple[np.ndarray, np.ndarray]:
    assert sample.values is not None
    return sample.targets, sample.values[:, 1]


def _labels_and_probabilities(sample: Predictions) -> tuple[np.ndarray, np.ndarray]:
    targets, values = _numbers(sample)
    return targets.astype(np.int64), values


def _labels(sample: Predictions) -> tuple[np.ndarray, np.ndarray]:
    if sample.predicted is not None:
        return sample.targets, sample.predicted
    targets, values = _labels_and_probabilities(sample)
    return targets, (values > 0.5).astype(np.int64)


def _flat_if_one(array: np.ndarray) -> np.ndarray:
    return array[:, 0] if array.shape[1:] == (1,) else array


def _call(function: Callable[..., object], form: _Form, as_array: Callable[..., object], sample: Predictions) -> float:
    arguments = [as_array(each.astype(np.float64) if each.dtype.kind == "f" else each) for each in form(sample)]
    # Libraries warn of the constant guesses and the missing classes with which an interval is found.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return float(function(*arguments))  # type: ignore[arg-type]


def _or_nan(compute: Callable[[Predictions], float], sample: Predictions) -> float:
    try:
        return compute(sample)
    except Exception as error:
        log.debug("Your metric fails on some predictions: %s", describe(error))
        return math.nan


def _made_up(sample: Predictions, scale: float) -> dict[str, Predictions]:
    """Predictions for the same task, from perfect to wholly wrong. Only those two are exactly 0 or 1.

    The classes are uneven, so that a macro average and a weighted one differ.
    """
    rng, size = np.random.default_rng(0), max(200, 2 * sample.classes)
    if sample.classes:
        targets = rng.permutation(size)
        targets = np.where(targets < max(140, sample.classes), targets % sample.classes, 0)
        right = np.eye(sample.classes)[targets]
        noise, wrong = rng.dirichlet(np.ones(sample.classes), size), (1 - right) / (sample.classes - 1)
    else:
        right, noise = scale * (1 + rng.random((2, size, sample.targets.shape[1])))
        if sample.has_labels:
            right, noise = (right > np.linspace(1.5, 1.8, right.shape[1])).astype(float), noise - 1
        targets, wrong = right, 1 - right
    noise_in = {"perfect": 0, "good": 0.01, "middling": 0.7, "blind": 1}
    found = {**{name: (1 - share) * right + share * noise for name, share in noise_in.items()}, "wrong": wrong}
    return {
        name: replace(
            sample, targets=targets, values=values, predicted=values.argmax(axis=1) if sample.classes else None
        )
        for name, values in found.items()
    }


def _limits(best: float, worst: float, higher_is_better: bool, has_labels: bool) -> tuple[float, float]:
    """The metric's range, as far as perfect and wholly wrong predictions show one of the usual ones."""
    if higher_is_better:
        if not math.isclose(best, 1):
            return -math.inf, math.inf
        return (0.0 if has_labels and worst >= 0 else -math.inf), 1.0
    if not math.isclose(best, 0, abs_tol=1e-5):
        return -math.inf, math.inf
    return 0.0, (1.0 if has_labels and math.isclose(worst, 1) else math.inf)
