"""Lets a copy tell a test what it saw. Its files and globals are thrown away, but the package's log gets through."""

import logging
import pickle
from contextlib import contextmanager

_LOG = logging.getLogger("gencallbacks")
_LOG.setLevel(logging.INFO)
_MARK = "told: "


def tell(value):
    _LOG.info(_MARK + pickle.dumps(value).hex())


def told_in(record):
    message = record.getMessage()
    return pickle.loads(bytes.fromhex(message.removeprefix(_MARK))) if message.startswith(_MARK) else None


def is_copy(trainer):
    """Copies train in a scratch folder."""
    return "gencallbacks-" in str(trainer.default_root_dir)


class _Listener(logging.Handler):
    def __init__(self, take):
        super().__init__()
        self.take = take

    def emit(self, record):
        if (value := told_in(record)) is not None:
            self.take(value)


@contextmanager
def heard():
    """Gives the list of what is told during the block."""
    told = []
    _LOG.addHandler(listener := _Listener(told.append))
    try:
        yield told
    finally:
        _LOG.removeHandler(listener)
