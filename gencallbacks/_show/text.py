"""Numbers and names as they are printed."""

import math

from gencallbacks._ranking import Ranking
from gencallbacks._report import Quantity, Report


def number(value: float | None) -> str:
    """A number with three significant digits.

    >>> number(0.09234), number(296.4), number(12345.6), number(0.00001234), number(None)
    ('0.0923', '296', '12346', '1.2e-05', '-')
    """
    if value is None:
        return "-"
    if value == 0:
        return "0"
    if not 1e-4 <= abs(value) < 1e6:
        return f"{value:.1e}"
    return f"{value:.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def interval(quantity: Quantity) -> str:
    if quantity.low is None or quantity.high is None:
        return ""
    return f"{number(quantity.low)} to {number(quantity.high)}"


def value_or_limit(quantity: Quantity) -> str:
    """The value, or "at most" its upper end if it cannot be told from noise."""
    return f"at most {number(quantity.high)}" if quantity.is_noise else number(quantity.value)


def interval_of_value(quantity: Quantity) -> str:
    """The interval to print beside `value_or_limit`: none if that is already an upper limit."""
    return "" if quantity.is_noise else interval(quantity)


def in_full(quantity: Quantity) -> str:
    """The value or limit, then its interval, and its status if that says something, for one cell of a table."""
    span = f" ({interval_of_value(quantity)})" if interval_of_value(quantity) else ""
    status = "" if quantity.status in ("ok", "unavailable") else f" {quantity.status}"
    return value_or_limit(quantity) + span + status


def loss_word(report: Report | Ranking) -> str:
    return "error" if report.classification else "loss"


def level(report: Report | Ranking, loss: float | None) -> str:
    """A loss in a sentence: a classifier's as a percentage."""
    return f"{loss:.1%}" if report.classification and loss is not None else number(loss)


def points(report: Report | Ranking, difference: float | None) -> str:
    """A difference of losses in a sentence: a classifier's in percentage points."""
    return f"{_scaled(report, difference)}{' points' * report.classification}"


def amount(report: Report | Ranking, difference: Quantity) -> str:
    """The same with its interval."""
    return (
        f"{points(report, difference.value)} ({_scaled(report, difference.low)} to {_scaled(report, difference.high)})"
    )


def _scaled(report: Report | Ranking, difference: float | None) -> str:
    if not report.classification or difference is None:
        return number(difference)
    return f"{100 * difference:.{2 if 0 < abs(difference) < 0.001 else 1}f}"
