"""Progress while runs train, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.text import Text

from gencallbacks._show.text import printable

_SECONDS_BETWEEN_LINES = 10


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


@contextmanager
def progress(total: int, visible: bool) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each training. A terminal gets a bar, and a log file gets plain lines."""
    console, began = Console(stderr=True), time.perf_counter()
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
    done, said = 0, -float("inf")

    def advance() -> None:
        nonlocal done, said
        done += 1
        now = time.perf_counter()
        left = f"about {duration((now - began) / done * (total - done))} left"
        if live:
            bar.update(task, completed=done, description=left, refresh=True)
        elif visible and done < total and now - said >= _SECONDS_BETWEEN_LINES:
            said = now
            say(f"{done} of {total} trainings done, {left}")

    if live:
        bar.start()
    try:
        yield advance
    finally:
        if live:
            bar.stop()
