"""Keeps a copy's training away from the user's process: its files, logs, signals and global switches."""

import logging
import os
import signal
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import safetensors.torch
import torch

from gencallbacks._errors import GeneralizationWarning
from gencallbacks._train.namespaces import INSTALLED


class Scratch:
    """A temporary folder that takes what a copy saves, and gives it back if the copy loads it."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._moved: dict[str, str] = {}

    def writing(self, path: Any) -> Any:
        if not isinstance(path, str | os.PathLike) or Path(path).absolute().is_relative_to(self.folder):
            return path
        return self._moved.setdefault(os.path.abspath(path), os.path.join(self.folder, f"saved-{len(self._moved)}"))

    def reading(self, path: Any) -> Any:
        return self._moved.get(os.path.abspath(path), path) if isinstance(path, str | os.PathLike) else path

    def opener(self, real: Callable[..., Any]) -> Callable[..., Any]:
        """An `open` with which the copy's thread cannot overwrite a file that exists. It may append, or add files."""
        thread = threading.get_ident()

        def guarded(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread and isinstance(file, str | os.PathLike):
                # An empty file has nothing to lose, and is often a temporary one that is about to be renamed.
                overwrites = "w" in mode and os.path.isfile(file) and os.path.getsize(file) > 0
                file = self.writing(file) if overwrites else self.reading(file)
            return real(file, mode, *args, **kwargs)

        return guarded


@contextmanager
def shielded() -> Iterator[Scratch]:
    with ExitStack() as stack:
        scratch = Scratch(stack.enter_context(tempfile.TemporaryDirectory(prefix="gencallbacks-")))
        # A module that saves itself in a hook would have each copy overwrite the user's trained model.
        save, load = torch.save, torch.load
        stack.enter_context(patch("torch.save", lambda obj, f, *a, **k: save(obj, scratch.writing(f), *a, **k)))
        stack.enter_context(patch("torch.load", lambda f, *a, **k: load(scratch.reading(f), *a, **k)))
        guarded = scratch.opener(open)
        for name in ("builtins.open", "io.open"):
            stack.enter_context(patch(name, guarded))
        serialize = safetensors.torch.serialize_file
        stack.enter_context(
            patch(
                "safetensors.torch.serialize_file", lambda data, path, **k: serialize(data, scratch.writing(path), **k)
            )
        )
        stack.enter_context(isolated())
        if threading.current_thread() is threading.main_thread() and (handler := signal.getsignal(signal.SIGINT)):
            # After Ctrl-C, Lightning leaves the signal ignored.
            stack.callback(signal.signal, signal.SIGINT, handler)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        yield scratch


@contextmanager
def isolated() -> Iterator[None]:
    """Without warnings that the user has seen once, without their W&B run, and without the other ranks."""
    with ExitStack() as stack:
        stack.enter_context(lightning_silenced())
        warnings.simplefilter("ignore")
        warnings.simplefilter("default", GeneralizationWarning)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            # A copy runs on one rank alone. Lightning and torchmetrics would start collectives that nobody answers.
            stack.enter_context(patch("torch.distributed.is_initialized", returning(False)))
        if getattr(sys.modules.get("wandb"), "run", None) is not None:
            stack.enter_context(patch("wandb.log", do_nothing))
        yield


@contextmanager
def lightning_silenced() -> Iterator[None]:
    """Without Lightning's tips and announcements."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"(pytorch_)?lightning")
        names = [namespace.__name__ for namespace in INSTALLED]
        for logger in map(logging.getLogger, [*names, "lightning.fabric", "lightning_fabric"]):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def do_nothing(*args: Any, **kwargs: Any) -> None:
    return None


def returning(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value
