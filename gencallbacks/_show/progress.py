"""Progress while runs train, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress
from rich.text import Text

from gencallbacks._show.text import printable

_SECONDS_BETWEEN_LINES = 10
# Of a stacked run's time, roughly. The rest goes to its probes.
_TRAINING_SHARE = 0.6


def say(message: str) -> None:
    """Print a message on standard error."""
    Console(stderr=True, soft_wrap=True).print(Text(printable(f"gencallbacks: {message}")))


def duration(seconds: float) -> str:
    """A rounded duration.

    >>> duration(0.25), duration(42), duration(600), duration(9000)
    ('0.25 s', '42 s', '10 min', '2.5 h')
    """
    if seconds < 120:
        return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


class Count:
    """Counts finished trainings, and estimates the time that is left.

    The trainings in a stack all end together, so those under way count for a share of their time. The first
    ones that end say little about those at work beside them, so until halfway the `expected` seconds count.
    """

    def __init__(self, total: int, show: Callable[[int, str], None], expected: float = 0) -> None:
        self._total, self._show, self._began = total, show, time.perf_counter()
        self._stored, self._ahead, self._expected = 0, 0.0, expected

    def advance(self) -> None:
        """One more training is stored."""
        self._stored, self._ahead = self._stored + 1, max(self._ahead - 1, 0)
        self._update()

    def under_way(self, trainings: float) -> None:
        """The stack in progress has done the work of this many trainings."""
        self._ahead = min(trainings, self._total - self._stored)
        self._update()

    def _update(self) -> None:
        if done := self._stored + _TRAINING_SHARE * self._ahead:
            passed = time.perf_counter() - self._began
            early = passed < self._expected and 2 * done < self._total
            left = self._expected - passed if early else passed / done * (self._total - done)
            self._show(int(done), f"about {duration(left)} left")


@contextmanager
def progress(total: int, visible: bool, expected: float = 0) -> Iterator[Count]:
    """A counter of `total` trainings. A terminal shows it as a bar, and a log file as plain lines."""
    console, said = Console(stderr=True), -float("inf")
    live = visible and (console.is_terminal or console.is_jupyter)
    columns = ("gencallbacks: retraining", BarColumn(), MofNCompleteColumn(), "{task.description}")
    bar = Progress(
        *columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
    )
    task = bar.add_task("", total=total)

    def show(done: int, left: str) -> None:
        nonlocal said
        if live:
            bar.update(task, completed=done, description=left, refresh=True)
        elif visible and 0 < done < total and time.perf_counter() - said >= _SECONDS_BETWEEN_LINES:
            said = time.perf_counter()
            say(f"{done} of {total} trainings done, {left}")

    with bar if live else nullcontext():
        yield Count(total, show, expected)
