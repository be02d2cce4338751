"""What the displays say about wrong labels, and about the classes."""

from collections import Counter
from heapq import nlargest

from gencallbacks._report.parts import ClassReport
from gencallbacks._report.report import SUSPECTS_FILE, Report
from gencallbacks._report.shown_examples import suspect_rows
from gencallbacks._show.panel import Panel, Point
from gencallbacks._terminal import printable

_NAMED = 3
_DRAWN = 20


def sentence(report: Report) -> str | None:
    """How many labels are wrong, and where to look. None if there is neither a count nor a suspect."""
    count, listed = report.wrong_labels, bool(len(suspect_rows(report.examples)))
    if count.value is None or count.low is None or count.high is None:
        reason = f"Wrong labels were not counted: {count.reason}"
        return f"{reason} {SUSPECTS_FILE} lists candidates, which may just be hard." if listed else None
    if count.is_noise:
        found = f"No clear sign of wrong labels: at most about {_rough(count.high)} stray ones in {count.among}."
        return f"{found} {SUSPECTS_FILE} lists the hardest examples." if listed else found
    found = (
        f"About {_rough(count.value)} of {count.among} labels look wrong ({_rough(count.low)} to {_rough(count.high)})."
    )
    return f"{found} {SUSPECTS_FILE} lists the likeliest first." if listed else found


def worst_classes(report: Report) -> str | None:
    """The classes whose held-out error is above that of all examples, beyond chance. None if there are none."""
    worse, names = [each for each in report.classes if each.worse], _names(report)
    if not worse:
        return None
    named = [f'"{printable(names[each.index])}" ({each.heldout_loss.value:.1%})' for each in _worst(worse, _NAMED)]
    named += [f"{len(worse) - _NAMED} more"] if len(worse) > _NAMED else []
    listed = f"class {named[0]}" if len(named) == 1 else f"classes {', '.join(named[:-1])} and {named[-1]}"
    error = _overall(report)
    overall = "that of all examples" if error is None else f"their overall {error:.1%}"
    return f"The runs' held-out error is clearly above {overall} in {listed}."


def class_panel(report: Report) -> Panel | None:
    """The held-out error and the gap of each class, the worst first. None with fewer than two classes."""
    if len(report.classes) < 2:
        return None
    shown, names = _worst(report.classes, _DRAWN), _names(report)
    some = f" These are the worst {len(shown)} of {len(report.classes)}." if len(shown) < len(report.classes) else ""
    line = "" if _overall(report) is None else " The dashed line is the held-out error of all examples."
    return Panel(
        key="error_by_class",
        kind="rows",
        title="Which classes go wrong?",
        reading=(
            "Where the gap is nearly as large as the held-out error, the runs fit the class's training examples but "
            f"not new ones. Where it is small, they fit neither.{line}{some}"
        ),
        unit=report.loss,
        points=[
            Point(series, names[each.index], quantity, f"{each.examples} examples")
            for each in shown
            for series, quantity in (("held-out error", each.heldout_loss), ("gap", each.gap))
        ],
        mark=_overall(report),
    )


def _overall(report: Report) -> float | None:
    """The error to set the classes against. With groups the report's is a mean over those, and theirs over rows."""
    return report.heldout_loss.value if report.unit == "examples" else None


def _worst(classes: list[ClassReport], count: int) -> list[ClassReport]:
    """The classes with the highest error first. They are picked by its lower end, or small ones would win by luck."""
    picked = nlargest(count, classes, key=lambda each: (each.heldout_loss.low, each.heldout_loss.value))
    return sorted(picked, key=lambda each: -(each.heldout_loss.value or 0))


def _names(report: Report) -> dict[int, str]:
    """Each class's name by its number, with that number if another class has the same name."""
    uses = Counter(each.label for each in report.classes)
    return {each.index: each.label + (f" #{each.index}" if uses[each.label] > 1 else "") for each in report.classes}


def _rough(count: float) -> int:
    """A count to two digits.

    >>> _rough(4.4), _rough(216.0), _rough(12345.0)
    (4, 220, 12000)
    """
    return round(float(f"{count:.2g}"))
