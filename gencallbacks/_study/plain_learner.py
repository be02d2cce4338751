"""Trains and scores a scikit-learn estimator, or a model that a function makes."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.utils import _safe_indexing

from gencallbacks._compat.private import is_pairwise
from gencallbacks._engines.jobs import Assignment, Records
from gencallbacks._errors import SetupError, describe, log
from gencallbacks._estimators.performance import Predictions
from gencallbacks._examples.from_loader import HASHED
from gencallbacks._groups import repeated_rows, repeats_note
from gencallbacks._measure.measurements import USERS_OWN
from gencallbacks._measure.users_measure import measured_arrays
from gencallbacks._plan import FIRST_RUN, OUTSIDE_EXAMPLES, WHOLE, Job, Plan
from gencallbacks._scoring.predictions import MOST_OUTPUTS
from gencallbacks._state.memory import failure_ignored
from gencallbacks._state.randomness import Randomness
from gencallbacks._store.pool_arrays import (
    MOST_PREDICTED,
    outside_arrays,
    pairs_with_probabilities,
    pool_columns,
    prediction_arrays,
    run_arrays,
)
from gencallbacks._store.records import Pool, Record
from gencallbacks._study.classifiers import Estimator, class_numbers, classified, probabilities
from gencallbacks._study.fingerprint import digest
from gencallbacks._study.options import Options, check_callable
from gencallbacks._study.plain_data import (
    Parts,
    count_examples,
    digest_of_data,
    has_only_values,
    row_digests,
    without_tensor,
)
from gencallbacks._study.readable_settings import Scalar, scalar_values

# The examples, and their targets or None.
_Data = tuple[object, object]


class PlainLearner:
    """A scikit-learn estimator or a pair of functions, as an engine that trains one run at a time, here."""

    members = slots = 1

    def __init__(
        self, fit: Any, loss: Callable[..., object] | None, data: _Data, test: _Data, options: Options
    ) -> None:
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
        if self._pairwise and np.shape(self._data[0])[1:] != (count_examples(X),):
            raise SetupError(
                f"This estimator takes a square matrix of all examples' pairs, and `X` is {np.shape(self._data[0])}."
            )
        repeats = (
            None
            if options.groups is not None
            else repeated_rows(count_examples(X), lambda rows: row_digests(self._rows(rows)))
        )
        self.plan: Plan = options.plan(
            count_examples(X), options.groups if repeats is None else repeats, repeats is not None
        )
        self.notes = [] if repeats is None else [repeats_note(repeats)]
        self.first: Record | None = None
        self.sample: Predictions | None = None
        self._measure = options.measure
        self._outside: Parts = []
        if any(part is not None for part in test):
            if [part is None for part in test] != [False, y is None]:
                raise SetupError("Pass `X_test`, and with it `y_test` if and only if you pass `y`.")
            rows = np.sort(np.random.default_rng(0).permutation(count_examples(test[0]))[:OUTSIDE_EXAMPLES])
            self._outside = [_safe_indexing(part, rows) for part in self._checked(*test, "_test")]
            self.plan = replace(self.plan, other_sizes=(WHOLE, *self.plan.other_sizes))
        self.outside_digest = digest_of_data(self._outside) if self._outside else ""

    def _checked(self, X: Any, y: Any, suffix: str) -> Parts:
        """The examples and, if there are any, their targets, in a form whose rows can be taken."""
        if y is not None and count_examples(y) != count_examples(X):
            counts = f"`X{suffix}` has {count_examples(X)} examples and `y{suffix}` has {count_examples(y)}"
            raise SetupError(f"{counts}. Give one target per example.")
        if self._estimator:
            # NumPy cannot read a tensor that is part of a graph, as a network's features are.
            X, y = (part.detach() if isinstance(part, torch.Tensor) else part for part in (X, y))
        y = without_tensor(y) if self._classifies else y
        if self._classifies and np.size(y) != count_examples(y):
            raise SetupError("A classifier with several outputs has no single error. Pass `loss(model, X, y)`.")
        y = np.ravel(y) if self._classifies else y
        return [part.tocsr() if sparse.issparse(part) else part for part in (X, y) if part is not None]

    def identity(self) -> dict[str, str]:
        # An array's layout in memory is no part of the data.
        names = [part for part in self._data if not has_only_values(part)]
        data = digest(digest_of_data(self._data), names)
        return {"module": digest(self._fit), "data": data, "measurement": digest(self._loss)}

    def labels(self) -> np.ndarray:
        """The user's label of each class number."""
        own = np.unique(without_tensor(self._data[1]))
        return _with_others(own, without_tensor(self._outside[1])) if self._outside else own

    def outside_repeats_rows(self) -> bool:
        return not set(self._pool_digests).isdisjoint(row_digests(self._outside))

    @cached_property
    def _pool_digests(self) -> list[str]:
        return row_digests(self._rows(self.plan.pool_positions()[:HASHED]))

    def settings(self) -> dict[str, Scalar]:
        named = {f"model.{name}": value for name, value in self._fit.get_params().items()} if self._estimator else {}
        return scalar_values({"model": getattr(self._fit, "__name__", type(self._fit).__name__), **named})

    def run(self, assignment: Assignment, slot: int, on_progress: Callable[[float], None]) -> Records:
        for job in assignment.wanted:
            record = self.first if self.first and job == FIRST_RUN else self.record(job)
            if job == FIRST_RUN:
                yield self._pool()
            yield record

    def _pool(self) -> Pool:
        plan, positions = self.plan, self.plan.pool_positions()
        labels = {} if self.classes is None else {"label": class_numbers(self.classes, self._rows(positions)[1])}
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

    def _measured(self, record: Record, model: Estimator, data: Parts) -> Record:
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

    def _scores(self, model: Estimator, data: Parts) -> dict[str, np.ndarray]:
        """A model's results on some data, as a `Scorer` gives them."""
        size = count_examples(data[0])
        if self.classes is None:
            found = {name: values.ravel() for name, values in self._losses(model, data).items()}
            with failure_ignored():
                found.update(self._predictions(model, data))
        else:
            classes = _with_others(self.classes, data[1])
            found = classified(model, data[0], data[1], classes)
            if size * len(classes) <= MOST_PREDICTED:
                found["probabilities"] = probabilities(model, data[0], classes)
        return {**found, "labelled": np.ones(size, bool)}

    def _predictions(self, model: Estimator, data: Parts) -> dict[str, np.ndarray]:
        """The predictions and targets of a model that is not scored by its 0-1 error."""
        X, y = data
        if hasattr(model, "classes_"):
            classes = np.unique(without_tensor(self._data[1]))
            found = probabilities(model, X, classes), class_numbers(classes, without_tensor(y))
        else:
            guess, truth = (np.asarray(without_tensor(each), dtype=float) for each in (model.predict(X), y))
            found = guess.reshape(count_examples(X), -1), truth.reshape(count_examples(X), -1)
            if found[0].shape != found[1].shape or found[0].shape[1] > MOST_OUTPUTS:
                return {}
        return {"predictions": found[0], "targets": found[1]} if found[0].size <= MOST_PREDICTED else {}

    def _first_probabilities(self, model: Estimator, classes: np.ndarray, job: Job) -> np.ndarray:
        """Those of the pool's first rows, where all would be too many."""
        plan, positions, sizes = self.plan, self.plan.pool_positions(), self.plan.pool_sizes()
        members = 2 * pairs_with_probabilities(plan.n, len(positions), len(classes))
        rows = positions[: members if sizes is None else sizes[:members].sum()]
        return probabilities(model, self._against(self._rows(rows), job)[0], classes)

    def _against(self, data: Parts, job: Job) -> Parts:
        """Of a precomputed kernel or distance, only the columns of the job's training examples."""
        return [_safe_indexing(data[0], self.plan.subset(job), axis=1), *data[1:]] if self._pairwise else data

    def _rows(self, rows: np.ndarray) -> Parts:
        return [_safe_indexing(part, rows) for part in self._data]

    def _trained(self, data: Parts, seed: int) -> Estimator:
        if self._estimator:
            return clone(self._fit).fit(*data)
        return self._fit(*data, **({"seed": seed} if "seed" in inspect.signature(self._fit).parameters else {}))

    def _losses(self, model: Estimator, pool: Parts) -> dict[str, np.ndarray]:
        size = count_examples(pool[0])
        if self._loss is None:
            guess, truth = (
                np.asarray(without_tensor(each), dtype=float).reshape(size, -1)
                for each in (model.predict(pool[0]), pool[1])
            )
            loss = np.mean((guess - truth) ** 2, axis=1)
        else:
            loss = np.asarray(without_tensor(self._loss(model, *pool)), dtype=float)
        if loss.size != size:
            raise SetupError(
                f"`loss` returned the shape {loss.shape} for {size} examples. Return one loss per example."
            )
        return {"score": -loss, "loss": loss}


def _with_others(classes: np.ndarray, labels: ArrayLike) -> np.ndarray:
    """The classes, and after them those that only these labels have, as the outside's may."""
    return np.concatenate([classes, np.setdiff1d(labels, classes)])
