"""How a worker begins and ends. It imports little, so that this is in force before torch is loaded."""

import gc
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection

import psutil

# The signals by which users and schedulers steer a job. They are the business of the user's process.
STEERING_SIGNALS = [each for each in signal.Signals if each.name[3:] in ("HUP", "INT", "TERM", "USR1", "USR2")]


def live(connection: Connection, parent: int, scratch: str) -> None:
    """A worker's whole life."""
    for number in STEERING_SIGNALS:
        signal.signal(number, lambda *_: None)
    if os.name == "posix":
        os.setsid()
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    # When memory runs out, Linux then ends the worker and not the user's fit.
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")
    # Standard error stays open for the message of a crash.
    os.dup2(os.open(os.devnull, os.O_RDWR), 0)
    os.dup2(0, 1)
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115 (it stays open)
    # Imports make millions of objects and no garbage. `serve` turns the collector on again.
    gc.disable()
    try:
        import_module("gencallbacks._workers.serve").serve(connection, scratch)
    except (EOFError, ConnectionError):
        kill(os.getpid())
    finally:
        sys.stderr = sys.__stderr__


def kill(pid: int) -> None:
    """End a worker and all that it has started."""
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                process.kill()
    # Its group also holds the processes whose own parent has ended.
    with suppress(OSError, AttributeError):
        os.killpg(pid, signal.SIGKILL)
    with suppress(psutil.Error):
        psutil.Process(pid).kill()


def _end_with(parent: int) -> None:
    with suppress(psutil.Error):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.3)
    kill(os.getpid())
