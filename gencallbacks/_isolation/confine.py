"""What Linux can enforce on a forked child, whichever library or program does the writing."""

import ctypes
import os
import shutil
import stat
import struct
import tempfile
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_SET_NO_NEW_PRIVS, _ASK_VERSION, _PATH_BENEATH = 38, 1, 1
# Landlock's rights to write a file, to remove a directory or file, and to make a directory, file or link.
_CHANGES = sum(1 << bit for bit in (1, 4, 5, 7, 8, 12))
_MOVE_BETWEEN_DIRECTORIES, _TRUNCATE = 1 << 13, 1 << 14
_LARGEST_COPY = 2**26


def detach_descriptors(keep: Collection[int], scratch: Path) -> None:
    """Cut the child off from the files, pipes and sockets that it shares with its parent.

    A file that is open for reading gets a position of its own. Whatever is written goes nowhere, or to a private copy
    if the file can be read back. Standard error stays, for the message of a crash.
    """
    import fcntl  # Windows has no such module.

    for descriptor in sorted(set(map(int, os.listdir("/proc/self/fd"))) - {2, *keep}):
        with suppress(OSError):
            status, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
            path, access = f"/proc/self/fd/{descriptor}", flags & os.O_ACCMODE
            if stat.S_ISREG(status.st_mode) and access != os.O_WRONLY and descriptor > 2:
                if access == os.O_RDWR and status.st_size <= _LARGEST_COPY:
                    own, name = tempfile.mkstemp(dir=scratch)
                    shutil.copyfile(path, name)
                    fcntl.fcntl(own, fcntl.F_SETFL, flags & os.O_APPEND)
                else:
                    own = os.open(path, os.O_RDONLY)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            elif descriptor < 2 or not (stat.S_ISDIR(status.st_mode) or stat.S_ISCHR(status.st_mode)):
                own = os.open(os.devnull, os.O_RDWR)
            else:
                continue
            os.dup2(own, descriptor, os.get_inheritable(descriptor))
            os.close(own)


def forbid_changes_outside(folders: Sequence[Path]) -> bool:
    """Have the kernel refuse any change to a file elsewhere, by this process and the programs that it starts.

    Returns False where that is not possible: it needs Landlock, which Linux has in a usable form from 5.19.
    """
    libc = ctypes.CDLL(None)
    version = libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), _ASK_VERSION)
    if version < 2:
        return False
    rights = _CHANGES | _MOVE_BETWEEN_DIRECTORIES | (_TRUNCATE if version > 2 else 0)
    ruleset = libc.syscall(_CREATE_RULESET, struct.pack("Q", rights), ctypes.c_size_t(8), 0)
    for folder in filter(Path.is_dir, folders):
        descriptor = os.open(folder, os.O_PATH)
        libc.syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    libc.prctl(_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    return bool(libc.syscall(_RESTRICT_SELF, ruleset, 0) == 0)
