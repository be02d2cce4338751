"""Chooses the few examples that the displays show."""

from collections.abc import Iterable
from heapq import nlargest, nsmallest
from statistics import fmean

from gencallbacks._report import Example, Report

_LIST_LENGTH = 24


def shown_examples(report: Report) -> dict[str, list[Example]]:
    """The two lists of examples that the displays show.

    If the losses hold no information, "most_memorised" is empty: it would only list the luckiest examples.
    """
    memorised = [] if report.information_in_loss.is_noise else most_memorised(report.examples)
    return {"most_memorised": memorised, "probably_mislabelled": probably_mislabelled(report.examples)}


def most_memorised(examples: Iterable[Example]) -> list[Example]:
    """The examples whose loss falls most when a run trains on them.

    A 0-1 error gives many ties. They go to the example that is closest to being in half of the runs.
    """
    found = [example for example in examples if (example.memorisation or 0) > 0]
    middle = fmean(example.runs_with for example in found) if found else 0
    return nlargest(_LIST_LENGTH, found, key=lambda e: (e.memorisation, -round(abs(e.runs_with - middle)), e.transport))


def probably_mislabelled(examples: Iterable[Example]) -> list[Example]:
    """The examples that score worst in runs that never saw them. For a classifier, only misclassified ones."""
    scored = [e for e in examples if e.heldout_score is not None and (e.label is None or e.heldout_score < 0)]
    return nsmallest(_LIST_LENGTH, scored, key=lambda example: example.heldout_score or 0.0)


def suspects(examples: Iterable[Example]) -> list[Example]:
    """A classifier's examples whose labels the runs without them contradict, the likeliest wrong label first."""
    found = (example for example in examples if example.suggested_label is not None)
    return sorted(found, key=lambda example: example.heldout_score or 0.0)


def shown_rows(examples: list[Example]) -> list[int]:
    """The positions of the examples that the displays may show."""
    shown = set(map(id, [*most_memorised(examples), *probably_mislabelled(examples)]))
    return [row for row, example in enumerate(examples) if id(example) in shown]
