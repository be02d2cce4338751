from dataclasses import replace

import pytest

from gencallbacks import load_report
from gencallbacks._report.parts import ClassReport
from gencallbacks._report.quantity import LabelCount, Quantity
from gencallbacks._show.labels import class_panel, sentence, worst_classes
from tests.support.stores import FORMAT_1


@pytest.fixture(scope="module")
def report():
    """A report without suspects or classes."""
    return replace(load_report(FORMAT_1), heldout_loss=Quantity(value=0.1, status="ok"))


def with_count(report, suspects, **count):
    examples = [replace(report.examples[0], suggested_label="1")] * suspects
    return replace(report, examples=examples, wrong_labels=LabelCount(among=4000, **count))


def a_class(index, error, margin=0.01, label=None):
    heldout, gap = (Quantity(value=v, low=v - margin, high=v + margin, status="ok") for v in (error, error / 2))
    worse = error - margin > 0.1
    return ClassReport(index=index, label=label or str(index), examples=50, heldout_loss=heldout, gap=gap, worse=worse)


def test_a_count_is_rounded_and_says_where_to_look(report):
    said = sentence(with_count(report, 1, value=216.2, low=84.4, high=271.0, status="ok"))
    assert said == "About 220 of 4000 labels look wrong (84 to 270). suspects.csv lists the likeliest first."


def test_a_count_that_is_noise_gives_only_its_limit(report):
    count = {"value": 7.0, "low": 0.0, "high": 19.2, "status": "noise"}
    assert (
        sentence(with_count(report, 0, **count))
        == "No clear sign of wrong labels: at most about 19 stray ones in 4000."
    )
    assert "suspects.csv" in sentence(with_count(report, 1, **count))


def test_without_a_count_the_reason_is_given_if_there_are_suspects(report):
    assert "not counted: it is weak. suspects.csv" in sentence(with_count(report, 1, reason="it is weak."))
    assert (sentence(report), worst_classes(report), class_panel(report)) == (None, None, None)


def test_only_classes_that_are_clearly_worse_are_named(report):
    found = [a_class(0, 0.05), a_class(1, 0.5, margin=0.45), a_class(2, 0.2, label="a\x1b[2Jb")]
    assert worst_classes(replace(report, classes=found[:2])) is None
    said = worst_classes(replace(report, classes=found))
    assert said == 'The runs\' held-out error is clearly above their overall 10.0% in class "a\\x1b[2Jb" (20.0%).'
    many = [a_class(index, 0.2 + index / 10) for index in range(5)]
    assert worst_classes(replace(report, classes=many)).endswith('"4" (60.0%), "3" (50.0%), "2" (40.0%) and 2 more.')


def test_the_chart_has_the_worst_classes_first_and_keeps_equal_names_apart(report):
    found = [a_class(index, index / 100, label="crane" if index > 27 else None) for index in range(30)]
    panel = class_panel(replace(report, classes=[*found, a_class(30, 0.5, margin=0.5)]))
    assert list(panel.rows) == ["crane #29", "crane #28", *map(str, range(27, 9, -1))]
    assert [points[0].quantity.value for points in panel.series.values()] == [0.29, 0.145]
    assert (panel.mark, panel.reading.endswith("the worst 20 of 31.")) == (0.1, True)


def test_classes_are_not_set_against_a_mean_over_groups(report):
    grouped = replace(report, unit="groups", classes=[a_class(0, 0.05), a_class(1, 0.2)])
    assert 'above that of all examples in class "1"' in worst_classes(grouped)
    assert class_panel(grouped).mark is None
