"""Sends a study's learner and data to a new Python process, which must not run the user's script again."""

import io
import logging
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from logging.handlers import QueueHandler
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import cloudpickle
import torch
from threadpoolctl import threadpool_limits

from gencallbacks._compat.namespaces import is_a
from gencallbacks._engines.jobs import JobRunner
from gencallbacks._errors import EngineNotSupported, describe, log
from gencallbacks._isolation.guard import apply_torch_settings, guarded, torch_settings
from gencallbacks._train.bytecode import is_users_file

T = TypeVar("T")


@dataclass(frozen=True)
class Outcome(Generic[T]):
    """What a task yielded in another process, and what the package logged there meanwhile."""

    items: list[T]
    logged: list[logging.LogRecord]

    def received(self) -> list[T]:
        """The items, after adding that process's log to this one's."""
        for record in self.logged:
            log.handle(record)
        return self.items


def pack(runner: JobRunner, with_code: bool = False) -> bytes:
    """Pickle the runner and torch's settings.

    Classes of the script or notebook travel by value. `with_code`, so do those of the user's other files, for
    machines that do not have them.
    """
    try:
        with ExitStack() as stack, io.BytesIO() as file:
            for name, module in list(sys.modules.items()) if with_code else ():
                own = is_users_file(vars(module).get("__file__")) if hasattr(module, "__dict__") else False
                fresh = name not in cloudpickle.list_registry_pickle_by_value()
                if own and fresh and module.__name__ == name and name.split(".")[0] != "gencallbacks":
                    cloudpickle.register_pickle_by_value(module)
                    stack.callback(cloudpickle.unregister_pickle_by_value, module)
            _Pickler(file).dump((torch_settings(), runner))
            return file.getvalue()
    except Exception as error:
        if not with_code:
            raise EngineNotSupported(f"the module or its data cannot be pickled ({describe(error)})") from error
        log.warning("Your code cannot be sent by value, so each node must be able to import it.", exc_info=True)
    return pack(runner)


def unpack(payload: bytes, gpu: int) -> JobRunner:
    """Set this process up as a single-threaded worker, and give its runner."""
    with guarded():
        settings, runner = pickle.loads(payload)
    apply_torch_settings(settings)
    use_one_thread()
    learner = runner.copies.learner
    if learner.device.type == "cuda":
        learner.device = torch.device("cuda", gpu % torch.cuda.device_count())
    return runner


def run_guarded(runner: JobRunner, task: Callable[..., Iterator[T]], *args: Any) -> Outcome[T]:
    """Run a task under the guard, since the disk may be the user's, and collect what it yields and logs."""
    logged: SimpleQueue[logging.LogRecord] = SimpleQueue()
    log.addHandler(handler := QueueHandler(logged))
    try:
        with guarded():
            items = list(task(runner, *args))
    finally:
        log.removeHandler(handler)
    return Outcome(items, [logged.get() for _ in range(logged.qsize())])


def use_one_thread() -> None:
    torch.set_num_threads(1)
    threadpool_limits(1)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        # A Trainer would drag along the user's loggers and callbacks.
        return (type(None), ()) if is_a(thing, "Trainer") else super().reducer_override(thing)
