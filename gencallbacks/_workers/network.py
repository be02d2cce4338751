"""Lets a worker's datasets reach their servers, and nothing else.

Examples are fetched in a thread of their own, the *reader*. It is started before the kernel closes the network for
the thread that runs hooks and steps. What those send goes to a server in the worker, which accepts it and drops it.
"""

import errno
import os
import socket
import socketserver
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import wraps
from traceback import walk_stack
from types import FrameType
from typing import ParamSpec, TypeVar

import torch

from gencallbacks._compat.private import FETCHING
from gencallbacks._workers import files, landlock
from gencallbacks._workers.patching import install

P = ParamSpec("P")
T = TypeVar("T")
_Address = tuple[str, int] | str | bytes

_MARK = "_gencallbacks_reads"
_INTERNET = (socket.AF_INET, socket.AF_INET6)
# These start compilers, or ask the system about itself.
_MAY_START_PROGRAMS = ("ctypes", "cupy", "joblib", "numba", "platform", "torch", "triton")
_NO_CONTENT = b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n"
_ACCEPTED = b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Type: application/json\r\nContent-Length: 2\r\n\r\n{}"
_reader: ThreadPoolExecutor | None = None
_fetches: list[object] = []
_own_ports: set[int] = set()
_sink: tuple[str, int]
# What the hooks have tried in vain: "network" or "program".
withheld: set[str] = set()


def fetching(function: Callable[P, T]) -> Callable[P, T]:
    """Marks a function that reads a dataset, and so may use the network. Outside of a worker it changes nothing."""

    @wraps(function)
    def in_the_reader(*args: P.args, **kwargs: P.kwargs) -> T:
        if _reader is None or hasattr(threading.current_thread(), _MARK):
            return function(*args, **kwargs)
        _fetches.append(function)
        try:
            return _reader.submit(_with_grad, torch.is_grad_enabled(), lambda: function(*args, **kwargs)).result()
        finally:
            _fetches.pop()

    return in_the_reader


def _with_grad(enabled: bool, function: Callable[[], T]) -> T:
    with torch.set_grad_enabled(enabled):
        return function()


def close_network() -> None:
    """Call it once, in a worker's main thread."""
    global _reader, _sink
    _reader = ThreadPoolExecutor(1)
    _reader.submit(lambda: setattr(threading.current_thread(), _MARK, True)).result()
    install(
        {
            **dict.fromkeys(FETCHING, lambda real, /, *args, **kwargs: fetching(real)(*args, **kwargs)),
            **{f"socket:socket.{name}": _connect for name in ("connect", "connect_ex")},
            **{f"socket:socket.{name}": _send for name in ("send", "sendall", "sendto", "sendmsg", "sendfile")},
            **{f"ssl:SSLSocket.{name}": _send for name in ("send", "write")},
            "ssl:SSLContext.wrap_socket": _wrap_socket,
            "socket:socket.listen": _listen,
            "threading:Thread.start": _start_thread,
            "subprocess:Popen.__init__": _start_program,
            "os:system": lambda _, command: subprocess.call(command, shell=True),
        }
    )
    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Sink)
    threading.Thread(target=server.serve_forever, args=(3600,), daemon=True).start()
    _sink = server.socket.getsockname()
    landlock.forbid_connections_but_to(_sink[1])
    if os.name == "posix":
        os.register_at_fork(after_in_child=_forget_reader)


def _forget_reader() -> None:
    """A fork has only the thread that made it."""
    global _reader
    _reader = None


def is_fetching() -> bool:
    """Whether the caller works for a dataset. A library's thread may serve hooks too, between two fetches."""
    if hasattr(threading.current_thread(), _MARK):
        return bool(_fetches)
    # Such as `len(dataset)`, or a hook that looks at an example.
    owners = (frame.f_locals.get("self") for frame in _callers() if frame.f_code.co_name.startswith("__"))
    return any(isinstance(owner, torch.utils.data.Dataset) for owner in owners)


def to_nowhere(kind: int) -> socket.socket:
    """A socket that is connected to the worker's own server."""
    connection = socket.socket(socket.AF_INET, kind)
    connection.connect(_sink)
    return connection


