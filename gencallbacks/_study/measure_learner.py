"""The same plan and report for a learner that is no LightningModule."""

import os
from collections.abc import Callable
from dataclasses import replace
from itertools import count

import numpy as np

from gencallbacks._plan import FIRST_RUN
from gencallbacks._report.report import Report
from gencallbacks._scoring.predictions import MOST_OUTPUTS
from gencallbacks._show.progress import progress
from gencallbacks._store.records import Record
from gencallbacks._store.store import Store
from gencallbacks._store.trained_model import set_aside
from gencallbacks._study.error_log import ErrorLog
from gencallbacks._study.fingerprint import digest, of_measure
from gencallbacks._study.options import Options
from gencallbacks._study.pipeline import run_study
from gencallbacks._study.plain_learner import PlainLearner
from gencallbacks._study.readable_settings import plan_settings
from gencallbacks._study.scheduler import TimeLimit, missing_jobs, run_jobs
from gencallbacks._study.spec import StudySpec, store_for
from gencallbacks._study.users_metric import check_metric, with_labels
from gencallbacks._terminal import verbosity

_WHY_NO_PREDICTIONS = f"those need a `y`, and a model whose `predict` gives classes or up to {MOST_OUTPUTS} numbers."


def measure_learner(
    fit: object,
    X: object,
    y: object = None,
    *,
    loss: Callable[..., object] | None = None,
    runs: int = 16,
    n: int | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    loss_range: tuple[float, float] | None = None,
    vc_dimension: int | None = None,
    groups: object = None,
    X_test: object = None,
    y_test: object = None,
    learning_curve: bool | None = None,
    metric: Callable[..., object] | str | None = None,
    measure: Callable[..., object] | None = None,
    bounds: Callable[..., object] | list[Callable[..., object]] | dict[str, Callable[..., object]] | None = None,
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
    learner = PlainLearner(fit, loss, (X, y), (X_test, y_test), options)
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

    def train() -> None:
        with progress(len(missing_jobs(spec.store, plan.jobs())), visible=True) as counter:
            run_jobs(spec.store, plan.jobs(), learner, counter, TimeLimit())

    with verbosity(options.verbose), ErrorLog().collecting(lambda: spec.store.path):
        return run_study(spec, train)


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
