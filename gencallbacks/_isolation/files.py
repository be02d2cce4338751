"""Sends a copy's file operations to its overlay, and refuses those that get past the redirection."""

import builtins
import errno
import io
import os
import pathlib
import shutil
import sqlite3
import tempfile
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import numpy.lib._datasource
import safetensors
import torch

from gencallbacks._compat.private import SAVE_OPENER
from gencallbacks._isolation.listing import Listing
from gencallbacks._isolation.overlay import Overlay
from gencallbacks._isolation.switches import Guard, Replacement, guarded_again, unguarded

Translation = Callable[[Overlay, str], str]
_READ, _RELINK, _REPLACE, _CHANGE = Overlay.to_read, Overlay.to_relink, Overlay.to_replace, Overlay.to_change
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# Python's audit events that change a file, with the positions of the paths that they change.
_AUDITED = {
    **{f"os.{name}": (0,) for name in ("chmod", "chown", "mkdir", "remove", "rmdir", "truncate", "utime")},
    **{"open": (0,), "os.link": (0, 1), "os.rename": (0, 1), "os.symlink": (1,)},
}


def file_replacements() -> list[Replacement]:
    """The functions that take a path. Python's others, NumPy, pickle and Pillow all end up in these."""
    by_name: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(("access", "getxattr", "listxattr"), _paths(path=_READ)),
        **dict.fromkeys(("lstat", "readlink"), _paths(path=Overlay.to_inspect)),
        **dict.fromkeys(("remove", "unlink"), _paths(path=_RELINK)),
        **dict.fromkeys(("chmod", "chown", "rmdir", "setxattr", "truncate", "utime"), _paths(path=_CHANGE)),
        **dict.fromkeys(("rename", "replace"), _paths(src=_RELINK, dst=_RELINK)),
        "stat": _stat,
        "listdir": _list,
        "scandir": _scan,
        "mkdir": _make_directory,
        "link": _paths(src=_CHANGE, dst=Overlay.to_create),
        "symlink": _paths(src=None, dst=Overlay.to_create),
        "chdir": _change_directory,
        "open": _open_descriptor,
    }
    # Python 3.10's pathlib keeps its own references to these functions.
    accessor = getattr(pathlib, "_NormalAccessor", None)
    return [
        *(Replacement(owner, name, substitute) for name, substitute in by_name.items() for owner in (os, accessor)
          if (owner, name) != (accessor, "open")),
        *(Replacement(owner, "open", _open) for owner in (builtins, io, accessor)),
        *(Replacement(tempfile, name, _temporary) for name in ("mkdtemp", "mkstemp", "NamedTemporaryFile")),
        # NumPy's text functions keep their own reference to `open`.
        Replacement(numpy.lib._datasource, "open", _open),
        Replacement(shutil, "rmtree", _paths(path=_CHANGE)),
        # These open their files in compiled code.
        Replacement(sqlite3, "connect", _connect),
        Replacement(safetensors, "safe_open", _paths(filename=_READ)),
        Replacement(safetensors, "serialize_file", _paths(tensor_dict=None, filename=_REPLACE)),
        Replacement(torch, "load", _paths(f=_READ)),
        Replacement(torch.jit, "load", _paths(f=_READ)),
        Replacement(torch.ScriptModule, "save", _paths(self=None, filename=_REPLACE)),
        Replacement(torch.ScriptFunction, "save", _paths(self=None, filename=_REPLACE)),
        Replacement(*SAVE_OPENER[:2], _paths(**{SAVE_OPENER[2]: _REPLACE})),
    ]  # fmt: skip


def refuse_change(guard: Guard, event: str, arguments: tuple[Any, ...]) -> None:
    """Raise if an audit event is about to change a real file. It sees calls however the function was imported."""
    if event not in _AUDITED or (event == "open" and not arguments[2] & _WRITE_FLAGS):
        return
    for path in (arguments[position] for position in _AUDITED[event]):
        with unguarded():
            if _is_path(path) and not guard.files.is_writable(os.fsdecode(path)):
                raise PermissionError(errno.EACCES, "gencallbacks does not let a copy change this file", path)


