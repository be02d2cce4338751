"""SQLite in a worker's view. A database is read where it lies, and copied only when a statement needs to change it."""

import os
import sqlite3
from collections.abc import Callable
from contextlib import closing
from functools import partialmethod
from pathlib import Path
from typing import Any, cast
from urllib.parse import parse_qs, unquote, urlsplit

from gencallbacks._workers import files


def connect(real: Callable[..., "_Connection"], /, database: str, *args: object, **kwargs: object) -> object:
    """The substitute for `sqlite3.connect`."""
    path, mode = os.fsdecode(database), None
    if kwargs.get("uri") and path.startswith("file:"):
        uri = urlsplit(path)
        path, mode = unquote(uri.path), parse_qs(uri.query).get("mode")
    if mode == ["memory"] or not files.is_path(path):
        return real(database, *args, **kwargs)
    # Examples are fetched in another thread than the one that runs the hooks.
    kwargs.update(uri=True, check_same_thread=False)
    with files.real_files():
        source = files.view.to_read(path)
        is_users = os.path.isfile(source) and not files.view.is_writable(source)
        if mode == ["ro"] or (is_users and "factory" not in kwargs):
            connection = real(_read_only(source), *args, **{"factory": _Connection, **kwargs})
            if mode != ["ro"]:
                connection.reopening = path, args, kwargs
            return connection
        return real(Path(files.view.to_change(path)).absolute().as_uri(), *args, **kwargs)


def _read_only(path: str) -> str:
    """A database with a write-ahead log makes files beside it even when it is read, unless it is `immutable`."""
    with open(path, "rb") as file:
        idle = file.read(19)[18:] == b"\2" and not os.path.exists(f"{path}-wal")
    return f"{Path(path).absolute().as_uri()}?mode=ro&immutable={int(idle)}"


class _Cursor(sqlite3.Cursor):
    def _run(self, name: str, statement: str, *values: Any) -> object:
        connection = cast("_Connection", self.connection)
        values = (list(values[0]),) if name == "executemany" else values
        try:
            return getattr(super(), name)(statement, *values)
        except sqlite3.OperationalError:
            if connection.reopening is None:
                raise
        connection.move_to_a_copy()
        sqlite3.Cursor.__init__(self, connection)
        self.row_factory = connection.row_factory
        return getattr(super(), name)(statement, *values)

    execute = partialmethod(_run, "execute")  # type: ignore[assignment]
    executemany = partialmethod(_run, "executemany")  # type: ignore[assignment]
    executescript = partialmethod(_run, "executescript")  # type: ignore[assignment]


class _Connection(sqlite3.Connection):
    reopening: tuple[str, Any, Any] | None = None

    def move_to_a_copy(self) -> None:
        assert self.reopening is not None
        (path, args, kwargs), self.reopening = self.reopening, None
        settings = self.row_factory, self.text_factory, self.isolation_level
        self.rollback()
        with files.real_files():
            private = files.view.to_replace(path)
            is_new = not os.path.exists(private)
        if is_new:
            with closing(sqlite3.Connection(private)) as target:
                self.backup(target)
        sqlite3.Connection.__init__(self, Path(private).as_uri(), *args, **kwargs)
        self.row_factory, self.text_factory, self.isolation_level = settings

    def cursor(self, factory: Any = _Cursor) -> Any:
        return super().cursor(factory)

    def _run(self, name: str, *args: object) -> object:
        return getattr(self.cursor(), name)(*args)

    execute = partialmethod(_run, "execute")  # type: ignore[assignment]
    executemany = partialmethod(_run, "executemany")  # type: ignore[assignment]
    executescript = partialmethod(_run, "executescript")  # type: ignore[assignment]
