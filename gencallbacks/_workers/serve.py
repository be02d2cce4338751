"""The worker's side: it installs the sandbox, and then runs one task after another."""

import gc
import io
import logging.handlers
import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil
import torch
from threadpoolctl import threadpool_limits

from gencallbacks._compat.private import set_socket_folder
from gencallbacks._errors import GeneralizationWarning, describe, log
from gencallbacks._workers import databases, files, landlock, network, parcel, patching, users_code
from gencallbacks._workers.heap import return_freed_memory, reuse_freed_memory
from gencallbacks._workers.life import STEERING_SIGNALS
from gencallbacks._workers.overlay import Overlay
from gencallbacks._workers.pickler import places_of
from gencallbacks._workers.process_state import ProcessState, apply_torch_settings
from gencallbacks._workers.reductions import NotSent

# Compilers load what they cache by compiled code, which does not see the view.
_CACHES = ("CUDA_CACHE_PATH", "NUMBA_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_variables: dict[str, str] = {}
_state: ProcessState | None = None
_study = ExitStack()
_sending = threading.Lock()


def serve(connection: Connection, scratch: str) -> None:
    """Answer each task with its items, and then with "done" or "error". It ends only when the connection does."""
    import_module("gencallbacks._study.studied_fit")
    gc.freeze()
    gc.enable()
    _install_sandbox(Path(scratch))
    send = partial(_send, connection)
    to_parent: Any = SimpleNamespace(put_nowait=partial(send, "log"))
    log.handlers, log.propagate = [logging.handlers.QueueHandler(to_parent)], False
    warnings.simplefilter("always", GeneralizationWarning)
    warnings.showwarning = partial(_show_warning, send)
    send("done", False)
    while True:
        task, moved, level, callbacks = pickle.loads(connection.recv_bytes())
        parcel.moved.update(moved)
        log.setLevel(level)
        try:
            _run(task, callbacks, send)
        except BaseException as error:
            send("error", *_portable(error))
        send("done", torch.cuda.is_initialized())


def _show_warning(send: Callable[..., None], message: object, kind: type, *_: object, **__: object) -> None:
    """Only ours go home. The user gets all others from their own training."""
    if kind is GeneralizationWarning:
        send("warning", message)


def _run(task: parcel.Parcel | None, callbacks: list[str], send: Callable[..., None]) -> None:
    if task is None:
        return _end_study()
    function, args = task.open()
    with torch.inference_mode(False), torch.enable_grad():
        for item in function(*args, **{name: partial(send, "callback", name) for name in callbacks}):
            send("item", item)


def begin_study(state: ProcessState, began: float, device: torch.device, *parcels: parcel.Parcel) -> None:
    """Take on the state of the user's process, and hold the contents of the parcels. Their fit `began` at that time."""
    global _state
    _state = state
    _study.enter_context(files.new_view(began))
    state.apply(_variables)
    network.fetching(apply_torch_settings)(state.torch)
    if device.type == "cuda":
        _open_device(device)
    for each in parcels:
        # A dataset may connect to its server when it is unpickled.
        parcel.held.extend(opened(each, network.fetching))


def opened(sent: parcel.Parcel, how: Callable[..., Callable[[], object]] = lambda function: function) -> Any:
    """A parcel's contents. Raises `NotSent` if they cannot be rebuilt."""
    try:
        return how(sent.open)()
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise NotSent(f"an object that cannot be unpickled ({describe(error)})") from error


def _open_device(device: torch.device) -> None:
    def use() -> None:
        torch.cuda.set_device(device)
        torch.empty(1, device=device)

    try:
        use()
    except RuntimeError as error:
        raise DeviceClosed(describe(error).splitlines()[0]) from error
    network.fetching(use)()


class DeviceClosed(Exception):
    """A worker cannot open the user's GPU."""


def use_threads(count: int) -> None:
    """Have this study's copies use so many threads from now on."""
    assert _state is not None
    _state.torch["threads"] = count
    torch.set_num_threads(count)
    # The number is kept by thread, and the reader's idle ones would spin on the other workers' cores.
    network.fetching(torch.set_num_threads)(count)
    _study.enter_context(threadpool_limits(count))


@contextmanager
def one_copy() -> Iterator[None]:
    """What the block does to files, the environment and torch's settings ends with it, so no later copy sees it."""
    assert _state is not None, "copies train only in a worker"
    try:
        with files.new_view():
            yield
    finally:
        _state.apply(_variables)


def _end_study() -> None:
    parcel.held.clear()
    network.withheld.clear()
    users_code.forget()
    gc.collect()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.kill()
    _study.close()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()
    return_freed_memory()


def _install_sandbox(scratch: Path) -> None:
    (scratch / "tmp").mkdir()
    tempfile.tempdir = str(scratch / "tmp")
    # A socket's path holds 107 bytes, so those of a loader's workers must lie no deeper than the user's own.
    set_socket_folder(str(scratch))
    _variables.update({name: str(scratch / "caches" / name) for name in _CACHES})
    _variables.update(TMPDIR=tempfile.tempdir, WANDB_MODE="disabled")
    sys.dont_write_bytecode = True
    reuse_freed_memory()
    landlock.forbid_changes_outside(str(scratch), "/dev", "/proc")
    _redirect_files(Overlay(scratch))
    network.close_network()
    patching.install({"signal:signal": partial(_set_handler, os.getpid())})
    # Each copy's Trainer would search all installed packages for callbacks again.
    patching.install({"importlib.metadata:entry_points": cache(lambda real, **filters: real(**filters))})


def _redirect_files(view: Overlay) -> None:
    files.redirect(view)
    patching.install({"sqlite3:connect": databases.connect, "multiprocessing.spawn:get_preparation_data": _prepare})


class _View:
    def __reduce__(self) -> tuple[object, ...]:
        return _redirect_files, (files.view,)


def _prepare(real: Callable[..., dict[str, object]], *args: object) -> dict[str, object]:
    """A loader's worker that is not forked unpickles this first, and so gets the same view."""
    return {**real(*args), "view": _View()}


def _set_handler(worker: int, real: Callable[..., object], number: int, handler: object) -> object:
    """Lightning would end a copy on a signal that is meant for the job. A loader's workers keep their own handlers."""
    return signal.getsignal(number) if number in STEERING_SIGNALS and os.getpid() == worker else real(number, handler)


def _send(connection: Connection, *message: object) -> None:
    """By plain pickle, in which a class of the user's is a name. In their process that is their own class again."""
    places = places_of(parcel.held)

    class Pickler(pickle.Pickler):
        def persistent_id(self, thing: object) -> int | None:
            return places.get(id(thing))

    file = io.BytesIO()
    Pickler(file, pickle.HIGHEST_PROTOCOL).dump(message)
    with _sending:
        connection.send_bytes(file.getbuffer())


def _portable(error: BaseException) -> tuple[BaseException, str]:
    """An error that survives pickling and cannot end the user's script, and the traceback, which would not."""
    text = "".join(traceback.format_exception(error))
    with suppress(Exception):
        if isinstance(error, Exception | NotSent):
            return pickle.loads(pickle.dumps(error)), text
    return RuntimeError(describe(error)), text
