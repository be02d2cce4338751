"""The messages between a process and its forked child."""

import io
import pickle
import threading
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

from gencallbacks._errors import describe


class RemoteTraceback(Exception):
    """The cause of an error that another process raised. Its text is the traceback there."""


class Channel:
    """One end of a pipe. The `shared` objects existed before the fork, so each side has them and only their place
    in the list is sent: they need not be picklable, and come back as the same objects."""

    def __init__(self, connection: Connection, shared: Sequence[Any]) -> None:
        self.connection, self._shared, self._sending = connection, shared, threading.Lock()

    def send(self, *message: Any) -> None:
        places = {id(thing): place for place, thing in enumerate(self._shared) if thing is not None}

        class Pickler(pickle.Pickler):
            def persistent_id(self, thing: Any) -> int | None:
                return places.get(id(thing))

        Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(message)
        with self._sending:
            self.connection.send_bytes(file.getbuffer())

    def receive(self) -> Any:
        shared = self._shared

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, place: int) -> Any:
                return shared[place]

        return Unpickler(io.BytesIO(self.connection.recv_bytes())).load()


def portable(error: BaseException) -> tuple[BaseException, str]:
    """An error that survives pickling, and the traceback, which would not."""
    text = "".join(traceback.format_exception(error))
    try:
        return pickle.loads(pickle.dumps(error)), text
    except Exception:
        return RuntimeError(describe(error)), text
