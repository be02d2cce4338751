"""What Linux can enforce on a worker, whichever library or program does the writing.

Each rule binds the calling thread, and the threads and programs that it starts later. None can be lifted.
"""

import ctypes
import os
import struct
import sys
from collections.abc import Sequence

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_SET_NO_NEW_PRIVS, _ASK_VERSION, _PATH_BENEATH, _NET_PORT = 38, 1, 1, 2
# The rights to write a file, to remove a directory or file, to make a directory, file or link, and to move one.
_CHANGES = sum(1 << bit for bit in (1, 4, 5, 7, 8, 12, 13))
_MOVE, _TRUNCATE, _CONNECT = 1 << 13, 1 << 14, 1 << 1


def version() -> int:
    """Landlock's version, or less than 1 where there is none. Files need 2 (Linux 5.19), and TCP needs 4 (6.7)."""
    if sys.platform != "linux":
        return 0
    return int(ctypes.CDLL(None).syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), _ASK_VERSION))


def forbid_changes_outside(*folders: str) -> None:
    """Have the kernel refuse any change to a file elsewhere, if it can."""
    if version() >= 2:
        rights = _CHANGES | (_TRUNCATE if version() > 2 else 0)
        _restrict(struct.pack("Q", rights), [_beneath(folder, rights) for folder in folders])


def forbid_connections_but_to(port: int) -> None:
    """Have the kernel refuse TCP connections to any other port, if it can."""
    if version() >= 4:
        # Any set of rules forbids moves between folders unless it allows them.
        rules = [(_NET_PORT, struct.pack("QQ", _CONNECT, port)), _beneath("/", _MOVE)]
        _restrict(struct.pack("QQ", _MOVE, _CONNECT), rules)


def _beneath(folder: str, rights: int) -> tuple[int, bytes]:
    return _PATH_BENEATH, struct.pack("=Qi", rights, os.open(folder, os.O_PATH))


def _restrict(handled: bytes, rules: Sequence[tuple[int, bytes]]) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    ruleset = libc.syscall(_CREATE_RULESET, handled, ctypes.c_size_t(len(handled)), 0)
    for kind, rule in rules:
        libc.syscall(_ADD_RULE, ruleset, kind, rule, 0)
    libc.prctl(_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    if libc.syscall(_RESTRICT_SELF, ruleset, 0):
        raise OSError(ctypes.get_errno(), "Landlock refuses its rules")
