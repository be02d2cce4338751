"""Sends a worker's file operations to its private view, and refuses those that get past the redirection."""

import errno
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, TypeGuard

from gencallbacks._compat.private import SAVE_OPENER
from gencallbacks._workers.listing import Listing
from gencallbacks._workers.overlay import Overlay
from gencallbacks._workers.patching import install

Translation = Callable[[Overlay, str], str]
_READ, _RELINK, _REPLACE, _CHANGE = Overlay.to_read, Overlay.to_relink, Overlay.to_replace, Overlay.to_change
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# Python's audit events that change a file, with the positions of the paths that they change.
_AUDITED = {
    **{f"os.{name}": (0,) for name in ("chmod", "chown", "mkdir", "remove", "rmdir", "truncate", "utime")},
    **{"open": (0,), "os.link": (0, 1), "os.rename": (0, 1), "os.symlink": (1,), "_winapi.CopyFile2": (1,)},
}
_thread = threading.local()
view: Overlay


def redirect(first: Overlay) -> None:
    """From now on, this process sees the files through a view. NumPy, pickle and Pillow all end in these functions."""
    global view
    view = first
    install(
        {
            **{f"os:{name}": _paths(path=_READ) for name in ("access", "getxattr", "listxattr", "chdir")},
            **{f"os:{name}": _paths(path=Overlay.to_inspect) for name in ("lstat", "readlink")},
            **{f"os:{name}": _paths(path=_RELINK) for name in ("remove", "unlink")},
            **{f"os:{name}": _paths(path=_CHANGE) for name in ("chmod", "chown", "rmdir", "setxattr", "truncate")},
            **{f"os:{name}": _paths(src=_RELINK, dst=_RELINK) for name in ("rename", "replace")},
            "os:utime": _paths(path=_CHANGE),
            "os:stat": _stat,
            "os:listdir": _list,
            "os:scandir": _scan,
            "os:mkdir": _make_directory,
            "os:link": _paths(src=_CHANGE, dst=Overlay.to_create),
            "os:symlink": _paths(src=None, dst=Overlay.to_create),
            "os:open": _open_descriptor,
            "io:open": _open,
            # NumPy's text functions keep their own reference to `open`.
            "numpy.lib._datasource:open": _open,
            "shutil:rmtree": _paths(path=_CHANGE),
            "numpy:memmap.__new__": _map,
            # These open their files in compiled code.
            "safetensors:safe_open": _paths(filename=_READ),
            "safetensors:serialize_file": _paths(tensor_dict=None, filename=_REPLACE),
            "torch:load": _paths(f=_READ),
            "torch.jit:load": _paths(f=_READ),
            "torch:ScriptModule.save": _paths(self=None, filename=_REPLACE),
            "torch:ScriptFunction.save": _paths(self=None, filename=_REPLACE),
            SAVE_OPENER[0]: _paths(**{SAVE_OPENER[1]: _REPLACE}),
        }
    )
    if find_spec("h5py"):
        install({"h5py:File.__init__": _open_hdf5})
    if find_spec("tokenizers"):
        install({"tokenizers:Tokenizer.save": _paths(self=None, path=_REPLACE)})
        install({"tokenizers:Tokenizer.from_file": _paths(path=_READ)})
    if sys.platform == "linux":
        install({"_posixshmem:shm_open": _open_shared, "_posixshmem:shm_unlink": _remove_shared})
    sys.addaudithook(_refuse_change)


@contextmanager
def new_view(unchanged_since: float | None = None) -> Iterator[None]:
    """The block sees the user's files as they are, and what it changes is thrown away."""
    global view
    outer, view = view, view.another(unchanged_since)
    try:
        yield
    finally:
        with real_files():
            shutil.rmtree(view.folder, ignore_errors=True)
        view = outer


@contextmanager
def real_files(real: bool = True) -> Iterator[None]:
    """Let the calling thread bypass the view, as the view's own work must."""
    before, _thread.real = getattr(_thread, "real", False), real
    try:
        yield
    finally:
        _thread.real = before


def _refuse_change(event: str, arguments: tuple[Any, ...]) -> None:
    """Raise if an audit event is about to change a real file. It sees calls however the function was imported."""
    if event not in _AUDITED or getattr(_thread, "real", False):
        return
    if event == "open" and not arguments[2] & _WRITE_FLAGS:
        return
    for path in (arguments[position] for position in _AUDITED[event]):
        with real_files():
            if is_path(path) and not view.is_writable(os.fsdecode(path)):
                raise PermissionError(errno.EACCES, "gencallbacks does not let a copy change this file", path)


