"""Progress while runs train, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.text import Text

from gencallbacks._show.text import printable

_SECONDS_BETWEEN_LINES = 10
# Of a stacked run's time, roughly. The rest goes to its probes.
_TRAINING_SHARE = 0.6


def say(message: str) -> None:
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
    """Trainings that are stored, and those under way in a stack, which all end together."""

    def __init__(self, total: int, show: Callable[[int, str], None]) -> None:
        self._total, self._show, self._began = total, show, time.perf_counter()
        self._stored, self._ahead = 0, 0.0

    def advance(self) -> None:
        self._stored, self._ahead = self._stored + 1, max(self._ahead - 1, 0)
        self._update()

    def under_way(self, trainings: float) -> None:
        self._ahead = min(trainings, self._total - self._stored)
        self._update()

    def _update(self) -> None:
        if done := self._stored + _TRAINING_SHARE * self._ahead:
            left = (time.perf_counter() - self._began) / done * (self._total - done)
            self._show(int(done), f"about {duration(left)} left")


@contextmanager
def progress(total: int, visible: bool) -> Iterator[Count]:
    """A terminal gets a bar, and a log file gets plain lines."""
    console, said = Console(stderr=True), -float("inf")
    live = visible and (console.is_terminal or console.is_jupyter)
    columns = (
        TextColumn("gencallbacks: retraining"),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.description}"),
    )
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
        yield Count(total, show)
