"""Progress while runs train, on standard error."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID
from rich.text import Text

from gencallbacks._terminal import is_verbose, printable, unrecorded

_Show = Callable[[int, str], None]
_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_UPDATES = 0.2
# Of a stacked run's time, roughly. The rest goes to measuring it.
_TRAINING_SHARE = 0.6


@unrecorded()
def say(message: str) -> None:
    """Print a message on standard error."""
    if is_verbose():
        Console(stderr=True, soft_wrap=True).print(Text(printable(f"gencallbacks: {message}")))


def duration(seconds: float) -> str:
    """A rounded duration.

    >>> duration(0.25), duration(42), duration(600), duration(9000)
    ('0.25 s', '42 s', '10 min', '2.5 h')
    """
    if seconds < 120:
        return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


class Expected(NamedTuple):
    """The forecast seconds of all trainings and of what follows them, and how many train at once.

    That is a stack of `members` in each of so many processes, its `slots`.
    """

    trainings: float = 0
    afterwards: float = 0
    slots: int = 1
    members: int = 1


class Count:
    """Counts finished trainings, and estimates the time that is left from their pace.

    The trainings in a stack all end together, so those under way count for a share of their time. Those in other
    processes end at about the same time too, so the first to end stands for all that began with it.
    """

    def __init__(self, total: int, show: _Show, expected: Expected) -> None:
        self._total, self._show, self._began = total, show, time.perf_counter()
        self._stored, self._ahead, self._expected = 0, 0.0, expected
        self._first_round = 0.0

    def advance(self) -> None:
        """One more training is stored."""
        self._stored, self._ahead = self._stored + 1, max(self._ahead - 1, 0)
        self._update()

    def under_way(self, trainings: float) -> None:
        """The stack in progress has done the work of this many trainings."""
        self._ahead = min(trainings, self._total - self._stored)
        self._update()

    def _update(self) -> None:
        expected, passed = self._expected, time.perf_counter() - self._began
        done = self._stored + _TRAINING_SHARE * self._ahead
        if not done:
            return
        rounds, all_rounds = done, float(self._total)
        if expected.slots > 1:
            rounds, all_rounds = math.ceil(done / expected.slots), math.ceil(self._total / expected.slots)
        if rounds <= 1:
            self._first_round = passed
        # The first round also prepares what all runs share, so the later ones show the pace better.
        has_later = rounds > 1 and expected.members == 1 and self._first_round
        pace = (passed - self._first_round) / (rounds - 1) if has_later else passed / rounds
        left = pace * (all_rounds - rounds)
        if expected.members > 1 and self._stored < expected.slots * expected.members:
            # The first record of a stack has waited for the training of all.
            left = expected.trainings - passed if passed < expected.trainings else left
        self._show(int(done), f"about {duration(left + expected.afterwards)} left")


@contextmanager
def progress(total: int, visible: bool, expected: Expected | None = None) -> Iterator[Count]:
    """A counter of `total` trainings. A terminal and a notebook show it as a bar, and a log file as plain lines."""
    console = Console(stderr=True)
    display = _in_notebook if console.is_jupyter else _in_terminal if console.is_terminal else _in_log
    with display(console, total) if visible and is_verbose() else nullcontext(lambda done, left: None) as show:
        yield Count(total, show, expected or Expected())


@contextmanager
def _in_terminal(console: Console, total: int) -> Iterator[_Show]:
    bar, task = _bar(console, total)
    with bar:
        yield lambda done, left: bar.update(task, completed=done, description=left, refresh=True)


@contextmanager
def _in_notebook(console: Console, total: int) -> Iterator[_Show]:
    """One output that is replaced. Rich's own live display needs ipywidgets, and without it warns at each update."""
    from IPython.display import display

    bar, task = _bar(console, total)
    output = display(bar, display_id=True)

    def show(done: int, left: str) -> None:
        bar.update(task, completed=done, description=left)
        output.update(bar)

    try:
        # Jupyter cuts a kernel off, with a warning, if it sends too many messages.
        yield _at_most_every(_SECONDS_BETWEEN_UPDATES, show)
    finally:
        output.update({"text/plain": ""}, raw=True)


@contextmanager
def _in_log(console: Console, total: int) -> Iterator[_Show]:
    line = _at_most_every(_SECONDS_BETWEEN_LINES, lambda done, left: say(f"{done} of {total} trainings done, {left}"))
    yield lambda done, left: line(done, left) if 0 < done < total else None


def _bar(console: Console, total: int) -> tuple[Progress, TaskID]:
    columns = ("gencallbacks: retraining", BarColumn(), MofNCompleteColumn(), "{task.description}")
    bar = Progress(
        *columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
    )
    return bar, bar.add_task("", total=total)


def _at_most_every(seconds: float, show: _Show) -> _Show:
    shown = -float("inf")

    def sometimes(done: int, left: str) -> None:
        nonlocal shown
        if time.perf_counter() - shown >= seconds:
            shown = time.perf_counter()
            show(done, left)

    return sometimes
