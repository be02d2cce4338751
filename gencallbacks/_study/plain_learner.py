"""The same plan and report for a learner that is no LightningModule."""

import inspect
import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.utils import _safe_indexing

from gencallbacks._compat.private import is_pairwise
from gencallbacks._engines.jobs import Assignment
from gencallbacks._errors import SetupError, describe, log
from gencallbacks._estimators.performance import Predictions
from gencallbacks._groups import repeated_rows, repeats_note
from gencallbacks._plan import FIRST_RUN, OUTSIDE_EXAMPLES, WHOLE, Job, Plan
from gencallbacks._record.compared import MOST_OUTPUTS
from gencallbacks._record.loader_examples import HASHED
from gencallbacks._record.measurements import USERS_OWN
from gencallbacks._record.pool_arrays import (
    MOST_PREDICTED,
    outside_arrays,
    pairs_with_probabilities,
    pool_columns,
    prediction_arrays,
    run_arrays,
)
from gencallbacks._record.users_measure import measured_arrays
from gencallbacks._report import Report
from gencallbacks._show.progress import progress
from gencallbacks._store.records import Pool, Record
from gencallbacks._store.store import Store
from gencallbacks._store.trained_model import set_aside
from gencallbacks._study.classifiers import class_numbers, classified, probabilities
from gencallbacks._study.error_log import ErrorLog
from gencallbacks._study.fingerprint import digest, of_measure
from gencallbacks._study.options import Options, check_callable
from gencallbacks._study.pipeline import Records, run_study
from gencallbacks._study.readable import plan_settings, scalar_values
from gencallbacks._study.scheduler import Scheduler
from gencallbacks._study.spec import StudySpec, store_for
from gencallbacks._study.users_metric import check_metric, with_labels
from gencallbacks._terminal import verbosity
from gencallbacks._train.memory import failure_ignored
from gencallbacks._train.randomness import Randomness
from gencallbacks._train.values import digest as digest_of_values
from gencallbacks._train.weights import as_array

_WHY_NO_PREDICTIONS = f"those need a `y`, and a model whose `predict` gives classes or up to {MOST_OUTPUTS} numbers."
# The examples, and their targets or None.
_Data = tuple[Any, Any]


def measure_learner(
    fit: Any,
    X: Any,
    y: Any = None,
    *,
    loss: Callable[..., Any] | None = None,
    runs: int = 16,
    n: int | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    loss_range: tuple[float, float] | None = None,
    vc_dimension: int | None = None,
    groups: Any = None,
    X_test: Any = None,
    y_test: Any = None,
    learning_curve: bool | None = None,
    metric: Callable[..., Any] | str | None = None,
    measure: Callable[..., Any] | None = None,
    bounds: Callable[..., Any] | list[Callable[..., Any]] | dict[str, Callable[..., Any]] | None = None,
    verbose: bool = True,
) -> Report:
    """Measure any learner: the gap, the information and the bounds, without layers or weights.

    Args:
        fit: A scikit-learn estimator, or a function `fit(X, y)` that returns a model. The global random generators
            are seeded for each run, and a function with the argument `seed` gets that seed too.
        X: The examples: an array, tensor, sparse matrix, DataFrame or list.
        y: Their targets. Without them, `fit` and `loss` get none.
        loss: `loss(model, X, y)` gives one loss per example. For an estimator it is by default the 0-1 error or the
            squared error.
        runs: The number of resampled trainings, at least 4.
        n: The size of each one's training set. By default half of the data.
        seed: Fixes the pool, the coins and each run's own seed.
        out: The study's folder. By default `generalization/<fingerprint>`.
        loss_range: (low, high), to which a loss other than the 0-1 error is clipped. By default only the bounds clip.
        vc_dimension: A classifier's VC dimension, if you know it, for the worst-case bound.
        groups: One id per training example, for examples that are not independent: a patient, a speaker, a block of
            time. Whole groups are then trained on or held out, and `n` counts groups.
        X_test: Examples from outside of `X`. The study is checked against them, which finds leaks within `X`. One
            more model is then trained on 2n examples, to show what that doubling buys.
        y_test: Their targets.
        learning_curve: Also train on n/2 and n/4 examples, and predict the held-out loss with twice the data.
        metric: As for `GeneralizationCallback`. Of two classes, the one that is sorted last is the positive one.
        measure: `measure(model)` or `measure(model, (X, y))` gets each trained model and its training data, and returns
            a number or a dict of numbers.
        bounds: As for `GeneralizationCallback`.
        verbose: Whether progress and the report are printed.

    Returns:
        The report, which is also printed and written to the study's folder.

    Raises:
        SetupError: If an argument is invalid, or `out` holds another study. Errors of `fit` and `loss` pass through.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> from sklearn.tree import DecisionTreeClassifier
        >>> X, y = load_iris(return_X_y=True)
        >>> report = measure_learner(DecisionTreeClassifier(), X, y, runs=4)  # doctest: +ELLIPSIS
        <BLANKLINE>
        Generalization: 4 runs on n = 75 examples each; loss: 0-1 error
        ...
        >>> report.train_loss.value
        0.0
    """
    options = Options.of({**locals(), "out": out or None, "twins": 0, "repeats": 0, "checkpoints": 0})
    learner = _PlainLearner(fit, loss, (X, y), (X_test, y_test), options)
    plan, classifies = learner.plan, learner.classes is not None
    fingerprint = {**learner.identity(), **of_measure(measure), "plan": digest(plan.n, plan.seed, *plan.identity())}
    spec = StudySpec(
        options=options,
        plan=plan,
        fingerprint=fingerprint,
        store=store_for(options, fingerprint),
        loss="0-1 error" if classifies else "squared error" if loss is None else "loss",
        classification=classifies,
        settings={**learner.settings(), **plan_settings(plan, None)},
        notes=learner.notes,
        outside=(learner.outside_digest, "" if X_test is not None else "pass `X_test` and `y_test` for it."),
        outside_repeats_rows=learner.outside_repeats_rows(),
    )
    spec.check(loss_argument="loss")
    # Before anything is written, so that a `fit` or `loss` that does not work leaves no study behind.
    learner.first = learner.record(FIRST_RUN)
    if learner.sample is not None and learner.sample.classes:
        options = replace(options, metric=with_labels(options.metric, learner.labels()))
    if not learner.first.diverged:
        check_metric(options.metric, learner.sample, _WHY_NO_PREDICTIONS)
    spec = replace(spec, options=options, store=_store_for_run(spec.store, learner.first, may_move=options.out is None))

    def train_and_record() -> Records:
        scheduler = Scheduler(spec.store, plan)
        with progress(len(scheduler.missing()), visible=True) as counter:
            yield from scheduler.run(learner, counter)

    with verbosity(options.verbose), ErrorLog().collecting(lambda: spec.store.path):
        return run_study(spec, train_and_record)


