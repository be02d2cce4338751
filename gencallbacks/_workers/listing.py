"""`os.scandir` for a directory of a copy's view. The real one would show the links that the view is made of."""

import os
from collections.abc import Iterator


class Entry:
    """An `os.DirEntry` that answers through the redirected functions."""

    def __init__(self, folder: str, name: str) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())


class Listing(Iterator[Entry]):
    """The entries of a folder, as an iterator that can be used in a `with` block."""

    def __init__(self, folder: str) -> None:
        self._entries = iter([Entry(folder, name) for name in os.listdir(folder)])

    def __next__(self) -> Entry:
        return next(self._entries)

    def __enter__(self) -> "Listing":
        return self

    def close(self, *error: object) -> None:
        return None

    __exit__ = close