def _paths(**translations: Translation | None) -> Callable[..., object]:
    """A substitute that translates the function's first arguments, which are named here in their order."""

    def substitute(real: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        # A path that is relative to an open directory is left to `_refuse_change`.
        relative = any(name.endswith("dir_fd") and value is not None for name, value in kwargs.items())
        if relative or getattr(_thread, "real", False):
            return real(*args, **kwargs)
        positional = list(args)
        with real_files():
            for position, (name, translate) in enumerate(translations.items()):
                place: Any = positional if position < len(args) else kwargs
                key = position if position < len(args) else name
                if translate and (place is positional or name in kwargs) and is_path(place[key]):
                    path = os.fsdecode(place[key])
                    translated = translate(view, path)
                    place[key] = place[key] if translated == path else translated
            return real(*positional, **kwargs)

    return substitute


def is_path(value: object) -> TypeGuard[str | bytes | os.PathLike[str]]:
    return isinstance(value, str | bytes | os.PathLike) and os.fsdecode(value) not in ("", ":memory:")


def _list(real: Callable[..., object], /, path: object = None) -> object:
    return _paths(path=_READ)(real, "." if path is None else path)


def _scan(real: Callable[..., object], /, path: str | None = None) -> object:
    folder = "." if path is None else path
    if getattr(_thread, "real", False):
        return real(folder)
    with real_files():
        mirrored = is_path(folder) and view.is_mirror(os.fsdecode(folder))
    return Listing(folder) if mirrored else _list(real, folder)


def _stat(real: Callable[..., object], /, path: object, **kwargs: object) -> object:
    return _paths(path=_READ if kwargs.get("follow_symlinks", True) else Overlay.to_inspect)(real, path, **kwargs)


def _make_directory(real: Callable[..., object], /, path: str, *args: object, **kwargs: object) -> None:
    """Let a copy make, once, a directory that exists: the user's own fit has made it, with the same hook."""
    first = os.path.abspath(path) not in view.made
    view.made.add(os.path.abspath(path))
    if not (first and os.path.isdir(path)):
        _paths(path=Overlay.to_create)(real, path, *args, **kwargs)


def _open(real: Callable[..., object], /, file: object, mode: str = "r", *args: object, **kwargs: object) -> object:
    opener = kwargs.get("opener")
    if callable(opener) and not getattr(_thread, "real", False):
        # The opener calls `os.open`, which does the translation.
        with real_files():
            return real(file, mode, *args, **{**kwargs, "opener": real_files(False)(opener)})
    translate = _REPLACE if "w" in mode else _CHANGE if set(mode) & set("ax+") else _READ
    return _paths(file=translate)(real, file, mode, *args, **kwargs)


def _open_descriptor(
    real: Callable[..., object], /, path: object, flags: int, *args: object, **kwargs: object
) -> object:
    return _paths(path=_CHANGE if flags & _WRITE_FLAGS else _READ)(real, path, flags, *args, **kwargs)


def _open_shared(real: Callable[..., object], /, name: str, flags: int, mode: int = 0o777) -> int:
    return os.open(f"/dev/shm/{name}", flags, mode)


def _remove_shared(real: Callable[..., object], /, name: str) -> None:
    os.remove(f"/dev/shm/{name}")


def _map(
    real: Callable[..., object],
    /,
    kind: type,
    filename: object,
    dtype: object = "uint8",
    mode: str = "r+",
    *args: object,
    **kw: object,
) -> object:
    """A map is writable by default. If the user's training has not changed its file, writes stay in memory."""
    with real_files():
        if mode in ("r+", "readwrite") and is_path(filename) and view.is_only_read(os.fsdecode(filename)):
            mode = "c"
    return real(kind, filename, dtype, mode, *args, **kw)


def _open_hdf5(
    real: Callable[..., object], /, file: object, name: object, mode: str = "r", *args: object, **kwargs: object
) -> None:
    translate = {"r": _READ, "w": _REPLACE}.get(mode, _CHANGE)
    _paths(file=None, name=translate)(real, file, name, mode, *args, **kwargs)