def _store_for_run(store: Store, first: Record, may_move: bool) -> Store:
    """The folder whose stored first run, if it has one, is this one. A learner may read its settings from anywhere."""
    for number in count(2):
        stored = store.read(FIRST_RUN.name, None) if store.exists() else None
        if stored is None or _same_scores(stored, first):
            break
        if not may_move:
            return set_aside(store, "The learner's first run gives other scores than it did in the study")
        store = Store(store.path.with_name(f"{store.path.name.partition('-')[0]}-{number}"))
    return store


def _same_scores(first: Record, second: Record) -> bool:
    if first.diverged or second.diverged:
        return first.diverged == second.diverged
    return np.allclose(first.final["score"], second.final["score"], rtol=1e-5, atol=1e-8)


class _PlainLearner:
    """A scikit-learn estimator or a pair of functions, as an engine that trains one run at a time, here."""

    members, slots = 1, 0

    def __init__(self, fit: Any, loss: Callable[..., Any] | None, data: _Data, test: _Data, options: Options) -> None:
        X, y = data
        self._estimator = hasattr(fit, "get_params") and not isinstance(fit, type)
        check_callable("loss", loss)
        if not self._estimator and (isinstance(fit, type) or not callable(fit)):
            raise SetupError(f"`fit` must be a function or an instance of a scikit-learn estimator, not {fit!r}.")
        if loss is None and (not self._estimator or y is None):
            raise SetupError("Pass `loss`, a function `loss(model, X, y)` that returns one loss per example.")
        self._fit, self._loss = clone(fit) if self._estimator else fit, loss
        self._classifies = loss is None and is_classifier(fit)
        self._data = self._checked(X, y, "")
        self.classes = np.unique(self._data[1]) if self._classifies else None
        self._pairwise = self._estimator and is_pairwise(fit)
        if self._pairwise and np.shape(X)[1:] != (_length(X),):
            raise SetupError(f"This estimator takes a square matrix of all examples' pairs, and `X` is {np.shape(X)}.")
        repeats = (
            None
            if options.groups is not None
            else repeated_rows(_length(X), lambda rows: _row_digests(self._rows(rows)))
        )
        self.plan: Plan = options.plan(_length(X), options.groups if repeats is None else repeats, repeats is not None)
        self.notes = [] if repeats is None else [repeats_note(repeats)]
        self.first: Record | None = None
        self.sample: Predictions | None = None
        self._measure = options.measure
        self._outside: list[Any] = []
        if any(part is not None for part in test):
            if [part is None for part in test] != [False, y is None]:
                raise SetupError("Pass `X_test`, and with it `y_test` if and only if you pass `y`.")
            rows = np.sort(np.random.default_rng(0).permutation(_length(test[0]))[:OUTSIDE_EXAMPLES])
            self._outside = [_safe_indexing(part, rows) for part in self._checked(*test, "_test")]
            self.plan = replace(self.plan, other_sizes=(WHOLE, *self.plan.other_sizes))
        self.outside_digest = _digest_of_data(self._outside) if self._outside else ""

    def _checked(self, X: Any, y: Any, suffix: str) -> list[Any]:
        """The examples and, if there are any, their targets, in a form whose rows can be taken."""
        if y is not None and _length(y) != _length(X):
            counts = f"`X{suffix}` has {_length(X)} examples and `y{suffix}` has {_length(y)}"
            raise SetupError(f"{counts}. Give one target per example.")
        if self._estimator:
            # NumPy cannot read a tensor that is part of a graph, as a network's features are.
            X, y = (part.detach() if isinstance(part, torch.Tensor) else part for part in (X, y))
        if self._classifies and np.size(y := _untensored(y)) != _length(y):
            raise SetupError("A classifier with several outputs has no single error. Pass `loss(model, X, y)`.")
        y = np.ravel(y) if self._classifies else y
        return [part.tocsr() if sparse.issparse(part) else part for part in (X, y) if part is not None]

    def identity(self) -> dict[str, str]:
        # An array's layout in memory is no part of the data.
        names = [part for part in self._data if not _has_only_values(part)]
        data = digest(_digest_of_data(self._data), names)
        return {"module": digest(self._fit), "data": data, "measurement": digest(self._loss)}

    def labels(self) -> np.ndarray:
        """The user's label of each class number. A class that only the outside has is numbered after the others."""
        own = np.unique(_untensored(self._data[1]))
        return np.concatenate([own, np.setdiff1d(_untensored(self._outside[1]), own)]) if self._outside else own

    def outside_repeats_rows(self) -> bool:
        return not set(self._pool_digests).isdisjoint(_row_digests(self._outside))

    @cached_property
    def _pool_digests(self) -> list[str]:
        return _row_digests(self._rows(self.plan.pool_positions()[:HASHED]))

    def settings(self) -> dict[str, Any]:
        named = {f"model.{name}": value for name, value in self._fit.get_params().items()} if self._estimator else {}
        return scalar_values({"model": getattr(self._fit, "__name__", type(self._fit).__name__), **named})

    def run(self, assignment: Assignment, slot: int | None, on_progress: Callable[[float], None]) -> Records:
        for job in assignment.wanted:
            record = self.first if self.first and job == FIRST_RUN else self.record(job)
            if job == FIRST_RUN:
                yield self._pool()
            yield record

    def _pool(self) -> Pool:
        plan, positions = self.plan, self.plan.pool_positions()
        labels = {} if self.classes is None else {"label": np.searchsorted(self.classes, self._rows(positions)[1])}
        names = [] if self.classes is None else list(map(str, self.classes))
        columns = pool_columns(labels, {"pool": positions}, plan.pool_sizes())
        return Pool(signature=plan.signature(), columns=columns, classes=names)

    def record(self, job: Job) -> Record:
        """Train one job's model, and score it on the pool."""
        plan = self.plan
        with Randomness().preserved():
            Randomness().seed(plan.seed_of(job))
            data = self._against(self._rows(plan.subset(job)), job)
            model = self._trained(data, plan.seed_of(job))
            found = self._scores(model, self._against(self._rows(plan.pool_positions()), job))
            if not np.isfinite(found["score"]).all():
                return Record(job=job, coins=plan.coins(job), diverged=True)
            self.sample, final = Predictions.of(prediction_arrays(found)), run_arrays(found, plan.pool_sizes())
            if self._outside:
                final.update(
                    outside_arrays(self._scores(model, self._against(self._outside, job)), self.outside_digest)
                )
            if job.kind == "run" and self.classes is not None and "probabilities" not in final:
                final["probabilities"] = self._first_probabilities(model, self.classes, job)
            return self._measured(Record(job=job, coins=plan.coins(job), final=final), model, data)

    def _measured(self, record: Record, model: object, data: list[Any]) -> Record:
        """With the results of the user's `measure`. Only in the first run does its failure stop the study."""
        if record.job.kind != "run" or self._measure is None:
            return record
        try:
            return replace(record, final={**record.final, **measured_arrays(self._measure, model, tuple(data))})
        except Exception as error:
            if self.first is None:
                raise SetupError(f"`measure` cannot be used: {describe(error)}") from error
            log.warning("The study goes on without %s.", USERS_OWN.title, exc_info=True)
            return replace(record, failures=[[USERS_OWN.gives, USERS_OWN.why_missing(error)]])

    def _scores(self, model: object, data: list[Any]) -> dict[str, np.ndarray]:
        """A model's results on some data, as a `Scorer` gives them."""
        size = _length(data[0])
        if self.classes is None:
            found = {name: values.ravel() for name, values in self._losses(model, data).items()}
            with failure_ignored():
                found.update(self._predictions(model, data))
        else:
            # The outside may have a class that the study's data has not. It is numbered after the others.
            classes = np.concatenate([self.classes, np.setdiff1d(data[1], self.classes)])
            found = classified(model, data, classes)
            if size * len(classes) <= MOST_PREDICTED:
                found["probabilities"] = probabilities(model, data[0], classes)
        return {**found, "labelled": np.ones(size, bool)}

    def _predictions(self, model: Any, data: list[Any]) -> dict[str, np.ndarray]:
        """The predictions and targets of a model that is not scored by its 0-1 error."""
        X, y = data
        if hasattr(model, "classes_"):
            classes = np.unique(_untensored(self._data[1]))
            found = probabilities(model, X, classes), class_numbers(classes, _untensored(y))
        else:
            guess, truth = (np.asarray(_untensored(each), dtype=float) for each in (model.predict(X), y))
            found = guess.reshape(_length(X), -1), truth.reshape(_length(X), -1)
            if found[0].shape != found[1].shape or found[0].shape[1] > MOST_OUTPUTS:
                return {}
        return {"predictions": found[0], "targets": found[1]} if found[0].size <= MOST_PREDICTED else {}

    def _first_probabilities(self, model: object, classes: np.ndarray, job: Job) -> np.ndarray:
        """Those of the pool's first rows, where all would be too many."""
        plan, positions, sizes = self.plan, self.plan.pool_positions(), self.plan.pool_sizes()
        members = 2 * pairs_with_probabilities(plan.n, len(positions), len(classes))
        rows = positions[: members if sizes is None else sizes[:members].sum()]
        return probabilities(model, self._against(self._rows(rows), job)[0], classes)

    def _against(self, data: list[Any], job: Job) -> list[Any]:
        """Of a precomputed kernel or distance, only the columns of the job's training examples."""
        return [_safe_indexing(data[0], self.plan.subset(job), axis=1), *data[1:]] if self._pairwise else data

    def _rows(self, rows: np.ndarray) -> list[Any]:
        return [_safe_indexing(part, rows) for part in self._data]

    def _trained(self, data: list[Any], seed: int) -> Any:
        if self._estimator:
            return clone(self._fit).fit(*data)
        return self._fit(*data, **({"seed": seed} if "seed" in inspect.signature(self._fit).parameters else {}))

    def _losses(self, model: Any, pool: list[Any]) -> dict[str, Any]:
        size = _length(pool[0])
        if self._loss is None:
            guess, truth = (
                np.asarray(_untensored(each), dtype=float).reshape(size, -1)
                for each in (model.predict(pool[0]), pool[1])
            )
            loss = np.mean((guess - truth) ** 2, axis=1)
        elif (loss := np.asarray(_untensored(self._loss(model, *pool)), dtype=float)).size != size:
            raise SetupError(
                f"`loss` returned the shape {loss.shape} for {size} examples. Return one loss per example."
            )
        return {"score": -loss, "loss": loss}