def _paths(**translations: Translation | None) -> Callable[..., Any]:
    """A replacement that translates the function's first arguments, which are named here in their order."""

    def substitute(guard: Guard, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if any(name.endswith("dir_fd") and value is not None for name, value in kwargs.items()):
            # Such a path is relative to an open directory, so it is left to `refuse_change`.
            return real(*args, **kwargs)
        positional = list(args)
        with unguarded():
            for position, (name, translate) in enumerate(translations.items()):
                place: Any = positional if position < len(args) else kwargs
                key = position if position < len(args) else name
                if translate and (place is positional or name in kwargs) and _is_path(place[key]):
                    translated = translate(guard.files, path := os.fsdecode(place[key]))
                    place[key] = place[key] if translated == path else translated
            return real(*positional, **kwargs)

    return substitute


def _is_path(value: Any) -> bool:
    return isinstance(value, str | bytes | os.PathLike) and value not in ("", ":memory:")


def _change_directory(guard: Guard, real: Callable[..., Any], /, path: Any) -> Any:
    guard.undo.callback(real, os.getcwd())
    return _paths(path=_READ)(guard, real, path)


def _connect(guard: Guard, real: Callable[..., Any], /, database: Any, *args: Any, **kwargs: Any) -> Any:
    """A database that may be written is copied first. One that is opened by a URI with `mode=ro` is not."""
    if not kwargs.get("uri"):
        return _paths(database=_CHANGE)(guard, real, database, *args, **kwargs)
    uri = urlsplit(str(database))
    if _is_path(uri.path) and "mode=memory" not in uri.query:
        with unguarded():
            path = (_READ if "mode=ro" in uri.query else _CHANGE)(guard.files, unquote(uri.path))
        database = f"file:{quote(path)}?{uri.query}"
    return real(database, *args, **kwargs)


def _list(guard: Guard, real: Callable[..., Any], /, path: Any = None) -> Any:
    return _paths(path=_READ)(guard, real, "." if path is None else path)


def _scan(guard: Guard, real: Callable[..., Any], /, path: Any = None) -> Any:
    folder = "." if path is None else path
    with unguarded():
        mirrored = _is_path(folder) and guard.files.is_mirror(os.fsdecode(folder))
    return Listing(folder) if mirrored else _list(guard, real, folder)


def _stat(guard: Guard, real: Callable[..., Any], /, path: Any, **kwargs: Any) -> Any:
    return _paths(path=_READ if kwargs.get("follow_symlinks", True) else Overlay.to_inspect)(
        guard, real, path, **kwargs
    )


def _make_directory(guard: Guard, real: Callable[..., Any], /, path: Any, *args: Any, **kwargs: Any) -> None:
    """Let a copy make, once, a directory that exists: the user's own fit has made it, with the same hook."""
    key = "directory", os.path.abspath(path)
    first, guard.stand_ins[key] = key not in guard.stand_ins, True
    if not (first and os.path.isdir(path)):
        _paths(path=Overlay.to_create)(guard, real, path, *args, **kwargs)


def _open(guard: Guard, real: Callable[..., Any], /, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if (opener := kwargs.get("opener")) is not None:
        # The opener calls `os.open`, which does the translation.
        with unguarded():
            return real(file, mode, *args, **{**kwargs, "opener": guarded_again()(opener)})
    translate = _REPLACE if "w" in mode else _CHANGE if set(mode) & set("ax+") else _READ
    return _paths(file=translate)(guard, real, file, mode, *args, **kwargs)


def _open_descriptor(
    guard: Guard, real: Callable[..., Any], /, path: Any, flags: int, *args: Any, **kwargs: Any
) -> Any:
    return _paths(path=_CHANGE if flags & _WRITE_FLAGS else _READ)(guard, real, path, flags, *args, **kwargs)


def _temporary(guard: Guard, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Temporary files are real ones in the scratch folder, so that compiled code and programs find them."""
    names: tuple[str, ...] = ("suffix", "prefix", "dir")
    names = names if real.__name__.startswith("mk") else ("mode", "buffering", "encoding", "newline", *names)
    kwargs.update(zip(names, args, strict=False))
    if kwargs.get("dir") is None:
        with unguarded():
            guard.temporary.mkdir(parents=True, exist_ok=True)
        kwargs["dir"] = str(guard.temporary)
    return real(**kwargs)