def _callers() -> Iterator[FrameType]:
    return (frame for frame, _ in walk_stack(sys._getframe(1)))


def _start_thread(real: Callable[..., object], thread: threading.Thread) -> None:
    if hasattr(threading.current_thread(), _MARK):
        setattr(thread, _MARK, True)
    real(thread)


def _listen(real: Callable[..., object], server: socket.socket, *args: object) -> None:
    real(server, *args)
    if server.family in _INTERNET:
        _own_ports.add(server.getsockname()[1])


def _is_own(address: _Address) -> bool:
    """Whether an address is that of a server in this worker."""
    if isinstance(address, tuple):
        return address[0] in ("127.0.0.1", "::1", "::ffff:127.0.0.1") and address[1] in _own_ports
    with files.real_files():
        return "\0" not in os.fsdecode(address) and files.view.is_scratch(os.fsdecode(address))


def _stays_inside(connection: socket.socket) -> bool:
    """Whether an open socket leads to this worker, or to one of its processes."""
    with suppress(OSError):
        ends = connection.getsockname(), connection.getpeername()
        return not any(ends) or any(_is_own(end) for end in ends if end)
    return False


def _connect(real: Callable[..., object], connection: socket.socket, address: _Address) -> object:
    if _is_own(address) or connection.type == socket.SOCK_DGRAM:
        return real(connection, address)
    if is_fetching():
        return fetching(real)(connection, address)
    withheld.add("network")
    if connection.family not in _INTERNET:
        raise PermissionError(errno.EACCES, "gencallbacks does not let a copy's hook use this socket", address)
    return real(connection, _sink if connection.family == socket.AF_INET else (f"::ffff:{_sink[0]}", _sink[1]))


def _send(
    real: Callable[..., object], connection: socket.socket, data: bytes, *args: object, **kwargs: object
) -> object:
    """A hook may find a connection open, if it shares a client with the dataset."""
    is_datagram = connection.type == socket.SOCK_DGRAM
    if is_fetching() or (_stays_inside(connection) and not is_datagram):
        return real(connection, data, *args, **kwargs)
    withheld.add("network")
    if is_datagram:
        return len(data)
    with to_nowhere(socket.SOCK_STREAM) as instead:
        instead.settimeout(connection.gettimeout())
        os.dup2(instead.fileno(), connection.fileno())
    return real(connection, data, *args, **kwargs)


def _wrap_socket(
    real: Callable[..., object], context: object, sock: socket.socket, *args: object, **kwargs: object
) -> object:
    return sock if _stays_inside(sock) else real(context, sock, *args, **kwargs)


class _Sink(socketserver.BaseRequestHandler):
    """Accepts any HTTP request. A request to read gets no content, and other protocols find the connection closed."""

    def handle(self) -> None:
        with suppress(OSError):
            # In some protocols the client waits for the server to speak first.
            self.request.settimeout(2)
            with suppress(TimeoutError):
                while (request := self.request.recv(2**16)).startswith(b"CONNECT "):
                    self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                if b" HTTP/" in request:
                    self.request.sendall(_NO_CONTENT if request.startswith((b"GET ", b"HEAD ")) else _ACCEPTED)
            self.request.shutdown(socket.SHUT_WR)
            self.request.settimeout(None)
            while self.request.recv(2**16):
                pass


def _start_program(real: Callable[..., None], popen: object, args: object, *more: object, **options: object) -> None:
    """A hook's program would act on the real files and servers, so an empty one runs in its place.

    If the hook wants its output, none is made up: it runs where the kernel confines it, and is refused elsewhere.
    """
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame in _callers())
    caller = next(name for name in packages if name not in ("gencallbacks", "subprocess", "os", "asyncio"))
    if caller in _MAY_START_PROGRAMS or is_fetching():
        return real(popen, args, *more, **options)
    if options.get("stdout") != subprocess.PIPE:
        withheld.add("program")
        empty = [sys.executable, "-I", "-S", "-c", "import sys; sys.stdin.buffer.read()"]
        return real(popen, empty, *more, **{**options, "shell": False, "executable": None, "cwd": None})
    if landlock.version() < 4:
        raise PermissionError(errno.EACCES, "gencallbacks does not let a copy's hook run this program", args)
    return real(popen, args, *more, **options)
