"""The analysis of a study while the user's `metric` and `bounds` are at hand. What they give is stored."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gencallbacks._analyse.analysis import analyse
from gencallbacks._analyse.candidate import read_candidate
from gencallbacks._analyse.grids import Grids
from gencallbacks._analyse.predicted import any_predictions
from gencallbacks._analyse.runs import Runs
from gencallbacks._analyse.study_runs import as_arrays
from gencallbacks._errors import first_line, log
from gencallbacks._report.quantity import Quantity
from gencallbacks._report.report import Report
from gencallbacks._state.randomness import Randomness
from gencallbacks._store.records import FunctionResults
from gencallbacks._store.store import Store
from gencallbacks._study.options import Options
from gencallbacks._study.users_metric import metric_function
from gencallbacks._validation import is_number, plain


def analyse_with(store: Store, options: Options) -> Report:
    """The report with the user's own figures. Their functions leave the script's random state as it is."""
    if not options.bounds and not callable(options.metric):
        store.write_functions(None)
        return analyse(store)
    with Randomness().preserved():
        runs, record = Runs.read(store), store.read_model()
        results = FunctionResults(bounds=_bounds(options.bounds, runs), runs=len(runs.runs))
        store.write_functions(results)
        sample = any_predictions(runs, record)
        if not callable(options.metric) or sample is None:
            return analyse(store)
        metric, known = metric_function(options.metric, sample), dict[str, np.ndarray]()
        report = analyse(store, grids=Grids(metric, known))
        # So that `compare` finds all that it may need.
        read_candidate(report, store, Grids(metric, known))
    results = replace(results, metric=metric.name, title=metric.title, identity=metric.identity, evaluations=known)
    store.write_functions(replace(results, higher_is_better=metric.higher_is_better, limits=list(metric.limits)))
    return report


def _bounds(functions: Mapping[str, Callable[..., object]], runs: Runs) -> list[list]:
    """The rows of `FunctionResults.bounds`. A function that fails costs only its own bound."""
    rows = []
    if runs.enough:
        for name, function in functions.items():
            try:
                rows.append([name, *_numbers(function(as_arrays(runs))), ""])
            except Exception as error:
                log.warning("Your bound %s failed.", name, exc_info=True)
                rows.append([name, None, None, None, f"your function failed ({first_line(error)}); see errors.log."])
    return rows


def _numbers(result: object) -> list[float | None]:
    """A bound's value and the ends of its interval."""
    given: Any = [result.value, result.low, result.high] if isinstance(result, Quantity) else plain(result)
    is_triple = isinstance(given, list | tuple) and len(given) == 3
    value, low, high = given if is_triple else (given, None, None)
    if is_number(value) and low is None and high is None:
        return [float(value), None, None]
    if not (is_number(value) and is_number(low) and is_number(high) and low <= value <= high):
        raise ValueError(f"it must return a finite number, or (value, low, high), not {str(given)[:60]}")
    return [float(value), float(low), float(high)]
