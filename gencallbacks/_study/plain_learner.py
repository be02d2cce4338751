"""The same plan and report for a learner that is no LightningModule."""

import inspect
import os
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.utils import _safe_indexing

from gencallbacks._errors import SetupError, checked_loss_range, whole_number
from gencallbacks._plan import REFERENCE, Design, Job, Plan
from gencallbacks._record.examples import digest as digest_of_values
from gencallbacks._report import Report
from gencallbacks._show.progress import progress
from gencallbacks._store.identity import Digest
from gencallbacks._store.records import Record, Request
from gencallbacks._store.store import Store, reference_digest
from gencallbacks._study.fingerprint import digest
from gencallbacks._study.options import check_callable
from gencallbacks._study.preflight import disk_needed, manifest_for
from gencallbacks._study.publish import publish
from gencallbacks._study.readable import plain_values, plan_settings
from gencallbacks._train.randomness import Randomness

_NO_CLASS = -1e30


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
) -> Report:
    """Measure any learner: the gap, the information and the bounds, without layers or weights.

    Args:
        fit: A scikit-learn estimator, or a function `fit(X, y)` that returns a model. The global random generators
            are seeded for each run, and a function with the argument `seed` gets that seed too.
        X: The examples: an array, sparse matrix, DataFrame or list.
        y: Their targets. Without them, `fit` and `loss` get none.
        loss: `loss(model, X, y)` gives one loss per example. For an estimator it is by default the 0-1 error or the
            squared error.
        runs: The number of resampled trainings, at least 4.
        n: The size of each one's training set. By default half of the data.
        seed: Fixes the pool, the coins and each run's own seed.
        out: The study's folder. By default `generalization/<fingerprint>`.
        loss_range: (low, high), to which a loss other than the 0-1 error is clipped.
        vc_dimension: A classifier's VC dimension, if you know it, for the worst-case bound.
    """
    design, ends = Design(runs=runs, n=n, twins=0, repeats=0, seed=seed, checkpoints=0), checked_loss_range(loss_range)
    learner = _Learner(fit, loss, X, y)
    if learner.classes is not None and ends not in (None, (0.0, 1.0)):
        raise SetupError(
            "A classifier is measured by its 0-1 error, so `loss_range` has no use. Drop it, or add a `loss`."
        )
    plan = design.plan(_length(X))
    fingerprint = {**learner.identity(), "plan": digest(plan.n, plan.seed)}
    request = Request(
        runs=plan.runs,
        loss="0-1 error" if learner.classes is not None else "squared error" if loss is None else "loss",
        classification=learner.classes is not None,
        loss_range=None if ends is None else list(ends),
        vc_dimension=None if vc_dimension is None else whole_number("vc_dimension", vc_dimension, 1),
        settings={**learner.settings(), **plan_settings(plan, None)},
    )
    store = Store(out) if out else Store.under(Path("generalization"), fingerprint)
    store.check(fingerprint, disk_needed(design, plan, []))
    # Before anything is written, so that a `fit` or `loss` that does not work leaves no study behind.
    first = None if store.exists() else learner.record(plan, REFERENCE)
    store.create(manifest_for(design, plan, fingerprint, 0), fingerprint)
    store.write_request(request)
    with progress(len(plan.jobs()), visible=True) as shown:
        for job in plan.jobs():
            with store.claim(job.name):
                if store.read(job) is None:
                    store.write(job, first if first and job == REFERENCE else learner.record(plan, job))
            shown.advance()
    return publish(store)


