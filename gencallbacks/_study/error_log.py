"""Keeps the tracebacks of failures that were swallowed, so that the user's script could go on."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from gencallbacks._errors import log

ERROR_FILE = "errors.log"
# Another thread may be running another study.
_active: "ContextVar[ErrorLog | None]" = ContextVar("error_log", default=None)


class ErrorLog(logging.Handler):
    """Collects the package's warnings and errors, with their tracebacks. They wait until the study has a folder."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._waiting: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if _active.get() is self:
            self._waiting.append(self.format(record))

    @contextmanager
    def collecting(self, folder: Callable[[], Path | None] = lambda: None) -> Iterator[None]:
        """Collect during the block, and then append to the file in the folder that is known by then, if any."""
        before = _active.set(self)
        log.addHandler(self)
        try:
            yield
        finally:
            log.removeHandler(self)
            _active.reset(before)
            path = folder() if self._waiting else None
            if path is not None:
                # The failure may well be a full disk.
                with suppress(OSError):
                    path.mkdir(parents=True, exist_ok=True)
                    with (path / ERROR_FILE).open("a", encoding="utf-8", errors="backslashreplace") as file:
                        print(*self._waiting, sep="\n\n", end="\n\n", file=file)
                    self._waiting = []
