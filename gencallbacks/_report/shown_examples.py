"""Chooses the few examples that the displays show."""

import numpy as np

from gencallbacks._report.parts import Example
from gencallbacks._report.report import Report
from gencallbacks._report.rows import Rows

_LIST_LENGTH = 24


def shown_examples(report: Report) -> dict[str, list[Example]]:
    """The two lists of examples that the displays show.

    If the losses hold no information, "most_memorised" is empty: it would only list the luckiest examples.
    """
    examples = report.examples
    memorised = [] if report.information_in_loss.is_noise else list(examples.take(_most_memorised(examples)))
    return {"most_memorised": memorised, "probably_mislabelled": list(examples.take(_probably_mislabelled(examples)))}


def shown_rows(examples: Rows[Example]) -> list[int]:
    """The positions of the examples that the displays may show."""
    return np.union1d(_most_memorised(examples), _probably_mislabelled(examples)).tolist()


def suspects(examples: Rows[Example]) -> Rows[Example]:
    """A classifier's examples whose labels the runs without them contradict, the likeliest wrong label first."""
    return examples.take(suspect_rows(examples))


def suspect_rows(examples: Rows[Example]) -> np.ndarray:
    return _worst_first(examples, _is_given(examples.columns["suggested_label"]))


def _most_memorised(examples: Rows[Example]) -> np.ndarray:
    """The rows whose loss falls most when a run trains on them.

    A 0-1 error gives many ties. They go to the example that is closest to being in half of the runs.
    """
    rows = np.flatnonzero(examples.columns["memorisation"] > 0)
    fall, runs, cost = (examples.columns[name][rows] for name in ("memorisation", "runs_with", "transport"))
    off_middle = np.abs(runs - (runs.mean() if len(rows) else 0)).round()
    return rows[np.lexsort((-cost, off_middle, -fall))][:_LIST_LENGTH]


def _probably_mislabelled(examples: Rows[Example]) -> np.ndarray:
    """The rows that score worst in runs that never saw them. For a classifier, only misclassified ones."""
    score = examples.columns["heldout_score"]
    counts = np.where(_is_given(examples.columns["label"]), score < 0, ~np.isnan(score))
    return _worst_first(examples, counts)[:_LIST_LENGTH]


def _worst_first(examples: Rows[Example], chosen: np.ndarray) -> np.ndarray:
    rows = np.flatnonzero(chosen)
    return rows[np.argsort(examples.columns["heldout_score"][rows], kind="stable")]


def _is_given(texts: np.ndarray) -> np.ndarray:
    return np.not_equal(texts, np.array(None))
