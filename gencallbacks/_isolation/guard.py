"""The guard: a block in which the calling thread, and the threads that it starts, change nothing of the user's."""

import atexit
import logging
import os
import shutil
import signal
import sys
import tempfile
import threading
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import cache, partial
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

from gencallbacks._errors import GeneralizationWarning
from gencallbacks._isolation import switches
from gencallbacks._isolation.files import file_replacements, refuse_change
from gencallbacks._isolation.overlay import Overlay, writable_folders
from gencallbacks._isolation.process import STEERING_SIGNALS, finish_pools, process_replacements
from gencallbacks._isolation.switches import (
    Guard,
    Replacement,
    active_guard,
    aliases,
    assign_guard,
    guarded_again,
    switched,
    unguarded,
)
from gencallbacks._isolation.trackers import remember_wandb_run, tracker_replacements, wandb_module_switched

_LIGHTNING_LOGGERS = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
# What has an `fp32_precision` since torch 2.9. A parent comes before the parts that inherit its value.
_FP32_PRECISIONS = (
    *("backends", "backends.cuda.matmul", "backends.cudnn", "backends.cudnn.conv", "backends.cudnn.rnn"),
    *("backends.mkldnn.matmul", "backends.mkldnn.conv", "backends.mkldnn.rnn"),
)


def _attribute(path: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    """The functions that read and write an attribute of torch, by its dotted path."""
    owner, _, name = path.rpartition(".")
    return partial(attrgetter(path), torch), lambda value: setattr(attrgetter(owner)(torch), name, value)


# They are applied in this order, since torch's older TF32 settings also write the newer ones.
_TORCH_SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], None]]] = {
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "determinism": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "matmul precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "benchmark": _attribute("backends.cudnn.benchmark"),
    "cudnn tf32": _attribute("backends.cudnn.allow_tf32"),
    **{f"{owner} fp32": _attribute(f"{owner}.fp32_precision") for owner in _FP32_PRECISIONS},
}
# Replacements are installed for the whole process, so a second thread's guarded block waits for the first one's.
_one_at_a_time = threading.RLock()


def new_scratch_path() -> Path:
    """A path for a scratch folder. Nothing is made."""
    return Path(tempfile.gettempdir()).resolve() / f"gencallbacks-{uuid.uuid4().hex[:12]}"


@contextmanager
def guarded() -> Iterator[Guard]:
    """Guard the calling thread. The block sees the user's files as they are, also inside another guarded block."""
    outer = active_guard()
    with ExitStack() as stack:
        if outer is None:
            stack.enter_context(_one_at_a_time)
            # A hook may be the first to import it, and would then start a real run.
            import_module("wandb")
            remember_wandb_run()
            stack.callback(_remove_unless_in_use, scratch := new_scratch_path())
            stack.enter_context(_installed())
        guard = _new_guard(scratch if outer is None else outer.temporary.parent, stack)
        stack.callback(assign_guard, threading.current_thread(), outer)
        assign_guard(threading.current_thread(), guard)
        stack.enter_context(guarded_again())
        # These put the streams back if a hook replaces them.
        stack.enter_context(redirect_stdout(sys.stdout))
        stack.enter_context(redirect_stderr(sys.stderr))
        stack.callback(apply_torch_settings, torch_settings())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        yield guard


def guard_whole_process(scratch: Path) -> ExitStack:
    """Guard every thread of a forked child. It lasts while the result is kept."""
    stack = ExitStack()
    stack.enter_context(_installed())
    switches.whole_process = _new_guard(scratch, stack)
    return stack


def before_fork() -> None:
    """Look up in the parent what every child would otherwise have to look up again."""
    remember_wandb_run()
    aliases(_replacements())


@contextmanager
def lightning_silenced() -> Iterator[None]:
    """Hide Lightning's tips and announcements."""
    with warnings.catch_warnings(), _lightning_logs_hidden():
        warnings.filterwarnings("ignore", module=r"(pytorch_)?lightning")
        yield


@contextmanager
def _lightning_logs_hidden() -> Iterator[None]:
    with ExitStack() as stack:
        for logger in map(logging.getLogger, _LIGHTNING_LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


@contextmanager
def _only_our_warnings() -> Iterator[None]:
    """Hide a copy's warnings, which the user gets from their own training.

    `catch_warnings` would make Python forget which warnings it has shown. The user's own would then come again after
    each guarded block, which under `GapMonitor` is each epoch.
    """
    ours = [("default", None, GeneralizationWarning, None, 0), ("ignore", None, Warning, None, 0)]
    filters, show = warnings.filters, warnings.showwarning
    warnings.filters = list(ours)
    try:
        yield
    finally:
        if warnings.filters != ours:
            # A copy has set filters of its own, and what they let through must not count as shown.
            warnings.resetwarnings()
        warnings.filters, warnings.showwarning = filters, show


def _new_guard(scratch: Path, stack: ExitStack) -> Guard:
    view = scratch / uuid.uuid4().hex[:8]
    with unguarded():
        guard = Guard(Overlay(view, [scratch, *writable_folders()]), scratch / "tmp", ExitStack())

    @stack.callback
    def close() -> None:
        with unguarded():
            finish_pools(guard)
            guard.undo.close()
            guard.open = False
            shutil.rmtree(view, ignore_errors=True)

    return guard


def _replacements() -> list[Replacement]:
    return [*file_replacements(), *tracker_replacements(), *process_replacements()]


@contextmanager
def _installed() -> Iterator[None]:
    """Put in place, for the whole process, everything that acts in guarded threads."""
    _listen_to_audit_events()
    with (
        _handlers_unguarded(),
        switched(_replacements()),
        wandb_module_switched(),
        _lightning_logs_hidden(),
        _only_our_warnings(),
    ):
        yield


@contextmanager
def _handlers_unguarded() -> Iterator[None]:
    """A signal's handler runs in the midst of a copy, but is the user's own: it may have to save a checkpoint."""
    with ExitStack() as stack:
        for number in STEERING_SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if callable(handler := signal.getsignal(number)):
                stack.callback(signal.signal, number, handler)
                signal.signal(number, unguarded()(handler))
        yield


@cache
def _listen_to_audit_events() -> None:
    sys.addaudithook(_on_audit_event)


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event.startswith(("open", "os.")) and (guard := active_guard()) is not None:
        if event in ("os.putenv", "os.unsetenv"):
            guard.undo.callback(_set_variable, name := os.fsdecode(arguments[0]), os.environ.get(name))
        refuse_change(guard, event, arguments)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def torch_settings() -> dict[str, Any]:
    """The values of torch's global settings that shape a training."""
    found = {}
    for name, (read, _) in _TORCH_SETTINGS.items():
        # The older TF32 settings cannot be read once the newer ones contradict them, and an older torch lacks those.
        with suppress(RuntimeError, AttributeError):
            found[name] = read()
    return found


def apply_torch_settings(settings: dict[str, Any]) -> None:
    now = torch_settings()
    for name, value in settings.items():
        if now.get(name) != value:
            _TORCH_SETTINGS[name][1](value)
            now = torch_settings()


def _remove_unless_in_use(scratch: Path) -> None:
    """A library may have made a temporary folder for the rest of the process, so that one stays until the end."""
    if any((scratch / "tmp").glob("*")):
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    else:
        shutil.rmtree(scratch, ignore_errors=True)
