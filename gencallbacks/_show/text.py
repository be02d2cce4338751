"""Numbers and names as they are printed."""

import math
from collections.abc import Callable, Sequence

from gencallbacks._report.quantity import Certificate, Metric, Quantity
from gencallbacks._report.report import Report

Format = Callable[[float | None], str]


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


def percent(share: float | None) -> str:
    """A share as a percentage.

    >>> percent(0.1864), percent(0.0004), percent(0), percent(156.3), percent(None)
    ('18.6%', '0.04%', '0.0%', '15630%', '-')
    """
    if share is None:
        return "-"
    return f"{share:.{2 if 0 < abs(share) < 0.001 else 1 if abs(share) < 10 else 0}%}"


def format_of_metric(metric: Metric) -> Format:
    return percent if metric.unit == "share" else number


def format_of_loss(report: Report) -> Format:
    """A classifier's losses, gaps and bounds are percentages wherever they are shown."""
    return percent if report.classification else number


def format_of(quantity: Quantity, report: Report) -> Format:
    """That of any figure of a report."""
    if isinstance(quantity, Certificate) and report.classification:
        return _percent_rounded_up
    if quantity.unit == "share":
        return percent
    return format_of_loss(report) if quantity.unit == "loss" else number


def _percent_rounded_up(limit: float | None) -> str:
    """An upper limit must still hold as it is printed."""
    return percent(None if limit is None else math.ceil(1000 * limit) / 1000)


def interval(quantity: Quantity, show: Format = number) -> str:
    if quantity.low is None or quantity.high is None:
        return ""
    return f"{show(quantity.low)} to {show(quantity.high)}"


def value_or_limit(quantity: Quantity, show: Format = number) -> str:
    """The value, or "at most" its upper end if it cannot be told from noise."""
    return f"at most {show(quantity.high)}" if quantity.is_noise else show(quantity.value)


def interval_of_value(quantity: Quantity, show: Format = number) -> str:
    """The interval to print beside `value_or_limit`: none if that is already an upper limit."""
    return "" if quantity.is_noise else interval(quantity, show)


def with_interval(quantity: Quantity, show: Format = number) -> str:
    """The value or limit, and then its interval in brackets."""
    span = interval_of_value(quantity, show)
    return value_or_limit(quantity, show) + (f" ({span})" if span else "")


def in_full(quantity: Quantity, show: Format = number) -> str:
    """The same with its status, if that says something, for one cell of a table."""
    status = "" if quantity.status in ("ok", "unavailable") else f" {quantity.status}"
    return with_interval(quantity, show) + status


def listed(names: Sequence[str], comma: str = ", ") -> str:
    """Names in a sentence.

    >>> listed(["a"]), listed(["a", "b", "c"])
    ('a', 'a, b and c')
    """
    *most, last = names
    return f"{comma.join(most)} and {last}" if most else last