def _digest_of_data(data: list[Any]) -> str:
    """Of the values alone, by which `compare` knows two studies' data to be the same."""
    return digest_of_values(_values(p) if not sparse.issparse(p) else (p.data, p.indices, p.indptr) for p in data)


def _has_only_values(data: object) -> bool:
    """Whether data has nothing like a table's column names, a dict's keys or an object's attributes."""
    if isinstance(data, list | tuple):
        return all(map(_has_only_values, data))
    if isinstance(data, np.ndarray):
        return data.dtype.names is None
    return np.isscalar(data) or isinstance(data, torch.Tensor) or sparse.issparse(data)


def _row_digests(data: list[Any]) -> list[str]:
    parts = [[(r.data, r.indices) for r in p] if sparse.issparse(p) else _values(p) for p in data]
    return [digest_of_values(row) for row in zip(*parts, strict=True)]


def _values(part: object) -> Any:
    return part.to_numpy() if hasattr(part, "to_numpy") else part


def _untensored(values: object) -> Any:
    """A tensor of any device and precision as an array, and anything else as it is."""
    return as_array(values) if isinstance(values, torch.Tensor) else values


def _length(data: Any) -> int:
    if not hasattr(data, "shape") and not hasattr(data, "__len__"):
        raise SetupError(f"The data must be an array, a DataFrame or a list, not a {type(data).__name__}.")
    return int(data.shape[0]) if hasattr(data, "shape") else len(data)