class _Learner:
    def __init__(self, fit: Any, loss: Callable[..., Any] | None, X: Any, y: Any) -> None:
        self._estimator = hasattr(fit, "get_params") and not isinstance(fit, type)
        check_callable("loss", loss)
        if not self._estimator and (isinstance(fit, type) or not callable(fit)):
            raise SetupError(f"`fit` must be a function or an instance of a scikit-learn estimator, not {fit!r}.")
        if loss is None and (not self._estimator or y is None):
            raise SetupError("Pass `loss`, a function `loss(model, X, y)` that returns one loss per example.")
        if y is not None and _length(y) != _length(X):
            raise SetupError(f"`X` has {_length(X)} examples and `y` has {_length(y)}. Give one target per example.")
        self._fit, self._loss = clone(fit) if self._estimator else fit, loss
        classifies = loss is None and is_classifier(fit)
        if classifies and np.size(y) != _length(y):
            raise SetupError("A classifier with several outputs has no single error. Pass `loss(model, X, y)`.")
        y = np.ravel(y) if classifies else y
        self._data = [part.tocsr() if sparse.issparse(part) else part for part in (X, y) if part is not None]
        self.classes = np.unique(y) if classifies else None

    def identity(self) -> dict[str, Digest]:
        parts: list[Any] = [(p.data, p.indices, p.indptr) if sparse.issparse(p) else p for p in self._data]
        values = [part.to_numpy() if hasattr(part, "to_numpy") else part for part in parts]
        data = Digest.of_values(digest_of_values(values))
        return {"module": digest(self._fit), "data": data, "measurement": digest(self._loss)}

    def settings(self) -> dict[str, Any]:
        named = {f"model.{name}": value for name, value in self._fit.get_params().items()} if self._estimator else {}
        return plain_values({"model": getattr(self._fit, "__name__", type(self._fit).__name__), **named})

    def record(self, plan: Plan, job: Job) -> Record:
        pool = self._rows(plan.pool().ravel())
        with Randomness().preserved():
            Randomness().seed(plan.seed_of(job))
            model = self._trained(self._rows(plan.subset(job)), plan.seed_of(job))
            found = (
                self._losses(model, pool)
                if self.classes is None
                else _classified(model, pool[0], pool[1], self.classes)
            )
        record = Record(**asdict(job), coins=plan.coins(job))
        record = replace(record, reference=reference_digest(record))
        if job == REFERENCE:
            names = [] if self.classes is None else list(map(str, self.classes))
            record = replace(record, pool=plan.pool(), classes=names, chain_note="the learner has no layers")
        if not np.isfinite(found["score"]).all():
            return replace(record, diverged=True)
        return replace(record, **{k: v.reshape(-1, 2) for k, v in found.items() if k != "labels" or job == REFERENCE})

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
                np.asarray(each, dtype=float).reshape(size, -1) for each in (model.predict(pool[0]), pool[1])
            )
            loss = np.mean((guess - truth) ** 2, axis=1)
        elif (loss := np.asarray(self._loss(model, *pool), dtype=float)).size != size:
            raise SetupError(
                f"`loss` returned the shape {loss.shape} for {size} examples. Return one loss per example."
            )
        return {"score": -loss, "loss": loss}


def _classified(model: Any, X: Any, y: Any, classes: np.ndarray) -> dict[str, Any]:
    labels, predicted = np.searchsorted(classes, np.asarray(y)), np.searchsorted(classes, model.predict(X))
    own = np.searchsorted(classes, getattr(model, "classes_", []))
    values = np.eye(len(classes))[predicted]
    for method in ("decision_function", "predict_proba"):
        if hasattr(model, method) and len(own):
            raw = np.asarray(getattr(model, method)(X), dtype=float)
            raw = np.stack([np.zeros_like(raw), raw], axis=1) if raw.ndim == 1 else raw
            # A one-against-one machine's columns are pairs of classes, and with three classes there are three.
            if raw.shape[1] == len(own) and np.mean(own[raw.argmax(axis=1)] == predicted) > 0.95:
                # A class that this run never saw gets the lowest value that it gave.
                values = np.full(values.shape, min(raw.min(), 0))
                values[:, own] = raw
                break
    true = np.eye(len(classes), dtype=bool)[labels]
    score = values[true] - np.where(true, _NO_CLASS, values).max(axis=1)
    return {"score": score, "loss": (predicted != labels).astype(float), "predicted": predicted, "labels": labels}


def _length(data: Any) -> int:
    if not hasattr(data, "shape") and not hasattr(data, "__len__"):
        raise SetupError(f"The data must be an array, a DataFrame or a list, not a {type(data).__name__}.")
    return int(data.shape[0]) if hasattr(data, "shape") else len(data)
